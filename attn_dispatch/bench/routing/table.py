"""A sweep's CSV file, which has a row for each call and its costs in microseconds."""

import csv
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from attn_dispatch.bench.routing.calls import BACKENDS, PASSES, TRAITS, Row
from attn_dispatch.bench.routing.models import ANY
from attn_dispatch.selection.traits import Traits

_COSTS = tuple(f"{name} {which}" for which in PASSES for name in BACKENDS)
_COLUMNS = ("kind", "model", "call", *TRAITS, *_COSTS, "failed")
"""The last one names the backends that were wrong, raised, crashed or hung on such calls."""
_TYPES = {**Traits.__annotations__, "kind": int, "model": str, "call": str, "failed": str}


def start(path: Path) -> None:
    path.write_text(",".join(_COLUMNS) + "\n")


def append(path: Path, row: Row) -> None:
    """Add a row and close the file, so that the row outlasts a process that is killed."""
    with path.open("a", newline="") as file:
        csv.DictWriter(file, _COLUMNS, lineterminator="\n").writerow(row)


def read(path: Path) -> list[Row]:
    """Read the rows without their empty cells. A last line that was cut short is left out."""
    lines = path.read_text().splitlines(keepends=True)
    rows = list(csv.DictReader(lines))
    if rows and None in rows[-1].values():
        rows.pop()
    return [
        {"model": ANY} | {column: _parsed(column, text) for column, text in row.items() if text}
        for row in rows
    ]


def _parsed(column: str, text: str) -> Any:
    kind = _TYPES.get(column, float)
    return text == "True" if kind is bool else kind(text)


def summary(rows: Sequence[Row]) -> Iterator[str]:
    """Yield lines that show whether a sweep has left out a model or a backend."""
    yield f"{len(rows)} calls of {len({row['kind'] for row in rows})} kinds"
    models = Counter(row["model"] for row in rows)
    yield "by model: " + ", ".join(f"{name} {count}" for name, count in models.items())
    timed = {name: sum(f"{name} forward" in row for row in rows) for name in BACKENDS}
    yield "by backend: " + ", ".join(f"{name} {count}" for name, count in timed.items())


def failures(rows: Sequence[Row]) -> Iterator[str]:
    """Yield a line for each backend that failed on some calls."""
    for name in BACKENDS:
        if failed := [row for row in rows if name in row.get("failed", "").split()]:
            dims = ", ".join(map(str, sorted({row["head_dim"] for row in failed})))
            yield f"{name} failed on {len(failed)} calls, with heads of {dims}"
