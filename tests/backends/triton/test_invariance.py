"""With `batch_invariant=True` a query's output and LSE have the same bits in every kind of call."""

import random
from itertools import accumulate

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

from attn_dispatch import Platform, attention, last_decision, quantize_fp8
from tests.support.helpers import HAS_GPU, assert_right, half, int32
from tests.support.paged import into_pages

pytest.importorskip("triton")

from attn_dispatch.backends.triton.kernels import invariant

DEVICE = "cuda" if HAS_GPU else "cpu"
FASTEST = "hopper" if Platform.current(DEVICE).sm == 90 else "triton"
LONGEST = 5000 if HAS_GPU else 150

pytestmark = [pytest.mark.gpu] * HAS_GPU

# Query heads, KV heads, head sizes, and options. Every model is causal.
MODELS = {
    "llama": (8, 2, 128, 128, {}),
    "gpt_oss": (7, 1, 64, 64, {"window_size": (LONGEST * 3 // 5, 0), "sinks": True}),
    "gemma": (2, 1, 256, 256, {"softcap": 4.0}),
    "bloom": (3, 3, 80, 80, {"alibi_slopes": True}),
    "fp32": (2, 1, 24, 24, {"dtype": torch.float32}),
    "fp8": (4, 2, 128, 128, {"fp8": True}),
    "latent": (4, 1, 576, 512, {"is_latent": True}),
}


@pytest.fixture(autouse=True)
def _short_segments(monkeypatch):
    if not HAS_GPU:
        monkeypatch.setattr(invariant, "SEGMENT_KEYS", 64)


class Model:
    """Some sequences, and the ways to attend for the tokens of each from `first` to `stop`."""

    def __init__(self, name, lengths):
        heads, heads_kv, dim, self.dim_v, options = MODELS[name]
        self.options = options = dict(options)
        dtype, self.is_latent = options.pop("dtype", half(DEVICE)), options.pop("is_latent", False)
        for per_head in {"sinks", "alibi_slopes"} & options.keys():
            options[per_head] = torch.rand(heads, device=DEVICE) / 100
        sizes = (heads, dim), (heads_kv, dim), (heads_kv, self.dim_v)
        q, k, v = (torch.randn(sum(lengths), *x, device=DEVICE).to(dtype) for x in sizes)
        self.is_fp8 = options.pop("fp8", False)
        if self.is_fp8:  # They are held in 16 bits, as PyTorch cannot pad or index FP8.
            (k, options["k_descale"]), (v, options["v_descale"]) = (
                quantize_fp8(x, heads_kv, qkv_format="thd") for x in (k, v)
            )
        self.q, self.k, self.v = (x.to(dtype).split(lengths) for x in (q, k, v))

    def arguments(self, q, k, v, **layout):
        if self.is_fp8:
            k, v = k.to(torch.float8_e4m3fn), v.to(torch.float8_e4m3fn)
        options = {"attn_mask_type": "causal_bottom_right", **self.options, **layout}
        options |= {"batch_invariant": True, "return_lse": True}
        return {"q": q, "k": k, "v": k[..., : self.dim_v] if self.is_latent else v, **options}

    def attend(self, *tensors, **layout):
        out, lse = attention(**self.arguments(*tensors, **layout))
        is_portable = "attention_mask" in layout or tensors[0].dtype == torch.float32
        assert last_decision().backend == ("triton" if is_portable else FASTEST)
        return torch.cat((out.detach().float(), lse.detach().mT[..., None]), -1)

    def alone(self, n):
        """The whole sequence, as in training."""
        q = self.q[n][None].clone().requires_grad_(not (self.is_fp8 or self.is_latent))
        return self.attend(q, self.k[n][None], self.v[n][None], attn_mask_type="causal")[0]

    def cut(self, spans):
        q = [self.q[n][first:stop] for n, first, stop in spans]
        return q, *([x[n][:stop] for n, _, stop in spans] for x in (self.k, self.v))

    def right_padded(self, spans):
        q, k, v = self.cut(spans)
        lengths = {"seqlens_q": lengths_of(q), "seqlens_kv": lengths_of(k)}
        found = self.attend(*(pad_sequence(x, True, torch.nan) for x in (q, k, v)), **lengths)
        return [row[: len(x)] for row, x in zip(found, q, strict=True)]

    def left_padded(self, spans):
        q, k, v = self.cut(spans)
        padded = [pad_sequence(x, True, torch.nan, "left") for x in (q, k, v)]
        masks = tuple(x[:, :, 0, 0].isnan() for x in padded[:2])
        found = self.attend(*padded, attention_mask=masks)
        return [row[-len(x) :] for row, x in zip(found, q, strict=True)]

    def packed(self, spans):
        q, k, v = self.cut(spans)
        layout = offsets_of("q", q) | offsets_of("kv", k)
        return self.attend(*map(torch.cat, (q, k, v)), **layout).split([len(x) for x in q])

    def paged(self, spans):
        q, k, v = self.cut(spans)
        k_pool, v_pool, table = into_pages(list(zip(k, v, strict=True)), 16, LONGEST // 16 + 3)
        layout = offsets_of("q", q) | {"page_table": table, "seqlens_kv": lengths_of(k)}
        return self.attend(torch.cat(q), k_pool, v_pool, **layout).split([len(x) for x in q])

    def one_by_one(self, spans):
        rows = zip(*self.cut(spans), strict=True)
        return [self.attend(*(x[None] for x in tensors))[0] for tensors in rows]


def lengths_of(tensors):
    return int32([len(x) for x in tensors], DEVICE)


def offsets_of(side, tensors):
    offsets = int32([0, *accumulate(map(len, tensors))], DEVICE)
    longest = max(map(len, tensors))
    return {"qkv_format": "thd", f"cu_seqlens_{side}": offsets, f"max_seqlen_{side}": longest}


@pytest.mark.parametrize("layout", ["right_padded", "left_padded", "packed", "paged", "one_by_one"])
@pytest.mark.parametrize("name", MODELS)
def test_the_bits_are_those_of_the_whole_sequence_alone(name, layout):
    draw = random.Random(name + layout)
    lengths = [LONGEST, draw.randint(1, LONGEST // 2), *[draw.randint(1, LONGEST)] * HAS_GPU]
    model = Model(name, lengths)
    whole = [model.alone(n) for n in range(len(lengths))]
    # Decode steps, draft tokens, and chunks or prefills, each in a batch of its own order.
    for most in (1, 5, LONGEST) * (4 if HAS_GPU else 1):
        spans = []
        for n in draw.sample(range(len(lengths)), len(lengths)):
            stop = draw.randint((lengths[n] + 1) // 2, lengths[n])
            spans.append((n, max(stop - draw.randint(1, most), 0), stop))
        for found, (n, first, stop) in zip(getattr(model, layout)(spans), spans, strict=True):
            assert torch.equal(found.view(torch.int32), whole[n][first:stop].view(torch.int32))


@pytest.mark.parametrize("tokens", [1, LONGEST])
@pytest.mark.parametrize("name", MODELS)
def test_those_bits_are_right(name, tokens):
    model = Model(name, [LONGEST])
    tensors = (x[0][None] for x in model.cut([(0, LONGEST - tokens, LONGEST)]))
    assert_right(None, model.arguments(*tensors), None)


def test_a_long_decode_spreads_its_segments_over_programs(monkeypatch):
    grids, launch = [], invariant.launch
    monkeypatch.setattr(invariant, "launch", lambda *x, **y: grids.append(x[1]) or launch(*x, **y))
    Model("llama", [LONGEST]).one_by_one([(0, LONGEST - 1, LONGEST)])
    assert grids == [(2, 3), (2, 1)]
