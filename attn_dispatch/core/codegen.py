"""Writing a short function of straight-line Python, which costs the host less than any loop."""

from collections.abc import Callable
from functools import lru_cache
from types import CodeType, FunctionType
from typing import Any


class Source:
    """The body of a function of one argument, `values`.

    Its constants become default arguments. So functions that differ only in those, such as in
    their sizes, are compiled once, and nothing that a caller gave is ever part of the text.
    """

    def __init__(self, name: str) -> None:
        self.lines: list[str] = []
        self._name = name
        self._constants: list[Any] = []

    def constant(self, value: Any) -> str:
        """Return the name by which the function knows this value."""
        if value is None:
            return "None"
        self._constants.append(value)
        return f"c{len(self._constants) - 1}"

    def applied(self, function: Callable[..., Any], *constants: Any) -> str:
        return f"{self.constant(function)}({', '.join(map(self.constant, constants))})"

    def function(self) -> Callable[[Any], Any]:
        code = _compiled(self._name, len(self._constants), tuple(self.lines))
        return FunctionType(code, globals(), argdefs=tuple(self._constants))


@lru_cache(maxsize=1024)
def _compiled(name: str, constants: int, lines: tuple[str, ...]) -> CodeType:
    header = f"def {name}(values, {', '.join(f'c{at}' for at in range(constants))}):"
    module = compile("\n    ".join((header, *lines)), f"<attn_dispatch {name}>", "exec")
    return next(x for x in module.co_consts if isinstance(x, CodeType))
