"""The dropout of our Triton kernels, drawn again for a block, for derivatives that they lack."""

from ctypes import c_float

import torch
from torch import Tensor

from attn_dispatch.backends.triton.device.addressing import even_rows
from attn_dispatch.backends.triton.device.dropout import Dropout
from attn_dispatch.backends.triton.prepass.dropout_words import dropout_of
from attn_dispatch.backends.unfused.blocks import Block
from attn_dispatch.core.call import Call


def words_of(call: Call) -> Dropout | None:
    return dropout_of(call)


def factors(call: Call, block: Block, dropout: Dropout) -> Tensor:
    """Return [b, h, n, m], with 0 for a dropped weight and 1 / (1 - p) for a kept one."""
    queries = _words_in(dropout.query_words, call, block, of_keys=False)
    keys = _words_in(dropout.key_words, call, block, of_keys=True)
    keys = keys.repeat_interleave(queries.size(1) // keys.size(1), 1)
    threshold = int(c_float(dropout.threshold).value)  # A kernel gets it in fp32.
    return (queries[..., None] * keys[:, :, None] >= threshold).to(call.lse_dtype) * dropout.gain


def _words_in(words: Tensor, call: Call, block: Block, of_keys: bool) -> Tensor:
    """Return [b, heads, rows], from the places that `even_offset` gives."""
    rows, starts = (block.keys, call.starts_kv) if of_keys else (block.queries, call.starts_q)
    heads = call.k.size(2) if of_keys else call.q.size(2)
    width = even_rows(call.key_rows[1] if of_keys else call.q.size(1), starts)
    numbers = torch.arange(block.batch.start, block.batch.stop, device=words.device)
    first = numbers * heads * width if starts is None else 2 * (starts[block.batch] // 2 + numbers)
    lanes = first[:, None] + torch.arange(heads, device=words.device) * width
    return words[(lanes[:, :, None] + rows.positions[:, None]).clamp(0, words.numel() - 1)]
