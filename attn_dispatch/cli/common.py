"""Options and output that the commands share."""

import json
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from pathlib import Path
from typing import Annotated, Any, NoReturn

import torch
import typer
from pydantic import ValidationError
from rich import box
from rich.console import Console
from rich.markup import escape
from rich.progress import MofNCompleteColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn
from rich.table import Table

from attn_dispatch.core.memory import is_out_of_memory
from attn_dispatch.core.params import DTYPES, dtype_name
from attn_dispatch.selection.platform import Platform

FAILED, BAD_USAGE = 1, 2

PIPE_WIDTH = 140
_DTYPES = {dtype_name(dtype): dtype for dtype in DTYPES} | {
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "fp32": torch.float32,
    "fp64": torch.float64,
    "fp8": torch.float8_e4m3fn,
}


def call_option(text: str, *names: str) -> Any:
    return typer.Option(*names, help=text, rich_help_panel="The call")


Json = Annotated[bool, typer.Option("--json", help="Print JSON in place of tables.")]
Gpu = Annotated[
    str | None,
    typer.Option(help="Answer for a100, rtx4090, h100, b200 or smNN, with everything installed."),
]
Dtype = Annotated[str, call_option("bf16, fp16, fp32, ...")]
Batch = Annotated[int, call_option("Sequences.", "--batch", "-b")]
SeqlenKv = Annotated[int | None, call_option("Keys per sequence, if not as many as queries.")]
Heads = Annotated[int, call_option("Query heads.")]
KvHeads = Annotated[int | None, call_option("Key/value heads, if fewer.")]
HeadDim = Annotated[int, call_option("Head size of q and k.", "--head-dim", "-d")]
HeadDimV = Annotated[int | None, call_option("Head size of v, if it differs.")]
Softcap = Annotated[float | None, call_option("Cap on the scores.")]
Dropout = Annotated[float, call_option("Dropout probability.")]
Alibi = Annotated[bool, call_option("With ALiBi.", "--alibi")]
Sinks = Annotated[bool, call_option("With sinks.", "--sinks")]
Inference = Annotated[bool, call_option("No backward pass.", "--inference")]


@contextmanager
def usage_errors() -> Iterator[None]:
    """Turn the library's complaints about flags and variables into a message and exit code 2."""
    try:
        yield
    except ValidationError as error:
        flags = [f"--{e['loc'][0]}".replace("_", "-") + f": {e['msg']}" for e in error.errors()]
        fail("; ".join(flags), BAD_USAGE)
    except ValueError as error:
        fail(str(error), BAD_USAGE)


def with_brief_errors(command: Callable[..., None]) -> Callable[..., None]:
    """Report a lack of memory or an unusable file in one line, as neither is a bug to trace."""

    @wraps(command)
    def run(**options: Any) -> None:
        try:
            command(**options)
        except BrokenPipeError:
            raise  # typer ends quietly when a reader such as `head` has had enough
        except OSError as error:
            fail(str(error))
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            fail("out of memory")

    return run


def expand_home(path: Path | None) -> Path | None:
    """Expand a ~ that the shell left, as in `--flag=~/file`. Refuse an unknown user's home."""
    if path is None:
        return None
    expanded = Path(os.path.expanduser(path))
    if str(expanded).startswith("~") and len(path.parts) > 1 and not Path(path.parts[0]).is_dir():
        raise ValueError(f"{path}: there is no home folder {path.parts[0]}")
    return expanded


def fail(message: str, code: int = FAILED) -> NoReturn:
    typer.echo(f"Error: {message}", err=True)
    raise typer.Exit(code)


def parse_dtype(name: str) -> torch.dtype:
    if name.lower() not in _DTYPES:
        raise ValueError(f"--dtype is {name!r}; expected one of {', '.join(_DTYPES)}")
    return _DTYPES[name.lower()]


def platform_for(gpu: str | None) -> Platform:
    return Platform.current() if gpu is None else Platform.named(gpu)


def platform_record(platform: Platform) -> dict[str, Any]:
    return {
        "device": platform.device,
        "name": platform.name or platform.device,
        "sm": platform.sm or None,
        "libraries": dict(platform.libraries),
    }


def console() -> Console:
    return Console(markup=False, highlight=False, width=None if sys.stdout.isatty() else PIPE_WIDTH)


def progress() -> Progress:
    """Make a spinner on stderr, if that is a terminal. Lines printed meanwhile go above it."""
    errors = Console(stderr=True)
    return Progress(
        *(SpinnerColumn(), MofNCompleteColumn(), TextColumn("{task.description}")),
        TimeElapsedColumn(),
        console=errors,
        transient=True,
        redirect_stdout=sys.stdout.isatty(),
        disable=not errors.is_terminal,
    )


@contextmanager
def working_on(name: str, done: int, of: int) -> Iterator[Callable[[str], None]]:
    """Show progress on one item of several, and yield a function that names its current stage."""
    with progress() as shown:
        if shown.disable:
            typer.echo(f"{done + 1}/{of} {name}", err=True)
        task = shown.add_task(escape(name), total=of, completed=done)
        yield lambda stage: shown.update(task, description=escape(f"{name}: {stage}"))


def new_table(title: str, *columns: str) -> Table:
    table = Table(title=title, title_justify="left", title_style="bold", box=box.SIMPLE_HEAD)
    for column in columns:
        table.add_column(column, overflow="fold")
    return table


def print_json(value: Any) -> None:
    typer.echo(json.dumps(value, indent=2, default=str))
