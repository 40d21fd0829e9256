"""Running a script or a module in this process, as the interpreter would.

`runpy` will not do: it takes `__main__` away again while the program's threads and exit handlers
may still pickle by it, and its frames show in tracebacks.
"""

import builtins
import importlib.util
import os
import pkgutil
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, SourceFileLoader, SourcelessFileLoader
from types import CodeType, ModuleType, TracebackType
from typing import Any

from attn_dispatch.runner.imports import advise_on


class NoProgramError(SystemExit):
    """There is nothing to run. The interpreter prints the message and exits with 1."""

    def __init__(self, problem: str) -> None:
        super().__init__(f"Error: {problem}")


def run_as_main(target: str, arguments: Sequence[str], is_module: bool) -> None:
    """Do as `python target ...` or `python -m target ...`. Let what it raises end the process."""
    sys.argv[:] = "-m" if is_module else target, *arguments
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main).update(__builtins__=builtins, __annotations__={}, __cached__=None)
    try:
        exec(_load_module(main, target) if is_module else _load_path(main, target), vars(main))
    except SystemExit:
        raise
    except BaseException as error:
        advise_on(error)
        traceback = _from_the_program_on(error.__traceback__)
        sys.excepthook(type(error), error.with_traceback(traceback), traceback)
        # The interpreter still chooses how to exit, which after Ctrl-C is by the signal.
        sys.excepthook = lambda *_error: None
        raise


def _load_module(main: ModuleType, name: str) -> CodeType:
    _put_first_on_path(os.getcwd())
    spec = _find(name)
    if spec.submodule_search_locations is not None:
        spec = _find(f"{name}.__main__")
    sys.argv[0] = spec.origin or name
    return _load_spec(main, spec)


def _find(name: str) -> ModuleSpec:
    if not name or name.startswith("."):
        raise NoProgramError(f"-m takes a module's full name, not {name!r}")
    try:
        spec = importlib.util.find_spec(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise  # A package on the way exists, but one of its own imports failed.
        spec = None
    if spec is None:
        raise NoProgramError(f"there is no module named {name}")
    return spec


def _load_path(main: ModuleType, target: str) -> CodeType:
    path = os.path.join(os.getcwd(), target)
    if (folder_or_zip := pkgutil.get_importer(path)) is not None:
        _put_first_on_path(path, even_if_safe=True)
        if (spec := folder_or_zip.find_spec("__main__")) is None:
            raise NoProgramError(f"there is no __main__.py in {target}")
        return _load_spec(main, spec)
    _put_first_on_path(os.path.dirname(os.path.realpath(path)))
    if path.endswith(".pyc"):
        return _load(main, SourcelessFileLoader("__main__", path), path)
    loader = SourceFileLoader("__main__", path)
    vars(main).update(__file__=path, __loader__=loader)
    return loader.source_to_code(loader.get_data(path), path)  # `get_code` would cache bytecode.


def _load_spec(main: ModuleType, spec: ModuleSpec) -> CodeType:
    vars(main).update(__spec__=spec, __package__=spec.parent, __cached__=spec.cached)
    return _load(main, spec.loader, spec.origin, spec.name)


def _load(main: ModuleType, loader: Any, file: str | None, name: str = "__main__") -> CodeType:
    vars(main).update(__file__=file, __loader__=loader)
    if (code := loader.get_code(name)) is None:
        raise NoProgramError(f"{name} has no Python code to run")
    return code


def _put_first_on_path(folder: str, even_if_safe: bool = False) -> None:
    """Replace the entry that the interpreter made for our own command. Under -P it made none."""
    if not sys.flags.safe_path:
        sys.path[0] = folder
    elif even_if_safe:
        sys.path.insert(0, folder)


def _from_the_program_on(traceback: TracebackType | None) -> TracebackType | None:
    while traceback is not None and _is_loading(traceback.tb_frame.f_code.co_filename):
        traceback = traceback.tb_next
    return traceback


def _is_loading(file: str) -> bool:
    return file == __file__ or file.startswith("<frozen importlib")
