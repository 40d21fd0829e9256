"""Calls over a paged cache."""

from itertools import accumulate

import torch

from tests.support.helpers import half, int32


def into_pages(tensors, page_size, width, shared=()):
    """Put each sequence's tensors [keys, heads, d] into shuffled pages, among NaN.

    `shared` has (sequence, earlier sequence, pages) for one that starts with another's pages.
    """
    first = tensors[0][0]
    table = torch.randperm(len(tensors) * width).view(len(tensors), width)
    shapes = ((table.numel(), page_size, *x.shape[1:]) for x in tensors[0])
    pools = [first.new_full(shape, torch.nan) for shape in shapes]
    for row, of_sequence in zip(table, tensors, strict=True):
        at = torch.arange(len(of_sequence[0]))
        for pool, x in zip(pools, of_sequence, strict=True):
            pool[row[at // page_size], at % page_size] = x
    for sequence, earlier, pages in shared:
        table[sequence, :pages] = table[earlier, :pages]
    return *pools, table.int().to(first.device)


def step(new, total, device, h=4, hkv=2, d=16, dv=None, page_size=16, is_packed=True, **more):
    """The arguments of a causal step in which each sequence has `new` of its `total` tokens."""

    def normal(*shape):
        return torch.randn(shape, device=device).to(more.get("dtype", half(device)))

    keys = [(normal(n, hkv, d), normal(n, hkv, dv or d)) for n in total]
    k, v, table = into_pages(keys, page_size, max(total) // page_size + 2, more.get("shared", ()))
    arguments = {"k": k, "v": k[..., :dv] if more.get("is_latent") else v, "page_table": table}
    arguments |= {"seqlens_kv": int32(total, device), "attn_mask_type": "causal_bottom_right"}
    if is_packed:
        arguments |= {"q": normal(sum(new) + 2, h, d), "qkv_format": "thd"}
        arguments |= {
            "cu_seqlens_q": int32([0, *accumulate(new)], device),
            "max_seqlen_q": max(new),
        }
    else:
        arguments |= {"q": normal(len(new), max(new), h, d), "seqlens_q": int32(new, device)}
    return arguments | {"return_lse": True}
