"""Cases generated from a backend's entry in the matrix, and running one against the oracle."""

import random
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain, combinations, islice
from typing import Any, cast

import torch
import torch.nn.functional as F

from attn_dispatch.functional import attention
from attn_dispatch.selection import matrix
from attn_dispatch.selection.decision import Reason
from attn_dispatch.selection.platform import Platform
from attn_dispatch.selection.traits import CHOICES, facts_of, traits_of
from attn_dispatch.testing import dropout
from attn_dispatch.testing.accuracy import (
    Deviation,
    Reference,
    dk_from_output_error,
    evaluate,
    textbook,
)
from attn_dispatch.testing.calls import latest_backends
from attn_dispatch.testing.cases import FORMS, STORAGES, Case
from attn_dispatch.testing.inputs import Inputs, make_inputs

Axes = dict[str, tuple[Any, ...]]

_AXES: Axes = {
    **{field: CHOICES[field] for field in Case._fields[:7]},
    "head_dims": (
        *((dim, dim) for dim in (20, 63, 64, 80, 96, 128, 160, 256, 512)),
        (192, 128),
        (32, 48),
    ),
    "storage": STORAGES,
    # Most biases differ from key to key.
    "bias_shape": tuple(x for x in CHOICES["bias_shape"][1:] for _ in range(1 + 2 * (x[3] == "s"))),
}
# A case has at most one entry of each.
_FEATURE_GROUPS = (
    (("lse_grad",),),
    (("padding_mask",), ("arbitrary_mask",)),
    tuple(
        ("bias", *trained, *dtype)
        for trained in ((), ("bias_grad",))
        for dtype in ((), ("bias_dtype_differs",))
    ),
    (("alibi",), ("alibi", "alibi_per_sequence")),
    (("sinks",), ("sinks", "sinks_grad")),
    *(((name,),) for name in ("softcap", "dropout", "max_logit", "deterministic", "paged")),
    *(((name,),) for name in FORMS if name != "block_mask"),
    (("score_mod",), ("score_mod", "score_mod_grad")),
    (("mask_mod",), ("mask_mod", "block_mask")),
    (("batch_invariant",),),
)
_CANDIDATES, _MAX_TRIES = 1000, 20_000
_LARGE_FINITE = 3e4


def claimed_cases(
    backend: str, platform: Platform, seed: int = 0, quick: bool = False
) -> list[Case]:
    """Return cases that the matrix accepts, so that any two values that can meet do so in one.

    With `quick`, each value merely occurs.
    """
    covers = _values if quick else _pairs
    bits: dict[object, int] = {}
    uncovered = {
        case: sum(1 << bits.setdefault(item, len(bits)) for item in covers(case))
        for case in islice(random_cases(backend, platform, seed), _CANDIDATES)
    }
    chosen = []
    while uncovered:
        chosen.append(max(uncovered, key=lambda case: uncovered[case].bit_count()))
        rest = ~uncovered[chosen[-1]]
        uncovered = {case: own & rest for case, own in uncovered.items() if own & rest}
    return chosen


def random_cases(backend: str, platform: Platform, seed: int = 0) -> Iterator[Case]:
    """Yield cases that the matrix accepts, with any combination of features."""
    support = matrix.capabilities(backend).on(platform)
    if support is None:
        return
    axes = {
        field: tuple(value for value in values if value in support.supports.get(field, values))
        for field, values in _AXES.items()
    }
    axes["head_dims"] = _head_dims(support)
    axes["bias_shape"] = axes["bias_shape"] or ("none",)
    if all(axes.values()):
        candidates = _candidates(axes, (*support.features, *FORMS).__contains__, seed)
        yield from (case for case in candidates if not objections(backend, case, platform))


def refused_cases(backend: str, platform: Platform, seed: int = 0) -> list[Case]:
    """Return one case for each ground on which the matrix turns this backend down."""
    by_ground: dict[tuple[str, str], Case] = {}
    for case in islice(_candidates(_AXES, "few_queries".__ne__, seed), _CANDIDATES):
        for reason in objections(backend, case, platform):
            by_ground.setdefault((reason.field, reason.note or str(reason.asked)), case)
    return list(dict.fromkeys(by_ground.values()))


def objections(backend: str, case: Case, platform: Platform) -> list[Reason]:
    facts = facts_of(traits_of(case.outline()), platform)
    return list(matrix.call_objections(backend, facts, platform))


def inputs_for(backend: str | None, case: Case, device: torch.device, **sizes: int) -> Inputs:
    """Make inputs of several tiles, with the worst filler that the backend claims to ignore."""
    is_nan_safe = backend is not None and matrix.capabilities(backend).nan_safe_padding
    sizes = {"longest": 640 if device.type == "cuda" else 72, **sizes}
    return make_inputs(case, device, filler=torch.nan if is_nan_safe else _LARGE_FINITE, **sizes)


def deviations(
    backend: str | None, inputs: Inputs, function: Callable[..., Any] = attention
) -> list[Deviation]:
    """Run a call on one backend, or as routed, and measure each of its results."""
    attend: Callable[..., Any] = partial(function, backend=backend)
    kept, of_dropout = None, []
    if inputs.arguments.get("dropout_p"):
        attend = dropout.repeatable(attend, inputs.arguments["q"].device)
        kept = dropout.nonzero_weights(attend, inputs.arguments)
        of_dropout = [dropout.rate_deviation(kept, inputs.arguments)]
    reference = Reference(*inputs, kept=kept)
    poison_free_memory(list(reference.exact.values()), inputs.arguments["q"].dtype)
    results = evaluate(attend, *inputs)
    _check_dtypes(results, inputs.arguments["q"].dtype)
    return reference.compare(results, rounds_to_fp8(backend or latest_backends()[0])) + of_dropout


def deviations_with_dominant_key(
    backend: str | None, inputs: Inputs, function: Callable[..., Any] = attention
) -> list[Deviation]:
    """Train a bshd call without dropout, in which one key holds nearly all of each row's weight.

    That key's dK collects the rounding of every row of the output, which a fused backward pass
    reads. So dK is held to the nearer of two exact values: the true one, and the one that follows
    from the output as it was returned. The output itself is checked as always.
    """
    reference = Reference(*inputs)
    poison_free_memory(list(reference.exact.values()), reference.dtype)
    results = evaluate(partial(function, backend=backend), *inputs)
    _check_dtypes(results, reference.dtype)
    error = results["out"] - reference.exact["out"]
    moved = dk_from_output_error(inputs.arguments, cast(torch.Tensor, inputs.grad_out), error)
    given_output = reference.compare(results | {"dk": results["dk"] - moved})
    return list(map(min, reference.compare(results), given_output))


def deviations_of_tangents(backend: str | None, inputs: Inputs) -> list[Deviation]:
    """Take a JVP by q, k and v, and measure the output and its tangent."""
    arguments, found = inputs.arguments | {"return_lse": False}, []
    for at, name in enumerate(("out", "the tangent")):
        reference = Reference(arguments, oracle=partial(_of_jvp, at, textbook))
        results = evaluate(partial(_of_jvp, at, attention, backend=backend), arguments)
        _check_dtypes(results, reference.dtype)
        found += [deviation._replace(name=name) for deviation in reference.compare(results)]
    return found


def _of_jvp(at: int, attend: Callable[..., Any], **arguments: Any) -> Any:
    """Return the output or its tangent. The oracle gets the very same directions."""
    qkv = tuple(arguments.pop(name) for name in "qkv")
    directions = tuple(x.flip(-1) for x in qkv)
    return torch.func.jvp(lambda q, k, v: attend(q=q, k=k, v=v, **arguments), qkv, directions)[at]


def deviations_beside_sdpa(backend: str | None, inputs: Inputs) -> list[Deviation]:
    """Train a dense causal bshd call after PyTorch's own SDPA has, and a shorter one before it.

    PyTorch keeps cuDNN plans for the whole process. Its output gradient is in another memory order
    than ours, so a plan that the two shared would be wrong for the second.
    """
    found: list[Deviation] = []
    for is_ours_first, rows in ((False, slice(None)), (True, slice(8, None))):
        qkv = {name: inputs.arguments[name][:, rows].contiguous() for name in "qkv"}
        arguments, grad_out = inputs.arguments | qkv, cast(torch.Tensor, inputs.grad_out)[:, rows]
        reference, heads_first = Reference(arguments, grad_out), grad_out.transpose(1, 2)
        turns: list[tuple[Callable[..., Any], torch.Tensor]] = [
            (_pytorchs_sdpa, heads_first.contiguous().transpose(1, 2))
        ]
        turns.insert(
            not is_ours_first, (partial(attention, backend=backend), grad_out.contiguous())
        )
        for attend, grad in turns:
            whose = "SDPA's " if attend is _pytorchs_sdpa else ""
            compared = reference.compare(evaluate(attend, arguments, grad))
            found += [deviation._replace(name=whose + deviation.name) for deviation in compared]
    return found


def _pytorchs_sdpa(**arguments: Any) -> torch.Tensor:
    q, k, v = (arguments[name].transpose(1, 2) for name in "qkv")
    scale = arguments.get("softmax_scale")
    return F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale).transpose(1, 2)


def rounds_to_fp8(backend: str) -> bool:
    return matrix.capabilities(backend).rounds_to_fp8


def _check_dtypes(results: dict[str, torch.Tensor], dtype: torch.dtype) -> None:
    """Check the dtypes of the output and the LSE. Autograd checks those of the gradients."""
    out = dtype if dtype.itemsize > 1 else torch.bfloat16
    for name, expected in (("out", out), ("lse", torch.promote_types(out, torch.float32))):
        if name in results and results[name].dtype != expected:
            raise TypeError(f"{name} has dtype {results[name].dtype}; expected {expected}")


def poison_free_memory(like: list[torch.Tensor], dtype: torch.dtype) -> None:
    """Leave NaN where the allocator will put the next tensors, so that unwritten rows show."""
    dtypes = (dtype, torch.float32) * 2
    _ = [torch.full_like(tensor, torch.nan, dtype=each) for each in dtypes for tensor in like]


def _head_dims(support: matrix.Support) -> tuple[tuple[int, int], ...]:
    """Return the usual head sizes that a backend takes, or if there are none, its largest few."""
    of_qk, of_v = support.supports["head_dim_qk"], support.supports["head_dim_v"]
    pools = _AXES["head_dims"], [(dim, dim) for dim in range(1, 1025)]
    usual, any_size = (
        [dims for dims in pool if dims[0] in of_qk and dims[1] in of_v] for pool in pools
    )
    return tuple(usual or any_size[-4:])


def _candidates(axes: Axes, is_allowed: Callable[[str], bool], seed: int) -> Iterator[Case]:
    rng = random.Random(seed)
    groups = [
        [entry for entry in group if all(map(is_allowed, entry))] for group in _FEATURE_GROUPS
    ]
    for number in range(_MAX_TRIES):
        chance = rng.choice([0, 0.2, 0.4, 0.6])
        entries = [rng.choice(group) for group in groups if group and rng.random() < chance]
        trains = is_allowed("is_training") and rng.random() < 0.65
        features = ("is_training",) * trains + tuple(chain(*entries))
        values = {field: rng.choice(choices) for field, choices in axes.items()}
        if "bias" not in features:
            values["bias_shape"] = "none"
        case = Case(**values, features=features, seed=seed * _MAX_TRIES + number)
        if case.is_valid:
            yield case


def _values(case: Case) -> list[tuple[object, object]]:
    """List a case's values. Having no feature is one too, as most people run those kernels."""
    features = set(case.features) - {"is_training"} or {"plain"}
    features |= {"is_training" if "is_training" in case.features else "inference"}
    return [*enumerate(case[:9]), *(("feature", name) for name in sorted(features))]


def _pairs(case: Case) -> Iterable[object]:
    """List a case's pairs of values. The bias shapes are too many to pair with everything."""
    return [*combinations(_values(case), 2), (case.bias_shape, "bias_grad" in case.features)]
