"""The serving workloads at sizes for a CPU, and what the FlashInfer peers make of them."""

import sys
from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch

from attn_dispatch.bench import checking, flashinfer_peer, runner
from attn_dispatch.bench.runner import DISPATCHER, FLASHINFER, PEERS, run_workload
from attn_dispatch.bench.workload_files import find_workloads, shipped_workloads
from attn_dispatch.bench.workloads import Workload
from attn_dispatch.cli.bench import _contenders
from attn_dispatch.testing.oracle import textbook_attention

CPU = torch.device("cpu")
WORKLOADS = shipped_workloads("serving_workloads.toml")
SIZES = {"name": "a", "heads": 4, "kv_heads": 2, "head_dim": 64, "train": False}
GROUPS = Workload(
    **SIZES,
    batch=5,
    new_tokens=(3, 1, 9, 1, 2),
    cached=(11, 9, 17, 30, 12),
    page_size=4,
    shared_prefix=8,
    shared_by=2,
).checked()


@pytest.fixture(autouse=True)
def _small(monkeypatch):
    monkeypatch.setattr("attn_dispatch.bench.workloads._CPU_SEQLEN", 256)
    monkeypatch.setattr(runner, "copy_bandwidth", lambda _device: 1e9)
    monkeypatch.setattr(runner, "host_us", lambda *_: 1.0)


def small(name):
    return find_workloads([name], CPU)[0].checked()


def run(workload, *contenders):
    return run_workload(workload, contenders, CPU, 1, lambda _stage: None)


def test_no_name_hides_another():
    assert WORKLOADS.keys().isdisjoint(
        shipped_workloads() | shipped_workloads("mod_workloads.toml")
    )


@pytest.mark.parametrize("name", [name for name in WORKLOADS if name.endswith("_invariant")])
def test_an_invariant_workload_differs_in_nothing_else(name):
    plain = (shipped_workloads() | WORKLOADS)[name.removesuffix("_invariant")]
    assert WORKLOADS[name] == plain.model_copy(update={"name": name, "batch_invariant": True})
    assert small(name).arguments(CPU)["batch_invariant"] is True
    assert {result.status for result in run(small(name), *PEERS)} == {"unsupported"}


@pytest.mark.parametrize("name", WORKLOADS)
def test_we_are_right_and_each_peer_is_right_or_refuses(name):
    # Only a GPU's backends are batch invariant.
    workload = small(name).model_copy(update={"batch_invariant": False})
    ours, *theirs = run(workload, DISPATCHER, *PEERS)
    assert ours.status == "ok", ours.note
    assert {result.status for result in theirs} <= {"ok", "unsupported"}


@pytest.mark.parametrize("name", ["mla_decode", "mla_decode_4_tokens", "mla_decode_fp8"])
def test_latent_values_are_a_view_of_the_keys_in_every_call(name, monkeypatch):
    attention, views = runner.attention, []

    def noting(q, k, v, **options):
        views.append(v._base is k and v.data_ptr() == k.data_ptr() and v.size(-1) == 512)
        return attention(q, k, v, **options)

    monkeypatch.setattr(runner, "attention", noting)
    assert run(small(name), DISPATCHER)[0].total_ms
    assert set(views) == {True}


def test_some_heads_stand_for_a_large_latent_group(monkeypatch):
    workload = small("mla_decode_128").model_copy(update={"heads": 128})
    assert checking.Checker(workload, workload.arguments(CPU)).reference.exact["out"].size(2) == 15
    attention = runner.attention
    assert run(workload, DISPATCHER)[0].status == "ok"
    monkeypatch.setattr(runner, "attention", lambda **x: attention(**x).roll(64, 2))
    assert run(workload, DISPATCHER)[0].status == "wrong"


def test_each_group_shares_its_prefix_and_nothing_else():
    arguments = GROUPS.arguments(CPU)
    table = arguments["page_table"].tolist()
    assert [table[row][:2] for row in (0, 2)] == [table[row][:2] for row in (1, 3)]
    own = [row[2 : -(-keys // 4)] for row, keys in zip(table, GROUPS.cached, strict=True)]
    pages = [page for row in own + [row[:2] for row in table[::2]] for page in row]
    assert sorted(pages) == list(range(arguments["k"].size(0)))
    assert arguments["seqlens_prefix"].tolist() == [8] * 5
    assert GROUPS.input_bytes() == sum(arguments[name].nbytes for name in "qkv")


def test_flops_count_every_query_and_bytes_each_key_once():
    pairs = sum(keys - back for rows, keys in GROUPS.sizes() for back in range(rows))
    assert GROUPS.flops() == pairs * 4 * 4 * 64
    assert GROUPS.cache_bytes() == (sum(GROUPS.cached) - 2 * 8) * 2 * 128 * 2
    windowed = GROUPS.model_copy(update={"window": 2})
    assert windowed.cache_bytes() == (2 + 3 + 1 + 11 + 3 + 4) * 2 * 128 * 2
    assert WORKLOADS["mla_decode"].cache_bytes() == 32 * 4096 * 576 * 2
    assert WORKLOADS["mla_decode_fp8"].cache_bytes() == 32 * 4096 * 576


@pytest.mark.parametrize("name", WORKLOADS)
def test_the_check_fits_a_gpu(name):
    assert WORKLOADS[name].input_bytes() + checking.oracle_bytes(WORKLOADS[name]) < 10 << 30


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"cached": ()}, "new_tokens needs cached and page_size"),
        ({"new_tokens": (1, 1)}, "expected 5 lengths"),
        ({"new_tokens": (4, 1, 1, 1, 1)}, "has 11 keys; expected at least 12"),
        ({"seqlen": 2}, "seqlen does not go with new_tokens"),
        ({"shared_prefix": 6}, "whole pages of 4"),
        ({"shared_prefix": 0}, "shared_by needs shared_prefix"),
        ({"latent": True}, "latent needs head_dim_v"),
        ({"latent": True, "head_dim_v": 65}, "expected at most 64"),
    ],
)
def test_fields_that_do_not_fit_are_named(changes, words):
    with pytest.raises(ValueError, match=words):
        GROUPS.model_copy(update=changes).checked()


def test_flashinfer_runs_only_if_it_is_installed_or_named(monkeypatch):
    monkeypatch.setattr(flashinfer_peer, "is_installed", lambda: False)
    assert FLASHINFER.keys().isdisjoint(_contenders(None) + _contenders("peers"))
    assert _contenders("peer:flashinfer") == ["peer:flashinfer"]
    monkeypatch.setattr(flashinfer_peer, "is_installed", lambda: True)
    assert FLASHINFER.keys() <= set(_contenders("peers"))


class Paged:
    """What FlashInfer's wrappers mean by their compressed rows, computed by the oracle."""

    def __init__(self, *_, **__):
        pass

    def plan(self, qo_indptr, kv_indptr, kv_indices, lengths, *, page_size, causal, **_):
        rows = [kv_indices[start:stop] for start, stop in pairwise(kv_indptr.tolist())]
        self.arguments = {
            "qkv_format": "thd",
            "attn_mask_type": "causal_bottom_right" if causal else "no_mask",
            "cu_seqlens_q": qo_indptr,
            "page_table": torch.nn.utils.rnn.pad_sequence(rows, batch_first=True),
            "seqlens_kv": self.lengths_of(lengths, (kv_indptr.diff() - 1) * page_size),
        }

    def lengths_of(self, lengths, _in_full_pages):
        return lengths

    def run(self, q, cache, out=None, **_):
        answer = textbook_attention(q.float(), *(x.float() for x in cache), **self.arguments)
        return (answer.out if out is None else out.copy_(answer.out)), answer.lse.T


class Latent(Paged):
    def run(self, q_nope, q_pe, ckv, kpe, out):
        cache = torch.cat((ckv, kpe), 2)[:, :, None], ckv[:, :, None]
        return super().run(torch.cat((q_nope, q_pe), 2), cache, out)[0]


class Prefill(Paged):
    def lengths_of(self, lengths, in_full_pages):
        return in_full_pages + lengths


class Cascade(Paged):
    def plan(self, *arrays, causal, **options):
        self.levels = Prefill(), Prefill()
        for index, level in enumerate(self.levels):
            level.plan(*(x[index] for x in arrays), causal=causal and index == 1, **options)

    def run(self, q, cache):
        first, second = (level.run(q, cache) for level in self.levels)
        return merge_in_place(*first, *second)


def merge_in_place(out, lse, other, other_lse):
    return out.lerp_(other, torch.sigmoid(other_lse - lse)[..., None].to(out.dtype))


@pytest.mark.parametrize(
    ("name", "peer"),
    [
        *((x, "peer:flashinfer") for x in ("mla_decode_uneven", "mla_decode_4_tokens")),
        *((x, y) for x in ("mixed_step_drafts", "draft_2", None) for y in list(FLASHINFER)[:2]),
    ],
)
def test_each_workload_means_the_same_to_flashinfer(name, peer, monkeypatch):
    library = SimpleNamespace(
        BatchAttention=Paged,
        BatchMLAPagedAttentionWrapper=Latent,
        BatchPrefillWithPagedKVCacheWrapper=Prefill,
        MultiLevelCascadeAttentionWrapper=Cascade,
        merge_state_in_place=merge_in_place,
    )
    monkeypatch.setitem(sys.modules, "flashinfer", library)
    monkeypatch.setitem(sys.modules, "flashinfer.mla", library)
    monkeypatch.setattr(flashinfer_peer, "require_half_on_gpu", lambda _arguments: None)
    monkeypatch.setattr(flashinfer_peer, "_WORKSPACE_BYTES", 1)
    (result,) = run(small(name) if name else GROUPS, peer)
    assert result.status == "ok", result.note
