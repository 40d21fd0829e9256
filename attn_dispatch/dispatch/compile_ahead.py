"""Compiling the kernels of both passes at once, before the first training call of a kind.

One after the other, they would take almost twice as long.
"""

import threading
import time
from collections.abc import Hashable
from contextlib import suppress
from functools import partial

import torch

from attn_dispatch.backends import registry
from attn_dispatch.backends.triton.rehearsal import rehearse
from attn_dispatch.core import log
from attn_dispatch.core.call import Call
from attn_dispatch.core.features import features_of
from attn_dispatch.dispatch.passes import on_device, prepare

FEATURES = frozenset(
    {"lengths", "packed", "padding_mask", "bias", "alibi", "softcap", "sinks", "dropout"}
    | {"deterministic", "batch_invariant", "max_logit"}
)
"""With only these, a pass neither keeps nor indexes by what its kernels have left unwritten."""

_kinds_seen: set[Hashable] = set()
_lock = threading.Lock()
"""Another thread with a call of the same kind waits, and does not compile it again."""


def compile_ahead(call: Call, backends: tuple[str, str]) -> None:
    params, features = call.params, frozenset(features_of(call))
    are_ours = registry.WRITTEN_IN_TRITON.issuperset(backends)
    if not (are_ours and features <= FEATURES and _may_compile(call)):
        return
    sizes = params.head_dim_qk, params.head_dim_v, params.num_heads // params.num_gqa_groups
    kind = backends, features, sizes, call.q.dtype, call.q.device
    with _lock:
        if kind in _kinds_seen:
            return
        _kinds_seen.add(kind)
        began = time.perf_counter()
        # The backward pass may never run, so the forward pass must not fail for its memory.
        with torch.no_grad(), on_device(call.q), suppress(torch.OutOfMemoryError):
            rehearse(partial(_both_passes, call, *backends))
    log.first_use(f"both passes on {' and '.join(dict.fromkeys(backends))}", began)


def _may_compile(call: Call) -> bool:
    """The interpreter compiles nothing, and a CUDA graph would keep the rehearsal's ops."""
    if not call.q.is_cuda or torch.cuda.is_current_stream_capturing():
        return False
    return threading.main_thread().is_alive()  # After its end, a pool of threads takes no work.


def _both_passes(call: Call, forward_backend: str, backward_backend: str) -> None:
    saved = prepare(forward_backend, call).forward(call)
    prepare(backward_backend, call).backward(call, saved, saved.out, None)
