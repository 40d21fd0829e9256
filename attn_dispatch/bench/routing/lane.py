"""One worker's part of a sweep: the calls that it has yet to rehearse, and those it can time.

A call is timed by the process that rehearsed it, because cuDNN keeps its plans only in memory.
"""

import sys
from collections import Counter, deque
from collections.abc import Callable, Iterator
from threading import Lock

from attn_dispatch.bench.routing import tasks
from attn_dispatch.bench.routing.calls import Drawn, Kind, Row
from attn_dispatch.bench.routing.worker import OutOfTimeError, TaskError, Worker, WorkerLostError

_MOST_LOSSES = 2
"""A backend that has cost this many processes at one head size is not tried there again."""


class Agenda:
    """The kinds that no lane has taken yet, and the failures that the lanes have found."""

    def __init__(self, kinds: Iterator[list[Drawn]]) -> None:
        self._kinds, self._lock = filter(None, kinds), Lock()
        self._failed: set[tuple[Kind, str]] = set()
        self._losses: Counter[tuple[str, int, bool]] = Counter()

    def next_kind(self) -> list[Drawn]:
        with self._lock:
            return next(self._kinds, [])

    def note_failure(self, call: Drawn, name: str, fault: object, is_loss: bool = False) -> None:
        report(f"{name} failed on {call}: {fault}")
        with self._lock:
            self._failed.add((call.kind, name))
            self._losses[name, call.kind.head_dim, call.kind.train] += is_loss

    def has_failed(self, kind: Kind, name: str) -> bool:
        losses = self._losses[name, kind.head_dim, kind.train]
        return (kind, name) in self._failed or losses >= _MOST_LOSSES


class Lane:
    def __init__(self, worker: Worker, agenda: Agenda) -> None:
        self.worker, self._agenda = worker, agenda
        self.ready: deque[tuple[Drawn, list[str]]] = deque()
        """The rehearsed calls, each with the backends that took it or failed on it."""
        self.is_done = False
        self._waiting: deque[Drawn] = deque()
        self._current: tuple[Drawn, list[str]] | None = None
        self._unrehearsed: deque[str] = deque()
        self._checked: set[tuple[Kind, str]] = set()

    def rehearse(self, may_go_on: Callable[[], bool], must_stop: Callable[[], bool]) -> None:
        """Work in steps of one backend on one call, so that the other lanes never wait long."""
        try:
            while not self.is_done and may_go_on():
                if self._current is None:
                    self._begin_a_call(must_stop)
                elif self._unrehearsed:
                    self._rehearse_a_backend(*self._current, must_stop)
                if self._current and not self._unrehearsed:
                    self.ready.append(self._current)
                    self._current = None
        except OutOfTimeError:
            self._start_over()

    def timed_rows(self, must_stop: Callable[[], bool]) -> Iterator[Row]:
        """Time the rehearsed calls. No other lane may be at work meanwhile."""
        while self.ready and not must_stop():
            call, names = self.ready.popleft()
            failed = [name for name in names if self._agenda.has_failed(call.kind, name)]
            sound = [name for name in names if name not in failed]
            try:
                trials = self.worker.run(must_stop, tasks.time_all, call, sound)
            except OutOfTimeError:
                self._start_over()
            except (TaskError, WorkerLostError) as error:
                report(f"leaving out {call}: {error}")
                if isinstance(error, WorkerLostError):
                    self._start_over()
            else:
                row = call.row()
                for trial in trials:
                    row[f"{trial.backend} forward"] = trial.forward_us
                    row[f"{trial.backend} backward"] = trial.backward_us
                    if trial.has_failed:
                        self._agenda.note_failure(call, trial.backend, trial.fault)
                        failed.append(trial.backend)
                yield row | {"failed": " ".join(failed)}

    def _begin_a_call(self, must_stop: Callable[[], bool]) -> None:
        if not self._waiting:
            self._waiting.extend(self._agenda.next_kind())
        if not self._waiting:
            self.is_done = True
            return
        call = self._waiting.popleft()
        try:
            names = self.worker.run(must_stop, tasks.backends_of, call)
        except TaskError as error:
            report(f"leaving out {call}: {error}")
        except WorkerLostError as error:  # No backend ran, so a new process would fare no better.
            report(f"giving up a worker at {call}: {error}")
            self.ready.clear()
            self.is_done = True
        else:
            self._current, self._unrehearsed = (call, names) if names else None, deque(names)

    def _rehearse_a_backend(
        self, call: Drawn, names: list[str], must_stop: Callable[[], bool]
    ) -> None:
        """Rehearse the next backend, and check its answers if it is new to this kind."""
        name = self._unrehearsed.popleft()
        if self._agenda.has_failed(call.kind, name):
            return
        checks = (call.kind, name) not in self._checked
        try:
            trial = self.worker.run(must_stop, tasks.rehearse, call, name, checks)
        except TaskError as error:  # Such as a lack of memory, which is no fault of the backend's.
            report(f"leaving out {call}: {error}")
            self._current = None
        except WorkerLostError as error:
            self._agenda.note_failure(call, name, error, is_loss=True)
            self._start_over()
        else:
            if trial.has_failed:
                self._agenda.note_failure(call, name, trial.fault)
            elif trial.fault:
                names.remove(name)
            else:
                self._checked.add((call.kind, name))

    def _start_over(self) -> None:
        """Have a new process rehearse the untimed calls again, mostly from the caches on disk."""
        untimed = [*self.ready, *filter(None, [self._current])]
        self._waiting.extendleft(call for call, _ in reversed(untimed))
        self.ready.clear()
        self._current, self.is_done = None, False


def report(line: str) -> None:
    print(f"{line}\n", end="", file=sys.stderr, flush=True)  # One write keeps threads' lines apart.
