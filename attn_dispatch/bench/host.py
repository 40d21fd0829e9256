"""Time how long tiny calls keep the host busy, on a GPU that is never the bottleneck.

python -m attn_dispatch.bench.host
"""

import sys
import time
from collections.abc import Callable
from functools import partial
from statistics import median
from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention

from attn_dispatch.backends import registry
from attn_dispatch.bench.runner import PEERS
from attn_dispatch.bench.workloads import Workload
from attn_dispatch.core.torch_compat import private
from attn_dispatch.functional import attention

_CALLS, _TURNS = 40, 21
_LIBRARIES = {"cudnn_torch": "peer:sdpa", "cudnn_frontend": "peer:cudnn", "flash4": "peer:fa4"}


def contenders() -> dict[str, Callable[[], object]]:
    q, k, v = torch.randn(3, 1, 128, 4, 64, dtype=torch.bfloat16, device="cuda")
    cache = torch.randn(2, 1, 2048, 4, 64, dtype=torch.bfloat16, device="cuda").unbind()
    trained = [x.clone().requires_grad_() for x in (q, k, v)]
    ours = partial(attention, attn_mask_type="causal")
    sdpa = partial(scaled_dot_product_attention, is_causal=True)
    kernel = private.flash_forward
    return {
        "forward, raw kernel": partial(kernel, q, k, v, None, None, 128, 128, 0.0, True, False),
        "forward, SDPA": partial(sdpa, *_heads_first(q, k, v)),
        "forward, attention()": partial(ours, q, k, v),
        "forward, attention() on triton": partial(ours, q, k, v, backend="triton"),
        "both passes, SDPA": partial(_both_passes, sdpa, _heads_first(*trained)),
        "both passes, attention()": partial(_both_passes, ours, trained),
        "both passes, attention() on triton": partial(
            _both_passes, partial(ours, backend="triton"), trained
        ),
        "decode, SDPA": partial(sdpa, *_heads_first(q[:, :1], *cache), is_causal=False),
        "decode, attention()": partial(attention, q[:, :1], *cache),
    }


def vendors() -> dict[str, Callable[[], object]]:
    """Pair each vendor backend for large calls with its library, called as `bench` calls it."""
    workload = Workload(name="tiny", seqlen=128, heads=4, head_dim=64)
    arguments = workload.arguments(torch.device("cuda"))
    qkv = [arguments[name] for name in "qkv"]
    trained = [x.clone().requires_grad_() for x in qkv]
    steps: dict[str, Callable[[], object]] = {}
    for backend, peer in _LIBRARIES.items():
        if registry.import_error(backend):
            continue
        ours = partial(attention, attn_mask_type="causal", backend=backend)
        for label, attend in ((peer, PEERS[peer](workload, arguments)), (backend, ours)):
            steps[f"forward, {label}"] = partial(_by_name(attend), *qkv)
            steps[f"both passes, {label}"] = partial(_both_passes, _by_name(attend), trained)
    return steps


def _heads_first(*tensors: torch.Tensor) -> list[Any]:
    return [x.detach().transpose(1, 2).requires_grad_(x.requires_grad) for x in tensors]


def _both_passes(attend: Callable[..., Any], qkv: list[torch.Tensor]) -> None:
    torch.autograd.grad(attend(*qkv), qkv, qkv[0])


def _by_name(attend: Callable[..., Any]) -> Callable[..., Any]:
    return lambda q, k, v: attend(q=q, k=k, v=v)


def microseconds(steps: dict[str, Callable[[], object]]) -> dict[str, float]:
    """Return each step's median time. The steps take turns, after one warm-up turn."""
    taken: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(_TURNS + 1):
        for name, step in steps.items():
            torch.cuda.synchronize()
            began = time.perf_counter()
            for _ in range(_CALLS):
                step()
            taken[name].append((time.perf_counter() - began) / _CALLS * 1e6)
    return {name: median(times[1:]) for name, times in taken.items()}


if __name__ == "__main__":
    if not torch.cuda.is_available():
        sys.exit("this benchmark needs a CUDA GPU")
    for label, cost in microseconds(contenders() | vendors()).items():
        print(f"{label}: {cost:.1f} µs")
