"""The cut of the scores, what travels, and what the selector expects of it. In one process."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from attn_dispatch import (
    AttentionParams,
    NoBackendError,
    Platform,
    get_attention_backend,
    use_backend,
)
from attn_dispatch.bench import ring
from attn_dispatch.core.chunks import Chunks
from attn_dispatch.core.pieces import Rule, piece_params
from attn_dispatch.parallel.schedule import Job, gathered_blocks, ring_steps
from attn_dispatch.selection.across_ranks import across_ranks
from attn_dispatch.selection.traits import traits_of
from tests.support.helpers import int32
from tests.support.sharded import own_rows

CPU, H100 = torch.device("cpu"), Platform.named("h100")
sides = st.sampled_from([-1, 0]) | st.integers(0, 40)
rules = st.builds(Rule, sides, sides, st.booleans())


@st.composite
def chunks(draw):
    ranks, sizes = (
        draw(st.integers(1, 5)),
        draw(st.lists(st.integers(0, 6), min_size=1, max_size=3)),
    )
    lengths = [draw(st.just(2 * ranks * size) | st.integers(0, 2 * ranks * size)) for size in sizes]
    return Chunks(ranks, tuple(sizes), tuple(lengths), 2 * sum(sizes))


def in_band(rule, ahead):
    return ((rule.left < 0) | (-ahead <= rule.left)) & ((rule.right < 0) | (ahead <= rule.right))


def visible(cut, rule):
    """Over the rows of whole sequences."""
    stored = 2 * cut.ranks * np.array(cut.sizes)
    sequence, row = np.arange(stored.size).repeat(stored), np.arange(stored.sum())
    live = row - (stored.cumsum() - stored)[sequence] < np.array(cut.lengths)[sequence]
    together = (sequence[:, None] == sequence) & live[:, None] & live
    return together & in_band(rule, row - row[:, None])


def rows_held(cut):
    starts = int32([0, *cut.sizes]).cumsum(0) * 2 * cut.ranks
    return [own_rows(int(starts[-1]), starts, rank, cut.ranks) for rank in range(cut.ranks)]


def count_scores(counts, blocks, rule, query_rows, key_rows):
    """Adds what the kernels would compute."""
    for block in blocks:
        queries, keys = block.queries.of(query_rows, 0), block.keys.of(key_rows, 0)
        sizes = (starts.diff().tolist() for starts in block.starts)
        firsts = 0
        for i, j in zip(*map(torch.split, (queries, keys), sizes), strict=True):
            ahead = np.arange(len(j)) - np.arange(len(i))[:, None]
            band = {"own": rule, "full": Rule(-1, -1, False), "causal": Rule(-1, 0, False)}
            assert block.kind == "full" or len(i) == len(j)
            counts[np.ix_(i, j)] += in_band(band[block.kind], ahead)
            if block.distances is not None:
                distances = block.distances[0, firsts : firsts + len(i), None] + torch.arange(
                    len(j)
                )
                assert distances.equal((i[:, None] - j).abs())
            firsts += len(i)


@settings(max_examples=300)
@given(chunks(), rules)
def test_the_ring_computes_each_visible_score_once_and_sends_only_what_is_seen(cut, rule):
    expected, held = visible(cut, rule), rows_held(cut)
    counts = np.zeros(expected.shape, int)
    steps = [ring_steps(Job(cut, cut, rule, rank, CPU)) for rank in range(cut.ranks)]
    for rank in range(cut.ranks):
        for number, step in enumerate(steps[rank]):
            keys = [held[rank]] * (number == 0)
            for source, count in step.received.items():
                keys.append(steps[source][number].sent[rank].of(held[source], 0))
                assert len(keys[-1]) == count
                assert expected[np.ix_(held[rank], keys[-1])].any(0).all()
            assert all(rank in steps[target][number].received for target in step.sent)
            keys = torch.cat(keys)
            count_scores(counts, step.blocks, rule, held[rank], keys)
    assert (counts == expected).all()


@settings(max_examples=200)
@given(chunks(), rules)
def test_a_gather_computes_each_visible_score_once(cut, rule):
    expected = visible(cut, rule)
    counts = np.zeros(expected.shape, int)
    for rank, rows in enumerate(rows_held(cut)):
        blocks = gathered_blocks(Job(cut, cut, rule, rank, CPU))
        count_scores(counts, blocks, rule, rows, torch.arange(len(expected)))
    assert (counts == expected).all()


def test_a_causal_ring_gives_all_ranks_equal_work_and_copies_no_rows():
    cut = Chunks(8, (16,), (256,), 32)
    for rank in range(8):
        own, *others = ring_steps(Job(cut, cut, Rule(-1, 0, False), rank, CPU))
        assert [(block.kind, block.seqlens) for block in own.blocks] == [("own", (32, 32))]
        work = [sum(np.prod(block.seqlens) for block in step.blocks) for step in others]
        assert work == [1024, 1024, 1024, 512]
        blocks = [block for step in others for block in step.blocks]
        assert len(blocks) <= 5
        assert all(isinstance(rows.which, slice) for block in blocks for rows in block[1:3])


@settings(max_examples=100)
@given(st.integers(2, 7), st.integers(1, 70), rules, st.sampled_from(["p2p", "all_gather"]))
def test_the_selector_has_seen_every_call_of_every_rank(ranks, size, rule, mode):
    params = AttentionParams(
        max_seqlen_q=2 * ranks * size,
        window_size=rule[:2],
        alibi_slopes_shape=(16,) if rule.has_alibi else None,
        cp_size=ranks,
        cp_comm_type=mode,
    )
    cut, known = (
        Chunks(ranks, (size,), (2 * ranks * size,), 2 * size),
        across_ranks(params)[0].traits,
    )
    for rank in range(ranks):
        job = Job(cut, cut, Rule.of(params), rank, CPU)
        in_ring = [block for step in ring_steps(job) for block in step.blocks]
        for block in in_ring if mode == "p2p" else gathered_blocks(job):
            call = piece_params(params.on_one_rank(), block.kind, *block.seqlens)
            assert traits_of(call)._replace(cp_comm_type=mode) in known


def decision_for(**fields):
    llama = {"num_heads": 32, "num_gqa_groups": 8, "head_dim_qk": 128, "max_seqlen_q": 65536}
    fields = {**llama, "attn_mask_type": "causal", "cp_size": 8, **fields}
    return get_attention_backend(AttentionParams(**fields), H100)


def test_the_decision_names_the_mode_and_goes_by_the_pieces():
    assert decision_for().summary().startswith("hopper on h100 (sm90) (p2p over 8 ranks)")
    assert "(p2p over 8 ranks)" in decision_for(window_size=(4095, 0), qkv_format="thd").explain()
    assert decision_for(cp_size=1).context_parallel is None
    alibi = {"core_attention_bias_type": "alibi"}
    assert "cudnn_frontend" in decision_for(**alibi, cp_comm_type="a2a").available
    gathered = decision_for(**alibi, cp_comm_type="all_gather")
    assert set(gathered.available) == {"hopper", "triton", "unfused"}
    # Only some ranks would meet 64 keys, on which this backward pass can give NaN.
    with use_backend("cudnn_torch"), pytest.raises(NoBackendError, match="halfway through a tile"):
        decision_for(max_seqlen_q=1024)


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"core_attention_bias_type": "post_scale_bias"}, "cp_bias"),
        ({"mask_tensor": "padding", "cp_comm_type": "all_gather"}, "cp_padding_mask"),
        ({"attn_mask_type": "arbitrary"}, "cp_arbitrary_mask"),
        ({"max_seqlen_kv": 1024}, "cp_unequal_lengths"),
        ({"alibi_slopes_shape": (32,), "return_max_logit": True}, "cp_alibi_max_logit"),
        ({"is_paged": True, "cp_comm_type": "a2a"}, "cp_paged"),
        ({"kv_dtype": torch.float8_e4m3fn, "is_training": False}, "cp_fp8"),
        ({"cp_comm_type": "a2a", "cp_size": 64}, "num_heads"),
        (
            {"max_seqlen_q": 1000, "max_seqlen_kv": 1024, "attn_mask_type": "no_mask"},
            "max_seqlen_q",
        ),
    ],
)
def test_what_no_backend_can_share_is_refused_with_its_reason(fields, reason):
    with pytest.raises(NoBackendError) as caught:
        decision_for(**fields)
    assert [each.field for each in caught.value.decision.rejected["triton"]] == [reason]


def test_the_ring_benchmark_checks_and_times_every_rank(capsys):
    ring.main(24, 3)
    assert "3 ranks on" in capsys.readouterr().out
