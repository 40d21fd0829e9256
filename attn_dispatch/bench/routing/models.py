"""The kinds of model whose calls a sweep draws, as ranges of sizes and weights of options."""

from collections.abc import Mapping
from typing import NamedTuple

Span = tuple[int, int]
"""The least and the most of a size, which is drawn evenly on a log scale."""

ANY = "any"
"""The model that has every option in every mix. A sweep that names no models holds only this."""


class Model(NamedTuple):
    """The values that one kind of model's calls take. A mapping gives each value's weight."""

    head_dims: Mapping[int, int]
    queries: Span
    masks: Mapping[str, int] = {"none": 1}
    """A "window" is causal, and a "local" mask reaches equally far to both sides."""
    sequences: Mapping[str, int] = {"dense": 1}
    extras: Mapping[str, int] = {"": 1}
    heads: tuple[int, ...] = (8, 16, 24, 32, 40, 64)
    groups: tuple[int, ...] = (1,)
    windows: Span = (32, 32768)
    cross_keys: Span = (32, 8192)
    """The length of another sequence that the queries attend to."""
    cached_keys: Span | None = None
    """The number of keys that come before the queries' own, if the model keeps a cache."""
    round_share: float = 0.25
    """The share of calls whose lengths are rounded to a multiple of 128."""
    training_share: float = 0.7
    sizes: int = 5
    """The number of calls that are drawn for each set of compiled kernels."""


MODELS = {
    ANY: Model(
        head_dims={32: 3, 40: 2, 64: 30, 80: 5, 96: 5, 128: 30, 160: 2, 192: 6, 256: 12},
        queries=(64, 32768),
        masks={"none": 3, "causal": 4, "window": 3},
        sequences={"dense": 10, "other_keys": 3, "padded": 3, "packed": 4},
        extras={"": 14, "softcap": 2, "alibi": 2, "sinks": 1, "deterministic": 2},
        groups=(1, 1, 1, 2, 4, 8),
        cached_keys=(128, 32768),
        round_share=0.5,
        training_share=0.8,
        sizes=4,
    ),
    "language": Model(
        head_dims={64: 4, 80: 1, 96: 1, 128: 7, 192: 1, 256: 3},
        queries=(512, 32768),
        masks={"causal": 3, "window": 2},
        sequences={"dense": 4, "packed": 2, "padded": 1},
        groups=(1, 4, 4, 8),
        windows=(64, 2048),
        round_share=0.7,
        training_share=0.9,
    ),
    "serving": Model(
        head_dims={64: 1, 128: 3, 256: 1},
        queries=(16, 1024),
        masks={"causal": 1},
        sequences={"other_keys": 1},
        groups=(4, 8),
        cached_keys=(512, 32768),
        training_share=0.0,
    ),
    "vision": Model(
        head_dims={64: 4, 72: 3, 80: 3, 96: 2, 128: 1},
        queries=(48, 8192),
        sequences={"dense": 4, "packed": 1},
        heads=(6, 12, 16, 24),
    ),
    "audio": Model(
        head_dims={64: 4, 80: 1, 96: 1, 128: 1},
        queries=(200, 6000),
        masks={"none": 1, "local": 1},
        sequences={"dense": 3, "padded": 2},
        heads=(6, 8, 12, 16, 20),
        windows=(64, 512),
        round_share=0.1,
    ),
    "diffusion": Model(
        head_dims={40: 1, 64: 3, 72: 2, 80: 1, 96: 1, 128: 4, 160: 1, 256: 1},
        queries=(256, 32768),
        heads=(5, 8, 10, 16, 24, 40),
        training_share=0.6,
    ),
    "cross": Model(
        head_dims={40: 1, 64: 4, 72: 2, 80: 1, 96: 1, 128: 3, 160: 1, 256: 1},
        queries=(512, 65536),
        sequences={"other_keys": 1},
        heads=(5, 8, 10, 16, 24, 40),
        cross_keys=(32, 1536),
    ),
}

TURNS = (
    *(ANY, "language", "vision", "cross", "diffusion", "audio", "language"),
    *(ANY, "serving", "vision", "cross", "diffusion", "language", ANY),
)
"""The models take turns in this order, so a sweep has the same mix wherever it stops.

The length shares no factor with the number of folds in `check`, so each fold has every model.
"""
