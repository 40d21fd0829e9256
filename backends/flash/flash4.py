"""`flash4`: the flash-attn-4 package, through the entry points below its autograd functions."""

import inspect
import sys
import threading
import time
from functools import partial
from typing import Any

from torch import Tensor

from attn_dispatch.backends.adapters import dead_rows, pages
from attn_dispatch.backends.adapters.alignment import (
    aligned,
    aligned_qkv,
    equal_or_mla_head_dims,
    needs_no_adapter,
)
from attn_dispatch.backends.contract import NO_LSE, Backend, Forward, Gradients, Passes
from attn_dispatch.backends.flash.shared_name import import_flash4
from attn_dispatch.core import log
from attn_dispatch.core.call import Call
from attn_dispatch.core.layout import empty_rows
from attn_dispatch.core.mask import OPEN
from attn_dispatch.core.recording import as_step, record_again

_COMPILER_FLAGS = ("-d", "-h", "--h")
_PAGED_HEAD_MULTIPLE = 16
_interface = import_flash4()
_lock = threading.Lock()
"""FA4's compiler keeps its state in globals, and any call may compile."""


class _RecordedKernels(dict[Any, Any]):
    """A cache of FA4's compiled kernels, whose launches a replay repeats without the interface."""

    def __setitem__(self, key: Any, kernel: Any) -> None:
        super().__setitem__(key, partial(as_step, kernel))


def _record_launches() -> None:
    for function in filter(inspect.isfunction, vars(_interface).values()):
        if (owner := getattr(function, "compile_cache", None)) is not None:
            known, owner.cache = owner.cache, _RecordedKernels()
            for key, kernel in known.items():
                owner.cache[key] = kernel


_record_launches()


def forward(call: Call, needs_lse: bool = True) -> Forward:
    # FA4's interface would compile another kernel for inputs that require a gradient.
    q = aligned(call.q).detach()
    out, lse = empty_rows(q, call.v.size(3)), call.empty_lse() if needs_lse else NO_LSE
    sinks = None if call.sinks is None else call.sinks.detach().float()
    _call(
        _interface._flash_attn_fwd,
        **_unbatched(call, q=q, out=out, lse=lse),
        **_options(call) | _keys(call),
        learnable_sink=sinks,
        return_lse=needs_lse,
    )
    return dead_rows.clear_forward(call, out, lse)._replace(has_sinks=True)


def backward(call: Call, saved: Forward, grad_out: Tensor, grad_lse: Tensor | None) -> Gradients:
    q, k, v = aligned_qkv(call)
    dq, dk, dv = empty_rows(q), empty_rows(k), empty_rows(v)
    tensors = _unbatched(
        call,
        q=q.detach(),
        k=k.detach(),
        v=v.detach(),
        out=aligned(saved.out).detach(),
        lse=saved.lse.detach(),
        dout=aligned(grad_out).detach(),
        dlse=None if grad_lse is None else grad_lse.detach().contiguous(),
        dq=dq,
        dk=dk,
        dv=dv,
    )
    deterministic = bool(call.params.deterministic)
    _call(_interface._flash_attn_bwd, **tensors, **_options(call), deterministic=deterministic)
    return dead_rows.clear_gradients(call, dq, dk, dv)


def prepare(call: Call) -> Passes:
    needs_lse = call.params.needs_lse or not needs_no_adapter(call)
    return Passes(partial(forward, needs_lse=needs_lse), backward, is_replayable=True)


def _call(kernel: Any, **arguments: Any) -> None:
    with _lock:
        compiled, argv = kernel.compile_cache.cache, sys.argv
        known, began = len(compiled), time.perf_counter()
        # FA4's compiler parses the program's command line, and exits on a flag such as `-d 128`.
        if hides_flags := any(word.startswith(_COMPILER_FLAGS) for word in argv):
            sys.argv = argv[:1]
        try:
            kernel(**arguments)
        finally:
            if hides_flags:
                sys.argv = argv
        has_compiled = len(compiled) > known
    if has_compiled:
        record_again()  # FA4 may launch a new kernel without taking it from its cache.
        log.first_use(f"flash4's {kernel.__name__}", began)


def _keys(call: Call) -> dict[str, Tensor | None]:
    table = call.page_table
    if table is not None and (table.size(1) == 1 or call.k.size(3) % _PAGED_HEAD_MULTIPLE):
        # Offsets keep the fastest loads, which FA4 has for pages of one size only.
        k, v, starts = pages.as_slots(call, table)
        return {"k": aligned(k)[0].detach(), "v": aligned(v)[0].detach(), "cu_seqlens_k": starts}
    k, v = aligned(call.k).detach(), aligned(call.v).detach()
    if table is None:
        return _unbatched(call, k=k, v=v)
    return {"k": k, "v": v, "page_table": pages.in_pool(table, k)}


def _unbatched(call: Call, **tensors: Tensor | None) -> dict[str, Tensor | None]:
    if not call.params.is_packed:
        return tensors
    return {name: None if tensor is None else tensor[0] for name, tensor in tensors.items()}


def _options(call: Call) -> dict[str, Any]:
    params = call.params
    left, right, _ = params.band
    options = {
        "softmax_scale": call.scale,
        "softcap": params.softcap or 0.0,
        "window_size_left": None if left == OPEN else left,
        "window_size_right": None if right == OPEN else right,
        "seqused_q": call.used_q,
        "seqused_k": call.used_kv,
    }
    if params.is_packed:
        options["cu_seqlens_q"], options["cu_seqlens_k"] = call.starts_q, call.starts_kv
        options["max_seqlen_q"] = call.queries.max_length
        options["max_seqlen_k"] = call.keys.max_length
    return options


BACKEND = Backend(forward, backward, equal_or_mla_head_dims, prepare=prepare)
