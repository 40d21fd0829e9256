"""Time `torch.func.jvp` of a call, beside its forward pass alone.

python -m attn_dispatch.bench.jvp [TOKENS [BACKEND]]
"""

import sys
from functools import partial
from itertools import product
from typing import Any

import torch

from attn_dispatch.core.timing import device_ms, peak_mib
from attn_dispatch.functional import attention, last_decision

_WIDTH = 4096
"""All heads together have this many columns."""
_REPEATS = 9


def report(tokens: int, dim: int, mask: str, backend: str | None, device: torch.device) -> str:
    """The forward pass runs as it is routed, and the JVP on `backend`."""
    new = partial(torch.randn, 1, tokens, _WIDTH // dim, dim, dtype=torch.bfloat16, device=device)
    primals, tangents = (new(), new(), new()), (new(), new(), new())
    attend = partial(attention, attn_mask_type=mask)
    steps = {
        "forward": partial(attend, *primals),
        "jvp": partial(torch.func.jvp, partial(attend, backend=backend), primals, tangents),
    }
    decisions: dict[str, Any] = {}
    for name, step in steps.items():
        step()
        decisions[name] = last_decision()
    taken = device_ms(steps, device, _REPEATS)
    times = (f"{name} {ms:.2f} ms on {decisions[name].backend}" for name, ms in taken.items())
    text = f"d={dim} {mask}: {', '.join(times)}, {taken['jvp'] / taken['forward']:.2f} times"
    peak = peak_mib(steps["jvp"], device)
    return text if peak is None else f"{text}; peak {peak:.0f} MiB"


def main(tokens: str | None = None, backend: str | None = None) -> None:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    length = int(tokens or (16384 if device.type == "cuda" else 64))
    for dim, mask in product((64, 128), ("no_mask", "causal")):
        print(report(length, dim, mask, backend, device))


if __name__ == "__main__":
    main(*sys.argv[1:])
