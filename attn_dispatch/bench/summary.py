"""The summary of a benchmark run: the dispatcher's speed over the best peer, SDPA and Flex."""

from collections.abc import Collection, Sequence
from statistics import geometric_mean
from typing import NamedTuple

from attn_dispatch.bench.runner import DISPATCHER, FLEX, PEERS, SDPA, Result

Rows = Sequence[tuple[str, Sequence[Result]]]
"""Each workload's name and results."""

_RIVALS = {"the best peer": PEERS.keys(), "SDPA": (SDPA,), "the better Flex back end": FLEX.keys()}
_TIMES = {"device": "total_ms", "wall": "wall_ms"}


class Summary(NamedTuple):
    against: str
    workloads: int
    geometric_mean: float
    lowest: float
    lowest_on: str
    clock: str
    """The time that is compared: device or wall."""

    @classmethod
    def of(cls, against: str, speeds: Sequence[tuple[float, str]], clock: str) -> "Summary":
        """Summarize pairs of a speed and its row's name."""
        mean = geometric_mean(speed for speed, _ in speeds)
        return cls(against, len(speeds), mean, *min(speeds), clock)

    def __str__(self) -> str:
        by = " by wall time" if self.clock == "wall" else ""
        return (
            f"Speed over {self.against}{by} on {self.workloads} workloads: "
            f"{self.geometric_mean:.2f}x as a geometric mean, "
            f"and at least {self.lowest:.2f}x ({self.lowest_on})"
        )


def summaries(rows: Rows, clock: str = "device") -> list[Summary]:
    """Summarize against each rival, over the workloads that both ran, if there are several."""
    found = []
    for against, rivals in _RIVALS.items():
        times = [(x, _best(of, [DISPATCHER], clock), _best(of, rivals, clock)) for x, of in rows]
        speeds = [(theirs / ours, name) for name, ours, theirs in times if ours and theirs]
        if len(speeds) > 1:
            found.append(Summary.of(against, speeds, clock))
    return found


def _best(results: Sequence[Result], among: Collection[str], clock: str) -> float | None:
    times = (getattr(x, _TIMES[clock]) for x in results if x.contender in among)
    return min(filter(None, times), default=None)
