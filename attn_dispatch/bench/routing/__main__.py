"""The command `python -m attn_dispatch.bench.routing`: `sweep` on a GPU, then `fit` anywhere."""

import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import torch
import typer

from attn_dispatch.bench.routing import sweep as sweeps
from attn_dispatch.bench.routing import table
from attn_dispatch.bench.routing.calls import PASSES, Row, drawn_kinds
from attn_dispatch.bench.routing.estimates import estimated, untimed_calls
from attn_dispatch.bench.routing.search import MISSING, Costs, Fitted, fit, is_a_case
from attn_dispatch.selection.conditions import written
from attn_dispatch.selection.platform import Platform

app = typer.Typer(add_completion=False)

_FOLDS = 5


@app.command()
def sweep(
    file: Path,
    kinds: int = 240,
    seconds: Annotated[float | None, typer.Option(min=1, help="End within this time.")] = None,
    jobs: Annotated[int | None, typer.Option(min=1, help="Compile in so many processes.")] = None,
) -> None:
    """Time random calls on this GPU, and write a CSV file row by row."""
    if not torch.cuda.is_available():
        raise typer.BadParameter("this needs a CUDA GPU")
    sweeps.sweep(file, drawn_kinds(range(kinds)), torch.device("cuda"), seconds, jobs)
    rows = table.read(file)
    print(*table.summary(rows), *table.failures(rows), sep="\n")
    if not rows:
        raise typer.Exit(1)


@app.command("fit")
def print_routes(file: Path, gpu: str, kinds: int = 3000) -> None:
    """Print a file for configs/routing/, from a sweep and estimates for more kinds of call."""
    platform = Platform.named(gpu)
    timed, untimed = _timed_and_untimed(file, platform, kinds)
    rows = estimated(untimed, timed)
    print(f"# Written by `python -m attn_dispatch.bench.routing fit {file} {gpu}`.")
    print(f"when = {_inline({'device': 'cuda', 'sm': platform.sm})}")
    for which in reversed(PASSES):  # a forward route also places its backends for the backward pass
        for route in fit(rows, which):
            print("\n[[routes]]", *_lines(route, which), sep="\n")


@app.command()
def check(file: Path, gpu: str, kinds: int = 3000) -> None:
    """Route each timed call by a fit that saw nothing of its kind, and compare with the best."""
    timed, untimed = _timed_and_untimed(file, Platform.named(gpu), kinds)
    for which in PASSES:
        costs = Costs(timed, which)
        folds = sorted({row["kind"] % _FOLDS for row in costs.rows})
        regrets = torch.cat([_held_out(timed, untimed, which, x) for x in folds], 1)
        for missing, of_case in zip(MISSING, regrets, strict=True):
            if is_a_case(missing, costs.of_backend):
                print(
                    f"{which}, without {' and '.join(missing) or 'nothing'}: "
                    f"{of_case.mean().exp():.3f} times the best backend's cost, "
                    f"and 90% of calls within {of_case.quantile(0.9).exp():.2f}"
                )


def _timed_and_untimed(file: Path, platform: Platform, kinds: int) -> tuple[list[Row], list[Row]]:
    """Read a sweep, and draw more calls of the models that it has. It says little about others."""
    timed = table.read(file)
    if len({row["kind"] % _FOLDS for row in timed if "triton backward" in row}) < 2:
        raise typer.BadParameter(f"{file} has too few kinds of training call; sweep for longer")
    for line in table.failures(timed):
        print(f"{line}. Routes may still choose it there: fix it or limit it.", file=sys.stderr)
    return timed, untimed_calls(range(kinds), platform, {row["model"] for row in timed})


def _held_out(timed: Sequence[Row], untimed: Sequence[Row], which: str, fold: int) -> torch.Tensor:
    routes = fit(estimated(untimed, [row for row in timed if row["kind"] % _FOLDS != fold]), which)
    return Costs([row for row in timed if row["kind"] % _FOLDS == fold], which).regrets(routes)


def _lines(route: Fitted, which: str) -> list[str]:
    calls = "calls like it" if route.when else "most other calls"
    fields = {"when": written(route.when), "forward": [], which: route.order}
    fields["reason"] = f"of those that can serve it, the fastest {which} pass measured on {calls}"
    return [f"{key} = {_inline(value)}" for key, value in fields.items()]


def _inline(value: Any) -> str:
    if not isinstance(value, dict) or not value:
        return json.dumps(value)
    return f"{{ {', '.join(f'{key} = {_inline(x)}' for key, x in value.items())} }}"


if __name__ == "__main__":
    app()
