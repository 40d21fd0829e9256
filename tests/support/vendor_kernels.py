"""Stand-ins for the vendors' GPU kernels, so that their adapters can run on a CPU.

Each reads its arguments as we understand the vendor to, and leaves NaN wherever an adapter must not
count on a result. None applies dropout. They prove nothing about the real kernels.
"""

from itertools import pairwise
from types import SimpleNamespace

import torch

from tests.support import textbook_kernel as textbook
from tests.support.textbook_kernel import Rule

RNG_STATE = 11, 22


def flash_attention_forward(a):
    out, lse = _flash2_forward(_from_pytorchs_flash(a))
    return out, lse, torch.tensor(RNG_STATE).view(torch.uint64), torch.empty(0), torch.empty(0)


def flash_attention_backward(a):
    grads = tuple(map(torch.empty_like, (a.query, a.key, a.value)))
    more = dict(zip(("dq", "dk", "dv"), grads, strict=True))
    flash2_backward(_from_pytorchs_flash(a, dout=a.grad_out, softmax_lse=a.logsumexp, **more))
    return grads


def _from_pytorchs_flash(a, **more):
    names = {"query": "q", "key": "k", "value": "v", "scale": "softmax_scale"}
    names |= {"cum_seq_q": "cu_seqlens_q", "cum_seq_k": "cu_seqlens_k", "is_causal": "causal"}
    names |= {"max_q": "max_seqlen_q", "max_k": "max_seqlen_k"}
    return SimpleNamespace(**{names.get(name, name): x for name, x in vars(a).items()}, **more)


def flash2_forward(a):
    return *_flash2_forward(a), None, torch.tensor(RNG_STATE)


def _flash2_forward(a):
    *batch, rows, heads, _ = a.q.shape
    out, lse = torch.empty_like(a.q), torch.empty(*batch, heads, rows)
    _flash_forward(a, out, lse)
    return out, lse


def flash2_backward(a):
    assert a.softmax_lse.is_contiguous()
    _flash_backward(a, a.softmax_lse, None)


def flash4_forward(a):
    *batch, rows, heads, _ = a.q.shape
    lse = getattr(a, "lse", None)
    _flash_forward(a, a.out, torch.empty(*batch, heads, rows) if lse is None else lse)


def flash4_backward(a):
    _flash_backward(a, a.lse.masked_fill(a.lse == -torch.inf, torch.inf), a.dlse)


def _flash_forward(a, out, lse):
    k, v = a.k, a.v
    _check_alignment(a.q, k, v, out)
    _poison(out, lse)
    if (table := getattr(a, "page_table", None)) is not None:
        assert table.dtype == torch.int32
        assert table.min() >= 0
        k, v = k[table].flatten(1, 2), v[table].flatten(1, 2)
    for queries, keys, rule in _flash_sequences(a, k):
        own_out, own_lse = textbook.forward(a.q[queries], k[keys], v[keys], rule)
        out[queries], lse.mT[queries] = own_out, own_lse.mT


def _flash_backward(a, lse, dlse):
    _check_alignment(a.dout, a.q, a.k, a.v, a.out, a.dq, a.dk, a.dv)
    _poison(a.dq, a.dk, a.dv)
    for queries, keys, rule in _flash_sequences(a, a.k):
        matrices = a.dout[queries], a.q[queries], a.k[keys], a.v[keys], a.out[queries]
        own_dlse = None if dlse is None else dlse.mT[queries].mT
        grads = textbook.backward(*matrices, lse.mT[queries].mT, rule, own_dlse)
        a.dq[queries], a.dk[keys], a.dv[keys], _ = grads


def _flash_sequences(a, k):
    """Yield the index of each sequence's queries, that of its keys, and its rule."""
    get = vars(a).get
    left, right = (None if x == -1 else x for x in (a.window_size_left, a.window_size_right))
    rule = Rule(a.softmax_scale, left, 0 if get("causal") else right, softcap=get("softcap"))
    sides = [
        _rows(x, get(f"cu_seqlens_{side}"), get(f"seqused_{side}"), get(f"max_seqlen_{side}"))
        for side, x in (("q", a.q), ("k", k))
    ]
    for at, (queries, keys) in enumerate(zip(*sides, strict=True)):
        slopes = None if get("alibi_slopes") is None else a.alibi_slopes[at]
        yield queries, keys, rule._replace(slopes=slopes, sinks=get("learnable_sink"))


def _rows(tensor, offsets, used, longest):
    """A grid covers only the `longest` rows of each varlen sequence."""
    assert all(x is None or (x.dtype == torch.int32 and x.is_contiguous()) for x in (offsets, used))
    if offsets is None:
        lengths = [tensor.size(1)] * len(tensor) if used is None else used.tolist()
        return [(at, slice(length)) for at, length in enumerate(lengths)]
    lengths = (offsets.diff() if used is None else used).clamp(0, longest)
    return [slice(*ends) for ends in zip(offsets[:-1], offsets[:-1] + lengths, strict=True)]


def cudnn_attention(a):
    q, k, v = (x.transpose(1, 2) for x in (a.query, a.key, a.value))
    _check_alignment(q, k, v)
    rule = Rule(a.scale, right=0 if a.is_causal else None, bottom_right=False)
    out, lse = _stacked(textbook.forward(*each, rule) for each in zip(q, k, v, strict=True))
    like = torch.empty_like(q) if q.shape == out.shape else q.new_empty(out.shape)
    lse = lse.float()[..., None] if a.compute_log_sumexp else None
    state = map(torch.tensor, RNG_STATE)
    return like.copy_(out).transpose(1, 2), lse, None, None, q.size(1), k.size(1), *state, None


def cudnn_attention_backward(a):
    matrices = [x.transpose(1, 2) for x in (a.grad_out, a.query, a.key, a.value, a.out)]
    _check_alignment(*matrices, a.philox_seed, a.philox_offset)
    if not a.dropout_p:  # they are then neither set nor read
        a.philox_seed = a.philox_offset = None
    rule = Rule(a.scale, right=0 if a.is_causal else None, bottom_right=False)
    each = zip(*matrices, a.logsumexp.squeeze(3), strict=True)
    grads = _stacked(textbook.backward(*sequence, rule) for sequence in each)
    return tuple(grad.to(a.query.dtype).transpose(1, 2) for grad in grads[:3])


def efficient_attention_forward(a):
    each = zip(a.query, a.key, a.value, _efficient_rules(a), strict=True)
    out, lse = _stacked(textbook.forward(*sequence) for sequence in each)
    lse = torch.constant_pad_nd(lse.float(), (0, -lse.size(2) % 32), torch.inf)
    lse = lse if a.compute_log_sumexp else lse[..., :0]
    state = map(torch.tensor, RNG_STATE)
    return out.to(a.query.dtype), lse, *state, a.query.size(1), a.key.size(1)


def efficient_attention_backward(a):
    rows, dtype = a.query.size(1), a.query.dtype
    assert all(x.is_contiguous() for x in (a.grad_out_, a.out, a.logsumexp))
    assert (a.max_seqlen_q, a.max_seqlen_k) == (rows, a.key.size(1))
    assert a.logsumexp.size(2) == rows + -rows % 32
    assert a.logsumexp[..., rows:].isposinf().all()
    _check_alignment(a.grad_out_, a.out, a.logsumexp)
    tensors = a.grad_out_, a.query, a.key, a.value, a.out, a.logsumexp[..., :rows]
    each = zip(*tensors, _efficient_rules(a), strict=True)
    *grads, dbias = (x.to(dtype) for x in _stacked(textbook.backward(*x) for x in each))
    return *grads, dbias if a.bias_requires_grad else None


def _efficient_rules(a):
    batch, rows, heads, _ = a.query.shape
    assert a.key.size(2) == a.value.size(2) == heads
    _check_alignment(a.query, a.key, a.value)
    kind = a.custom_mask_type
    rule = Rule(a.scale, right=0 if kind else None, bottom_right=kind == 2, junk=0.0)
    if a.bias is None:
        return [rule] * batch
    assert (a.bias.shape, a.bias.dtype) == ((batch, heads, rows, a.key.size(1)), a.query.dtype)
    _check_alignment(a.bias)
    return [rule._replace(bias=bias) for bias in a.bias]


def cudnn_graph(problem, tensors):
    """Only the addresses of the tensors count. Their sizes and strides come from the problem."""
    operands = {operand.name: operand for operand in problem.operands}
    is_backward, is_fp8 = "dout" in operands, "scale_o" in operands
    for name, _, _, dtype in problem.operands:
        assert (tensors[name].dtype, tensors[name].data_ptr() % 16) == (dtype, 0), name
    _poison(*(tensors[x] for x in (("dq", "dk", "dv") if is_backward else ("out", "lse"))))
    _poison(*(tensors[name] for name in ("amax_s", "amax_o") if is_fp8))

    def whole(name):
        return tensors[name].as_strided(*operands[name][1:3]) if name in operands else None

    def rows(name, at):
        _, (_, heads, longest, dim), (batch_step, head_step, row_step, _), _ = operands[name]
        side, tensor = "kv" if name in ("k", "v", "dk", "dv") else "q", tensors[name]
        length = int(tensors[f"lengths_{side}"][at]) if problem.has_lengths else longest
        if side == "kv" and "page_table" in operands:
            assert longest.bit_count() == 1
            pages = whole(name)[whole("page_table")[at].flatten()]
            return pages.transpose(1, 2).flatten(0, 1)[:length]
        start = at * batch_step
        if name in problem.packed:
            start, end = list(pairwise(tensors[f"{name}_offsets"].tolist()))[at]
            assert length * row_step <= end - start
        assert length <= longest
        start += tensor.storage_offset()
        return tensor.as_strided((length, heads, dim), (row_step, head_step, 1), start)

    left, right, bottom_right = (None if x == -1 else x for x in problem.band)
    factors = {name: float(x) for name, x in tensors.items() if "scale_" in name}
    scale = problem.scale * (factors["descale_q"] * factors["descale_k"] if is_fp8 else 1)
    for at in range(operands["q"].shape[0]):
        bias, slopes = (x if x is None else x[at % len(x)] for x in map(whole, ("bias", "slopes")))
        rule = Rule(scale, left, right, bottom_right, None, bias, slopes, whole("sinks"))
        q, k, v, out, lse = (rows(name, at) for name in ("q", "k", "v", "out", "lse"))
        if is_backward:
            *grads, dbias = textbook.backward(rows("dout", at), q, k, v, out, lse[..., 0].mT, rule)
            for name, grad in zip(("dq", "dk", "dv"), grads, strict=True):
                rows(name, at).copy_(grad)
            if (total := whole("dbias")) is not None:
                part = total[at % len(total), :, : len(q), : len(k)]
                part += dbias.sum_to_size(part.shape)
            continue
        own_out, own_lse = textbook.forward(q, k, v, rule)
        for name in ("scale_s", "descale_s", "descale_v", "scale_o") if is_fp8 else ():
            own_out *= factors[name]
        out.copy_(own_out)
        lse.copy_(own_lse.mT[..., None])


def _stacked(results):
    return [torch.stack(parts) for parts in zip(*results, strict=True)]


def _poison(*tensors):
    for tensor in tensors:
        tensor.fill_(torch.nan)


def _check_alignment(*tensors):
    for tensor in tensors:
        steps = [step * tensor.itemsize for step in tensor.stride()[:-1]]
        assert tensor.stride()[-1:] in ((), (1,))
        assert not any(step % 16 for step in (*steps, tensor.data_ptr()))
