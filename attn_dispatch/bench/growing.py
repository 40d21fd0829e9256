"""Time each of many decode steps over growing keys, where a build would show as a stall.

python -m attn_dispatch.bench.growing [STEPS]
"""

import sys
import time
from collections.abc import Callable
from functools import partial
from statistics import median

import torch
from torch.nn.functional import scaled_dot_product_attention

from attn_dispatch.functional import attention
from attn_dispatch.nn import DotProductAttention, InferenceParams

_BATCH, _HEADS, _KV_HEADS, _DIM = 8, 32, 8, 128
_WARM_UP = 2
_PATIENCE_SECONDS = 10
_DTYPE = torch.bfloat16

Decode = Callable[[int], object]
"""A function that runs the decode step which brings the keys to the given length."""


def with_cache(steps: int, device: torch.device, backend: str | None, page_size: int) -> Decode:
    cache = InferenceParams(
        _BATCH, steps, _KV_HEADS, _DIM, _DTYPE, is_paged=page_size > 0, page_size=page_size
    )
    module = DotProductAttention(_HEADS, _DIM, _KV_HEADS, qkv_format="bshd", backend=backend)
    q, k, v = (_normal(1, heads, device) for heads in (_HEADS, _KV_HEADS, _KV_HEADS))

    def decode(_length: int) -> object:
        cache.pre_step(dict.fromkeys(range(_BATCH), 1))
        return module(q, k, v, inference_params=cache)

    return decode


def with_own_keys(steps: int, device: torch.device, is_ours: bool) -> Decode:
    q, (k, v) = _normal(1, _HEADS, device), (_normal(steps, _KV_HEADS, device) for _ in "kv")

    def decode(length: int) -> object:
        qkv = q, k[:, :length], v[:, :length]
        if is_ours:
            return attention(*qkv)
        query, key, value = (x.transpose(1, 2) for x in qkv)
        return scaled_dot_product_attention(query, key, value, enable_gqa=True)

    return decode


def _normal(tokens: int, heads: int, device: torch.device) -> torch.Tensor:
    return torch.randn(_BATCH, tokens, heads, _DIM, dtype=_DTYPE, device=device)


def step_ms(decode: Decode, steps: int, device: torch.device) -> tuple[list[float], list[float]]:
    """Time each step after the warm-up, until it returns and until the device is done too.

    Give up early if steps keep stalling.
    """
    on_host: list[float] = []
    taken: list[float] = []
    for length in range(1, steps + 1):
        began = time.perf_counter()
        decode(length)
        returned = time.perf_counter()
        if device.type == "cuda":
            torch.cuda.synchronize()
        if length > _WARM_UP:
            taken.append((time.perf_counter() - began) * 1e3)
            on_host.append((returned - began) * 1e3)
        if length % 16 == 0 and sum(taken) > _PATIENCE_SECONDS * 1e3:
            break
    return on_host, taken


@torch.no_grad()
def main(steps: int) -> None:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    contenders: dict[str, Callable[..., Decode]] = {
        "InferenceParams, contiguous": partial(with_cache, backend=None, page_size=0),
        "InferenceParams, pages of 16": partial(with_cache, backend=None, page_size=16),
        "attention(), growing k and v": partial(with_own_keys, is_ours=True),
        "SDPA, growing k and v": partial(with_own_keys, is_ours=False),
    }
    for name, build in contenders.items():
        on_host, taken = step_ms(build(steps, device), steps, device)
        print(
            f"{name}: {len(taken)} steps, median {median(taken):.3f} ms "
            f"({median(on_host):.3f} until it returns), worst {max(taken):.2f} ms"
        )


if __name__ == "__main__":
    main(max(int(sys.argv[1]), _WARM_UP + 1) if sys.argv[1:] else 2000)
