"""The report of `attn-dispatch run`, as a table and a few sentences."""

import io
import os
from collections.abc import Iterator, Sequence

from rich.console import Console
from rich.table import Table

from attn_dispatch.cli import common
from attn_dispatch.runner.report import Report

_NOISE = 0.01
"""A smaller change in a step's time is within the error of the prediction."""
_NOTABLE_SECONDS = 0.1
_NO_VERDICT = "Without the calls that were not compared, we cannot say what the program gains."
_NO_CALLS = """\
No attention call reached attn-dispatch in this process, so it changed nothing. The usual causes:
  - The model computes attention itself, as transformers does with attn_implementation="eager".
  - nn.MultiheadAttention calls SDPA only with need_weights=False.
  - In inference, torch.nn's transformer layers take a fused path of their own, unless the program
    calls torch.backends.mha.set_fastpath_enabled(False).
  - The work is done in other processes. Children of multiprocessing report for themselves, and a
    launcher goes first: torchrun --nproc-per-node 2 -m attn_dispatch run train.py"""


def as_text(report: Report, for_stderr: bool) -> str:
    width = os.get_terminal_size(2).columns if for_stderr and os.isatty(2) else 0
    text = io.StringIO()
    console = Console(file=text, width=width or common.PIPE_WIDTH, markup=False, highlight=False)
    console.print(f"\n{_title(report)}", soft_wrap=True)
    if report["calls"]:
        console.print(_calls(report["calls"]))
    if report["stayed_on_sdpa"]:
        console.print(_stays(report["stayed_on_sdpa"]))
    elif not (report["calls"] or report["has_failed"]):  # The advice would bury a traceback.
        console.print(_NO_CALLS, soft_wrap=True)
    if any("timed" in x or "not_compared" in x for x in report["calls"]):
        console.print(_times(report["calls"]))
        verdict = [_NO_VERDICT] if report["comparison"] is None else _verdict(report["comparison"])
        console.print("\n".join(verdict), soft_wrap=True)
    return "".join(line.rstrip() + "\n" for line in text.getvalue().splitlines())


def _title(report: Report) -> str:
    place = "" if report["rank"] is None else f", rank {report['rank']}"
    place += "" if report["child"] is None else f", child process {report['child']}"
    calls = sum(row["count"] for row in report["calls"])
    plural = "" if calls == 1 else "s"
    return f"attn-dispatch run{place}: {calls:,} call{plural} in {_time(report['seconds'])}"


def _calls(rows: Sequence[Report]) -> Table:
    table = common.new_table("", "#", "calls", "from", "shape", "route", "reason")
    for number, row in enumerate(rows, 1):
        route = row["backend"]
        if (backward := row["backward_backend"]) is not None:
            route += ", both passes" if backward == route else f" forward, {backward} backward"
        cells = f"{row['count']:,}", row["entry"], _shape(row), route, row["reason"]
        table.add_row(str(number), *cells)
    return table


def _shape(row: Report) -> str:
    ranges = {"b": row["batch"], "sq": row["seqlen_q"], "skv": row["seqlen_kv"]}
    words = [f"{name}={_either(least, most, '..')}" for name, (least, most) in ranges.items()]
    words.append(f"h={_either(row['heads'], row['kv_heads'], '/')}")
    words.append(f"d={_either(row['head_dim'], row['head_dim_v'], '/')}")
    return " ".join([*words, row["dtype"], row["device"], *row["options"]])


def _either(first: int, second: int, between: str) -> str:
    return str(first) if first == second else f"{first}{between}{second}"


def _stays(stays: Sequence[Report]) -> Table:
    table = common.new_table("Calls that stayed on PyTorch's SDPA", "calls", "first query", "why")
    for stay in stays:
        table.add_row(f"{stay['calls']:,}", stay["query"], stay["reason"])
    return table


def _times(rows: Sequence[Report]) -> Table:
    columns = "#", "kernels, ours", "kernels, SDPA", "saved by the clock", "notes"
    table = common.new_table("The time of all those calls", *columns)
    for number, row in enumerate(rows, 1):
        if "timed" in row:
            times = (_time(row[f"{name}_seconds"]) for name in ("ours", "sdpa", "saved"))
            table.add_row(str(number), *times, _bounds(row["balance"]))
        else:
            table.add_row(str(number), "-", "-", "-", f"not compared: {row['not_compared']}")
    return table


def _bounds(balances: Report) -> str:
    """Say for each pass what its layers mostly waited for."""
    return "; ".join(
        f"{name} bound by the {'GPU' if x['behind'] > 0.5 or x['idle_ms'] <= 0 else 'host'}"
        for name, x in balances.items()
        if x is not None
    )


def _verdict(comparison: Report) -> Iterator[str]:
    saved, step, whole = (comparison[x] for x in ("saved_seconds", "step_change", "run_change"))
    verb = "gains" if saved >= 0 else "loses"
    share = "" if whole is None else f", or {abs(whole):.1%} of the whole run"
    yield f"Against PyTorch's SDPA, this run {verb} about {_time(abs(saved))}{share}."
    if step is None:
        yield "It made too few calls to say how a step changes."
    elif abs(step) < _NOISE:
        yield f"Once it is warmed up, a step takes about the same time ({step:+.1%})."
    else:
        more = "more" if step > 0 else "less"
        yield f"Once it is warmed up, a step takes {abs(step):.1%} {more} time."
    if (first := comparison["first_calls_seconds"]) >= _NOTABLE_SECONDS:
        yield f"That leaves out {_time(first)} that first calls took to compile and plan."
    if comparison["has_cuda_graphs"]:
        yield "Calls in CUDA graphs count only when captured, so their replays are left out."


def _time(seconds: float) -> str:
    if abs(seconds) >= 100:
        return f"{seconds:,.0f} s"
    return f"{seconds:.3g} s" if abs(seconds) >= 0.9995 else f"{seconds * 1e3:.3g} ms"
