"""Launching a persistent kernel."""

from typing import Any

from torch import Tensor

from attn_dispatch.backends.hopper.descriptors import Rows
from attn_dispatch.backends.hopper.schedule import Order
from attn_dispatch.backends.hopper.tiles import Shape
from attn_dispatch.backends.triton.launch import launch
from attn_dispatch.backends.triton.tiles import cores


def launch_persistent(
    kernel: Any,
    shape: Shape,
    sources: list[Rows],
    own_arguments: tuple[Any, ...],
    order: Order,
    counter: Tensor,
    shared: dict[str, Any],
) -> None:
    """`shared` has the parameters of `Arguments.for_tiled_kernel`."""
    launch(
        kernel,
        (min(order.count, shape.programs_per_core * cores(counter.device)),),
        *(source.descriptor for source in sources),
        *(source.step for source in sources),
        *own_arguments,
        *(order.count, order.per_bundle, order.in_last, counter, int(order.is_dynamic)),
        roles=shape.roles,
        **shared,
    )
