"""The FlashInfer peers. Each plans before the timing, as a server does once for all its layers.

FlashInfer builds a kernel with nvcc when it is first planned, which takes minutes.
"""

from collections.abc import Sequence
from importlib.util import find_spec
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attn_dispatch.bench.peers import (
    MODS,
    Attend,
    UnsupportedError,
    require_half_on_gpu,
    require_none_of,
)
from attn_dispatch.bench.workloads import Workload

_WORKSPACE_BYTES = 512 << 20
_HEAD_DIMS, _LATENT_DIMS = (64, 128, 256), (576, 512)


class _Level(NamedTuple):
    """Which queries see which pages, in FlashInfer's compressed rows. A cascade has two levels."""

    qo_indptr: Tensor
    kv_indptr: Tensor
    kv_indices: Tensor
    kv_lengths: Tensor
    last_page_lengths: Tensor


def is_installed() -> bool:
    return find_spec("flashinfer") is not None


def flashinfer(workload: Workload, arguments: dict[str, Any]) -> Attend:
    """Call the wrapper made for the workload: that for MLA, the cascade, or `BatchAttention`."""
    _require_support(workload, arguments)
    require_none_of(workload, "fp8")
    if workload.latent:
        return _latent(workload, arguments)
    if workload.shared_prefix:
        return _cascade(workload, arguments)
    return _batch_attention(workload, arguments)


def flashinfer_fa2(workload: Workload, arguments: dict[str, Any]) -> Attend:
    """Call the paged prefill wrapper's FA2 kernels, which pack GQA groups and split the keys."""
    _require_support(workload, arguments)
    if workload.fp8 == "qkv":
        raise UnsupportedError("no fp8 queries")
    return _prefill(workload, arguments, "fa2")


def flashinfer_fa3(workload: Workload, arguments: dict[str, Any]) -> Attend:
    """Call the paged prefill wrapper's FA3 kernels, which suit long chunks."""
    _require_support(workload, arguments)
    require_none_of(workload, "fp8")
    if torch.cuda.get_device_capability(arguments["q"].device)[0] != 9:
        raise UnsupportedError("needs Hopper")
    return _prefill(workload, arguments, "fa3")


def _require_support(workload: Workload, arguments: dict[str, Any]) -> None:
    require_half_on_gpu(arguments)
    require_none_of(workload, "dropout", "bias", "alibi", "sinks", "batch_invariant", *MODS)
    require_none_of(workload, "lengths", "prefix_docs")
    dims = workload.head_dim, workload.head_dim_v or workload.head_dim
    if workload.latent:
        if dims != _LATENT_DIMS or workload.group != workload.heads:
            raise UnsupportedError("needs one latent head of 576, with values of 512")
    elif not workload.page_size:
        raise UnsupportedError("needs a paged or latent cache")
    elif dims[0] != dims[1] or dims[0] not in _HEAD_DIMS:
        raise UnsupportedError("needs heads of 64, 128 or 256")
    if workload.window is not None and (workload.latent or workload.shared_prefix):
        raise UnsupportedError("no window beside latent or shared_prefix")


def _latent(workload: Workload, arguments: dict[str, Any]) -> Attend:
    from flashinfer.mla import BatchMLAPagedAttentionWrapper

    require_none_of(workload, "softcap")
    q, k, (width, latent) = arguments["q"], arguments["k"], _LATENT_DIMS
    wrapper = BatchMLAPagedAttentionWrapper(_workspace(q))
    wrapper.plan(
        *_whole(workload, arguments)[:4],
        num_heads=workload.heads,
        head_dim_ckv=latent,
        head_dim_kpe=width - latent,
        page_size=k.size(1),
        causal=_is_causal(workload),
        sm_scale=width**-0.5,
        q_data_type=q.dtype,
        kv_data_type=k.dtype,
    )
    shape, out = (*q.shape[:-1], latent), _empty_out(arguments)

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        q, k = q.flatten(0, -3), k.squeeze(2)
        parts = q[..., :latent], q[..., latent:], k[..., :latent], k[..., latent:]
        return wrapper.run(*parts, out=out).view(shape)

    return attend


def _cascade(workload: Workload, arguments: dict[str, Any]) -> Attend:
    from flashinfer import MultiLevelCascadeAttentionWrapper

    levels = _levels(workload, arguments)
    wrapper = MultiLevelCascadeAttentionWrapper(len(levels), _workspace(arguments["q"]), "NHD")
    wrapper.plan(
        [level.qo_indptr for level in levels],
        [level.kv_indptr for level in levels],
        [level.kv_indices for level in levels],
        [level.last_page_lengths for level in levels],
        head_dim=workload.head_dim,
        causal=_is_causal(workload),
        **_options(workload, arguments),
    )
    return lambda q, k, v: wrapper.run(q.flatten(0, -3), (k, v)).view_as(q)


def _batch_attention(workload: Workload, arguments: dict[str, Any]) -> Attend:
    from flashinfer import BatchAttention

    if workload.window is not None:
        raise UnsupportedError("no window")
    wrapper = BatchAttention("NHD", arguments["q"].device)
    wrapper.plan(
        *_whole(workload, arguments)[:4],
        head_dim_qk=workload.head_dim,
        head_dim_vo=workload.head_dim,
        causal=_is_causal(workload),
        **_options(workload, arguments),
    )
    options = {"out": _empty_out(arguments), "logits_soft_cap": workload.softcap or 0.0}
    return lambda q, k, v: wrapper.run(q.flatten(0, -3), (k, v), **options)[0].view_as(q)


def _prefill(workload: Workload, arguments: dict[str, Any], backend: str) -> Attend:
    """The cascade wrapper cannot be told its kernels, so here a shared prefix is merged by hand."""
    from flashinfer import BatchPrefillWithPagedKVCacheWrapper, merge_state_in_place

    require_none_of(workload, "latent")
    workspace, levels, wrappers = _workspace(arguments["q"]), _levels(workload, arguments), []
    for level in levels:
        wrapper = BatchPrefillWithPagedKVCacheWrapper(workspace, "NHD", backend=backend)
        wrapper.plan(
            *level[:3],
            level.last_page_lengths,
            head_dim_qk=workload.head_dim,
            causal=_is_causal(workload) and level is levels[-1],
            window_left=-1 if workload.window is None else workload.window,
            **_options(workload, arguments),
        )
        wrappers.append(wrapper)
    # Without an output of ours, it would spend a launch on zeroing one.
    outs = [_empty_out(arguments) for _ in levels]
    options: dict[str, Any] = {"return_lse": len(levels) > 1}
    if workload.fp8:
        options |= {f"{name}_scale": float(arguments[f"{name}_descale"]) for name in "kv"}

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        results = [
            wrapper.run(q.flatten(0, -3), (k, v), out=out, **options)
            for wrapper, out in zip(wrappers, outs, strict=True)
        ]
        if len(results) > 1:
            merge_state_in_place(*results[0], *results[1])
        return outs[0].view_as(q)

    return attend


def _options(workload: Workload, arguments: dict[str, Any]) -> dict[str, Any]:
    return {
        "num_qo_heads": workload.heads,
        "num_kv_heads": workload.heads // workload.group,
        "page_size": workload.page_size,
        "logits_soft_cap": workload.softcap,
        "q_data_type": arguments["q"].dtype,
        "kv_data_type": arguments["k"].dtype,
    }


def _is_causal(workload: Workload) -> bool:
    """Return whether the mask hides anything. A step of single tokens is faster without one."""
    return workload.causal and max(rows for rows, _ in workload.sizes()) > 1


def _workspace(q: Tensor) -> Tensor:
    return torch.zeros(_WORKSPACE_BYTES, dtype=torch.uint8, device=q.device)


def _empty_out(arguments: dict[str, Any]) -> Tensor:
    rows = arguments["q"].flatten(0, -3)
    return rows.new_empty(*rows.shape[:2], arguments["v"].size(-1))


def _whole(workload: Workload, arguments: dict[str, Any]) -> _Level:
    """Describe all keys as one level. In a contiguous cache each sequence is one long page."""
    k, table = arguments["k"], arguments.get("page_table")
    if table is None:
        table = torch.arange(workload.batch, dtype=torch.int32, device=k.device)[:, None]
    return _level(workload.sizes(), table, k.size(1))


def _levels(workload: Workload, arguments: dict[str, Any]) -> list[_Level]:
    """Return the level of the shared prefixes, if any, and that of each sequence's own keys."""
    if not workload.shared_prefix:
        return [_whole(workload, arguments)]
    size, _, prefix, step = workload.pages
    sizes, table = workload.sizes(), arguments["page_table"]
    groups = [sizes[first : first + step] for first in range(0, len(sizes), step)]
    return [
        _level([(sum(rows for rows, _ in group), prefix) for group in groups], table[::step], size),
        _level([(rows, keys - prefix) for rows, keys in sizes], table[:, prefix // size :], size),
    ]


def _level(sizes: Sequence[tuple[int, int]], table: Tensor, page_size: int) -> _Level:
    def tensor(numbers: Sequence[int]) -> Tensor:
        return torch.tensor(numbers, dtype=torch.int32, device=table.device)

    queries, keys = zip(*sizes, strict=True)
    pages = [-(-length // page_size) for length in keys]
    return _Level(
        tensor([0, *accumulate(queries)]),
        tensor([0, *accumulate(pages)]),
        torch.cat([row[:count] for row, count in zip(table, pages, strict=True)]),
        tensor(keys),
        tensor([(length - 1) % page_size + 1 for length in keys]),
    )
