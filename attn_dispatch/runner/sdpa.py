"""Replacing `F.scaled_dot_product_attention` for the whole process.

Unlike the mode of `intercept_sdpa()`, that reaches every thread and costs other functions nothing.
But it has to happen before the program imports the name.
"""

from traceback import walk_tb
from typing import Any

import torch
import torch.compiler.config
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import handle_torch_function, is_tensor_like

from attn_dispatch.backends import registry
from attn_dispatch.core.tensors import is_causal_bias, is_dtensor
from attn_dispatch.core.torch_compat import private
from attn_dispatch.core.torch_compat.dynamo import is_exporting
from attn_dispatch.dispatch.prepared import Prepared
from attn_dispatch.integrations.intercept import is_in_backend
from attn_dispatch.integrations.native import NATIVE, pytorchs_sdpa
from attn_dispatch.integrations.sdpa.function import (
    has_sharded_tokens,
    scaled_dot_product_attention,
)
from attn_dispatch.integrations.sdpa.subclasses import overrides
from attn_dispatch.runner.tally import tally
from attn_dispatch.selection.decision import NoBackendError
from attn_dispatch.selection.reporting import latest_decision
from attn_dispatch.selection.scope import scoped_names
from attn_dispatch.selection.settings import current_settings

_EXPORTED = "it was exported or traced, and the result should load without attn-dispatch"
_SHARDED = "its tokens are sharded, and PyTorch's context parallelism may have reordered them"
_has_plugins = False


def replace_sdpa() -> None:
    global _has_plugins
    _has_plugins = not set(registry.names()).issubset(registry.BUILT_IN)
    F.scaled_dot_product_attention = replacement
    # Dynamo does not look into nn.MultiheadAttention, so its graph would be cached as a plain one.
    torch.compiler.config.cache_key_tag += "attn-dispatch run"


def replacement(query: Any, *args: Any, **kwargs: Any) -> Tensor:
    if private.is_function_mode_open():  # It may define SDPA in its own way.
        return handle_torch_function(replacement, (), query, *args, **kwargs)
    is_compiling = torch.compiler.is_compiling()
    if is_exporting() or (not is_compiling and private.is_jit_tracing()):
        return _stay(_EXPORTED, query, *args, **kwargs)
    if type(query) is not Tensor and is_dtensor(query) and has_sharded_tokens(query):
        return _stay(_SHARDED, query, *args, **kwargs)
    if _has_plugins and is_in_backend():
        return pytorchs_sdpa(query, *args, **kwargs)
    try:
        out = scaled_dot_product_attention(query, *args, **kwargs)
    except (TypeError, ValueError, NotImplementedError) as error:
        if not torch.compiler.is_dynamo_compiling() and not _is_a_refusal(error):
            raise
        reason = "" if torch.compiler.is_dynamo_compiling() else str(error)
    else:
        if not (query.is_cuda or query.is_cpu or is_compiling):
            _note_if_native(query)
        return out
    return _stay(reason, query, *args, **kwargs)


def _is_a_refusal(error: Exception) -> bool:
    """Tell a call that only PyTorch takes from a kernel's failure, and from an override's error."""
    settings = current_settings()  # which raises again if a variable is malformed
    is_overridden = settings.forced or scoped_names() or settings.batch_invariant
    codes = {frame.f_code for frame, _ in walk_tb(error.__traceback__)}
    has_run = not codes.isdisjoint((Prepared.run.__code__, Prepared.forward.__code__))
    return not (has_run or is_overridden or isinstance(error, NoBackendError))


def _stay(reason: str, query: Any, *args: Any, **kwargs: Any) -> Tensor:
    """Leave a call to PyTorch. If it is malformed, the program gets the error that it knows."""
    # These know the function only by its public name, which is now ours.
    given = query, *args, *kwargs.values()
    if asked := [x for x in given if is_causal_bias(x) or overrides(x)]:
        return handle_torch_function(replacement, asked, query, *args, **kwargs)
    if others := [x for x in given if not isinstance(x, Tensor) and is_tensor_like(x)]:
        out = handle_torch_function(replacement, others, query, *args, **kwargs)
    else:
        out = pytorchs_sdpa(query, *args, **kwargs)
    if not torch.compiler.is_dynamo_compiling():
        tally.note_stay(reason, query)
    return out


def _note_if_native(query: Tensor) -> None:
    if (decision := latest_decision()) is not None and decision.backend == NATIVE:
        tally.note_stay(decision.why, query)


def _for_torchscript(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    return torch.ops.aten.scaled_dot_product_attention(
        query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
    )


vars(replacement)["__prepare_scriptable__"] = lambda: _for_torchscript
# A model that holds the function is then pickled as it would be without us.
replacement.__module__, replacement.__doc__ = F.__name__, pytorchs_sdpa.__doc__
replacement.__name__ = replacement.__qualname__ = pytorchs_sdpa.__name__
