"""The drop-ins' fallback to PyTorch's own SDPA, on a device that no fused backend runs on."""

from functools import cache

import torch
import torch.nn.functional as F

from attn_dispatch.backends import registry
from attn_dispatch.core.torch_compat.dynamo import at_trace_time
from attn_dispatch.selection import matrix
from attn_dispatch.selection.decision import Decision
from attn_dispatch.selection.platform import Platform
from attn_dispatch.selection.reporting import announce
from attn_dispatch.selection.scope import scoped_names
from attn_dispatch.selection.settings import current_settings

NATIVE = "sdpa"
"""The backend name in a decision to use PyTorch's own SDPA."""
pytorchs_sdpa = F.scaled_dot_product_attention
"""PyTorch's own SDPA, saved at import, as a program may later replace it with our drop-in."""


def takes_native_sdpa(device: torch.device) -> bool:
    """Tell whether the call goes to PyTorch's SDPA. If so, record that as the latest decision."""
    # A graph that is traced on the meta device may run on any other.
    if device.type in ("cuda", "meta") or scoped_names():
        return False
    return _decide(str(device))


@at_trace_time
def _decide(device: str) -> bool:
    decision = _decision_on(Platform.current(device))
    if decision is None or (settings := current_settings()).forced or settings.batch_invariant:
        return False
    announce(decision, None)
    return True


@cache
def _decision_on(platform: Platform) -> Decision | None:
    fused = (name for name in registry.names() if name != "unfused")
    rejected = {name: tuple(matrix.platform_objections(name, platform)) for name in fused}
    if not all(rejected.values()):
        return None
    return Decision(
        backend=NATIVE,
        backward_backend=NATIVE,
        available=(NATIVE, "unfused"),
        rejected=rejected,
        why="no fused backend runs on this device, so the drop-in calls PyTorch's own SDPA",
        forced_by=None,
        platform=platform,
    )
