"""Telling whether something has stepped into a module's call, or into its backward pass."""

import sys
from weakref import WeakSet

import torch
from torch import nn
from torch.nn.modules import module as modules

from attn_dispatch.core.torch_compat.autograd import in_backward

_touched: WeakSet[nn.Module] = WeakSet()
"""These were touched in their latest forward pass."""
_SUMS_GRADIENTS_OF_RESULTS = torch.__version__ < "2.13.0.dev"


def is_untouched(module: nn.Module, kind: type[nn.Module]) -> bool:
    """Tell whether calling a module only runs this class's `forward`, so that it may be fused.

    A checkpoint's recompute must save what its forward pass did, so it gets the same answer even
    if a hook has been removed since.
    """
    if type(module) is not kind:
        return False
    is_touched = _has_hooks(module) or "forward" in vars(module)
    if not is_touched and not _touched:
        return True
    if not in_backward():
        (_touched.add if is_touched else _touched.discard)(module)
    return module not in _touched


def _has_hooks(module: nn.Module) -> bool:
    return bool(
        module._forward_pre_hooks
        or module._forward_hooks
        or module._backward_pre_hooks
        or module._backward_hooks
        or module._compiled_call_impl
        or modules._global_forward_pre_hooks
        or modules._global_forward_hooks
        or modules._global_backward_pre_hooks
        or modules._global_backward_hooks
    )


def may_mix_up_results() -> bool:
    """Tell whether a node of autograd that has parameters may not have several results.

    Before torch 2.13, zero-bubble pipeline schedules sum the gradients of such a node's results.
    """
    return _SUMS_GRADIENTS_OF_RESULTS and "torch.distributed.pipelining" in sys.modules
