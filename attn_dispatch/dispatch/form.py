"""Running a backend's passes on a call's tensors as the caller laid them out.

Views of q, k and v would each cost autograd a node. So plans take them in the caller's format, and
change that only within the passes, where a replay leaves the views out.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from attn_dispatch.backends.contract import NO_LSE, BackwardPass, Forward, ForwardPass, Gradients
from attn_dispatch.core.call import Call
from attn_dispatch.core.layout import from_rows, in_order_of, kv_format_of, to_rows
from attn_dispatch.core.mods.recorded import Mods
from attn_dispatch.core.params import AttentionParams
from attn_dispatch.core.recording import as_step
from attn_dispatch.core.request import draw_seed
from attn_dispatch.dispatch import sinks

Inputs = Sequence[Any]
"""These are `Call.tensors`, but with q, k and v in the format of a `Form`."""


class InputGradients(NamedTuple):
    """The gradients of the `DIFFERENTIABLE` arguments, and then the rest of `Gradients`."""

    q: Tensor
    k: Tensor
    v: Tensor
    bias: Tensor | None
    sinks: Tensor | None
    deltas: Tensor | None
    captured: tuple[Tensor | None, ...]


class Form(NamedTuple):
    """All that a `Call` has besides its tensors, and how the caller holds those."""

    params: AttentionParams
    scale: float
    qkv_format: str = "bshd"
    has_fixed_strides: bool = False
    """Whether the results must follow the order of q, k and v in memory, as the ops promise."""
    mods: Mods | None = None
    has_own_mask: bool = False
    """Whether the mask is made for each call, so that nothing is worth keeping of it."""

    def call_of(self, inputs: Inputs) -> Call:
        q, k, v, *rest = inputs
        k, v = to_rows(k, self._kv_format), to_rows(v, self._kv_format)
        if self.mods is not None:
            rest = [*inputs[3:CAPTURED], tuple(inputs[CAPTURED:]), self.mods]
        call = Call(self.params, self.scale, to_rows(q, self.qkv_format), k, v, *rest)
        if self.has_own_mask and call.hidden is not None:
            return call._replace(hidden=as_step(Tensor.detach, call.hidden))
        return call

    def seeded(self, inputs: Inputs) -> Inputs:
        """Return the inputs of an eager call, with a new seed if it has dropout."""
        if not self.params.attention_dropout:
            return inputs
        return with_seed(inputs, draw_seed(inputs[0].device))

    def forward(self, run: ForwardPass, inputs: Inputs) -> Forward:
        call = self.call_of(inputs)
        out, lse, rng_state, max_logit, *_ = run(call)
        out = self._as_given(out, call.q, self.qkv_format)
        return Forward(out, lse if self.params.needs_lse else NO_LSE, rng_state, max_logit)

    def backward(
        self,
        run: BackwardPass,
        inputs: Inputs,
        saved: Forward,
        grad_out: Tensor,
        grad_lse: Tensor | None,
    ) -> InputGradients:
        call, axes = self.call_of(inputs), self.qkv_format
        saved = saved._replace(out=to_rows(saved.out, axes), lse=saved.lse.contiguous())
        grads = Gradients(*run(call, saved, to_rows(grad_out, axes), grad_lse))
        return InputGradients(
            self._as_given(grads.q, call.q, axes),
            self._as_given(grads.k, call.k, self._kv_format),
            self._as_given(grads.v, call.v, self._kv_format),
            grads.bias,
            sinks.gradient(call, saved.lse, grads.deltas, grad_lse),
            grads.deltas,
            grads.captured or (None,) * len(call.captured),
        )

    @property
    def _kv_format(self) -> str:
        return kv_format_of(self.qkv_format, self.params.is_paged)

    def _as_given(self, result: Tensor, like: Tensor, axes: str) -> Tensor:
        return from_rows(in_order_of(result, like) if self.has_fixed_strides else result, axes)


def with_seed(inputs: Inputs, seed: Tensor | None) -> Inputs:
    return *inputs[:_SEED], seed, *inputs[_SEED + 1 :]


def position_of(field: str) -> int:
    """Return where `Inputs` hold this field of a `Call`."""
    return Call._fields.index(field) - Call._fields.index("q")


_SEED = position_of("seed")
CAPTURED = position_of("captured")
"""From here on, `Inputs` hold the tensors that the mods read."""
