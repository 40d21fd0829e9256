"""What a backend is: two stateless passes without communication, and perhaps a `prepare`.

Both get a `Call` that the backend's entry in the capability matrix allows, with at least one query
and one key, on the current device. Neither needs to read `call.sinks`: they are applied for it.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from attn_dispatch.core.call import Call
from attn_dispatch.core.params import AttentionParams


class Forward(NamedTuple):
    out: Tensor
    """The output is [batch, rows, heads, d_v], and 0 in rows that are padded or see no key."""
    lse: Tensor
    """The LSE is a natural log, contiguous [batch, heads, rows], and -inf in those same rows."""
    rng_state: Tensor | None = None
    """The state that repeats a dropout not made from `call.seed`. A built-in one is int64 [2]."""
    max_logit: Tensor | None = None
    has_sinks: bool = False
    """Whether the kernel applied `call.sinks` itself. A row without keys may still have -inf."""
    has_more_keys: bool = False
    """It tells `backward` that the output and the LSE cover more keys than the call has."""


class Gradients(NamedTuple):
    """The gradients are shaped like the inputs, and 0 in rows that are padded or take no part.

    After `Forward.has_more_keys` they go into a sum, so k's and v's may be left in fp32.
    """

    q: Tensor
    k: Tensor
    v: Tensor
    bias: Tensor | None = None
    """The bias's gradient is needed if `params.core_attention_bias_requires_grad`.

    A backend is never asked for that of a bias which is constant along the keys.
    """
    deltas: Tensor | None = None
    """Each query's sum of weight * dweight, shaped like the LSE. It is for `params.trains_sinks`.

    The sinks' gradient is made from it. out . dout is the same sum in theory, but with the output
    rounded to 16 bits it misses the accuracy rule on some calls with few heads. Without dropout a
    backend may leave it out, and it is summed for it.
    """
    captured: tuple[Tensor | None, ...] = ()
    """Under `params.score_mod_requires_grad`, each of `call.captured` has an entry here.

    It is a contiguous gradient if `call.mods.trained` says so, and else None.
    """


# out . dout errs about as much as textbook attention does, for each head by chance more or less.
# So the largest error now and again breaks the accuracy rule over few heads, but not over many.
_MANY_HEADS = 16


def may_take_deltas_from_output(params: AttentionParams) -> bool:
    """Tell whether out . dout is accurate enough for `Gradients.deltas`."""
    return params.num_heads >= _MANY_HEADS and not params.attention_dropout


ForwardPass = Callable[[Call], Forward]
BackwardPass = Callable[[Call, Forward, Tensor, Tensor | None], Gradients]
"""It takes the call, the saved `Forward`, and the gradients of the output and of the LSE.

What was saved may be another backend's, or cover more keys than the call has.
"""

NO_LSE: Any = None
"""A prepared forward pass may return this in place of an LSE that nobody needs."""


class Passes(NamedTuple):
    """A backend's two passes, prepared for calls of one signature.

    Such calls have the same `params` and scale, and the same device is current. Their tensors have
    the same sizes, strides, dtypes and alignment to 16 bytes, and only other values and addresses.
    The other arguments of `backward` are alike in the same way, from its first use on.

    Unless `call.params.needs_lse`, `forward` may return None for the LSE, provided that it applies
    any sinks itself. Both passes outlive the call, so they must hold on to none of its tensors, and
    several threads may run them at once.
    """

    forward: ForwardPass
    backward: BackwardPass
    differentiable: Callable[[Call], Tensor] | None = None
    """It returns the output of an op that PyTorch can differentiate, which costs the host less.

    An eager training call uses it in place of both passes, if it asks for nothing but the output,
    this backend runs both passes on the call as it is, and no checkpoint or offloading watches the
    saved tensors.
    """
    is_replayable: bool = False
    """True lets a plan record each pass once, and from then on repeat only its ops and launches.

    The passes must go by nothing but the signature, and run kernels only through PyTorch's ops.
    Built-in backends launch other kernels through `core/recording.py`.
    """


class Backend(NamedTuple):
    forward: ForwardPass
    backward: BackwardPass
    head_dims: Callable[[int, int], tuple[int, int]] = lambda dim_qk, dim_v: (dim_qk, dim_v)
    """It returns the head sizes to which the inputs are padded before either pass."""
    refusal: Callable[[AttentionParams], str | None] = lambda params: None
    """It returns a library's own objection to a call that the matrix allows, or None.

    The answer is kept for all calls with the same traits, so it must not turn on an exact length.
    """
    direct: Callable[[Call], object] = lambda call: None
    """It is accepted for packages that still pass it, and never called. Use `prepare`."""
    clamps_lengths: bool = False
    """True says that the kernels stay in bounds whatever `used_*` holds, so those need no clamp."""
    prepare: Callable[[Call], Passes | None] = lambda call: None
    """It does the host's work once for all calls of this one's signature, and launches nothing.

    It is called for the forward pass, and again for each layout of the backward pass's arguments,
    so the two passes can share no state. None leaves such calls to `forward` and `backward`.
    """
