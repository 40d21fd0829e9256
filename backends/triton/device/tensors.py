"""Making tensors in functions that both Triton's and Gluon's kernels call.

Gluon's tensors have a layout, so `tl.arange` and `tl.full` fail there. These take the version of
the language that is being compiled, and Gluon then infers the layout from a tensor's uses.
"""

from collections.abc import Callable
from typing import Any

import triton.language as tl


def _in_either_language(name: str) -> Callable[..., tl.tensor]:
    def builtin(*arguments: Any, _semantic: Any = None) -> tl.tensor:
        if _semantic is None:  # Triton's interpreter calls it as it is.
            return getattr(tl, name)(*arguments)
        return getattr(_semantic.lang, name)(*arguments, _semantic=_semantic)

    setattr(builtin, tl.core.TRITON_BUILTIN, True)
    return builtin


arange, full = _in_either_language("arange"), _in_either_language("full")
