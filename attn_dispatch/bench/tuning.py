"""The calls that `attn-dispatch tune` measures: those of workloads, or of a command."""

import os
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import torch

from attn_dispatch.bench.score_mods import table_of
from attn_dispatch.bench.workloads import Workload
from attn_dispatch.core.call import Call
from attn_dispatch.core.request import trained_in
from attn_dispatch.dispatch.describe import describe
from attn_dispatch.dispatch.tuning import samples
from attn_dispatch.functional import request_of
from attn_dispatch.selection.history import forget_shapes
from attn_dispatch.selection.platform import Platform
from attn_dispatch.selection.profile import condition_for
from attn_dispatch.selection.reporting import describe_traits
from attn_dispatch.selection.settings import current_settings
from attn_dispatch.selection.traits import traits_of
from attn_dispatch.testing.accuracy import DIFFERENTIABLE


class Subject(NamedTuple):
    name: str
    outline: Call
    platform: Platform


def subject_of(
    workload: Workload, device: torch.device, deterministic: bool | None = None
) -> Subject:
    forget_shapes()  # each workload stands for a program of its own
    arguments = workload.arguments(device)
    for name in arguments.keys() & DIFFERENTIABLE:
        arguments[name].requires_grad_(workload.train)
    if (table := table_of(arguments.get("score_mod"))) is not None:
        table.requires_grad_(workload.trains_table)
    request = request_of(**arguments, dropout_p=workload.dropout, deterministic=deterministic)
    call = describe(request, trained_in(request), current_settings())
    return Subject(workload.name, samples.outline(call), Platform.current(device))


def subjects_of_run(command: Sequence[str]) -> list[Subject]:
    """Return each kind of call that the command makes until it ends, or Ctrl-C ends it.

    Raises:
        OSError, CalledProcessError: It could not be started, or it failed.
        ValueError: It ran on another device, or with other libraries.
    """
    with tempfile.TemporaryDirectory() as folder:
        environment = {**os.environ, "ATTN_DISPATCH_RECORD": folder}
        # What it prints goes to stderr, apart from the results.
        with (
            subprocess.Popen(command, env=environment, stdout=2) as child,
            suppress(KeyboardInterrupt),
        ):
            if code := child.wait():
                raise subprocess.CalledProcessError(code, command)
        return list(_recorded_in(Path(folder)))


def _recorded_in(folder: Path) -> Iterator[Subject]:
    seen = set()  # each rank records its own
    for path in sorted(folder.glob("*.pt"), key=os.path.getmtime):
        call, theirs = samples.load(path)
        platform = Platform.current("cpu" if theirs.device == "cpu" else None)
        if differences := theirs.differences(platform):
            raise ValueError(f"run tune in the command's environment: {'; '.join(differences)}")
        params, traits = call.params, traits_of(call.params)
        if (kind := (platform, repr(condition_for(traits)))) not in seen:
            seen.add(kind)
            name = f"{describe_traits(traits)} sq={params.max_seqlen_q} skv={params.max_seqlen_kv}"
            yield Subject(name, call, platform)
