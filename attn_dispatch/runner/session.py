"""Putting the drop-ins in place in a process and in its children, and reporting at its exit."""

import atexit
import os
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from multiprocessing import set_forkserver_preload, spawn, util
from typing import Any

from attn_dispatch.core.plan_cache import forget_plans
from attn_dispatch.core.profiling import derivative_watchers
from attn_dispatch.dispatch.plan import make_plans_as
from attn_dispatch.runner import imports
from attn_dispatch.runner.compare import compare
from attn_dispatch.runner.plans import CountingPlan, TimedPlan, count_derivative
from attn_dispatch.runner.program import NoProgramError, run_as_main
from attn_dispatch.runner.report import Comparisons, Report, report_of
from attn_dispatch.runner.sdpa import replace_sdpa
from attn_dispatch.runner.tally import tally


class Session:
    """One process's part in a run. `write` gets its report, and must be picklable."""

    def __init__(
        self, write: Callable[[Report], None], compares: bool, serves_flash_attn: bool
    ) -> None:
        self._write, self._compares, self._serves_flash_attn = write, compares, serves_flash_attn
        self._comparisons: Comparisons = {}
        self._ended: float | None = None
        self._pid, self._is_child, self._has_failed = os.getpid(), False, False

    def run(self, program: str, arguments: Sequence[str], is_module: bool) -> None:
        """Run the program as `__main__`. Before its first line, nothing starts CUDA or a thread."""
        self._install()
        atexit.register(self._finish)  # before the program's handlers, and so run after them
        try:
            run_as_main(program, arguments, is_module)
        except NoProgramError:
            atexit.unregister(self._finish)
            raise
        except BaseException as error:
            self._has_failed = not isinstance(error, SystemExit) or error.code not in (None, 0)
            raise
        finally:
            self._measure()  # now, as exit handlers may not start the threads that compile kernels

    def _measure(self) -> None:
        """Time the kinds of call that have not been timed. Ctrl-C gives up the rest."""
        if not self._compares or os.getpid() != self._pid:
            return
        self._ended = self._ended or time.perf_counter()
        rows = {kind: x for kind, x in list(tally.rows.items()) if kind not in self._comparisons}
        self._comparisons |= dict.fromkeys(rows, "the timing was interrupted")
        make_plans_as(TimedPlan)
        with suppress(KeyboardInterrupt):
            for kind, row in rows.items():
                self._comparisons[kind] = compare(kind, row)
        make_plans_as(CountingPlan)

    def __reduce__(self) -> tuple[Any, ...]:
        return _start_in_spawned_child, (self._write, self._compares, self._serves_flash_attn)

    def _install(self) -> None:
        tally.clear()
        tally.keeps_samples = self._compares
        make_plans_as(CountingPlan)
        derivative_watchers.add(count_derivative)
        replace_sdpa()
        imports.register_with_transformers()
        if self._serves_flash_attn:
            imports.stand_in_for_flash_attn()
        util.register_after_fork(self, Session._become_child)
        # A spawned child unpickles this data before it imports the program's main module.
        describe_parent = spawn.get_preparation_data
        spawn.get_preparation_data = lambda name: describe_parent(name) | {"attn_dispatch": self}
        set_forkserver_preload([])  # The server would import it without the drop-ins.

    def _become_child(self) -> None:
        tally.clear()
        forget_plans()
        self._comparisons, self._ended, self._pid, self._is_child = {}, None, os.getpid(), True
        util.Finalize(None, self._finish, exitpriority=0)  # A forked child skips `atexit`.

    def _finish(self) -> None:
        if os.getpid() != self._pid or (self._is_child and not (tally.calls or tally.stays)):
            return
        self._measure()
        self._write(report_of(tally, self._comparisons, self._ended, self._has_failed))


def _start_in_spawned_child(*options: Any) -> None:
    session = Session(*options)
    session._install()
    session._become_child()
