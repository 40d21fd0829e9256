"""Writing a decode step's keys and values into a cache, in one launch that stays in bounds."""

import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.graph import increment_version

from attn_dispatch.backends.triton.device.addressing import NO_VIEW, View, tile_width, view_of
from attn_dispatch.backends.triton.launch import launch
from attn_dispatch.core.recording import run_or_replay


def append(
    k_cache: Tensor, v_cache: Tensor | None, k: Tensor, v: Tensor, lengths: Tensor,
    table: Tensor | None,
) -> None:  # fmt: skip
    """Store each sequence's new tokens after its `lengths` old ones.

    The caches are [pages, page size, heads, dim], and without a table sequence b has page b. A
    sequence that has no room is left out, and so is a token whose page is not in the cache.
    A latent cache has no `v_cache`, as its values are part of its keys.
    """
    table = None if table is None else table.contiguous()
    run_or_replay(append, (k_cache, v_cache, k, v, lengths, table), _launch)
    increment_version(k_cache if v_cache is None else (k_cache, v_cache))


def _launch(
    k_cache: Tensor, v_cache: Tensor | None, k: Tensor, v: Tensor, lengths: Tensor,
    table: Tensor | None,
) -> None:  # fmt: skip
    batch, tokens, heads, dim = k.shape
    sizes = lengths.stride(0), tokens, *k_cache.shape[:2], 1 if table is None else table.size(1)
    views = (NO_VIEW if x is None else view_of(x) for x in (k_cache, v_cache, k, v))
    dims = dim, 0 if v_cache is None else v.size(3)
    launch(_append_kernel, (batch * tokens, heads), *views, lengths, table, *sizes, *dims)


@triton.jit(do_not_specialize=("length_stride", "tokens", "pool_size", "page_size", "width"))
def _append_kernel(
    k_cache: View, v_cache: View, k: View, v: View, lengths: tl.tensor, table: tl.tensor,
    length_stride: int, tokens: int, pool_size: int, page_size: int, width: int,
    DIM_K: tl.constexpr, DIM_V: tl.constexpr,
) -> None:  # fmt: skip
    program = tl.program_id(0).to(tl.int64)
    sequence, token = program // tokens, program % tokens
    length = tl.load(lengths + sequence * length_stride).to(tl.int64)
    if (length >= 0) & (length <= width * page_size - tokens):
        page, row = sequence, (length + token) % page_size
        if table is not None:
            page = tl.load(table + sequence * width + (length + token) // page_size).to(tl.int64)
        if (page >= 0) & (page < pool_size):
            _copy_head(k_cache, page, row, k, sequence, token, DIM_K)
            if DIM_V > 0:
                _copy_head(v_cache, page, row, v, sequence, token, DIM_V)


@triton.jit
def _copy_head(
    cache: View, page: tl.tensor, row: tl.tensor, new: View, sequence: tl.tensor, token: tl.tensor,
    DIM: tl.constexpr,
) -> None:  # fmt: skip
    head, columns = tl.program_id(1).to(tl.int64), tl.arange(0, tile_width(DIM)).to(tl.int64)
    source = sequence * new.batch_stride + token * new.row_stride + head * new.head_stride
    target = page * cache.batch_stride + row * cache.row_stride + head * cache.head_stride
    values = tl.load(new.data + source + columns * new.column_stride, mask=columns < DIM)
    tl.store(cache.data + target + columns * cache.column_stride, values, mask=columns < DIM)
