"""The drop-in against PyTorch's own FlexAttention, which runs unfused and in fp64."""

import gc
import inspect
import weakref
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch.nn.attention import flex_attention as flex
from torch.nn.attention.flex_attention import AuxRequest, and_masks, noop_mask, or_masks
from torch.utils.checkpoint import checkpoint

from attn_dispatch import BlockMask, NoBackendError, last_decision, recipes, use_backend
from attn_dispatch.integrations.flex_attention import create_block_mask, flex_attention
from tests.support.drop_ins import leaves, with_gradients
from tests.support.helpers import assert_near, int32, targets, traced

pytestmark = pytest.mark.filterwarnings(
    "ignore:flex_attention called without", "ignore:return_lse is deprecated"
)

SHAPE = 2, 4, 40, 16
BOTH = AuxRequest(lse=True, max_scores=True)


@pytest.fixture(autouse=True)
def _pytorch_does_everything_on_a_cpu(monkeypatch):
    """Its unfused code has gradients and `max_scores` on any device, behind two checks."""
    monkeypatch.setattr(flex, "_validate_device", lambda *_: None)
    options = flex._apply_kernel_options
    elsewhere = [torch.empty(0, device="meta")] * 3
    monkeypatch.setattr(flex, "_apply_kernel_options", lambda *x: options(*elsewhere, *x[3:]))
    torch.compiler.reset()


def pytorchs(q, k, v, *arguments, **options):
    out = flex.flex_attention(q.double(), k.double(), v.double(), *arguments, **options)
    return out.to(q.dtype) if isinstance(out, torch.Tensor) else out


def inputs(q=SHAPE, k=None, v=None, device="cpu", dtype=torch.float32):
    return leaves(q, k or q, v or k or q, device=device, dtype=dtype)


def assert_as_pytorch(tensors, ours=flex_attention, **options):
    assert_near(*(with_gradients(f, *tensors, **options) for f in (ours, pytorchs)))


def assert_as_mask_mod(tensors, mask, mask_mod, ours=flex_attention):
    """PyTorch's unfused code reads no lists of blocks, so it gets their meaning as a function."""
    (batch, heads, queries, _), keys = tensors[0].shape, tensors[1].size(2)
    theirs = flex.create_block_mask(mask_mod, batch, heads, queries, keys, "cpu")
    expected = with_gradients(pytorchs, *tensors, block_mask=theirs)
    assert_near(with_gradients(ours, *tensors, block_mask=mask), expected)


def causal(b, h, q_idx, kv_idx):
    return q_idx >= kv_idx


def by_sequence_and_head(b, h, q_idx, kv_idx):
    return (q_idx - kv_idx).abs() <= 3 + 17 * b + 2 * h


def pytorchs_mask(mask_mod=causal, b=None, h=None, sq=40, skv=40, device="cpu", block=16):
    return flex.create_block_mask(mask_mod, b, h, sq, skv, device, block)


def relative_bias(table):
    return lambda s, b, h, m, n: s + table[h, (n - m).clamp(-4, 4) + 4]


SCORE_MODS = {
    "none": None,
    "times_two": lambda s, b, h, m, n: s * 2,
    "squared": lambda s, b, h, m, n: s * s,
    "plus_head": lambda s, b, h, m, n: s + h,
    "causal": lambda s, b, h, m, n: torch.where(m >= n, s, float("-inf")),
    "inverse_causal": lambda s, b, h, m, n: torch.where(m <= n, s, float("-inf")),
    "relative": lambda s, b, h, m, n: s + (m - n) / 8,
    "alibi": lambda s, b, h, m, n: s + torch.exp2(-((h + 1) * 8.0 / 4)) * (n - m),
    "trigonometry": lambda s, b, h, m, n: torch.sin(torch.cos(s)) + torch.tan(b.to(s.dtype)),
    "softcap": lambda s, b, h, m, n: 2 * torch.tanh(s / 2),
    "silu": lambda s, b, h, m, n: torch.nn.functional.silu(s),
    "even_keys": lambda s, b, h, m, n: torch.where(n % 2 == 0, s, -torch.inf),
}
MASK_MODS = {
    "noop": noop_mask,
    "causal": causal,
    "by_sequence_and_head": by_sequence_and_head,
    "empty_rows": lambda b, h, m, n: (m % 3 != 0) & (m < 30),
    "joined": or_masks(and_masks(causal, lambda b, h, m, n: m - n < 5), lambda b, h, m, n: n < 2),
}


@pytest.mark.parametrize("ours", [flex_attention, create_block_mask])
def test_the_signature_starts_with_pytorchs(ours):
    theirs, mine = (
        [(x.name, x.kind, x.default) for x in inspect.signature(f).parameters.values()]
        for f in (getattr(flex, ours.__name__), ours)
    )
    assert mine[: len(theirs)] == theirs


def test_pytorchs_own_samples():
    from torch.testing._internal.hop_db import sample_inputs_flex_attention

    samples = list(sample_inputs_flex_attention(None, "cpu", torch.float32, True))
    assert samples
    for sample in samples:
        *tensors, score_mod, block_mask = sample.input, *sample.args
        assert_as_pytorch(tensors, score_mod=score_mod, block_mask=block_mask)


@targets(None)
@pytest.mark.parametrize("name", SCORE_MODS)
def test_score_mods(name, backend, device):
    assert_as_pytorch(inputs(device=device), score_mod=SCORE_MODS[name])


@targets(None)
@pytest.mark.parametrize("name", MASK_MODS)
def test_block_masks(name, backend, device):
    mask = pytorchs_mask(MASK_MODS[name], 2, 4, device=device)
    assert_as_pytorch(inputs(device=device), score_mod=SCORE_MODS["alibi"], block_mask=mask)


def test_a_captured_tensor_gets_its_gradient():
    def run(attend, q, k, v, table):
        return attend(q, k, v, relative_bias(table), pytorchs_mask())

    tensors = *inputs(), *leaves((4, 9))
    # PyTorch differentiates a captured tensor only when it is compiled.
    theirs = traced(pytorchs)
    assert_near(*(with_gradients(partial(run, f), *tensors) for f in (flex_attention, theirs)))


@pytest.mark.parametrize(
    ("k", "v", "options"),
    [
        ((2, 2, 56, 16), None, {"enable_gqa": True}),
        ((2, 1, 24, 16), (2, 1, 24, 8), {"enable_gqa": True, "scale": 0.7}),
        ((1, 4, 56, 16), None, {"scale": -0.3}),
        ((1, 2, 56, 16), None, {"enable_gqa": True, "scale": 0.0}),
    ],
    ids=["gqa", "narrow_values", "shared_keys", "shared_keys_and_gqa"],
)
def test_shapes_and_scales(k, v, options):
    mask = pytorchs_mask(by_sequence_and_head, 2, 4, 40, k[2])
    score_mod = SCORE_MODS["alibi"]
    assert_as_pytorch(inputs(SHAPE, k, v), score_mod=score_mod, block_mask=mask, **options)


def test_the_lse_is_differentiable():
    def lse(attend, *tensors):
        return attend(*tensors, SCORE_MODS["softcap"], return_lse=True)[1].float()

    q, k, v = inputs()
    v = v.detach()
    assert_near(*(with_gradients(partial(lse, f), q, k, v) for f in (flex_attention, pytorchs)))


@targets(None, "triton")
@pytest.mark.parametrize(
    "score_mod",
    [None, lambda s, b, h, m, n: s * 0, lambda s, b, h, m, n: s * 50 - 3000 * h],
    ids=["plain", "ties", "large"],
)
def test_the_largest_score_of_each_row(score_mod, backend, device):
    tensors, mask = inputs(device=device), pytorchs_mask(MASK_MODS["empty_rows"], device=device)
    with use_backend(backend) if backend else nullcontext():
        out, ours = flex_attention(*tensors, score_mod, mask, return_aux=BOTH)
    expected, theirs = pytorchs(*tensors, score_mod, mask, return_aux=BOTH)
    assert type(ours) is flex.AuxOutput
    assert (ours.lse.requires_grad, ours.max_scores.requires_grad) == (True, False)
    assert ours.max_scores[..., 0].isneginf().all()
    torch.testing.assert_close(out, expected.float(), atol=2e-3, rtol=0)
    torch.testing.assert_close(list(ours), [x.float() for x in theirs], atol=1e-5, rtol=1e-5)


def test_fp64_keeps_its_digits():
    tensors = inputs(dtype=torch.float64)
    ours, theirs = (f(*tensors, return_aux=BOTH) for f in (flex_attention, pytorchs))
    torch.testing.assert_close(ours, theirs, atol=1e-13, rtol=0)


@pytest.mark.parametrize("wanted", [(False, False), (True, False), (False, True)])
def test_only_what_is_asked_for_is_returned(wanted):
    _, extras = flex_attention(*inputs(), return_aux=AuxRequest(*wanted))
    assert tuple(x is not None for x in extras) == wanted


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn])
def test_the_results_have_pytorchs_dtypes(dtype):
    tensors = [x.detach().to(dtype) for x in inputs()]
    out, extras = flex_attention(*tensors, SCORE_MODS["softcap"], return_aux=BOTH)
    assert [x.dtype for x in (out, *extras)] == [dtype, torch.float32, torch.float32]


def test_our_own_block_mask():
    mask = BlockMask.from_mask_mod(by_sequence_and_head, 40, 40, batch_size=2, num_heads=4)
    assert_as_mask_mod(inputs(), mask, by_sequence_and_head)


def test_a_cropped_mask():
    assert_as_mask_mod(inputs((2, 4, 32, 16)), pytorchs_mask(sq=64, skv=64)._adjust(32, 32), causal)


def test_a_mask_whose_lengths_were_lowered():
    mask = pytorchs_mask(sq=80, skv=80)
    mask.seq_lengths = 40, 40
    assert_as_mask_mod(inputs(), mask, causal)


def test_a_mask_for_more_sequences_and_heads():
    assert_as_mask_mod(inputs(), pytorchs_mask(by_sequence_and_head, 3, 5), by_sequence_and_head)


@pytest.mark.parametrize("wrap", [lambda f: f, traced], ids=["eager", "compiled"])
def test_a_sliced_mask_decodes(wrap):
    whole, tensors, ours = pytorchs_mask(), inputs((2, 4, 1, 16), SHAPE), wrap(flex_attention)
    for position in (int32([3]), int32([37])):
        mask = whole[:, :, position // 16]
        mask.seq_lengths = 1, 40
        with pytest.raises(RuntimeError, match="sliced BlockMask"):
            flex_attention(*tensors, block_mask=mask)
        mask.mask_mod = partial(lambda at, b, h, m, n: causal(b, h, m + at[0], n), position)
        assert_as_mask_mod(tensors, mask, mask.mask_mod, ours)


def listed_blocks():
    """Each block of 16 queries sees its own block of keys. Entries past a count mean nothing."""
    counts, indices = int32([[[1, 1, 1]]]), int32([[[[0, 2, 1], [1, 0, 2], [2, 1, 0]]]])
    return flex.BlockMask.from_kv_blocks(counts, indices, BLOCK_SIZE=16, seq_lengths=(40, 40))


def own_block(b, h, q_idx, kv_idx):
    return q_idx // 16 == kv_idx // 16


def first_block(b, h, q_idx, kv_idx):
    return kv_idx < 16


@pytest.fixture
def conversions(monkeypatch):
    made, convert = [], BlockMask.from_flex
    monkeypatch.setattr(BlockMask, "from_flex", lambda mask: made.append(1) or convert(mask))
    return made


def test_a_mask_is_converted_once_and_not_kept_alive(conversions):
    tensors, mask = inputs(), pytorchs_mask(recipes.prefix_lm(int32([3, 20])), 2)
    outs = [flex_attention(*tensors, block_mask=mask) for _ in range(3)]
    assert len(conversions) == 1
    assert torch.equal(outs[0], outs[2])
    reference = weakref.ref(mask)
    del mask
    gc.collect()
    assert reference() is None


def test_changed_lists_are_seen():
    tensors, mask = inputs(), listed_blocks()
    assert_as_mask_mod(tensors, mask, own_block)
    original, mask.kv_indices = mask.kv_indices, torch.zeros_like(mask.kv_indices)
    assert_as_mask_mod(tensors, mask, first_block)
    mask.kv_indices.copy_(original)
    assert_as_mask_mod(tensors, mask, own_block)


def test_lists_that_count_no_writes_are_read_on_each_call():
    tensors = [x.detach() for x in inputs()]
    with torch.inference_mode():
        mask = listed_blocks()
        flex_attention(*tensors, block_mask=mask)
        mask.kv_indices.zero_()
        out = flex_attention(*tensors, block_mask=mask)
    torch.testing.assert_close(out, pytorchs(*tensors, block_mask=pytorchs_mask(first_block)))


def test_a_mask_trains_after_inference():
    tensors, mask = inputs(), pytorchs_mask()
    with torch.inference_mode():
        flex_attention(*tensors, block_mask=mask)
    assert_as_pytorch(tensors, block_mask=mask)


def test_whatever_the_mask_mod_reads_is_seen_afresh():
    tensors, mask, reach = inputs(), listed_blocks(), {"number": 1, "tensor": int32([0, 1])}

    def near(b, h, q_idx, kv_idx):
        return (q_idx - kv_idx).abs() <= reach["number"] + reach["tensor"][b]

    changes = [
        lambda: setattr(mask, "mask_mod", near),
        lambda: reach.update(number=3),
        lambda: reach["tensor"].add_(2),
        lambda: reach.update(tensor=int32([7, 0])),
    ]
    flex_attention(*tensors, block_mask=mask)
    for change in changes:
        change()
        assert_as_mask_mod(tensors, mask, and_masks(own_block, near))


def test_one_graph_serves_new_masks_and_tables(graphs):
    def run(attend, mask, q, k, v, table):
        options = {"enable_gqa": True, "kernel_options": {"BACKEND": "AUTO", "PRESCALE_QK": True}}
        out, extras = attend(q, k, v, relative_bias(table), mask, return_aux=BOTH, **options)
        return out + (extras.lse + extras.max_scores)[..., None]

    compiled = traced(run)
    for lengths in ([3, 20], [39, 0]):
        tensors = *inputs(SHAPE, (1, 2, 40, 16)), *leaves((4, 9))
        mask = pytorchs_mask(recipes.prefix_lm(int32(lengths)), 2)
        results = (partial(f, flex_attention, mask) for f in (compiled, run))
        assert_near(*(with_gradients(f, *tensors) for f in results))
    assert graphs() == 1


def test_compiled_for_any_length():
    compiled = traced(flex_attention, dynamic=True)
    for length in (40, 70):
        mask = pytorchs_mask(sq=length, skv=length)
        assert_as_pytorch(inputs((2, 4, length, 16)), compiled, block_mask=mask)


def test_a_mask_is_built_and_used_under_inductor():
    def run(q, k, v):
        mask = create_block_mask(by_sequence_and_head, 2, 4, 40, 40, "cpu", 32)
        return flex_attention(q, k, v, SCORE_MODS["softcap"], mask)

    tensors, compiled = inputs(), torch.compile(run, fullgraph=True)
    assert_near(*(with_gradients(f, *tensors) for f in (compiled, run)))


def test_overrides_and_checkpoints_work_through_it():
    tensors, mask = inputs(), pytorchs_mask()
    with use_backend("unfused"):
        flex_attention(*tensors)
    assert last_decision().backend == "unfused"
    with use_backend("flash_torch"), pytest.raises(NoBackendError):
        flex_attention(*tensors, block_mask=mask)
    recomputed = partial(checkpoint, flex_attention, use_reentrant=False)
    assert_as_pytorch(tensors, recomputed, block_mask=mask)


@pytest.mark.parametrize(
    ("shapes", "options", "error", "words"),
    [
        ([(4, 40, 16)], {}, ValueError, r"query has shape \[4, 40, 16\]"),
        ([SHAPE, (2, 2, 40, 16)], {}, ValueError, "enable_gqa=True"),
        ([SHAPE, (2, 3, 40, 16)], {"enable_gqa": True}, ValueError, "heads"),
        ([SHAPE, (3, 4, 40, 16)], {}, ValueError, "key has a batch of 3"),
        ([SHAPE, (2, 4, 40, 8)], {}, ValueError, "16"),
        ([], {"return_lse": True, "return_aux": BOTH}, ValueError, "does not go with"),
        ([], {"return_aux": True}, TypeError, "expected an AuxRequest"),
        ([], {"scale": "1"}, TypeError, "scale is a str"),
        ([], {"block_mask": torch.ones(40, 40)}, TypeError, "block_mask is a torch.Tensor"),
        ([], {"block_mask": pytorchs_mask(sq=41)}, ValueError, "built for"),
        ([], {"block_mask": pytorchs_mask(skv=39)}, ValueError, "built for"),
        ([], {"block_mask": pytorchs_mask(h=2)}, ValueError, "built for"),
        ([], {"kernel_options": {"BLOCK_M": 64}}, NotImplementedError, "BLOCK_M=64"),
        ([], {"kernel_options": {"BACKEND": "FLASH"}}, NotImplementedError, "use_backend"),
        ([], {"kernel_options": ["BACKEND"]}, TypeError, "expected a dict"),
    ],
)
def test_bad_input_is_named(shapes, options, error, words):
    with pytest.raises(error, match=words):
        flex_attention(*inputs(*shapes), **options)


LISTS = [
    f"{kind}{side}_{part}"
    for kind in ("", "full_")
    for side in ("kv", "q")
    for part in ("num_blocks", "indices")
]


@pytest.mark.parametrize("block", [16, 128, (32, 48), 256])
@pytest.mark.parametrize(
    ("mask_mod", "b", "h"), [(causal, 2, None), (by_sequence_and_head, 2, 3), (noop_mask, None, 2)]
)
def test_create_block_mask_gives_pytorchs_lists(mask_mod, b, h, block):
    ours, theirs = (
        f(mask_mod, b, h, 520, 384, "cpu", block)
        for f in (create_block_mask, flex.create_block_mask)
    )
    assert type(ours) is flex.BlockMask
    assert (ours.shape, ours.BLOCK_SIZE) == (theirs.shape, theirs.BLOCK_SIZE)
    assert ours.mask_mod is mask_mod
    for name in LISTS:
        torch.testing.assert_close(getattr(ours, name), getattr(theirs, name), check_stride=True)


def test_create_block_mask_without_full_blocks():
    mask = create_block_mask(causal, None, None, 40, 40, "cpu", 16, separate_full_blocks=False)
    assert mask.full_kv_indices is None
    assert mask.kv_num_blocks.tolist() == [[[1, 2, 3]]]
    assert_as_mask_mod(inputs(), mask, causal)


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"BLOCK_SIZE": 24}, NotImplementedError, "multiple of 16"),
        ({"BLOCK_SIZE": (16,)}, TypeError, "BLOCK_SIZE is"),
        ({"compute_dq_write_order": True}, NotImplementedError, "compute_dq_write_order"),
        ({"B": 0}, ValueError, "B is 0"),
        ({"Q_LEN": 4.0}, TypeError, "Q_LEN is 4.0"),
    ],
)
def test_create_block_mask_names_what_it_refuses(options, error, words):
    with pytest.raises(error, match=words):
        create_block_mask(causal, **{"B": 1, "H": 1, "Q_LEN": 8, "KV_LEN": 8} | options)
