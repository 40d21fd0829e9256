"""A process that runs a sweep's tasks, and is replaced if a kernel crashes it or hangs."""

import signal
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import get_context
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any, TypeVar

import torch

T = TypeVar("T")

_PATIENCE_SECONDS = 60.0
"""A task that takes longer has hung. None compiles for more than one backend."""
_START_SECONDS = 180.0
"""The first task of a process also imports torch and every backend's library."""
_POLL_SECONDS = 0.1


class TaskError(Exception):
    """The task raised, and the process can take another."""


class WorkerLostError(Exception):
    """The process has ended, and all that it had compiled or built in memory is gone."""


class OutOfTimeError(Exception):
    """The process was ended because its caller could wait no longer."""


class Worker:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._running: tuple[BaseProcess, Connection] | None = None

    def run(self, must_stop: Callable[[], bool], task: Callable[..., T], *arguments: Any) -> T:
        """Return `task(device, *arguments)` from the process, which is started if there is none."""
        patience = _PATIENCE_SECONDS if self._running else _START_SECONDS
        _, pipe = self._running = self._running or self._started()
        began = time.monotonic()
        try:
            pipe.send((task, arguments))
            while not pipe.poll(_POLL_SECONDS):
                if must_stop():
                    raise OutOfTimeError
                if time.monotonic() - began > patience:
                    raise WorkerLostError(f"no answer in {patience:.0f} s")
            answer: T | Exception = pipe.recv()
            if isinstance(answer, WorkerLostError):
                raise answer
        except (EOFError, OSError) as error:
            self.stop()
            raise WorkerLostError("its process died") from error
        except (OutOfTimeError, WorkerLostError):
            self.stop()
            raise
        if isinstance(answer, Exception):
            raise answer
        return answer

    def stop(self) -> None:
        """Kill the process, as one with a hung kernel would never leave by itself."""
        running, self._running = self._running, None
        if running:
            running[0].kill()
            running[0].join(_PATIENCE_SECONDS)

    def _started(self) -> tuple[BaseProcess, Connection]:
        spawn = get_context("spawn")
        ours, theirs = spawn.Pipe()
        process = spawn.Process(target=_serve, args=(theirs, self._device))
        process.start()
        theirs.close()  # Otherwise its death would not end the pipe.
        return process, ours


def _serve(pipe: Connection, device: torch.device) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The sweep ends its workers itself.
    torch.set_num_threads(1)
    with suppress(EOFError, ConnectionError):  # The sweep is gone.
        while True:
            task, arguments = pipe.recv()
            pipe.send(_answer(device, task, arguments))


def _answer(device: torch.device, task: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    try:
        answer = task(device, *arguments)
    except Exception as error:  # A library's own exception may not survive pickling.
        answer = TaskError(f"{type(error).__name__}: {error}")
    try:
        _release(device)
    except Exception as error:  # After an illegal access, every later CUDA call fails too.
        return WorkerLostError(f"{type(error).__name__}: {error}")
    return answer


def _release(device: torch.device) -> None:
    """Leave the GPU idle and its memory free, for the workers that share it."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
        torch.cuda.empty_cache()
