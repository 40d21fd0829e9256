"""Other libraries' attention APIs, translated to `attention()`."""

from attn_dispatch.selection.scope import ScopeMemory

SCOPES = ScopeMemory(is_per_layer=False)
"""The integrations' record of `use_backend` for recomputes, as they pass no `context_fn`."""
