"""DTensors. Sequences and heads do not depend on each other, so each rank attends to its own.

This module is slow to import, as DTensor is.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from attn_dispatch.core.errors import check_choice
from attn_dispatch.core.layout import FORMATS, kv_format_of
from attn_dispatch.core.mods.recorded import is_used
from attn_dispatch.core.request import ARGUMENTS, Request, amended
from attn_dispatch.core.tensors import is_padding_mask
from attn_dispatch.core.tracing import is_traced

Splits = list[str | None]
"""For each axis of the mesh, what it splits: "b" for the batch, "h" for the heads, or nothing."""

_CUTS_GRAPHS_OF_GRADIENTS = torch.__version__ < "2.13.0.dev"
"""In these versions the conversions to and from DTensors drop a second order silently."""

_AXES = {
    **dict.fromkeys(("bias", "attention_mask"), "bhss"),
    **dict.fromkeys(("sinks", "q_descale", "k_descale", "v_descale"), "h"),
    **dict.fromkeys(("seqlens_q", "seqlens_kv", "seqlens_prefix"), "b"),
    **dict.fromkeys(("cu_seqlens_q", "cu_seqlens_kv"), "-"),
    **dict.fromkeys(("cu_seqlens_q_padded", "cu_seqlens_kv_padded"), "-"),
    "alibi_slopes": "bh",
    "page_table": "b-",
}
"""The axes of the other tensor arguments. One that has fewer lacks the first ones."""


def attend_sharded(request: Request, attend: Callable[[Request], Any]) -> Any:
    """Run `attend` on this rank's part, and return its results as DTensors."""
    q: Any = request.q
    axes = request.qkv_format
    check_choice("qkv_format", axes, FORMATS)
    kv_axes = axes if request.page_table is None else "--hd"
    if q.dim() != len(axes) or not isinstance(request.k, Tensor) or request.k.dim() != len(kv_axes):
        kv_axes = kv_format_of(axes, request.page_table is not None)
        raise ValueError(f"expected q to have the axes {axes}, and k and v the axes {kv_axes}")
    mesh, splits = q.device_mesh, _splits(request, kv_axes)
    local = partial(_local, mesh, splits)

    changes: dict[str, Any] = {"q": local("q", q, axes)}
    changes |= {name: local(name, getattr(request, name), kv_axes) for name in "kv"}
    for name, argument in ARGUMENTS.items():
        if argument.is_tensor and name not in changes and (x := getattr(request, name)) is not None:
            changes[name] = _local_argument(local, name, x, request.attn_mask_type)
    if (mods := request.mods) is not None:
        captured = tuple(local("a tensor that a mod reads", x, "") for x in mods.captured)
        changes["mods"] = mods._replace(captured=captured)
    result = attend(amended(request, **changes))

    sizes = dict(zip(axes, q.shape, strict=True))
    result_axes = [axes] + ["ht" if axes == "thd" else "bhs"] * bool(request.return_lse)
    results = result if isinstance(result, tuple) else (result,)
    if _CUTS_GRAPHS_OF_GRADIENTS and not is_traced():
        for x in results:
            if x.requires_grad:
                x.register_hook(_keep_to_first_order)
    joined = [
        _joined(x, its_axes, mesh, splits, sizes)
        for x, its_axes in zip(results, (*result_axes, "h"), strict=False)
    ]
    return tuple(joined) if isinstance(result, tuple) else joined[0]


def _keep_to_first_order(_grad: Tensor) -> None:
    if torch.is_grad_enabled():
        raise NotImplementedError(
            "attention on DTensors has no second-order gradients before torch 2.13; "
            "expected create_graph=False"
        )


def _splits(request: Request, kv_axes: str) -> Splits:
    """Keep how q is sharded where that can be. Along any other axis, ranks gather the whole."""
    q: Any = request.q
    axes, splits = request.qkv_format, []
    # Every rank needs as many whole groups of heads. A single KV head goes to all of them.
    heads_kv = request.k.size(kv_axes.index("h"))
    groups = heads_kv if heads_kv > 1 else q.size(axes.index("h"))
    for number, placement in enumerate(q.placements):
        axis = axes[placement.dim] if type(placement) is Shard else None
        axis = axis if axis and q.size(placement.dim) > 1 else None
        ranks = q.device_mesh.size(number)
        if axis == "h" and groups % ranks == 0 and not _mods_use("h", request):
            groups //= ranks
        elif axis != "b" or _mods_use("b", request) or _has_offsets(request):
            axis = None
        splits.append(axis)
    return splits


def _mods_use(index: str, request: Request) -> bool:
    """A rank would number its own sequences and heads from 0."""
    if (mods := request.mods) is None:
        return False
    has_states = bool(mods.blocks) and mods.captured[-1].size("bh".index(index)) > 1
    return has_states or any(is_used(index, x) for x in (mods.score_mod, mods.mask_mod) if x)


def _has_offsets(request: Request) -> bool:
    return request.cu_seqlens_q is not None or request.cu_seqlens_kv is not None


def _local_argument(local: Callable[..., Any], name: str, value: Any, mask_type: str) -> Any:
    if name == "attention_mask" and isinstance(value, (tuple, list)):
        if len(value) == 2 and value[0] is value[1]:  # They must stay one, to keep the diagonal.
            return (_local_argument(local, name, value[0], "padding"),) * 2
        return [_local_argument(local, name, x, "padding") for x in value]
    is_padding = name == "attention_mask" and isinstance(value, Tensor) and value.dim() == 2
    return local(
        name, value, "b-" if is_padding and is_padding_mask(value, mask_type) else _AXES[name]
    )


def _local(mesh: DeviceMesh, splits: Splits, name: str, x: Any, axes: str) -> Any:
    """Return this rank's part of a DTensor, or of a plain tensor that all ranks have whole."""
    if not isinstance(x, Tensor):
        return x  # It gets its error from the checks.
    if not isinstance(x, DTensor):
        x = DTensor.from_local(x, mesh, [Replicate()] * mesh.ndim, run_check=False)
    elif x.device_mesh != mesh:
        raise ValueError(f"{name} is on {x.device_mesh}; expected q's mesh, {mesh}")
    axes = axes.rjust(x.dim(), "-")[-x.dim() :] if x.dim() else ""
    placements: list[Placement] = []
    of_gradient: list[Placement] = []
    for axis in splits:
        at = axes.find(axis) if axis else -1
        is_split = at >= 0 and x.size(at) > 1  # An axis of size 1 broadcasts.
        placements.append(Shard(at) if is_split else Replicate())
        of_gradient.append(Partial() if axis and not is_split else placements[-1])
    return x.redistribute(mesh, placements).to_local(grad_placements=of_gradient)


def _joined(
    x: Tensor, axes: str, mesh: DeviceMesh, splits: Splits, sizes: dict[str, int]
) -> Tensor:
    # Only the largest logits lack an axis that is split.
    placements = [
        Replicate() if axis is None else Shard(axes.index(axis)) if axis in axes else Partial("max")
        for axis in splits
    ]
    shape = [
        sizes[axis] if axis in splits else size for axis, size in zip(axes, x.shape, strict=True)
    ]
    inner_first = sorted(range(x.dim()), key=lambda at: (x.stride(at), -at))
    strides, step = [0] * x.dim(), 1
    for at in inner_first:
        strides[at], step = step, step * shape[at]
    return DTensor.from_local(x, mesh, placements, shape=torch.Size(shape), stride=tuple(strides))
