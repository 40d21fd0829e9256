"""The `attn-dispatch` command."""

import io
import sys
from collections.abc import Callable
from typing import Annotated

import typer

from attn_dispatch import __version__
from attn_dispatch.cli.bench import bench
from attn_dispatch.cli.common import with_brief_errors
from attn_dispatch.cli.explain import explain
from attn_dispatch.cli.report import report
from attn_dispatch.cli.run import SETTINGS, run
from attn_dispatch.cli.tune import tune
from attn_dispatch.cli.verify import verify

app = typer.Typer(
    help="See which attention kernel serves a call, why, whether it is right and how fast it is.",
    epilog="Exit codes: 0 success, 1 no backend or a wrong answer, 2 bad usage or settings. "
    "`run` exits as its program does.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command(context_settings=SETTINGS)(with_brief_errors(run))
for _command in (report, explain, verify, bench, tune):
    app.command()(with_brief_errors(_command))


def _print_version(asked: bool) -> None:
    if asked:
        typer.echo(__version__)
        raise typer.Exit


@app.callback()
def _options(
    context: typer.Context,
    _version: Annotated[
        bool, typer.Option("--version", help="Print the version.", callback=_print_version)
    ] = False,
) -> None:
    """Declare the options that come before a command."""
    if context.invoked_subcommand != "run" and isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a user's route may give its reason in any script


def main() -> None:
    programs: list[Callable[[], None]] = []
    excepthook = sys.excepthook
    try:
        app(prog_name="attn-dispatch", obj=programs)
    except SystemExit:
        if not programs:
            raise
    # `run` leaves its program for here, where typer cannot take over its errors and Ctrl-C.
    sys.excepthook = excepthook
    programs[0]()
