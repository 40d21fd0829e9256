"""`BlockMask`: each way to build one, and what it refuses."""

import io
import pickle
from dataclasses import replace

import pytest
import torch
from torch.nn.attention import flex_attention as flex

from attn_dispatch import BlockMask, attention
from attn_dispatch.backends.unfused import block_states
from attn_dispatch.core.mods.recorded import CLEAR, HIDDEN, MIXED
from tests.support.helpers import packed, qkv


def causal(b, h, i, j):
    return i >= j


def test_states_and_density():
    mask = BlockMask.from_mask_mod(causal, 40, 33, block_size=16, batch_size=5, num_heads=3)
    rows = [[MIXED, HIDDEN, HIDDEN], [CLEAR, MIXED, HIDDEN], [CLEAR, CLEAR, CLEAR]]
    assert mask.states.tolist() == [[rows]]
    assert mask.shape == (1, 1, 40, 33)
    assert mask.density() == pytest.approx(6 / 9)
    assert torch.equal(mask.to_dense()[0, 0], torch.ones(40, 33).tril().bool())


def test_states_do_not_depend_on_how_the_work_is_cut(monkeypatch):
    def build():
        sizes = {"batch_size": 2, "num_heads": 3, "block_size": (16, 32)}
        return BlockMask.from_mask_mod(lambda b, h, i, j: i + 30 * h > j + 20 * b, 99, 130, **sizes)

    whole = build()
    monkeypatch.setattr(block_states, "CPU_BLOCK_ELEMENTS", 4000)
    assert torch.equal(build().states, whole.states)


@pytest.mark.parametrize("shape", [(1, 1), (5, 64), (3, 130, 129), (2, 1, 7, 300), (0, 4), (4, 0)])
def test_a_dense_mask_keeps_every_bit_in_both_conventions(shape):
    dense = (torch.rand(shape[::-1]) < 0.5).permute(*reversed(range(len(shape))))
    expected = dense[(None,) * (4 - len(shape))].clone()
    masks = BlockMask.from_dense(visible=dense), BlockMask.from_dense(hidden=dense)
    dense.fill_(True)
    assert torch.equal(masks[0].to_dense(), expected)
    assert torch.equal(masks[1].to_dense(), ~expected)


def test_a_dense_mask_may_have_any_stride_along_an_axis_of_1():
    dense = (torch.rand(2, 9, 9, 1) < 0.5).permute(0, 3, 1, 2)
    assert torch.equal(BlockMask.from_dense(visible=dense).to_dense(), dense)


def test_a_later_write_changes_neither_the_states_nor_the_function():
    keys = torch.arange(200) < 9
    spread = keys.expand(200, 200)
    mask = BlockMask.from_mask_mod(lambda b, h, i, j: spread[i, j], 200, 200)
    expected = spread.clone()
    keys.fill_(True)
    assert torch.equal(mask.to_dense()[0, 0], expected)
    assert [x.untyped_storage().nbytes() for x in mask.captured] == [200]


def test_lists_of_blocks():
    indices, counts = torch.tensor([[2, -1, 2, 0], [1, 7, 0, 2]]), torch.tensor([3, 3])
    mask = BlockMask.from_blocks(indices, 3, 5, counts=counts, block_size=2)
    assert mask.to_dense()[0, 0].int().tolist() == [[0, 0, 0, 0, 1]] * 2 + [[1, 1, 1, 1, 0]]
    mask = BlockMask.from_blocks(indices, 3, 5, block_size=2, mask_mod=causal)
    assert mask.to_dense()[0, 0].int().sum(1).tolist() == [1, 2, 3]


def test_pytorchs_block_mask():
    ids = torch.randint(3, (2, 300)).sort().values

    def rule(b, h, i, j):
        return (ids[b, i] == ids[b, j]) & (i + 9 * h >= j)

    theirs = flex.create_block_mask(rule, 2, 2, 300, 200, "cpu", BLOCK_SIZE=32)
    mask = BlockMask.from_flex(theirs)
    assert torch.equal(mask.to_dense(), flex.create_mask(rule, 2, 2, 300, 200, "cpu"))
    assert torch.equal(mask.states != HIDDEN, theirs.to_dense().bool())


def test_a_mask_mod_narrows_a_block_mask():
    arguments, mask = qkv(), BlockMask.from_mask_mod(causal, 8, 8)
    out = attention(**arguments, block_mask=mask, mask_mod=lambda b, h, i, j: i - j <= 2)
    torch.testing.assert_close(out, attention(**arguments, window_size=(2, 0)))


def test_it_is_a_value_that_can_be_stored_and_moved():
    reach, ids = 2, torch.arange(8)
    mask = BlockMask.from_mask_mod(lambda b, h, i, j: ids[i] - ids[j] < reach, 8, 8)
    expected, reach = mask.to_dense(), 5
    assert torch.equal(pickle.loads(pickle.dumps(mask)).to_dense(), expected)
    torch.save(mask, stored := io.BytesIO())
    assert torch.equal(torch.load(io.BytesIO(stored.getvalue())).to_dense(), expected)
    assert {x.device.type for x in (mask.to("meta"), *mask.to("meta").captured)} == {"meta"}


def test_a_packed_call_takes_a_larger_mask():
    arguments = packed([3, 5])
    out = attention(**arguments, block_mask=BlockMask.from_mask_mod(causal, 200, 200))
    torch.testing.assert_close(out, attention(**arguments, attn_mask_type="causal"))


@pytest.mark.parametrize("shape", [(1, 1, 9, 8), (1, 1, 8, 7), (3, 1, 8, 8), (1, 2, 8, 8)])
def test_a_mask_of_another_shape_is_refused(shape):
    mask = BlockMask.from_dense(visible=torch.ones(shape, dtype=torch.bool))
    with pytest.raises(ValueError, match="block_mask was built for"):
        attention(**qkv(), block_mask=mask)


@pytest.mark.parametrize("rule", [lambda b, h, i, j: j < ONES[b, 0], lambda b, h, i, j: j <= h])
def test_a_mask_built_for_one_sequence_or_head_of_several_does_not_serve_the_others(rule):
    mask = BlockMask.from_mask_mod(rule, 8, 8, batch_size=1, num_heads=1)
    with pytest.raises(ValueError, match="block_mask was built for"):
        attention(**qkv(), block_mask=mask)


def test_a_dense_mask_of_one_sequence_and_head_serves_all():
    arguments, mask = qkv(), BlockMask.from_dense(visible=torch.ones(8, 8).tril().bool())
    out = attention(**arguments, block_mask=mask)
    torch.testing.assert_close(out, attention(**arguments, attn_mask_type="causal"))


def test_states_that_do_not_fit_are_refused():
    mask = BlockMask.from_mask_mod(causal, 200, 200)
    with pytest.raises(ValueError, match="do not fit"):
        attention(**qkv(sq=200), block_mask=replace(mask, block_size=(16, 16)))


ONES = torch.ones(2, 2, dtype=torch.int64)


@pytest.mark.parametrize(
    ("build", "words"),
    [
        (lambda: BlockMask.from_mask_mod(lambda b, h, i, j: i > b, 8, 8), "needs batch_size"),
        (lambda: BlockMask.from_mask_mod(lambda b, h, i, j: i > h, 8, 8), "needs num_heads"),
        (lambda: BlockMask.from_mask_mod(causal, 8, 8, block_size=100), "sides among"),
        (lambda: BlockMask.from_mask_mod(causal, -1, 8), "seqlen_q"),
        (lambda: BlockMask.from_mask_mod(None, 8, 8), "expected a function"),
        (lambda: BlockMask.from_dense(), "either"),
        (lambda: BlockMask.from_dense(visible=ONES), "torch.bool"),
        (lambda: BlockMask.from_dense(hidden=ONES[0].bool()), "2 to 4 axes"),
        (lambda: BlockMask.from_blocks(ONES, 300, 8), "3 blocks"),
        (lambda: BlockMask.from_blocks(ONES, 200, 8, counts=ONES), "counts has shape"),
        (lambda: BlockMask.from_blocks(ONES.float(), 200, 8), "torch.int32"),
        (lambda: BlockMask.from_flex(ONES), "PyTorch's BlockMask"),
    ],
)
def test_bad_arguments(build, words):
    with pytest.raises((TypeError, ValueError), match=words):
        build()
