"""Running a step of a layer as one small kernel in each pass, where eager code on a GPU allows it.

Each such step also has a plain form in PyTorch's ops. That serves other devices, fp64, compilers,
which fuse it themselves, and all derivatives but the first.
"""

from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor

from attn_dispatch.backends import registry
from attn_dispatch.core.derivative import Tensors
from attn_dispatch.core.plan_cache import find, keep
from attn_dispatch.core.recording import Recording, no_state
from attn_dispatch.core.signature import signature_of
from attn_dispatch.core.torch_compat.transforms import may_be_transformed
from attn_dispatch.core.tracing import is_traced, outside_graphs
from attn_dispatch.dispatch.passes import on_device
from attn_dispatch.selection.settings import current_settings

Results = tuple[Tensor, ...]
Kernel = Callable[[Tensors], Any]

_DTYPES = (torch.float16, torch.bfloat16, torch.float32)


class Fusion(Protocol):
    """A hashable description of a step. Its kernels go by nothing else but the tensors' layouts.

    Any tensor but the first may be None.
    """

    def fits(self, inputs: Tensors, /) -> bool:
        """Tell whether the kernels take these inputs. If not, the plain form runs or raises."""

    def forward(self, inputs: Tensors, /) -> Results: ...

    def to_save(self, inputs: Tensors, results: Results, /) -> Tensors: ...

    def backward(self, grads_and_saved: Tensors, /) -> Tensors:
        """Return the gradients of the inputs."""

    def plain_backward(self, grads_and_saved: Tensors, /) -> Tensors: ...


def is_eager() -> bool:
    """Tell whether neither a tracer nor a transform needs to see PyTorch's own ops."""
    return not (is_traced() or may_be_transformed())


def may_fuse(x: Tensor) -> bool:
    return is_eager() and x.dtype in _DTYPES and registry.has_triton(x.device)


@outside_graphs
def fused(fusion: Fusion, *inputs: Tensor | None) -> Results | None:
    """Run the step's kernel, after `may_fuse`. Return None if it does not take these inputs."""
    if "triton" in current_settings().disabled:
        return None
    if (kernel := _kernel(fusion.forward, fusion, inputs, fusion.fits)) is None:
        return None
    if torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in inputs):
        return _apply(fusion, kernel, *inputs)
    return _launch(kernel, inputs)


def plain_gradients(function: Callable[..., Results], inputs: Tensors, grads: Tensors) -> Tensors:
    """Differentiate a plain form, such that autograd can follow that too."""
    with torch.enable_grad():
        # Each gets a node of its own, or autograd would go on from one input to another.
        inputs = [None if x is None else _as_variable(x) for x in inputs]
        results = function(*inputs)
    given = [x for x in inputs if x is not None]
    found = iter(torch.autograd.grad(results, given, grads, create_graph=torch.is_grad_enabled()))
    return [None if x is None else next(found) for x in inputs]


def _as_variable(x: Tensor) -> Tensor:
    return x.view_as(x) if x.requires_grad else x.detach().requires_grad_()


def _kernel(
    run: Kernel, fusion: Fusion, tensors: Tensors, fits: Callable[[Tensors], bool]
) -> Kernel | None:
    kind: Any = (type(fusion), run.__name__, fusion)
    if (kernel := find(kind, tensors, no_state)) is None and signature_of(tensors) is not None:
        takes = all(x is None or _is_usable(x, tensors[0]) for x in tensors) and fits(tensors)
        kernel = keep(kind, tensors, {}, takes and Recording(run).run)
    return kernel or None


def _is_usable(x: Tensor, first: Tensor) -> bool:
    is_usual = x.dtype in _DTYPES or x.dtype in (torch.int32, torch.int64)
    return is_usual and x.device == first.device and x.numel() > 0


def _launch(kernel: Kernel, tensors: Tensors) -> Any:
    with on_device(tensors[0]):
        return kernel(tensors)


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, fusion: Fusion, kernel: Kernel, *inputs: Tensor | None) -> Results:
        results = _launch(kernel, inputs)
        ctx.fusion = fusion
        ctx.save_for_backward(*fusion.to_save(inputs, results))
        return results

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Tensors:
        return None, None, *_gradients(ctx.fusion, (*grads, *ctx.saved_tensors))


_apply = super(torch.autograd.Function, _Fused).apply
"""This skips PyTorch's wrapper in Python, which is there for `torch.func`."""


@outside_graphs
def _gradients(fusion: Fusion, tensors: Tensors) -> Tensors:
    kernel = None
    if not torch.is_grad_enabled() and may_fuse(tensors[0]):
        kernel = _kernel(fusion.backward, fusion, tensors, bool)
    return fusion.plain_backward(tensors) if kernel is None else _launch(kernel, tensors)
