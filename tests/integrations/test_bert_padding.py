"""flash-attn's padding helpers move tokens as its own do."""

import torch

from attn_dispatch.integrations.flash_attn import bert_padding

MASK = torch.tensor([[0, 1, 1], [0, 0, 0], [1, 0, 0]])


def test_padding_undoes_unpadding_in_both_passes():
    x = torch.randn(3, 3, 2, 4, requires_grad=True)
    tokens, indices, offsets, longest, used = bert_padding.unpad_input(x, MASK)
    assert torch.equal(tokens, x[MASK.bool()])
    assert (indices.tolist(), offsets.tolist(), longest) == ([1, 2, 6], [0, 2, 2, 3], 2)
    assert used.tolist() == [2, 0, 1]
    assert offsets.dtype == used.dtype == torch.int32
    padded, kept = bert_padding.pad_input(tokens, indices, 3, 3), MASK[:, :, None, None]
    assert torch.equal(padded, x * kept)
    assert torch.equal(torch.autograd.grad(padded, x, x)[0], x * kept)


def test_unused_places_are_packed_but_not_counted():
    unused = torch.tensor([[0, 0, 0], [1, 0, 0], [0, 1, 1]])
    _, indices, offsets, longest, used = bert_padding.unpad_input(torch.ones(3, 3), MASK, unused)
    assert (indices.tolist(), offsets.tolist(), longest) == ([1, 2, 3, 6, 7, 8], [0, 2, 3, 6], 3)
    assert used.tolist() == [2, 0, 1]


def test_rows_of_several_sequences():
    lengths = torch.tensor([[2, 1, 0, 0], [4, 0, 0, 0]])
    unpad = bert_padding.unpad_input_for_concatenated_sequences
    tokens, indices, offsets, longest = unpad(torch.arange(8).view(2, 4), lengths)
    assert tokens.tolist() == indices.tolist() == [0, 1, 2, 4, 5, 6, 7]
    assert (offsets.tolist(), longest) == ([0, 2, 3, 7], 4)


def test_the_residual_adds_its_gradient():
    x = torch.ones(3, 2, requires_grad=True)
    chosen, residual = bert_padding.index_first_axis_residual(x, torch.tensor([2]))
    (chosen.sum() + residual.sum()).backward()
    assert x.grad[:, 0].tolist() == [1, 1, 2]
