"""The `attn-dispatch run` command."""

import json
import os
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from attn_dispatch.cli import common
from attn_dispatch.cli.run_report import as_text
from attn_dispatch.runner.report import Report
from attn_dispatch.runner.session import Session
from attn_dispatch.selection.settings import current_settings

SETTINGS = {"allow_interspersed_args": False}
"""All that follows the program's name is the program's, even a flag of ours."""


def run(
    context: typer.Context,
    program: Annotated[str, typer.Argument(help="A Python script, or with -m a module.")],
    arguments: Annotated[list[str] | None, typer.Argument(help="The program's own.")] = None,
    is_module: Annotated[bool, typer.Option("-m", help="Run a module, as python -m does.")] = False,
    compare: Annotated[
        bool, typer.Option("--compare", help="At exit, time the calls on us and on SDPA.")
    ] = False,
    flash_attn: Annotated[
        bool, typer.Option(help="Serve `import flash_attn` if that package is missing.")
    ] = True,
    output: Annotated[
        Path | None, typer.Option(help="A file for the report, in place of stderr.")
    ] = None,
    as_json: common.Json = False,
) -> None:
    """Run an unmodified program on our attention, and report its calls when it exits."""
    with common.usage_errors():
        current_settings()
        if not is_module and not os.path.exists(program):
            raise ValueError(f"there is no file {program}; to run a module, pass -m")
        path = _writable(common.expand_home(output))
    session = Session(partial(_write, path, as_json), compare, flash_attn)
    context.obj.append(partial(session.run, program, arguments or [], is_module))


def _writable(path: Path | None) -> Path | None:
    """Return the absolute path. Raise now if the report of a long run would be lost."""
    if path is None:
        return None
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise ValueError(f"--output is {path}; expected a file that can be written")
    return path.absolute()


def _write(path: Path | None, as_json: bool, report: Report) -> None:
    text = json.dumps(report) + "\n" if as_json else as_text(report, for_stderr=path is None)
    if path is not None:
        parts = [f".{name}{report[name]}" for name in ("rank", "child") if report[name] is not None]
        try:
            path.with_stem(path.stem + "".join(parts)).write_text(text, "utf-8")
            return
        except OSError as error:
            text = f"Error: {error}\n{text}"
    streams: tuple[Any, ...] = sys.stdout, sys.stderr
    for stream in streams:
        with suppress(AttributeError, OSError, ValueError):  # The program may have closed it.
            stream.flush()
    # The program may have replaced sys.stderr. One write keeps the reports of several ranks apart.
    with suppress(OSError), open(2, "wb", closefd=False) as stderr:
        stderr.write(text.encode())
