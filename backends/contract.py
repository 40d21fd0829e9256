"""What a backend is: two stateless functions, with no autograd and no communication.

Both get a `Call` that the backend's entry in the capability matrix allows, with at least one query
and one key, on the current device. Neither reads `call.sinks`: `attn_dispatch.ops` applies them.
"""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from attn_dispatch.core.call import Call
from attn_dispatch.core.params import AttentionParams


class Forward(NamedTuple):
    out: Tensor
    """[batch, rows, heads, d_v]. 0 in rows that are padded or see no key."""
    lse: Tensor
    """Contiguous [batch, heads, rows], natural log. -inf in those same rows."""
    rng_state: Tensor | None = None
    """Whatever this backend needs to repeat its dropout."""
    max_logit: Tensor | None = None


class Gradients(NamedTuple):
    """Shaped like the inputs, and 0 in rows that are padded or take no part."""

    q: Tensor
    k: Tensor
    v: Tensor
    bias: Tensor | None = None
    deltas: Tensor | None = None
    """If `params.trains_sinks`: shaped like the LSE, each query's sum of weight * dweight.

    The sinks' gradient is made from it. out . dout is the same sum in theory, but with the output
    rounded to 16 bits it misses the accuracy rule on a few calls in a hundred.
    """


class Backend(NamedTuple):
    forward: Callable[[Call], Forward]
    backward: Callable[[Call, Forward, Tensor, Tensor | None], Gradients]
    """(call, saved, grad_out, grad_lse). `saved` may be another backend's, or cover more keys."""
    head_dims: Callable[[int, int], tuple[int, int]] = lambda dim_qk, dim_v: (dim_qk, dim_v)
    """The head sizes to which inputs are padded before either pass."""
    refusal: Callable[[AttentionParams], str | None] = lambda params: None
    """A library's own objection to a call that the matrix allows."""
