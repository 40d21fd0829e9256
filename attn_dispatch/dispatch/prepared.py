"""Two backends' passes for inputs of one signature, prepared and recorded on their first use."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from attn_dispatch.backends.contract import NO_LSE, BackwardPass, Forward, Passes
from attn_dispatch.core.call import Call
from attn_dispatch.core.layout import from_rows
from attn_dispatch.core.plain import as_plain
from attn_dispatch.core.plan_cache import find, keep
from attn_dispatch.core.profiling import named
from attn_dispatch.core.recording import Recording, never_replayed, unrecorded
from attn_dispatch.core.signature import State, read_state, signature_of
from attn_dispatch.core.torch_compat import private
from attn_dispatch.core.torch_compat.autograd import may_have_saved_tensors_hooks
from attn_dispatch.core.torch_compat.kernels import SWAPS
from attn_dispatch.dispatch import autograd
from attn_dispatch.dispatch.compile_ahead import compile_ahead
from attn_dispatch.dispatch.form import Form, InputGradients, Inputs
from attn_dispatch.dispatch.passes import prepare

_Pass = Callable[[Inputs], Any]
_AFTER_INPUTS = 5
"""A backward pass also gets the output, the LSE, the dropout state and two gradients."""


class Prepared:
    """It runs the named backends on inputs of one signature, and holds no tensor."""

    __slots__ = ("_differentiable", "_forward_pass", "backends", "form")

    def __init__(self, form: Form, forward_backend: str, backward_backend: str) -> None:
        self.form, self.backends = form, (forward_backend, backward_backend)
        self._forward_pass: _Pass | None = None
        self._differentiable: Callable[[Call], Tensor] | None = None

    def run(self, inputs: Inputs, wrapper: autograd.HasPasses | None = None) -> autograd.Results:
        """Run an eager call, through any wrapper, and leave its backward pass to autograd."""
        if wrapper is not None:
            return autograd.run(wrapper, inputs)
        if self._forward_pass is None:
            self._prepare_forward(inputs)
        # A recompute must save what its forward pass saved, and the two may get different plans.
        # A profile could not name the backward pass of PyTorch's own derivative.
        if self._differentiable is None or may_have_saved_tensors_hooks() or private.is_profiling():
            return autograd.run(self, inputs)
        out = self._differentiable(self.form.call_of(inputs))
        return from_rows(out, self.form.qkv_format), NO_LSE, None

    def forward(self, inputs: Inputs) -> Forward:
        run = self._forward_pass or self._prepare_forward(inputs)
        if private.is_profiling():
            run = named(self.backends[0], "forward")(run)
        return run(inputs)

    def backward(
        self, inputs: Inputs, saved: Forward, grad_out: Tensor, grad_lse: Tensor | None
    ) -> InputGradients:
        """Run a pass that is prepared for this layout of the gradients and the saved tensors.

        Autograd chooses the first, and offloading may have changed the second.
        """
        tensors = *inputs, saved.out, saved.lse, saved.rng_state, grad_out, grad_lse
        kind = self, saved.has_more_keys
        if (run := find(kind, tensors, device_state)) is None:
            if signature_of(tensors) is None:
                tensors = tuple(as_plain("a gradient or a saved tensor", x) for x in tensors)
                run = self._prepare_backward(tensors, saved.has_more_keys, is_kept=False)
            else:
                state = device_state(inputs[0])
                run = keep(kind, tensors, state, self._prepare_backward(tensors, kind[1]))
        if private.is_profiling():
            run = named(self.backends[1], "backward")(run)
        return run(tensors)

    def _prepare_forward(self, inputs: Inputs) -> _Pass:
        (name, backward_name), params = self.backends, self.form.params
        passes = self._passes(name, inputs)
        if params.is_training and passes.is_replayable:
            unrecorded(lambda: compile_ahead(self.form.call_of(inputs), self.backends))
        gives_only_output = not (params.return_lse or params.return_max_logit)
        if params.is_training and backward_name == name and gives_only_output:
            self._differentiable = passes.differentiable
        run = partial(self.form.forward, passes.forward)
        self._forward_pass = _recorded(run, passes, signature_of(inputs) is not None)
        return self._forward_pass

    def _prepare_backward(
        self, tensors: Inputs, has_more_keys: bool, is_kept: bool = True
    ) -> _Pass:
        passes = self._passes(self.backends[1], tensors[:-_AFTER_INPUTS])
        run = partial(_backward, self.form, passes.backward, has_more_keys)
        return _recorded(run, passes, is_kept)

    def _passes(self, name: str, inputs: Inputs) -> Passes:
        # A compiled op's recording may be running, and must not repeat this work.
        return unrecorded(lambda: prepare(name, self.form.call_of(inputs)))


def _recorded(run: _Pass, passes: Passes, is_kept: bool) -> _Pass:
    return Recording(run).run if passes.is_replayable and is_kept else partial(never_replayed, run)


def _backward(
    form: Form, run: BackwardPass, has_more_keys: bool, tensors: Inputs
) -> InputGradients:
    *inputs, out, lse, rng_state, grad_out, grad_lse = tensors
    saved = Forward(out, lse, rng_state, has_more_keys=has_more_keys)
    return form.backward(run, inputs, saved, grad_out, grad_lse)


def device_state(q: Tensor) -> State:
    """Read the current GPU, and those of PyTorch's switches that choose a kernel on it."""
    if not q.is_cuda:
        return {}
    precision = (_fp32_precision,) if q.dtype is torch.float32 else ()
    return read_state(private.current_gpu, *SWAPS, _is_cuda_autocast_enabled, *precision)


_is_cuda_autocast_enabled = partial(torch.is_autocast_enabled, "cuda")


def _fp32_precision() -> str:
    return torch.backends.cuda.matmul.fp32_precision
