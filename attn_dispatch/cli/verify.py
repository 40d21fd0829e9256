"""`attn-dispatch verify`"""

import os
from collections import Counter
from typing import Annotated, Any

import torch
import typer

from attn_dispatch import __version__
from attn_dispatch.backends import registry
from attn_dispatch.cli import common
from attn_dispatch.selection import matrix
from attn_dispatch.selection.names import members, parse_names
from attn_dispatch.selection.platform import Platform
from attn_dispatch.selection.settings import current_settings
from attn_dispatch.testing.verification import Check, Verdict, checks_for, run_checks

_STATUSES = ("pass", "refused", "WRONG")
_MAX_DEFAULT_JOBS = 8
_GPU_BYTES_PER_JOB = 3 << 30


def verify(
    only: Annotated[
        str | None, typer.Option(help="A comma list of backends. By default all that are usable.")
    ] = None,
    quick: Annotated[
        bool, typer.Option("--quick", help="Try each value once, in place of each pair of values.")
    ] = False,
    seed: Annotated[int, typer.Option(min=0, help="Draws another set of cases.")] = 0,
    jobs: Annotated[
        int | None, typer.Option(min=1, help="Processes. By default up to 8, as memory allows.")
    ] = None,
    as_json: common.Json = False,
) -> None:
    """Check each backend's answers against an fp64 oracle, on this machine."""
    platform = Platform.current()
    with common.usage_errors():
        current_settings()
        asked = parse_names("--only", only or "")
    problems = {name: _problem(name, platform) for name in members(asked) or registry.names()}
    unusable = {name: problem for name, problem in problems.items() if problem}
    usable = [name for name in problems if name not in unusable]
    checks = [check for name in usable for check in checks_for(name, platform, seed, quick)]

    verdicts: list[Verdict] = []
    if not as_json:
        typer.echo(f"attn-dispatch {__version__} on {platform}: {len(checks)} cases")
    with common.progress() as progress:
        task = progress.add_task("a kernel's first use compiles it", total=len(checks))
        for verdict in run_checks(checks, jobs or _default_jobs(platform)):
            backend, case, _ = checks[len(verdicts)]
            verdicts.append(verdict)
            progress.advance(task)
            line = f"{len(verdicts):>4}/{len(checks)} {verdict.status:<8}{backend:<15}{case}"
            if not as_json:
                print(line, *filter(None, [verdict.note]), sep="\n" + " " * 17, flush=True)
            elif progress.disable:
                typer.echo(line, err=True)

    results = list(zip(checks, verdicts, strict=True))
    if as_json:
        records = [_record(*result) for result in results]
        common.print_json(
            {"platform": common.platform_record(platform), "unusable": unusable, "cases": records}
        )
    else:
        _print_summary(results, unusable)
    nothing_to_check = any(set(members([name])) <= unusable.keys() for name in asked)
    if nothing_to_check or any(verdict.status == "WRONG" for verdict in verdicts):
        raise typer.Exit(common.FAILED)


def _problem(name: str, platform: Platform) -> str | None:
    absences = "; ".join(map(str, matrix.platform_objections(name, platform)))
    return absences or registry.import_error(name)


def _default_jobs(platform: Platform) -> int:
    jobs = min(os.cpu_count() or 1, _MAX_DEFAULT_JOBS)
    if platform.device == "cuda":
        jobs = min(jobs, torch.cuda.mem_get_info()[0] // _GPU_BYTES_PER_JOB)
    return max(jobs, 1)


def _setting(backends: list[str]) -> str:
    return f"ATTN_DISPATCH_DISABLE={','.join(backends)}"


def _record(check: Check, verdict: Verdict) -> dict[str, Any]:
    record = {"backend": check.backend, "case": check.case._asdict(), "status": verdict.status}
    if verdict.status == "WRONG":
        record |= {"script": check.script(), "avoid": _setting([check.backend])}
    return {**record, "note": verdict.note}


def _print_summary(results: list[tuple[Check, Verdict]], unusable: dict[str, str]) -> None:
    wrong = [(check, verdict) for check, verdict in results if verdict.status == "WRONG"]
    for check, verdict in wrong:
        typer.echo(f"\n# WRONG on {check.backend}: {verdict.note}")
        typer.echo(f"# To avoid it, set {_setting([check.backend])}. This script reproduces it:")
        typer.echo(check.script())

    counts: Counter[tuple[str, str]] = Counter(
        (check.backend, verdict.status) for check, verdict in results
    )
    table = common.new_table("", "backend", *_STATUSES, "")
    for name in dict.fromkeys(check.backend for check, _ in results):
        table.add_row(name, *(str(counts[name, status]) for status in _STATUSES))
    for name, problem in unusable.items():
        table.add_row(name, *"-" * len(_STATUSES), f"not checked: {problem}")
    common.console().print(table)
    if wrong:
        backends = list(dict.fromkeys(check.backend for check, _ in wrong))
        typer.echo(f"{len(wrong)} WRONG. To avoid them all, set {_setting(backends)}")
