"""Dropout that differs between ranks, even if they were seeded alike."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from hashlib import blake2b
from typing import Any

import torch
from torch import Tensor

from attn_dispatch.core.tracing import always_recomputed, outside_graphs


@outside_graphs
def with_own_generator(
    device: torch.device, ranks: tuple[int, ...], function: Callable[..., Any], *arguments: Any
) -> Any:
    with always_recomputed(), own_generator(device, *ranks):
        return function(*arguments)


@contextmanager
def own_generator(device: torch.device, *ranks: int) -> Iterator[None]:
    """Reseed the device's generator within a block, from its state and `ranks`.

    Some kernels take no seed and draw from the generator. It advances by the same amount however
    much the block draws, so ranks that were seeded alike stay alike.
    """
    read, write = state_accessors(device)
    torch.rand(1, device=device)
    shared = read()
    digest = blake2b(shared.numpy().tobytes() + repr(ranks).encode(), digest_size=8).digest()
    write(torch.Generator(device).manual_seed(int.from_bytes(digest)).get_state())
    try:
        yield
    finally:
        write(shared)


def state_accessors(device: torch.device) -> tuple[Callable[[], Tensor], Callable[[Tensor], None]]:
    """Return the functions that read and write the state of the device's default generator."""
    if device.type == "cpu":
        return torch.get_rng_state, torch.set_rng_state
    module = torch.get_device_module(device)
    return partial(module.get_rng_state, device), partial(module.set_rng_state, device=device)
