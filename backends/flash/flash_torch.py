"""`flash_torch`: the FlashAttention-2 kernels inside PyTorch, which differ by device."""

from torch import Tensor

from attn_dispatch.backends.adapters.alignment import equal_head_dims
from attn_dispatch.backends.contract import Backend, Forward, Gradients, Passes
from attn_dispatch.backends.flash import torch_cpu, torch_cuda
from attn_dispatch.core.call import Call


def forward(call: Call) -> Forward:
    return (torch_cuda if call.q.is_cuda else torch_cpu).forward(call)


def backward(call: Call, saved: Forward, grad_out: Tensor, _grad_lse: Tensor | None) -> Gradients:
    return (torch_cuda if call.q.is_cuda else torch_cpu).backward(call, saved, grad_out)


def prepare(call: Call) -> Passes | None:
    return (torch_cuda if call.q.is_cuda else torch_cpu).prepare(Passes(forward, backward), call)


BACKEND = Backend(forward, backward, equal_head_dims, prepare=prepare)
