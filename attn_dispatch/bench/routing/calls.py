"""Random calls of every kind on which the backends compete, and what is recorded of each."""

import math
import random
from collections.abc import Collection, Iterator, Mapping
from itertools import cycle
from typing import Any, NamedTuple

import torch

from attn_dispatch.backends import registry
from attn_dispatch.bench.routing.models import ANY, MODELS, TURNS, Model
from attn_dispatch.bench.workloads import Workload
from attn_dispatch.core.params import AttentionParams
from attn_dispatch.dispatch.tuning.measure import candidates
from attn_dispatch.selection.platform import Platform
from attn_dispatch.selection.settings import current_settings
from attn_dispatch.selection.traits import traits_of

Row = dict[str, Any]
"""A call's kind, sizes and `TRAITS`, and each pass's cost under a key like "triton forward"."""

TRAITS = (
    *("head_dim", "seqlen_q", "keys_per_query", "flops", "mask", "sequences", "heads", "lengths"),
    *("is_training", "deterministic", "softcap", "alibi", "sinks"),
)
PASSES = ("forward", "backward")
BACKENDS = tuple(name for name in registry.BUILT_IN if name not in ("sdpa_torch", "unfused"))
"""The two that are left out are fallbacks, whose long runs would take a sweep's time."""

_FIRST_EVERYDAY_KIND = 180
"""From this kind on, two in three have a usual head size and no extra, as most calls do."""
_FLOPS = 2**33, 2**42
"""The range of FLOPs to draw. Smaller calls are routed by host time; larger ones behave alike."""
_MOST_ELEMENTS = 100_000_000


class Kind(NamedTuple):
    """The options that kernels are compiled for. All sizes of one kind share their kernels."""

    number: int
    model: str
    head_dim: int
    group: int
    mask: str
    sequences: str
    extra: str
    train: bool


class Drawn(NamedTuple):
    """One call of a sweep."""

    kind: Kind
    workload: Workload

    def row(self) -> Row:
        """Return what is recorded of the call, apart from its costs."""
        traits = traits_of(params_of(*self))
        names = {"kind": self.kind.number, "model": self.kind.model, "call": self.workload.name}
        return names | {trait: getattr(traits, trait) for trait in TRAITS}

    def __str__(self) -> str:
        number, model, dim, group, *options, train = self.kind
        words = *options, "training" if train else "inference", self.workload.name
        return f"kind {number} ({model} d={dim} group={group} {' '.join(filter(None, words))})"


class _Local(Workload):
    """A workload whose window reaches as far after each query as before it."""

    def arguments(self, device: torch.device) -> dict[str, Any]:
        return super().arguments(device) | {"window_size": (self.window, self.window)}


def drawn_kinds(numbers: range, models: Collection[str] = TURNS) -> Iterator[list[Drawn]]:
    """Yield each kind's calls that are large enough to fit, with these models taking turns."""
    turns = cycle(model for model in TURNS if model in models)
    for number, model in zip(numbers, turns, strict=False):
        kind, workloads = drawn(number, model)
        calls = (Drawn(kind, workload) for workload in workloads)
        yield [call for call in calls if call.row()["flops"] >= _FLOPS[0]]


def drawn(number: int, name: str = ANY) -> tuple[Kind, list[Workload]]:
    """Draw a model's kind `number` and its workloads, smallest first, alike on any machine."""
    rng, model = random.Random(number), MODELS[name]

    def one_of(weights: Mapping[Any, int]) -> Any:
        return rng.choices(list(weights), list(weights.values()))[0]

    dim, group = one_of(model.head_dims), rng.choice(model.groups)
    mask, sequences, extra = map(one_of, (model.masks, model.sequences, model.extras))
    if name == ANY and number >= _FIRST_EVERYDAY_KIND and number % 3:
        dim, extra = rng.choice((64, 128)), ""
    train = rng.random() < model.training_share
    kind = Kind(number, name, dim, group, mask, sequences, extra, train)
    workloads: list[Workload] = []
    while len(workloads) < model.sizes:
        workloads += _sized(kind, model, rng)
    return kind, sorted(workloads, key=Workload.flops)


def _sized(kind: Kind, model: Model, rng: random.Random) -> Iterator[Workload]:
    """Draw sizes and yield one workload, or none if they do not make a call of a useful size."""

    def between(low: int, high: int, is_round: bool = False) -> int:
        size = 2 ** rng.uniform(math.log2(low), math.log2(high))
        return max(round(size / 128), 1) * 128 if is_round else round(size)

    heads, is_round = rng.choice(model.heads), rng.random() < model.round_share
    rows = keys = between(*model.queries, is_round)
    if kind.sequences == "other_keys":
        if model.cached_keys is None or (kind.mask == "none" and kind.train):
            keys = between(*model.cross_keys, is_round)
        else:
            keys += between(*model.cached_keys, is_round)
    batch = round(between(*_FLOPS) / (4 * heads * rows * keys * kind.head_dim))
    if not 0 < batch * heads * max(rows, keys // kind.group) * kind.head_dim <= _MOST_ELEMENTS:
        return
    fields: dict[str, Any] = {"batch": batch, "seqlen": rows, "seqlen_kv": keys}
    lengths = rows, *(between(rows // 8, rows) for _ in range(batch - 1))
    if kind.sequences == "padded":
        fields["lengths"] = lengths
    elif kind.sequences == "packed":
        fields = {"packed": lengths}
    if kind.mask in ("window", "local"):
        fields["window"] = between(model.windows[0], min(model.windows[1], keys // 2)) - 1
    yield (_Local if kind.mask == "local" else Workload)(
        name=f"b={batch} sq={rows} skv={keys} h={heads} window={fields.get('window', '')}",
        heads=heads,
        kv_heads=heads // kind.group,
        head_dim=kind.head_dim,
        head_dim_v=128 if kind.head_dim == 192 else None,
        train=kind.train,
        causal=kind.mask in ("causal", "window"),
        softcap=30.0 if kind.extra == "softcap" else None,
        alibi=kind.extra == "alibi",
        sinks=kind.extra == "sinks",
        **fields,
    )


def params_of(kind: Kind, workload: Workload) -> AttentionParams:
    """Return a workload's parameters as far as routing sees them, without making the tensors."""
    rows, keys = (max(workload.packed),) * 2 if workload.packed else workload.rows
    window = workload.window
    return AttentionParams(
        qkv_format="thd" if workload.packed else "bshd",
        batch_size=len(workload.packed) or workload.batch,
        num_heads=workload.heads,
        num_gqa_groups=workload.heads // kind.group,
        max_seqlen_q=rows,
        max_seqlen_kv=keys,
        head_dim_qk=kind.head_dim,
        head_dim_v=workload.head_dim_v or kind.head_dim,
        attn_mask_type="causal_bottom_right" if workload.causal else "no_mask",
        window_size=None if window is None else (window, -1 if workload.causal else window),
        has_seqlens=bool(workload.packed or workload.lengths),
        alibi_slopes_shape=(workload.heads,) if workload.alibi else None,
        softcap=workload.softcap,
        softmax_type="learnable" if workload.sinks else "vanilla",
        is_training=kind.train,
        deterministic=kind.extra == "deterministic",
    )


def entrants(params: AttentionParams, platform: Platform) -> list[str]:
    """Return the backends to compare on a call, or none if routing has no choice to make."""
    names = candidates(params, platform, current_settings())
    return [name for name in names if name in BACKENDS] if len(names) > 1 else []
