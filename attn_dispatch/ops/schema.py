"""The ops' arguments. Exported graphs store them, so new ones go at the end, with a default."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from attn_dispatch.core.request import Request, Trained

REQUEST_TYPES = {
    "q": "Tensor",
    "k": "Tensor",
    "v": "Tensor",
    "bias": "Tensor?",
    "sinks": "Tensor?",
    "alibi_slopes": "Tensor?",
    "attention_mask": "Tensor?",
    "seqlens_q": "Tensor?",
    "seqlens_kv": "Tensor?",
    "cu_seqlens_q": "Tensor?",
    "cu_seqlens_kv": "Tensor?",
    "cu_seqlens_q_padded": "Tensor?",
    "cu_seqlens_kv_padded": "Tensor?",
    "page_table": "Tensor?",
    "q_descale": "Tensor?",
    "k_descale": "Tensor?",
    "v_descale": "Tensor?",
    "max_seqlen_q": "SymInt?",
    "max_seqlen_kv": "SymInt?",
    "qkv_format": "str",
    "attn_mask_type": "str",
    "window_size": "SymInt[]?",
    "bottom_right_diagonal": "bool?",
    "softcap": "float?",
    "softmax_scale": "float?",
    "dropout_p": "float",
    "deterministic": "bool?",
    "return_lse": "bool",
    "return_max_logit": "bool",
    "backend": "str?",
}
_CONTEXT_TYPES = {
    "query_mask": "Tensor?",
    "seed": "Tensor?",
    "trained": "bool[]",
    "scope": "str?",
    "caller": "SymInt?",
}
_ARGUMENTS = ", ".join(f"{kind} {name}" for name, kind in (REQUEST_TYPES | _CONTEXT_TYPES).items())

RNG_WORDS = 3
"""A dropout state: two words for a backend that takes no seed, then the backend's number."""
FORWARD = f"({_ARGUMENTS}) -> (Tensor, Tensor, Tensor, Tensor)"
"""Gives out, lse, max_logit and rng_state. What the call lacks is an empty tensor."""
BACKWARD = (
    f"(Tensor grad_out, Tensor? grad_lse, Tensor out, Tensor lse, Tensor rng_state, {_ARGUMENTS})"
    " -> (Tensor, Tensor, Tensor, Tensor, Tensor)"
)
"""Gives the gradients of q, k, v, bias and sinks."""


class Context(NamedTuple):
    """What an op takes after the request."""

    query_mask: Tensor | None
    """The first of a pair of masks. The second is `attention_mask`."""
    seed: Tensor | None
    trained: Sequence[bool]
    """The fields of `Trained`."""
    scope: str | None
    """The names of `use_backend`, as traced. None leaves them to be read when the op runs."""
    caller: int | None
    """The token of a module's `ScopeMemory`."""


def unpack(arguments: Sequence[Any]) -> tuple[Request, Context]:
    count = len(REQUEST_TYPES)
    request, context = Request(*arguments[:count]), Context(*arguments[count:])
    if context.query_mask is not None:
        pair: Any = context.query_mask, request.attention_mask
        request = request._replace(attention_mask=pair)
    return request, context


def formats(request: Request) -> tuple[str, str, str]:
    """Of q, k and v."""
    kv_format = request.qkv_format if request.page_table is None else "bshd"
    return request.qkv_format, kv_format, kv_format


def trained_extras(request: Request, context: Context) -> tuple[Tensor | None, Tensor | None]:
    """The bias and the sinks, each if it gets a gradient."""
    trained = Trained(*context.trained)
    return request.bias if trained.bias else None, request.sinks if trained.sinks else None
