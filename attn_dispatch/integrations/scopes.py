"""Where a recompute finds its `use_backend`: code for other libraries passes no `context_fn`."""

from attn_dispatch.selection.scope import ScopeMemory

SCOPES = ScopeMemory()
