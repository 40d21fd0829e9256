"""Each recipe against a dense mask that is written as loops, and through `attention()`."""

import random
import runpy
import subprocess
import sys
from functools import partial
from itertools import product
from math import prod

import pytest
import torch
from torch.nn.attention.flex_attention import create_mask

from attn_dispatch import BlockMask, attention, recipes
from attn_dispatch.core.timing import peak_mib
from attn_dispatch.testing.accuracy import Reference, evaluate
from tests.support import ROOT
from tests.support.helpers import (
    assert_acceptable,
    attend_with,
    grad_for,
    int32,
    packed,
    qkv,
    targets,
    traced,
)


def dense(sequences, queries, keys, sees):
    rows = [
        [[sees(b, i, j) for j in range(keys)] for i in range(queries)] for b in range(sequences)
    ]
    return torch.tensor(rows)[:, None]


def assert_mask(mask_mod, expected):
    """Both our evaluation and PyTorch's give this mask."""
    batch, _, queries, keys = expected.shape
    built = BlockMask.from_mask_mod(mask_mod, queries, keys, batch_size=batch, block_size=16)
    assert torch.equal(built.to_dense().expand_as(expected), expected)
    assert torch.equal(create_mask(mask_mod, batch, 1, queries, keys, "cpu"), expected)


def prefixes_by_loops(lengths, tokens):
    return dense(len(lengths), tokens, tokens, lambda b, i, j: j < lengths[b] or j <= i)


def answers_by_loops(ids):
    return dense(
        len(ids), len(ids[0]), len(ids[0]), lambda b, i, j: j <= i and ids[b][j] in (0, ids[b][i])
    )


def trees_by_loops(parents, lengths, keys):
    visible = torch.zeros(len(parents), 1, len(parents[0]), keys, dtype=torch.bool)
    for b, (tree, length) in enumerate(zip(parents, lengths, strict=True)):
        visible[b, 0, :, :length] = True
        for draft in range(len(tree)):
            node = draft
            while node != -1:
                visible[b, 0, draft, length + node] = True
                node = tree[node]
    return visible


def nearest(position, size, window, dilation=1):
    """The closest positions in steps of the dilation. Of two as close, the earlier one wins."""
    candidates = range(position % dilation, size, dilation)
    return sorted(candidates, key=lambda x: (abs(x - position), x))[:window]


def neighbours_by_loops(shape, window, dilation):
    cells = list(product(*map(range, shape)))
    seen = [set(product(*map(nearest, cell, shape, window, dilation))) for cell in cells]
    return dense(1, len(cells), len(cells), lambda _, i, j: cells[j] in seen[i])


def tiles_by_loops(shape, tile, window, text):
    """The mask for tokens in row-major order."""
    counts = [size // side for size, side in zip(shape, tile, strict=True)]
    cells = product(*map(range, shape))
    tiles = [tuple(x // side for x, side in zip(cell, tile, strict=True)) for cell in cells]
    seen = [set(product(*map(nearest, own, counts, window))) for own in tiles]
    tokens = len(tiles) + text
    return dense(1, tokens, tokens, lambda _, i, j: max(i, j) >= len(tiles) or tiles[j] in seen[i])


def random_tree(drafts, seed):
    generator = random.Random(seed)
    return [generator.randrange(max(draft - 4, -1), draft) for draft in range(drafts)]


@pytest.mark.parametrize("length", [0, 1, 17, 40, 99])
def test_one_prefix(length):
    assert_mask(recipes.prefix_lm(length), prefixes_by_loops([length], 40))


def test_a_prefix_for_each_sequence_is_read_on_each_call():
    lengths = torch.tensor([0, 5, 33])
    mask_mod = recipes.prefix_lm(lengths)
    assert_mask(mask_mod, prefixes_by_loops([0, 5, 33], 40))
    lengths += 2
    assert_mask(mask_mod, prefixes_by_loops([2, 7, 35], 40))


def test_a_shared_prefix():
    ids = [[0] * 18 + [1] * 9 + [2] * 13, [0] * 4 + [7, -1, 3] * 12, [1] * 20 + [2] * 20]
    assert_mask(recipes.shared_prefix(torch.tensor(ids)), answers_by_loops(ids))
    assert_mask(recipes.shared_prefix(int32(ids[0])), answers_by_loops(ids[:1]))


@pytest.mark.parametrize("drafts", [1, 2, 3, 16, 17, 33])
def test_trees_after_prefixes_of_their_own(drafts):
    chain, star = list(range(-1, drafts - 1)), [-1] * drafts
    parents = [chain, star, random_tree(drafts, 0), random_tree(drafts, 1)]
    lengths = [0, 20, 7, 31]
    mask_mod = recipes.tree_drafts(int32(parents), int32(lengths))
    assert_mask(mask_mod, trees_by_loops(parents, lengths, 31 + drafts))


def test_one_tree_for_all_sequences():
    tree = random_tree(12, 2)
    parents = torch.tensor(tree)
    assert_mask(recipes.tree_drafts(parents), trees_by_loops([tree], [0], 12))
    assert_mask(recipes.tree_drafts(parents, 9), trees_by_loops([tree], [9], 30))
    assert_mask(recipes.tree_drafts(parents, int32([3, 8])), trees_by_loops([tree] * 2, [3, 8], 20))


def test_a_tree_reads_no_value_on_the_host():
    parents, lengths = (torch.empty(x, dtype=torch.int32, device="meta") for x in ((2, 9), 2))
    visible = create_mask(recipes.tree_drafts(parents, lengths), 2, 1, 9, 30, "meta")
    assert visible.shape == (2, 1, 9, 30)


@pytest.mark.parametrize(
    ("shape", "window", "dilation"),
    [
        ((20,), (5,), (1,)),
        ((20,), (4,), (1,)),
        ((9,), (9,), (1,)),
        ((23,), (5,), (4,)),
        ((6, 7), (3, 1), (1, 1)),
        ((7, 9), (3, 4), (2, 2)),
        ((3, 4, 7), (2, 3, 3), (1, 1, 2)),
    ],
)
def test_neighbourhoods(shape, window, dilation):
    expected = neighbours_by_loops(shape, window, dilation)
    assert (expected.sum(3) == prod(window)).all()
    assert_mask(recipes.neighbourhood(shape, window, dilation), expected)


def test_a_number_stands_for_every_axis():
    assert_mask(recipes.neighbourhood(11, 3), neighbours_by_loops([11], [3], [1]))
    assert_mask(recipes.neighbourhood([6, 7], 3, 2), neighbours_by_loops([6, 7], [3, 3], [2, 2]))


@pytest.mark.parametrize("text", [0, 5])
@pytest.mark.parametrize(
    ("shape", "tile", "window"),
    [((24,), (4,), (3,)), ((8, 9), (2, 3), (3, 2)), ((4, 6, 8), (1, 2, 2), (3, 1, 3))],
)
def test_sliding_tiles_in_tile_order(shape, tile, window, text):
    order = recipes.tile_order(shape, tile, text)
    assert sorted(order.tolist()) == list(range(prod(shape) + text))
    expected = tiles_by_loops(shape, tile, window, text)[:, :, order][..., order]
    assert_mask(recipes.sliding_tiles(shape, tile, window, text), expected)


def test_the_order_is_row_major_among_tiles_and_within_each():
    assert recipes.tile_order((2, 4), 2, 1).tolist() == [0, 1, 4, 5, 2, 3, 6, 7, 8]


IDS = [[0] * 20 + [1] * 10 + [2] * 18, [0] * 7 + [1] * 41]
TREES = [random_tree(12, 3), random_tree(12, 4)]
ORDER = recipes.tile_order((6, 8), 2, 3)
CALLS = {
    "prefix_lm": (
        lambda device: recipes.prefix_lm(int32([5, 30], device)),
        lambda: prefixes_by_loops([5, 30], 48),
    ),
    "shared_prefix": (
        lambda device: recipes.shared_prefix(int32(IDS, device)),
        lambda: answers_by_loops(IDS),
    ),
    "tree_drafts": (
        lambda device: recipes.tree_drafts(int32(TREES, device), int32([30, 9], device)),
        lambda: trees_by_loops(TREES, [30, 9], 48),
    ),
    "neighbourhood": (
        lambda device: recipes.neighbourhood((6, 8), 3, (1, 2)),
        lambda: neighbours_by_loops((6, 8), (3, 3), (1, 2)),
    ),
    "sliding_tiles": (
        lambda device: recipes.sliding_tiles((6, 8), 2, (1, 3), 3),
        lambda: tiles_by_loops((6, 8), (2, 2), (1, 3), 3)[:, :, ORDER][..., ORDER],
    ),
}


def assert_as_dense(attend, visible, device):
    tensors = qkv(2, *visible.shape[2:], h=2, hkv=1, d=16, device=device)
    grad_out = grad_for(tensors)
    oracle = Reference({**tensors, "attention_mask": ~visible.to(device)}, grad_out)
    assert_acceptable(oracle.compare(evaluate(attend, tensors, grad_out)))


@targets(None, "triton")
@pytest.mark.parametrize("name", CALLS)
def test_attention_gives_the_oracles_answer(name, backend, device):
    mask_mod, visible = CALLS[name][0](device), CALLS[name][1]()
    built = BlockMask.from_mask_mod(mask_mod, *visible.shape[2:], batch_size=2, device=device)
    attend = attend_with(backend)
    assert_as_dense(lambda **x: attend(**x, mask_mod=mask_mod), visible, device)
    assert_as_dense(lambda **x: attend(**x, block_mask=built), visible, device)


@pytest.mark.parametrize("name", CALLS)
def test_a_recipe_may_be_called_in_compiled_code(name, graphs):
    recipe, by_loops = CALLS[name]
    attend = traced(lambda q, k, v: attention(q, k, v, mask_mod=recipe("cpu")))
    assert_as_dense(attend, by_loops(), "cpu")
    assert graphs() == 1


def test_packed_sequences_count_from_their_own_starts():
    arguments = packed([9, 14], h=2, d=16)
    out = attention(**arguments, mask_mod=recipes.prefix_lm(int32([3, 8])))
    second = [arguments[name][None, 9:] for name in "qkv"]
    expected = attention(*second, attention_mask=~prefixes_by_loops([8], 14))
    torch.testing.assert_close(out[9:], expected[0])


@pytest.mark.parametrize(
    ("recipe", "arguments", "error", "words"),
    [
        ("prefix_lm", [-1], ValueError, "prefix_length is -1"),
        ("prefix_lm", [2.0], TypeError, "expected an integer"),
        ("prefix_lm", [torch.ones(2)], TypeError, "prefix_length is a torch.float32"),
        ("prefix_lm", [int32([[1]])], ValueError, r"expected \[b\]"),
        ("shared_prefix", [[0, 1]], TypeError, "answer_ids is a list"),
        ("shared_prefix", [int32([])], ValueError, "not empty"),
        ("tree_drafts", [int32([-1, 1])], ValueError, r"parents\[1\] is 1"),
        ("tree_drafts", [int32([[-1, -2]])], ValueError, r"parents\[0, 1\] is -2"),
        ("tree_drafts", [int32([[-1]]), int32([1, 2])], ValueError, "one for each tree"),
        ("neighbourhood", [(2, 2, 2, 2), 1], ValueError, "1 to 3 sizes"),
        ("neighbourhood", [(8, 8), (3,)], ValueError, "2 as in the shape"),
        ("neighbourhood", [8, 3, 3], ValueError, "at most the shape"),
        ("neighbourhood", [8, 0], ValueError, "window is 0"),
        ("sliding_tiles", [(8, 9), 2, 1], ValueError, "divide the shape"),
        ("sliding_tiles", [(8, 8), 4, 4], ValueError, "it counts tiles"),
        ("tile_order", [8, 2, -1], ValueError, "text_tokens is -1"),
    ],
)
def test_bad_input_is_named(recipe, arguments, error, words):
    with pytest.raises(error, match=words):
        getattr(recipes, recipe)(*arguments)


BUILD = """
import re, sys, torch
from attn_dispatch import BlockMask, recipes

def mib(field):
    return int(re.search(field + r":\\s*(\\d+)", open("/proc/self/status").read())[1]) / 1024

torch.set_num_threads(1)
mask_mod = recipes.sliding_tiles((32, 64, 64), (4, 8, 8), 3)
BlockMask.from_mask_mod(mask_mod, 128, 128)  # This imports the tracer.
before = mib("VmRSS")
mask = BlockMask.from_mask_mod(mask_mod, int(sys.argv[1]), 131072)
print(mib("VmHWM") - before, mask.density())
"""


def test_a_video_builds_in_100_mib_on_a_cpu():
    """All 131,072 queries would take minutes. These alone would fill 512 MiB of a dense mask."""
    answer = subprocess.check_output([sys.executable, "-c", BUILD, "4096"])
    grown, density = map(float, answer.split())
    assert density == 27 / 512
    assert grown < 100


@pytest.mark.gpu
def test_a_video_builds_in_100_mib_on_a_gpu():
    mask_mod, gpu = recipes.sliding_tiles((32, 64, 64), (4, 8, 8), 3), torch.device("cuda")
    build = partial(BlockMask.from_mask_mod, mask_mod, 131072, 131072, device=gpu)
    assert build().density() == 27 / 512
    assert peak_mib(build, gpu) < 100


def test_the_example_checks_and_draws_every_recipe(tmp_path):
    example = runpy.run_path(str(ROOT / "examples/masks.py"))
    example["main"](tmp_path / "masks.png")
    assert (tmp_path / "masks.png").read_bytes().startswith(b"\x89PNG")
    drawn = {title.split()[0] for title in example["block_masks"]()}
    assert drawn == set(recipes.__all__) - {"tile_order"}
