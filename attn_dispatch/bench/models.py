"""Time whole steps of transformers models by the wall clock, on our attention and a built-in one.

python -m attn_dispatch.bench.models [CASE ...] [--modes eager,blocks,whole] [--layers N]
"""

import gc
import traceback
from collections.abc import Sequence
from typing import Annotated

import torch
import typer

from attn_dispatch.bench.model_cases import CASES, GROUPS, MODES, Case
from attn_dispatch.bench.model_pairs import warmed_up
from attn_dispatch.bench.summary import Summary
from attn_dispatch.core.errors import check_choice
from attn_dispatch.integrations.transformers.structure import NAME
from attn_dispatch.selection.slow_start import warm_up
from attn_dispatch.testing.calls import latest_backends

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


@app.command()
def main(
    cases: Annotated[
        list[str] | None,
        typer.Argument(
            help=f"By default all. Groups: {', '.join(GROUPS)}. Cases: {', '.join(CASES)}."
        ),
    ] = None,
    modes: Annotated[
        str, typer.Option(help="A comma list. Only everyday cases have the compiled modes.")
    ] = ",".join(MODES),
    layers: Annotated[
        int | None, typer.Option(min=1, help="Cut each model to at most this many layers.")
    ] = None,
    repeats: Annotated[
        int | None, typer.Option(min=1, help="Timed steps: by default 21 if everyday, or else 7.")
    ] = None,
    warm_up_only: Annotated[
        bool, typer.Option("--warm-up-only", help="Fill the compile caches, and time nothing.")
    ] = False,
    slow_start: Annotated[
        bool,
        typer.Option("--slow-start", help="Call warm_up() first, so flash4 serves more calls."),
    ] = False,
) -> None:
    """Time whole steps of transformers models, on our attention and on a built-in one."""
    try:
        rows = _rows(cases or list(GROUPS), [mode.strip() for mode in modes.split(",")])
    except ValueError as error:
        raise typer.BadParameter(str(error)) from None
    if slow_start:
        warm_up()
    speeds: dict[str, list[tuple[float, str]]] = {group: [] for group in GROUPS}
    failed = []
    for name, mode in rows:
        case, label = CASES[name], f"{name}, {mode}"
        try:
            speed = _run(label, case, mode, layers, 0 if warm_up_only else repeats or case.repeats)
        except Exception as error:  # one row's failure must not cost the others their numbers
            traceback.print_exc()
            print(f"{label}: FAILED: {type(error).__name__}: {error}".splitlines()[0], flush=True)
            failed.append(label)
        else:
            if speed is not None:
                speeds[next(x for x in GROUPS if name in GROUPS[x])].append((speed, label))
        gc.collect()  # a model has cycles, and the next one needs its memory
    for group, of_group in speeds.items():
        if len(of_group) > 1:
            print(f"{group}: {Summary.of('the built-in attention', of_group, 'wall')}")
    if failed:
        print(f"Failed, and in no summary: {'; '.join(failed)}")
        raise typer.Exit(1)


def _rows(words: Sequence[str], modes: Sequence[str]) -> list[tuple[str, str]]:
    for word in words:
        check_choice("the case", word, (*GROUPS, *CASES))
    for mode in modes:
        check_choice("--modes", mode, MODES)
    names = dict.fromkeys(name for word in words for name in GROUPS.get(word, [word]))
    rows = [(name, mode) for name in names for mode in CASES[name].modes if mode in modes]
    if not rows:
        raise ValueError("these cases only run eagerly: add eager to --modes")
    return rows


def _run(label: str, case: Case, mode: str, layers: int | None, repeats: int) -> float | None:
    """Print one row, and return our speed over the peer. With no repeats, only warm up."""
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    pair = warmed_up(case, case.model.build(case.peer, device, layers), mode)
    if not repeats:
        print(f"{label}: warmed up; answers within {pair.gap:.1%}", flush=True)
        return None
    taken = pair.milliseconds(device, repeats)
    ours, theirs = taken[NAME], taken[case.peer]
    print(
        f"{label}: {ours:.1f} ms on {' + '.join(latest_backends())}, {case.peer} {theirs:.1f} ms: "
        f"{theirs / ours:.3f}x; answers within {pair.gap:.1%}",
        flush=True,
    )
    return theirs / ours


if __name__ == "__main__":
    app()
