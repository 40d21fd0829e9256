"""What the drop-ins refuse under ATTN_DISPATCH_BATCH_INVARIANT, as `attention()` cannot see it."""

from attn_dispatch.core.torch_compat.dynamo import at_trace_time
from attn_dispatch.selection.settings import current_settings

ADDITIVE_MASK = (
    "a floating-point mask becomes a bias, and any padding in that would change the bits. "
    "Pass a boolean padding mask"
)


@at_trace_time
def is_batch_invariant() -> bool:
    return current_settings().batch_invariant


def refuse_if_batch_invariant(problem: str) -> None:
    if is_batch_invariant():
        raise NotImplementedError(f"ATTN_DISPATCH_BATCH_INVARIANT is on, but {problem}")
