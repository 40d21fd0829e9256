"""Time `TransformerLayer` eagerly, beside its compiled self and the same layer in plain PyTorch.

python -m attn_dispatch.bench.layers [CASE ...] [--tokens N]
"""

import copy
from collections.abc import Callable
from functools import partial
from typing import Annotated, Any, NamedTuple

import torch
import torch.nn.functional as F
import typer
from torch import Tensor, nn

from attn_dispatch.core.errors import check_choice
from attn_dispatch.core.timing import device_ms, peak_mib, wall_ms
from attn_dispatch.nn import RotaryPositionEmbedding, TransformerLayer, thd_arguments
from attn_dispatch.nn.rotation import rotate

Step = Callable[[], Tensor]

_LARGEST_GAP = 0.05
_HEAD_START_MS = 60
_LLAMA = {"normalization": "RMSNorm", "activation": "swiglu", "bias": False}
_FUSED = {"fuse_qkv_params": True}
_STACKED = {**_FUSED, "qkv_weight_interleaved": False}

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


class Case(NamedTuple):
    sizes: tuple[int, int, int, int]
    """These are the hidden size, the MLP's size, the heads and the KV heads."""
    options: dict[str, Any]
    length: int = 8192
    layers: int = 1
    vocabulary: int = 0
    """With one, the case is a language model under autocast. Without, it is bf16 layers."""


_LLAMA_8B, _GPT2 = (4096, 14336, 32, 8), (768, 3072, 12, 12)
CASES = {
    "llama": Case(_LLAMA_8B, _LLAMA),
    "llama_stacked": Case(_LLAMA_8B, _LLAMA | _STACKED),
    "llama_interleaved": Case(_LLAMA_8B, _LLAMA | _FUSED),
    "llama_packed": Case(_LLAMA_8B, _LLAMA | _STACKED | {"attn_input_format": "thd"}, 2048),
    "qwen3": Case(
        (2560, 9728, 20, 4),
        _LLAMA | _FUSED | {"qk_norm_type": "RMSNorm", "qk_norm_before_rope": True},
        4096,
    ),
    "gpt2": Case(_GPT2, _STACKED, 1024, layers=12, vocabulary=50304),
}


class _Model(nn.Module):
    def __init__(self, case: Case, device: torch.device) -> None:
        super().__init__()
        dtype = None if case.vocabulary else torch.bfloat16
        options: dict[str, Any] = {"hidden_dropout": 0.0, "attention_dropout": 0.0}
        options |= {
            "attn_input_format": "bshd",
            "params_dtype": dtype,
            "device": device,
            **case.options,
        }
        self.layers = nn.ModuleList(
            TransformerLayer(*case.sizes, **options) for _ in range(case.layers)
        )
        self.tokens = None
        if case.vocabulary:
            self.tokens = nn.Embedding(case.vocabulary, case.sizes[0], device=device)
            self.positions = nn.Parameter(torch.zeros(case.length, case.sizes[0], device=device))
            self.norm = nn.LayerNorm(case.sizes[0], device=device)
            nn.init.normal_(self.tokens.weight, std=0.02)

    def forward(self, given: Tensor, **options: Any) -> Tensor:
        with torch.autocast(given.device.type, torch.bfloat16, enabled=self.tokens is not None):
            x = given if self.tokens is None else self.tokens(given) + self.positions
            for layer in self.layers:
                x = layer(x, **options)
            if self.tokens is None:
                return x
            logits = F.linear(self.norm(x), self.tokens.weight)
            return F.cross_entropy(logits.flatten(0, 1), given.roll(-1, 1).flatten())


def _sdpa(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    out = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=q.size(1) > k.size(1))
    return out.transpose(1, 2).flatten(2)


class _SdpaCore(nn.Module):
    def forward(self, q: Tensor, k: Tensor, v: Tensor, *_: Any, **_options: Any) -> Tensor:
        return _sdpa(q, k, v)


class _PlainLayer(nn.Module):
    """One of our layers with stacked weights, as one would write it in PyTorch."""

    def __init__(self, layer: Any) -> None:
        super().__init__()
        self.qkv, self.proj = layer.self_attention.layernorm_qkv, layer.self_attention.proj
        self.mlp = layer.layernorm_mlp

    def forward(self, x: Tensor, rotary_pos_emb: Tensor | None = None) -> Tensor:
        qkv, mlp = self.qkv, self.mlp
        product = F.linear(_norm(qkv, x), qkv.weight, qkv.bias)
        q, k, v = product.unflatten(-1, (-1, qkv.head_dim)).split(qkv.heads, -2)
        if rotary_pos_emb is not None:
            angles = rotary_pos_emb.transpose(0, 1)
            turns = angles.cos().to(q.dtype), angles.sin().to(q.dtype)
            q, k = rotate(q, turns, False), rotate(k, turns, False)
        x = x + F.linear(_sdpa(q, k, v), self.proj.weight, self.proj.bias)
        inner = F.linear(_norm(mlp, x), mlp.fc1_weight, mlp.fc1_bias)
        if mlp.activation == "swiglu":
            gate, value = inner.chunk(2, -1)
            inner = F.silu(gate) * value
        else:
            inner = F.gelu(inner, approximate="tanh")
        return x + F.linear(inner, mlp.fc2_weight, mlp.fc2_bias)


def _norm(owner: Any, x: Tensor) -> Tensor:
    weight, bias, eps = owner.layer_norm_weight, owner.layer_norm_bias, owner.normalization.eps
    if bias is None:
        return F.rms_norm(x, weight.shape, weight, eps)
    return F.layer_norm(x, weight.shape, weight, bias, eps)


def _contenders(case: Case, model: _Model) -> dict[str, Any]:
    twin = partial(copy.deepcopy, model)
    compiled, on_sdpa, plain = (twin({id(x): x for x in model.parameters()}) for _ in range(3))
    for layer in compiled.layers:
        layer.compile(fullgraph=True, dynamic=False)
    models = {"eager": model, "compiled": compiled}
    if case.options.items() >= _STACKED.items() and "attn_input_format" not in case.options:
        for layer in on_sdpa.layers:
            layer.self_attention.core_attention = _SdpaCore()  # type: ignore[union-attr]
        plain.layers = nn.ModuleList(map(_PlainLayer, plain.layers))
        models |= {"our layers on SDPA": on_sdpa, "plain PyTorch on SDPA": plain}
    return models


def steps_of(case: Case, tokens: int, device: torch.device) -> dict[str, Step]:
    """Build both passes of each contender, and check that their gradients agree."""
    torch.manual_seed(0)
    case = case._replace(length=min(case.length, tokens))
    model, rows, options = _Model(case, device), (tokens // case.length, case.length), {}
    if case.vocabulary:
        given, grad = torch.randint(case.vocabulary, rows, device=device), None
    else:
        if case.options.get("attn_input_format") == "thd":
            options = thd_arguments(torch.arange(case.length, device=device).expand(rows))
            rows = (rows[0] * rows[1],)  # type: ignore[assignment]
        given, grad = torch.randn(2, *rows, case.sizes[0], dtype=torch.bfloat16, device=device)
        given = given.clone().requires_grad_()
        rope = RotaryPositionEmbedding(case.sizes[0] // case.sizes[2], rotary_base=500_000)
        options["rotary_pos_emb"] = rope.to(device)(case.length)
    trained = [*model.parameters(), *[given] * given.requires_grad]

    def step(contender: nn.Module) -> Tensor:
        return torch.autograd.grad(contender(given, **options), trained, grad)[-1]

    steps: dict[str, Step] = {
        name: partial(step, contender) for name, contender in _contenders(case, model).items()
    }
    right = steps["compiled"]().float()
    for name, each in steps.items():
        if not (gap := (each().float().dist(right) / right.norm()).item()) < _LARGEST_GAP:
            raise RuntimeError(f"the gradients of {name} and compiled differ by {gap:.1%}")
    return steps


def report(name: str, steps: dict[str, Step], device: torch.device, repeats: int) -> list[str]:
    wall = wall_ms(steps, device, repeats, turn_ms=60)
    on_gpu = device_ms(steps, device, max(repeats // 3, 1), _HEAD_START_MS)
    return [
        f"{name}, {label}: wall {wall[label]:.2f} ms ({wall[label] / wall['eager']:.3f} of eager), "
        f"device {on_gpu[label]:.2f} ms, peak {peak_mib(step, device) or 0:.0f} MiB"
        for label, step in steps.items()
    ]


@app.command()
def main(
    cases: Annotated[list[str] | None, typer.Argument(help=f"Of {', '.join(CASES)}.")] = None,
    tokens: Annotated[int, typer.Option(min=1, help="The tokens in a batch.")] = 8192,
    repeats: Annotated[int, typer.Option(min=1, help="The number of timed turns.")] = 15,
) -> None:
    """Time both passes of our layers eagerly, compiled, and against plain PyTorch on SDPA."""
    try:
        for name in cases or ():
            check_choice("the case", name, CASES)
    except ValueError as error:
        raise typer.BadParameter(str(error)) from None
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    for name in cases or CASES:
        torch.compiler.reset()
        print(*report(name, steps_of(CASES[name], tokens, device), device, repeats), sep="\n")


if __name__ == "__main__":
    app()
