"""`cudnn_torch`: the cuDNN attention ops inside PyTorch, for dense input.

PyTorch keeps one cuDNN plan for each set of sizes and strides of q, k and v, and dropout rate. A
backward plan also has the strides of the first output gradient that it saw built in, and is wrong
for any other. So ours always get one layout, and keys that the program's own SDPA calls never have.
"""

from functools import partial

import torch
from torch import Tensor

from attn_dispatch.backends.adapters import dead_rows
from attn_dispatch.backends.adapters.alignment import (
    aligned_qkv,
    equal_or_mla_head_dims,
    is_aligned,
    needs_no_adapter,
)
from attn_dispatch.backends.adapters.torch_autograd import guarded, passes_around
from attn_dispatch.backends.contract import Backend, Forward, Gradients, Passes
from attn_dispatch.core.call import Call
from attn_dispatch.core.layout import dense_strides
from attn_dispatch.core.recording import as_step
from attn_dispatch.core.torch_compat.private import cudnn_backward, cudnn_forward

_NO_DROPOUT = -0.0
"""It means 0 to cuDNN, but PyTorch compares the keys of its plans byte by byte."""
_SPARE_ELEMENTS = 8 * 127


def forward(call: Call) -> Forward:
    dropout = call.params.attention_dropout
    q, k, v = (tensor.transpose(1, 2) for tensor in aligned_qkv(call))
    options = None, True, dropout or _NO_DROPOUT, call.params.band.is_bounded
    # A recording would see a rate of -0.0 as the default, which is 0.0.
    out, lse, *_, seed, offset, _ = as_step(cudnn_forward, q, k, v, *options, scale=call.scale)
    rng_state = torch.stack((seed, offset)) if dropout else None
    return Forward(out.transpose(1, 2), lse.view(lse.shape[:3]), rng_state)


def backward(call: Call, saved: Forward, grad_out: Tensor, _grad_lse: Tensor | None) -> Gradients:
    q, k, v = aligned_qkv(call)
    if call.params.attention_dropout:  # a rate has only one spelling, so k's strides differ
        _, rows, heads, dim = k.shape
        k = _laid_out((rows * heads * dim + _SPARE_ELEMENTS, heads * dim, dim, 1), k)
    strides = dense_strides(q, v.size(3))
    tensors = _laid_out(strides, grad_out), q, k, v, _laid_out(strides, saved.out)
    if saved.rng_state is None:
        seed = offset = q.new_empty((), dtype=torch.int64)
    else:
        seed, offset = saved.rng_state[0], saved.rng_state[1].clone()  # each on a 16-byte boundary
    grads = cudnn_backward(
        *(tensor.transpose(1, 2) for tensor in tensors),
        logsumexp=saved.lse.unsqueeze(3),
        philox_seed=seed,
        philox_offset=offset,
        attn_bias=None,
        cum_seq_q=None,
        cum_seq_k=None,
        max_q=q.size(1),
        max_k=k.size(1),
        dropout_p=call.params.attention_dropout or _NO_DROPOUT,
        is_causal=call.params.band.is_bounded,
        scale=call.scale,
    )
    return dead_rows.clear_gradients(call, *(grad.transpose(1, 2) for grad in grads))


def prepare(call: Call) -> Passes:
    general = Passes(forward, backward, is_replayable=True)
    if not needs_no_adapter(call):
        return general
    batch, row, head, last = dense_strides(call.q, call.v.size(3))
    lay_out, scale = partial(_laid_out, (batch, head, row, last)), call.scale
    options = None, call.params.is_training, _NO_DROPOUT, call.params.band.is_bounded

    def attend(call: Call) -> Tensor:
        heads_first = call.q.transpose(1, 2), call.k.transpose(1, 2), call.v.transpose(1, 2)
        out = as_step(cudnn_forward, *heads_first, *options, scale=scale)[0]
        return guarded(out, call, "bhsd", lay_out).transpose(1, 2)

    return passes_around(attend, general, call)


def _laid_out(strides: tuple[int, ...], tensor: Tensor) -> Tensor:
    if tensor.stride() == strides and is_aligned(tensor):
        return tensor
    return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)


BACKEND = Backend(forward, backward, equal_or_mla_head_dims, prepare=prepare)
