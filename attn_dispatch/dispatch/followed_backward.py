"""The backward pass of an ordinary call, when autograd or a transform follows that pass too."""

from dataclasses import replace

from attn_dispatch.backends.contract import Forward
from attn_dispatch.core.call import Call
from attn_dispatch.core.derivative import BIAS, CAPTURED, LSE, OUT, SINKS, K, Q, Step, Tensors, V
from attn_dispatch.core.differentiation import differentiably
from attn_dispatch.core.layout import from_rows, kv_format_of, to_rows
from attn_dispatch.dispatch.derivatives import Routed
from attn_dispatch.dispatch.form import Form, Inputs


def gradients(
    forward: Routed, form: Form, inputs: Inputs, saved: Forward, grads: Tensors
) -> Tensors:
    """Return the gradients of the `DIFFERENTIABLE` arguments, and then the captured tensors'.

    `grads` are those of the output and the LSE.
    """
    axes, call, (grad_out, grad_lse) = form.qkv_format, form.call_of(inputs), grads
    arguments = to_rows(saved.out, axes).detach(), saved.lse.detach(), None, *call.tensors
    wanted = *range(Q, SINKS + 1), *range(CAPTURED, len(arguments))
    by = tuple(at for at in wanted if _gets_gradient(call, at))
    step = Step(is_forward=False, of=(OUT,) if grad_lse is None else (OUT, LSE), by=by)
    derivative = replace(forward, rng_state=saved.rng_state).then(step)
    given = (to_rows(grad_out, axes), grad_lse)[: step.added]
    found = dict(zip(by, differentiably(derivative, (*arguments, *given)), strict=True))
    kv_axes = kv_format_of(axes, form.params.is_paged)
    for role, its_axes in ((Q, axes), (K, kv_axes), (V, kv_axes)):
        found[role] = from_rows(found[role], its_axes)
    return [found.get(at) for at in wanted]


def _gets_gradient(call: Call, role: int) -> bool:
    if role >= CAPTURED:
        return call.mods is not None and call.mods.trained[role - CAPTURED]
    extras = {BIAS: call.params.core_attention_bias_requires_grad, SINKS: call.params.trains_sinks}
    return extras.get(role, True)
