"""The peer libraries, called as their users would, with masks and plans made before timing.

Each takes a workload and its arguments, and returns a function of the inputs that can
get gradients: q, k and v, and any bias, sinks, or `score_mod` with a trained table.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from attn_dispatch.backends.flash.shared_name import import_flash4
from attn_dispatch.bench.workloads import Workload, prefix_docs_visible
from attn_dispatch.core.torch_compat import private

Attend = Callable[..., Tensor]
Peer = Callable[[Workload, dict[str, Any]], Attend]
_Rule = Callable[[Tensor, Any, Tensor, Tensor], Tensor]
MODS = "mask", "score_mod"
_VARLEN_OPTIONS = {"seqused_k", "cu_seqlens_k"}


class UnsupportedError(Exception):
    """A peer has no way to express a workload."""


def require_none_of(workload: Workload, *features: str) -> None:
    if present := [feature for feature in features if getattr(workload, feature)]:
        raise UnsupportedError(f"no {', '.join(present)}")


def require_half_on_gpu(arguments: dict[str, Any]) -> None:
    if not arguments["q"].is_cuda or arguments["q"].dtype == torch.float32:
        raise UnsupportedError("needs a GPU, and fp16 or bf16")


def heads_first(tensor: Tensor) -> Tensor:
    return (tensor if tensor.dim() == 4 else tensor[None]).transpose(1, 2)


def tokens_first(tensor: Tensor, workload: Workload) -> Tensor:
    return tensor.squeeze(0).transpose(0, 1) if workload.packed else tensor.transpose(1, 2)


def sdpa(workload: Workload, arguments: dict[str, Any]) -> Attend:
    from torch.nn.attention.bias import causal_lower_right

    require_none_of(workload, "softcap", "sinks", "page_size", "fp8", "batch_invariant", *MODS)
    (rows, keys), q = workload.rows, arguments["q"]
    is_dense = workload.window is not None or any(
        getattr(workload, name) for name in ("lengths", "cached", "packed", "prefix_docs", "alibi")
    )
    is_dense |= workload.bias and workload.causal
    mask, is_causal = None, workload.causal and rows == keys and not is_dense
    if is_dense:
        i, j = torch.arange(rows, device=q.device)[:, None], torch.arange(keys, device=q.device)
        batch = torch.arange(workload.batch, device=q.device)[:, None, None, None]
        rule = _visibility(workload, arguments)
        mask = None if rule is None else rule(batch, None, i, j)
        if workload.alibi:
            distance = (i + keys - rows - j).abs()
            alibi = (-arguments["alibi_slopes"][None, :, None, None] * distance).to(q.dtype)
            mask = alibi if mask is None else alibi.masked_fill(~mask, -torch.inf)
    elif workload.causal and 1 < rows != keys:
        mask = causal_lower_right(rows, keys)

    def attend(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None = None) -> Tensor:
        if bias is not None and mask is not None:
            bias = bias.where(mask, -torch.inf) if mask.dtype == torch.bool else bias + mask
        out = scaled_dot_product_attention(
            heads_first(q),
            heads_first(k),
            heads_first(v),
            attn_mask=mask if bias is None else bias,
            dropout_p=workload.dropout,
            is_causal=is_causal,
            enable_gqa=workload.group > 1,
        )
        return tokens_first(out, workload)

    return attend


def flex(workload: Workload, arguments: dict[str, Any]) -> Attend:
    require_none_of(workload, "dropout", "page_size", "fp8", "latent", "batch_invariant")
    if not arguments["q"].is_cuda:
        raise UnsupportedError("needs a GPU")
    return compiled_flex(workload, arguments)


def flex_flash(workload: Workload, arguments: dict[str, Any]) -> Attend:
    """Call FlexAttention's FLASH back end, which puts the functions into FlashAttention-4."""
    require_none_of(workload, "dropout", "page_size", "fp8", "latent", "batch_invariant")
    require_half_on_gpu(arguments)
    if workload.trains_table or (workload.train and workload.bias):
        raise UnsupportedError("no trained tensor in a score_mod")
    if workload.train and workload.sinks:
        raise UnsupportedError("no gradient of the LSE, which sinks need")
    import_flash4()
    # On Blackwell a program of FlashAttention-4 takes two tiles of queries.
    is_blackwell = torch.cuda.get_device_capability(arguments["q"].device)[0] in (10, 11)
    block_size = 256 if is_blackwell else 128, 128
    return compiled_flex(workload, arguments, {"BACKEND": "FLASH"}, block_size)


def compiled_flex(
    workload: Workload,
    arguments: dict[str, Any],
    kernel_options: dict[str, Any] | None = None,
    block_size: tuple[int, int] = (128, 128),
) -> Attend:
    from torch.nn.attention.flex_attention import AuxRequest, create_block_mask, flex_attention

    (rows, keys), device = workload.rows, arguments["q"].device
    compiled: Any = torch.compile(flex_attention, dynamic=False)
    rule, heads, block_mask = _visibility(workload, arguments, pad_queries=True), None, None
    if (mask := workload.mod_mask) is not None:
        rule = mask.mask_mod(rows, workload.heads, device)
        heads = workload.heads if mask.varies_by_head else None
    if rule is not None:
        batch = workload.batch if workload.lengths or workload.cached else None
        block_mask = create_block_mask(rule, batch, heads, rows, keys, device, block_size)
    slopes, softcap = arguments.get("alibi_slopes"), workload.softcap
    frozen = arguments.get("score_mod")

    def attend(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        bias: Tensor | None = None,
        sinks: Tensor | None = None,
        score_mod: Any = frozen,
    ) -> Tensor:
        def modify(score: Tensor, _batch: Tensor, head: Tensor, i: Tensor, j: Tensor) -> Tensor:
            score = score if softcap is None else softcap * torch.tanh(score / softcap)
            score = score if bias is None else score + bias[0, head, i, j]
            return score if slopes is None else score - slopes[head] * (i + keys - rows - j).abs()

        result = compiled(
            heads_first(q),
            heads_first(k),
            heads_first(v),
            score_mod=modify if softcap or workload.bias or workload.alibi else score_mod,
            block_mask=block_mask,
            enable_gqa=workload.group > 1,
            kernel_options=kernel_options,
            return_aux=None if sinks is None else AuxRequest(lse=True),
        )
        if sinks is not None:
            out, extras = result
            result = out * torch.sigmoid(extras.lse - sinks[:, None])[..., None].to(out.dtype)
        return tokens_first(result, workload)

    return attend


def fa4(workload: Workload, arguments: dict[str, Any]) -> Attend:
    require_half_on_gpu(arguments)
    require_none_of(workload, "dropout", "bias", "alibi", "prefix_docs", "fp8", *MODS)
    require_none_of(workload, "latent", "batch_invariant")
    import_flash4()
    from flash_attn.cute import flash_attn_func, flash_attn_varlen_func

    options = {
        "causal": workload.causal,
        "window_size": (workload.window, None),
        "softcap": workload.softcap or 0.0,
    }
    if workload.lengths:
        options["seqused_q"] = options["seqused_k"] = arguments["seqlens_q"]
    if workload.packed:
        options["cu_seqlens_q"] = options["cu_seqlens_k"] = arguments["cu_seqlens_q"]
        options["max_seqlen_q"] = options["max_seqlen_k"] = max(workload.packed)
    if workload.new_tokens:
        options |= {name: arguments[name] for name in ("cu_seqlens_q", "max_seqlen_q")}
    if workload.cached or workload.page_size:
        options["seqused_k"] = arguments["seqlens_kv"]
        options["page_table"] = arguments.get("page_table")
    function = flash_attn_varlen_func if options.keys() & _VARLEN_OPTIONS else flash_attn_func

    def attend(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None = None) -> Tensor:
        return function(q, k, v, learnable_sink=sinks, **options)[0]

    return attend


def fa2(workload: Workload, arguments: dict[str, Any]) -> Attend:
    """Call PyTorch's copy of FlashAttention-2, through the op that takes a window."""
    require_half_on_gpu(arguments)
    require_none_of(workload, "bias", "alibi", "prefix_docs", "softcap", "sinks", "fp8")
    require_none_of(workload, "lengths", "cached", "page_size", "batch_invariant", *MODS)
    if workload.head_dim_v not in (None, workload.head_dim):
        raise UnsupportedError("no head_dim_v")
    offsets = arguments.get("cu_seqlens_q")
    longest = (max(workload.packed),) * 2 if workload.packed else workload.rows
    is_causal = workload.causal and longest[0] > 1  # a mask would keep it from grouping heads

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return private.flash_forward(
            *(q, k, v, offsets, offsets, *longest, workload.dropout, is_causal, False),
            window_size_left=workload.window,
            window_size_right=0 if is_causal else None,
        )[0]

    return attend


def _visibility(
    workload: Workload, arguments: dict[str, Any], pad_queries: bool = False
) -> _Rule | None:
    """Return the workload's mask as a function of (batch, head, query, key), or None."""
    rows, keys = workload.rows
    rules: list[_Rule] = []

    def offset(batch: Tensor) -> Any:
        return (arguments["seqlens_kv"][batch] if workload.cached else keys) - rows

    if workload.causal:
        rules.append(lambda b, h, i, j: j <= i + offset(b))
    if (window := workload.window) is not None:
        rules.append(lambda b, h, i, j: j >= i + (offset(b) - window))
    if workload.lengths:
        lengths = arguments["seqlens_q"]
        rules.append(lambda b, h, i, j: j < lengths[b])
        if pad_queries:
            rules.append(lambda b, h, i, j: i < lengths[b])
    if workload.packed:
        document = torch.repeat_interleave(arguments["cu_seqlens_q"].diff())
        rules.append(lambda b, h, i, j: document[i] == document[j])
    if workload.prefix_docs:
        size = workload.seqlen // workload.prefix_docs
        rules.append(lambda b, h, i, j: prefix_docs_visible(i, j, size))

    def visible(batch: Tensor, head: Any, i: Tensor, j: Tensor) -> Tensor:
        result = rules[0](batch, head, i, j)
        for rule in rules[1:]:
            result = result & rule(batch, head, i, j)
        return result

    return visible if rules else None
