"""The accuracy rule: an answer may be about twice as far from fp64 as textbook attention is."""

from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attn_dispatch.core.layout import from_rows, to_rows
from attn_dispatch.testing.oracle import textbook_attention

DIFFERENTIABLE = ("q", "k", "v", "bias", "sinks")
_OF_NO_MEANING = (
    *("backend", "deterministic", "batch_invariant", "seqlens_prefix"),
    *("return_lse", "return_max_logit"),
)

Arguments = Mapping[str, Any]
"""The arguments of `attention()`, all by name.

If the `score_mod` is a `partial`, the float tensors among its keywords get gradients too.
"""


class Deviation(NamedTuple):
    name: str
    error: float
    allowed: float

    @property
    def is_acceptable(self) -> bool:
        return self.error <= self.allowed  # False for NaN

    def __str__(self) -> str:
        return f"{self.name} is off by {self.error:.2e} (allowed: {self.allowed:.2e})"


class Reference:
    """The oracle's results for one call, and the error that the accuracy rule allows in each."""

    def __init__(
        self,
        arguments: Arguments,
        grad_out: Tensor | None = None,
        grad_lse: Tensor | None = None,
        frozen: Collection[str] = (),
        kept: Tensor | None = None,
        oracle: Callable[..., Any] | None = None,
    ) -> None:
        arguments = {**arguments, "kept": kept}
        dtype = arguments["q"].dtype if arguments["q"].element_size() > 1 else torch.bfloat16
        self.exact, plain = (
            evaluate(oracle or textbook, _in_dtype(arguments, each), grad_out, grad_lse, frozen)
            for each in (torch.float64, dtype)
        )
        factor = 2 if arguments.get("softcap") is None else 3
        eps = torch.finfo(dtype).eps * (16 if dtype == torch.float32 else 1)
        self.allowed = {
            name: factor * _distance(plain[name], exact)
            + eps * _largest(exact.nan_to_num(neginf=0))
            + 1e-5
            for name, exact in self.exact.items()
        }
        self.dtype = arguments["q"].dtype

    def compare(
        self, results: Mapping[str, Tensor], rounds_to_fp8: bool = False
    ) -> list[Deviation]:
        """Return each result's error and its allowance.

        FP8 queries are held to bf16's eps, unless the kernel rounds to FP8 along the way.
        """
        allowed = dict(self.allowed)
        if rounds_to_fp8 and self.dtype.itemsize == 1:
            allowed["out"] += torch.finfo(self.dtype).eps * _largest(self.exact["out"])
        return [
            Deviation(name, _distance(results[name], exact), allowed[name])
            for name, exact in self.exact.items()
        ]


def evaluate(
    attend: Callable[..., Any],
    arguments: Arguments,
    grad_out: Tensor | None = None,
    grad_lse: Tensor | None = None,
    frozen: Collection[str] = (),
) -> dict[str, Tensor]:
    """Call a function like `attention()`, and name its results: out, lse, dq and so on."""
    tensors = {name: arguments.get(name) for name in DIFFERENTIABLE} | _captured(arguments)
    leaves = {
        name: x.detach().requires_grad_()
        for name, x in tensors.items()
        if grad_out is not None and x is not None and name not in frozen
    }
    returned = attend(**_with_tensors(arguments, leaves))
    names = ["out", *(name for name in ("lse", "max_logit") if arguments.get(f"return_{name}"))]
    results = dict(zip(names, returned if len(names) > 1 else [returned], strict=True))
    if grad_out is not None:
        pairs = [
            (results[name], grad.to(results[name].dtype))
            for name, grad in (("out", grad_out), ("lse", grad_lse))
            if grad is not None and results[name].requires_grad
        ]
        if pairs:
            torch.autograd.backward([out for out, _ in pairs], [grad for _, grad in pairs])
        for name, leaf in leaves.items():
            results[f"d{name}"] = torch.zeros_like(leaf) if leaf.grad is None else leaf.grad
    return {name: result.detach() for name, result in results.items()}


def textbook(**arguments: Any) -> Any:
    """Run the oracle with the arguments and the return values of `attention()`."""
    meaningful = {name: value for name, value in arguments.items() if name not in _OF_NO_MEANING}
    answer = textbook_attention(**meaningful)
    extras = [getattr(answer, x) for x in ("lse", "max_logit") if arguments.get(f"return_{x}")]
    return (answer.out, *extras) if extras else answer.out


def dk_from_output_error(arguments: Arguments, grad_out: Tensor, error: Tensor) -> Tensor:
    """Return how far the exact dK of a bshd call moves when it is derived from a wrong output.

    A fused backward pass subtracts each row's sum of `out * grad_out` from its dP. An error in
    that sum acts as a gradient of the LSE with the opposite sign.
    """
    grad_lse = -(error * grad_out).sum(3).transpose(1, 2)
    exact = _in_dtype(arguments, torch.float64) | {"return_lse": True}
    return evaluate(textbook, exact, torch.zeros_like(grad_out), grad_lse)["dk"]


def _captured(arguments: Arguments) -> dict[str, Any]:
    keywords = getattr(arguments.get("score_mod"), "keywords", {})
    return {
        name: x for name, x in keywords.items() if isinstance(x, Tensor) and x.is_floating_point()
    }


def _with_tensors(arguments: Arguments, tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    """Replace arguments, or keywords of the `score_mod`."""
    captured = {name: x for name, x in tensors.items() if name in _captured(arguments)}
    others = {name: x for name, x in tensors.items() if name not in captured}
    rebound = {"score_mod": partial(arguments["score_mod"], **captured)} if captured else {}
    return {**arguments, **others, **rebound}


def _in_dtype(arguments: Arguments, dtype: torch.dtype) -> dict[str, Any]:
    converted = dict(arguments)
    for name in "qkv":
        tensor, descale = arguments[name], converted.pop(f"{name}_descale", None)
        if descale is not None:
            paged = name != "q" and arguments.get("page_table") is not None
            qkv_format = "bshd" if paged else arguments.get("qkv_format", "bshd")
            rows = to_rows(tensor.double(), qkv_format)
            per_head = descale.flatten().repeat_interleave(rows.size(2) // descale.numel())
            tensor = from_rows(rows * per_head[:, None], qkv_format)
        converted[name] = tensor.to(dtype)
    if dtype == torch.float64:
        extras = [name for name in ("bias", "sinks", "alibi_slopes") if name in arguments]
        given = {name: arguments[name] for name in extras} | _captured(arguments)
        return _with_tensors(
            converted, {name: x.double() for name, x in given.items() if x is not None}
        )
    return converted


def _distance(result: Tensor, exact: Tensor) -> float:
    if result.shape != exact.shape:
        return torch.inf
    return _largest((result.double() - exact).masked_fill(result == exact, 0))


def _largest(tensor: Tensor) -> float:
    return float(tensor.abs().max()) if tensor.numel() else 0.0
