"""Telling whether something has stepped in between a module and those who call it."""

from torch import nn


def is_untouched(module: object, kind: type[nn.Module]) -> bool:
    """Tell whether calling a module only runs this class's `forward`, so that it may be fused."""
    if type(module) is not kind:
        return False
    own = vars(module)
    return not (
        "forward" in own
        or own["_forward_pre_hooks"]
        or own["_forward_hooks"]
        or own["_backward_pre_hooks"]
        or own["_backward_hooks"]
    )
