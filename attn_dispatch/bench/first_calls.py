"""Time the first calls of a process, with empty caches and then with warm ones, beside SDPA.

python -m attn_dispatch.bench.first_calls [--seconds 2]
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from typing import Annotated, NamedTuple

import torch
import typer
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from attn_dispatch.core.timing import synced_ms
from attn_dispatch.functional import attention, last_decision

_OURS, _SDPA = "attention()", "SDPA"
_HEADS, _KV_HEADS, _DIM = 32, 8, 128
_GPU_TOKENS, _CPU_TOKENS = (4, 4096), (1, 64)
_FEWEST_LATER_CALLS = 4
_CACHES = (
    *("XDG_CACHE_HOME", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR"),
    *("CUTE_DSL_CACHE_DIR", "CUDA_CACHE_PATH"),
)
"""The variables that place the caches: ours with FA4's, the compilers', and the driver's."""
_FLASH4_CACHE = "FLASH_ATTENTION_CUTE_DSL_CACHE_"

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


class Calls(NamedTuple):
    """What one process measured."""

    seconds: list[float]
    backends: list[str]
    """The backends of each call, or nothing for SDPA."""

    def __str__(self) -> str:
        first, *later = self.seconds
        longest = max(later)
        text = (
            f"first call {first:.2f} s; longest of {len(later)} later ones {longest:.3f} s "
            f"(call {later.index(longest) + 2}); last {later[-1] * 1e3:.2f} ms"
        )
        for at, backends in enumerate(self.backends):
            if not at or backends != self.backends[at - 1]:
                text += f"; {backends} from call {at + 1}"
        return text


def measure(contender: str, duration: float) -> Calls:
    """Make a Llama-sized training call, and then more of them for `duration` seconds."""
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    tokens = _GPU_TOKENS if device.type == "cuda" else _CPU_TOKENS
    grad_out, *qkv = (
        torch.randn(*tokens, heads, _DIM, dtype=torch.bfloat16, device=device, requires_grad=True)
        for heads in (_HEADS, _HEADS, _KV_HEADS, _KV_HEADS)
    )
    # Any process pays for starting the device and autograd, whatever its attention.
    torch.autograd.grad(qkv[0] * 2, qkv[0], grad_out)
    attend, calls = _ours if contender == _OURS else _sdpa, Calls([], [])

    def call() -> None:
        taken = synced_ms(lambda: torch.autograd.grad(attend(*qkv), qkv, grad_out), device)
        calls.seconds.append(taken / 1e3)
        if decision := last_decision():
            used = dict.fromkeys(filter(None, (decision.backend, decision.backward_backend)))
            calls.backends.append(" + ".join(used))

    call()
    end = time.perf_counter() + duration
    while len(calls.seconds) <= _FEWEST_LATER_CALLS or time.perf_counter() < end:
        call()
    return calls


def _ours(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return attention(q, k, v, attn_mask_type="causal")


def _sdpa(*qkv: Tensor) -> Tensor:
    q, k, v = (x.transpose(1, 2) for x in qkv)
    return scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True).transpose(1, 2)


def in_a_fresh_process(contender: str, duration: float, caches: str) -> Calls:
    """Run `measure` in a new process that keeps all of its caches in the given folder."""
    environment = {x: value for x, value in os.environ.items() if not x.startswith(_FLASH4_CACHE)}
    for name in _CACHES:
        environment[name] = os.path.join(caches, name.lower())
        os.makedirs(environment[name], exist_ok=True)
    program = (
        "import json; from attn_dispatch.bench.first_calls import measure; "
        f"print(json.dumps(measure({contender!r}, {duration})))"
    )
    printed = subprocess.check_output([sys.executable, "-c", program], env=environment, text=True)
    return Calls(*json.loads(printed.splitlines()[-1]))


@app.command()
def main(
    seconds: Annotated[
        float,
        typer.Option(min=0, max=3600, help="How long our calls go on, to show any late stall."),
    ] = 2,
) -> None:
    """Time the first call of a fresh process, and the longest of its later ones."""
    for contender, duration in ((_OURS, seconds), (_SDPA, 0)):
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as caches:
            for state in ("empty", "warm"):
                calls = in_a_fresh_process(contender, duration, caches)
                print(f"{contender}, {state} caches: {calls}", flush=True)


if __name__ == "__main__":
    app()
