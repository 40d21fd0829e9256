"""The report of a run, as the plain values that `--json` prints."""

import multiprocessing
import operator
import os
import time
from dataclasses import asdict
from typing import Any

from attn_dispatch.runner.compare import Comparison, Totals
from attn_dispatch.runner.tally import PASSES, Counts, Kind, Row, Shape, Tally

Report = dict[str, Any]
Comparisons = dict[Kind, Comparison | str]


def report_of(
    tally: Tally, comparisons: Comparisons, ended: float | None, has_failed: bool = False
) -> Report:
    """Describe the calls, with the most frequent first. `ended` is when the program's code did."""
    rows = [_row(kind, row, comparisons.get(kind)) for kind, row in list(tally.rows.items())]
    seconds = max(ended or time.perf_counter(), tally.latest) - tally.began
    rank, is_child = os.environ.get("RANK", ""), multiprocessing.parent_process() is not None
    return {
        "rank": int(rank) if rank.isdecimal() else None,
        "child": os.getpid() if is_child else None,
        "seconds": seconds,
        "has_failed": has_failed,
        "calls": sorted((x for x in rows if x["count"]), key=lambda x: -x["count"]),
        "stayed_on_sdpa": [asdict(stay) for stay in tally.stays.values()],
        "comparison": _prediction(tally, comparisons, seconds),
    }


def _row(kind: Kind, row: Row, comparison: Comparison | str | None) -> Report:
    groups = list(row.groups.values())
    record = {
        "count": sum(x.calls for x in groups),
        **kind._asdict(),
        "device": str(kind.device),
        **dict(zip(Shape._fields, zip(row.least, row.most, strict=True), strict=True)),
    }
    if not isinstance(comparison, Comparison):
        return record if comparison is None else record | {"not_compared": comparison}
    timed = [
        x.shape._asdict() | {"ours_ms": _by_pass(x.ours), "sdpa_ms": _by_pass(x.sdpa)}
        for x in comparison.timings
    ]
    return record | {
        "backward_passes": sum(x.backward_passes for x in groups),
        **_seconds(Totals.of([comparison.totals(x.counts()) for x in groups])),
        "timed": timed,
        "balance": _by_pass(comparison.balances),
    }


def _prediction(tally: Tally, comparisons: Comparisons, seconds: float) -> Report | None:
    compared = {
        group: comparison
        for kind, comparison in comparisons.items()
        if isinstance(comparison, Comparison)
        for group in list(tally.rows[kind].groups.values())
    }
    if not compared or tally.has_derivatives:
        return None
    whole = Totals.of([x.totals(group.counts()) for group, x in compared.items()])
    step_change = None
    if (start := tally.after_warm_up()) is not None:
        later = [
            x.totals(Counts(*map(operator.sub, group.counts(), start.counts.get(group, Counts()))))
            for group, x in compared.items()
        ]
        step_change = _change(tally.latest - start.seconds, Totals.of(later).saved)
    # A CPU computes within the call, and that part of a first call is counted already.
    first_seconds = sum(
        max(group.first_seconds - group.first_calls * x.timings[0].ours[0].device / 1e3, 0)
        for group, x in compared.items()
    )
    return {
        **_seconds(whole),
        "run_change": _change(seconds, whole.saved),
        "step_change": step_change,
        "first_calls_seconds": first_seconds,
        "has_cuda_graphs": tally.has_captures,
    }


def _change(seconds: float, saved: float) -> float | None:
    """Return the relative change from SDPA's time to ours, unless the times are inconsistent."""
    return -saved / (seconds + saved) if seconds + saved > 0 else None


def _seconds(totals: Totals) -> Report:
    return {f"{name}_seconds": seconds for name, seconds in totals._asdict().items()}


def _by_pass(values: tuple[Any, ...]) -> Report:
    return {name: x and x._asdict() for name, x in zip(PASSES, values, strict=False)}
