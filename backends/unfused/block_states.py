"""The states of a `mask_mod`'s blocks, from its values in a few blocks at a time."""

from itertools import product
from typing import Any

import torch
from torch import Tensor

from attn_dispatch.backends.unfused.blocks import CPU_BLOCK_ELEMENTS, GPU_BLOCK_ELEMENTS
from attn_dispatch.core.mods.evaluation import Evaluation, inputs_at
from attn_dispatch.core.mods.recorded import CLEAR, HIDDEN, Mods


def fill_states(
    states: Tensor, mods: Mods, captured: tuple[Tensor, ...], seqlen_q: int, seqlen_kv: int
) -> None:
    """Fill [b, h, query blocks, key blocks], for blocks of `mods.block_size`."""
    (batch, heads, rows, columns), (height, width) = states.shape, mods.block_size
    budget = CPU_BLOCK_ELEMENTS if states.is_cpu else GPU_BLOCK_ELEMENTS
    across = min(max(budget // (heads * height * width), 1), columns)
    down = max(budget // (heads * height * width * across), 1)
    # The last block repeats the last position, which changes no state.
    queries = torch.arange(rows * height, device=states.device).clamp(max=seqlen_q - 1)
    keys = torch.arange(columns * width, device=states.device).clamp(max=seqlen_kv - 1)
    sequences = torch.arange(batch, device=states.device)
    program: Any = mods.mask
    for b, row, column in product(range(batch), range(0, rows, down), range(0, columns, across)):
        some_queries = queries[None, row * height : (row + down) * height]
        some_keys = keys[None, column * width : (column + across) * width]
        inputs = inputs_at(sequences[b : b + 1], heads, some_queries, some_keys)
        visible = Evaluation(program, mods, captured, inputs).result
        visible = visible.expand(1, heads, some_queries.numel(), some_keys.numel())
        blocks = visible.unflatten(3, (-1, width)).unflatten(2, (-1, height))
        part = states[b : b + 1, :, row : row + down, column : column + across]
        part.copy_(blocks.any(5).any(3) * CLEAR | ~blocks.all(5).all(3) * HIDDEN)
