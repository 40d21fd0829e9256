"""Loading workloads by name, or from a TOML file with a table for each."""

import os
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from pydantic import ValidationError

from attn_dispatch import configs
from attn_dispatch.bench.workloads import Workload
from attn_dispatch.selection.conditions import describe_errors

_BY_NAME = "workloads.toml", "mod_workloads.toml", "serving_workloads.toml"


def shipped_workloads(file: str = "workloads.toml") -> dict[str, Workload]:
    return _parse((configs.ROOT / file).read_text("utf-8"))


def find_workloads(words: Sequence[str], device: torch.device) -> list[Workload]:
    """Load the workloads with these names or paths. Named ones are scaled down for a CPU."""
    shipped = {name: x for file in _BY_NAME for name, x in shipped_workloads(file).items()}
    found: list[Workload] = []
    for word in words:
        if word.lower().endswith(".toml"):
            found += _read(word)
        elif word in shipped:
            found.append(shipped[word].scaled_down() if device.type == "cpu" else shipped[word])
        else:
            names = ", ".join(shipped)
            raise ValueError(f"the workload is {word!r}; expected one of {names}, or a .toml file")
    return found


def _read(path: str) -> list[Workload]:
    try:
        return list(_parse(Path(os.path.expanduser(path)).read_text("utf-8-sig")).values())
    except (OSError, ValueError) as error:
        raise ValueError(f"{path}: {error}") from None


def _parse(text: str) -> dict[str, Workload]:
    tables, workloads = tomllib.loads(text), {}
    if not tables or not all(isinstance(table, dict) for table in tables.values()):
        raise ValueError("expected a [table] for each workload")
    for name, table in tables.items():
        try:
            workloads[name] = _as_workload(name, table)
        except ValueError as error:
            problem = describe_errors(error) if isinstance(error, ValidationError) else error
            raise ValueError(f"[{name}] {problem}") from None
    return workloads


def _as_workload(name: str, table: dict[str, Any]) -> Workload:
    if table.get("name", name) != name:
        raise ValueError(f"name is {table['name']!r}, but a workload is named by its [table]")
    workload = Workload.model_validate({**table, "name": name})
    for key, value in table.items():
        if value == []:
            raise ValueError(f"{key} is an empty list; expected at least one length")
    return workload.checked()
