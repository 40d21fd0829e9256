"""`cudnn_frontend`: cuDNN's fused attention, through nvidia-cudnn-frontend graphs."""

from functools import partial

import torch
from torch import Tensor

from attn_dispatch.backends.adapters import dead_rows, pages
from attn_dispatch.backends.adapters.alignment import aligned, equal_or_mla_head_dims
from attn_dispatch.backends.contract import Backend, Forward, Gradients, Passes
from attn_dispatch.backends.cudnn import fp8, graphs
from attn_dispatch.core.call import Call
from attn_dispatch.core.layout import empty_rows
from attn_dispatch.core.params import AttentionParams

_KEY_TILE = 128
_SMALLEST_PACKED_BATCH = 8
_LONGEST_ASKED = 2**20


def forward(call: Call) -> Forward:
    if call.page_table is not None:
        call = pages.in_power_of_two_pages(call, call.page_table)
    q, k, v = (_readable(call, name, getattr(call, name)) for name in "qkv")
    out = empty_rows(q, v.size(3))
    lse = call.empty_lse()
    operand = _lse_operand(call, lse, copy=False)
    tensors = {"q": q, "k": k, "v": v, "out": out, "lse": operand, **_modifiers(call)}
    is_fp8 = q.element_size() == 1
    if call.sinks is not None and not is_fp8:
        with_sinks = tensors | {"sinks": _contiguous(call.sinks, torch.float32).view(1, -1, 1, 1)}
        tensors = tensors if graphs.objection(_problem(call, with_sinks)) else with_sinks
    _run(call, tensors)
    if call.params.is_packed:
        lse.copy_(operand[..., 0].transpose(1, 2))
    out = fp8.restore(call, out) if is_fp8 else out
    return dead_rows.clear_forward(call, out, lse)._replace(has_sinks="sinks" in tensors)


def backward(call: Call, saved: Forward, grad_out: Tensor, _grad_lse: Tensor | None) -> Gradients:
    given = {"q": call.q, "k": call.k, "v": call.v, "out": saved.out, "dout": grad_out}
    # Packed, cuDNN's dQ is silently wrong for inputs with wider tokens than their gradients have,
    # such as the slices of a fused QKV projection.
    prepare = _compact if call.params.is_packed else aligned
    tensors = {name: prepare(tensor) for name, tensor in given.items()}
    lse = _lse_operand(call, dead_rows.lse_for_backward(call, saved.lse), copy=True)
    dq, dk, dv = (empty_rows(tensors[name]) for name in "qkv")
    tensors |= {"lse": lse, "dq": dq, "dk": dk, "dv": dv, **_modifiers(call)}
    dbias = None
    if call.bias is not None and call.params.core_attention_bias_requires_grad:
        dbias = tensors["dbias"] = torch.zeros_like(tensors["bias"])
    _run(call, tensors)
    return dead_rows.clear_gradients(call, dq, dk, dv)._replace(bias=dbias)


def prepare(_call: Call) -> Passes:
    return Passes(forward, backward, is_replayable=True)


def refusal(params: AttentionParams) -> str | None:
    """Put contiguous tensors of the call's sizes to cuDNN's own support check."""
    batch, heads, heads_kv = params.batch_size, params.num_heads, params.num_gqa_groups
    rows_q, rows_kv = params.max_seqlen_q, params.max_seqlen_kv
    if 0 in (batch, rows_q, rows_kv):
        return None
    if params.is_packed:  # these are only bounds, and may be as large as an integer can be
        rows_q, rows_kv = min(rows_q, _LONGEST_ASKED), min(rows_kv, _LONGEST_ASKED)
    dim_qk, dim_v = equal_or_mla_head_dims(params.head_dim_qk, params.head_dim_v)
    meta = partial(torch.empty, dtype=params.qkv_dtype, device="meta")
    q, k, v, out = (
        meta(1 if params.is_packed else batch, *shape)
        for shape in (
            (rows_q, heads, dim_qk),
            (rows_kv, heads_kv, dim_qk),
            (rows_kv, heads_kv, dim_v),
            (rows_q, heads, dim_v),
        )
    )
    call = Call(params, 1.0, q, k, v, alibi_slopes=meta(1, heads) if params.has_alibi else None)
    if params.has_bias:
        axes = zip(
            params.core_attention_bias_shape or "1hss", (batch, heads, rows_q, rows_kv), strict=True
        )
        shape = [1 if axis == "1" else size for axis, size in axes]
        call = call._replace(bias=meta(shape, dtype=params.bias_dtype or params.qkv_dtype))
    if params.attention_dropout:
        call = call._replace(seed=meta(4, dtype=torch.int64))
    tensors = {"q": q, "k": k, "v": v, "out": out, **_modifiers(call)}
    tensors["lse"] = _lse_operand(call, call.empty_lse(), copy=False)
    objection = graphs.objection(_problem(call, tensors))
    if objection is None and params.is_training:
        tensors |= {"dout": out, "dq": q, "dk": k, "dv": v}
        if params.has_bias and params.core_attention_bias_requires_grad:
            tensors["dbias"] = tensors["bias"]
        return graphs.objection(_problem(call, tensors))
    return objection


def _modifiers(call: Call) -> dict[str, Tensor]:
    tensors = fp8.scales(call) if call.q.element_size() == 1 else {}
    if call.page_table is not None:
        spare = _batch_size(call.params) - call.params.batch_size
        table = (
            torch.constant_pad_nd(call.page_table, (0, 0, 0, spare)) if spare else call.page_table
        )
        tensors["page_table"] = _contiguous(table[:, None, :, None], torch.int32)
    if call.bias is not None:
        dtype = call.q.dtype if call.bias.dtype == call.q.dtype else torch.float32
        tensors["bias"] = _contiguous(call.bias, dtype)
    if call.alibi_slopes is not None:
        tensors["slopes"] = _contiguous(call.alibi_slopes[..., None, None], torch.float32)
    if call.seed is not None:
        words = _contiguous(call.seed, torch.int64).view(4, 1, 1, 1, 1)
        tensors["seed"], tensors["offset"] = words[0], words[2]  # each on a 16-byte boundary
    return tensors


def _contiguous(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Return the tensor contiguous and aligned, which most are without a copy."""
    if tensor.dtype == dtype and tensor.is_contiguous() and not tensor.data_ptr() % 16:
        return tensor.view(-1).view(tensor.shape)  # resets the strides of axes of size 1
    return tensor.new_empty(tensor.shape, dtype=dtype).copy_(tensor)


def _packed_operands(call: Call) -> frozenset[str]:
    if not call.params.is_packed:
        return frozenset()
    return graphs.PER_ROW if call.page_table is None else graphs.PER_ROW - graphs.KEY_SIDE


def _readable(call: Call, name: str, tensor: Tensor) -> Tensor:
    """Ragged offsets count whole tokens, so a packed tensor needs its tokens outermost."""
    if name in _packed_operands(call) and tensor.stride(1) < tensor.size(2) * tensor.stride(2):
        return _compact(tensor)
    return aligned(tensor)


def _compact(tensor: Tensor) -> Tensor:
    """Return the tensor contiguous, even on axes of size 1, whose strides go into the graph."""
    _, _, heads, dim = tensor.shape
    if tensor.stride()[1:] == (heads * dim, dim, 1):
        return aligned(tensor)
    return tensor.new_empty(tensor.shape).copy_(tensor)


def _lse_operand(call: Call, lse: Tensor, copy: bool) -> Tensor:
    """Return the LSE as [batch, rows, heads, 1].

    A packed one is stored with its tokens outermost.
    """
    batch, heads, rows = lse.shape
    if not call.params.is_packed:
        return lse.as_strided((batch, rows, heads, 1), (heads * rows, 1, rows, 1))
    operand = lse.new_empty(batch, rows, heads, 1)
    return operand.copy_(lse.transpose(1, 2).unsqueeze(3)) if copy else operand


def _run(call: Call, tensors: dict[str, Tensor]) -> None:
    problem = _problem(call, tensors)
    if problem.has_lengths:
        tensors = {**tensors, **_sequence_tensors(call, problem)}
    graphs.execute(problem, tensors)


def _problem(call: Call, tensors: dict[str, Tensor]) -> graphs.Problem:
    params, is_backward = call.params, "dout" in tensors
    rows_q, rows_kv = call.q.size(1), call.key_rows[1]
    # Without lengths cuDNN refuses a band over fewer keys than queries. And its backward pass
    # leaves these tiles partly unmasked, which gives NaN when all scores are very low.
    needs_lengths = rows_q > rows_kv and params.band.is_bounded
    needs_lengths |= is_backward and (rows_q == 1 or rows_kv % _KEY_TILE == _KEY_TILE // 2)
    bounds = _token_bound(rows_q), _token_bound(rows_kv)
    packed = _packed_operands(call)
    return graphs.Problem(
        device=torch.cuda.current_device(),
        operands=tuple(_operand(params, name, x, name in packed) for name, x in tensors.items()),
        scale=call.scale,
        dropout=params.attention_dropout,
        band=params.band,
        has_lengths=params.is_ragged or (needs_lengths and not params.has_alibi),
        packed=packed,
        token_bounds=bounds if params.is_packed and is_backward else None,
        deterministic=is_backward and bool(params.deterministic),
    )


def _operand(params: AttentionParams, name: str, tensor: Tensor, is_packed: bool) -> graphs.Operand:
    if name not in graphs.PER_ROW:
        return graphs.Operand(name, tuple(tensor.shape), tensor.stride(), tensor.dtype)
    batch, rows, heads, dim = tensor.shape
    batch_stride, row_stride, head_stride, _ = tensor.stride()
    if is_packed:
        # Offsets and lengths carry the real sizes. Rounding these lets packings share a plan.
        longest = params.max_seqlen_kv if name in graphs.KEY_SIDE else params.max_seqlen_q
        batch = _batch_size(params)
        rows = max(_power_of_two(min(longest, rows)), _KEY_TILE)
        batch_stride = rows * row_stride
    return graphs.Operand(
        name, (batch, heads, rows, dim), (batch_stride, head_stride, row_stride, 1), tensor.dtype
    )


def _batch_size(params: AttentionParams) -> int:
    if not params.is_packed:
        return params.batch_size
    return max(_power_of_two(params.batch_size), _SMALLEST_PACKED_BATCH)


def _power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()


def _token_bound(rows: int) -> int:
    """Round a token count up, in four steps to each power of two, as it sizes the workspace."""
    step = max(_power_of_two(rows) // 8, _KEY_TILE)
    return -(-rows // step) * step


def _sequence_tensors(call: Call, problem: graphs.Problem) -> dict[str, Tensor]:
    batch_size = call.params.batch_size
    spare = problem.operands[0].shape[0] - batch_size
    tensors = {}
    for side, sequences in (("q", call.queries), ("kv", call.keys)):
        lengths = sequences.lengths(batch_size, call.q.device)
        tensors[f"lengths_{side}"] = (
            torch.constant_pad_nd(lengths, (0, spare)) if spare else lengths
        )
        if sequences.starts is None:
            continue
        starts = torch.cat((sequences.starts, sequences.starts[-1:].expand(spare))).long()
        strides = {
            name: strides[2]
            for name, _, strides, _ in problem.operands
            if name in problem.packed and (name in graphs.KEY_SIDE) == (side == "kv")
        }
        offsets = {stride: starts * stride for stride in set(strides.values())}
        tensors |= {f"{name}_offsets": offsets[stride] for name, stride in strides.items()}
    return tensors


BACKEND = Backend(forward, backward, equal_or_mla_head_dims, refusal, prepare=prepare)
