"""Each operation means in a kernel, and in `unfused`, what it means to PyTorch."""

from itertools import product

import pytest
import torch

from attn_dispatch.core.mods.evaluation import Evaluation
from attn_dispatch.core.mods.program import OPERATIONS
from attn_dispatch.core.mods.recorded import compiled, record
from tests.support.helpers import targets
from tests.support.operations import EXPRESSIONS, as_function, tensors

SIDE, B, H = 16, 1, 2


def inputs_at(device, first=0, other_first=0):
    scores = torch.randn(SIDE, SIDE, generator=torch.Generator().manual_seed(1)) * 2
    rows = torch.arange(SIDE, dtype=torch.int32)
    b, h = (torch.tensor(x, dtype=torch.int32) for x in (B, H))
    return [x.to(device) for x in (scores, b, h, first + rows[:, None], other_first + rows)]


def as_it_is(function, scores, *indices):
    scores = scores.clone().requires_grad_()
    result = torch.as_tensor(function(scores, *indices)).to(scores).expand_as(scores)
    (0 * scores.sum() + result.where(result.isfinite(), 0).sum()).backward()
    return torch.stack((result.detach(), scores.grad))


def as_compiled(backend, function, inputs):
    if backend == "triton":
        from tests.support.probe_kernel import probe

        return probe(function, inputs[0], B, H, int(inputs[3][0]), int(inputs[4][0]))
    recorded = record(function, None, inputs[0].device)
    mods = compiled(recorded, torch.float32)
    named = dict(zip(("score", "b", "h", "q_idx", "kv_idx"), inputs, strict=True))
    values = Evaluation(mods.score, mods, recorded.captured, named)
    return torch.stack(
        [values[x].expand(SIDE, SIDE) for x in (mods.score.result, mods.score.slope)]
    )


@targets("unfused", "triton")
@pytest.mark.parametrize("expression", EXPRESSIONS)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_an_operation_and_its_derivative(backend, device, expression):
    function, inputs = as_function(expression, **tensors(device)), inputs_at(device)
    expected = as_it_is(function, *inputs)
    torch.testing.assert_close(
        as_compiled(backend, function, inputs), expected, rtol=2e-5, atol=2e-6
    )


def test_the_expressions_cover_every_operation():
    used = set()
    for expression in EXPRESSIONS:
        recorded = record(as_function(expression, **tensors()), None, torch.device("cpu"))
        used |= {node.operation for node in compiled(recorded, torch.float32).score.nodes}
    assert OPERATIONS - used == set()


@targets("triton")
@pytest.mark.parametrize(
    "index",
    [
        "(j - i).clamp(-20, 20)",
        "torch.clamp(-(i - j) * -3, max=7) // 11",
        "torch.minimum((i - j).abs(), ids[0].abs() % 9 + 20)",
        "torch.where(i > j + 3, 5, (j - i) // 40)",
        "(j > i) * 9 + (torch.log((i - j).abs().clamp(min=1) / 2.0) * 2).long().clamp(0, 6)",
        "i // 16 - j // 32",
    ],
)
def test_a_read_is_right_in_tiles_that_share_one_element_and_in_those_that_do_not(
    backend, device, index
):
    function = as_function(f"s + table[h, {index}]", **tensors(device))
    counts = set()
    for corner in product(range(0, 6 * SIDE, SIDE), repeat=2):
        inputs = inputs_at(device, *corner)
        expected = as_it_is(function, *inputs)
        torch.testing.assert_close(as_compiled(backend, function, inputs), expected)
        counts.add((expected[0] - inputs[0]).round(decimals=3).unique().numel())
    assert 1 in counts


@targets("unfused", "triton")
def test_an_index_out_of_range_reads_the_last_element(backend, device):
    row = torch.arange(5.0, device=device)
    found = as_compiled(backend, lambda s, b, h, i, j: row[j - 8], inputs_at(device))[0, 0]
    assert found.tolist() == [4] * 3 + [0, 1, 2, 3, 4] * 2 + [4] * 3
