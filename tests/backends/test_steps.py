"""A server's steps on our kernels: any mix of lengths, latent caches, and shared prefixes."""

import random

import pytest
import torch

from attn_dispatch import BlockMask, NoBackendError, attention, quantize_fp8
from tests.support.helpers import HAS_GPU, assert_right, int32, on_gpu
from tests.support.paged import step
from tests.support.spies import launches_of, replace_passes

pytest.importorskip("triton")

from attn_dispatch.backends.hopper import steps
from attn_dispatch.backends.hopper.backend import BACKEND
from attn_dispatch.backends.triton.kernels import decode, prefixes, splits

KERNEL = {"triton": "decode_kernel", "hopper": "step_kernel"}
SCALE = 12 if HAS_GPU else 1
"""A GPU needs longer sequences before each of its programs has a share."""

our_kernels = pytest.mark.parametrize(
    ("kernels", "device"),
    [(name, "cpu") for name in ("triton", "hopper") if not HAS_GPU]
    + [on_gpu(name) for name in ("triton", "hopper")],
)


@pytest.fixture
def backend(kernels, device, monkeypatch):
    """The matrix gives `hopper` no CPU, so there its passes run under the portable ones' name."""
    if kernels == "hopper" and device == "cpu":
        replace_passes(monkeypatch, "triton", forward=BACKEND.forward, backward=BACKEND.backward)
    return kernels if device == "cuda" else "triton"


@pytest.fixture
def launched():

    with launches_of(steps, decode, prefixes) as names:
        yield names


@our_kernels
@pytest.mark.parametrize("seed", range(12 if HAS_GPU else 4))
def test_any_mix_of_chunks_drafts_and_single_tokens(
    kernels, backend, device, seed, schedules, launched
):
    draw = random.Random(seed)
    new = [
        draw.randint(60, 140 * SCALE),
        1,
        0,
        draw.randint(2, 9),
        *[1] * draw.randint(0, 3 * SCALE),
    ]
    draw.shuffle(new)
    total = [n + draw.choice((0, 17, 130, 300 * SCALE)) for n in new]
    heads, page_size = ((6, 2), (7, 1), (3, 3))[seed % 3], (16, 1, 48)[seed % 3]
    dim = (128, 64, 80)[seed % 3] if HAS_GPU else 16
    arguments = step(new, total, device, *heads, dim, None, page_size, is_packed=seed % 2 == 0)
    if seed % 4 > 1:
        arguments |= {"window_size": (150, 0), "sinks": torch.randn(heads[0], device=device)}
    assert_right(backend, arguments, None)
    assert set(launched) == {KERNEL[kernels]}
    assert schedules[0].shares > 1


@our_kernels
@pytest.mark.parametrize("dims", [(40, 24), (192, 128), (256, 256)], ids=str)
def test_alibi_and_a_softcap_at_other_head_sizes(kernels, backend, device, dims, launched):
    arguments = step([20, 3], [200 * SCALE, 70], device, 8, 2, *dims)
    arguments |= {"alibi_slopes": torch.rand(2, 8, device=device) / 50, "softcap": 3.0}
    assert_right(backend, arguments, None)
    assert set(launched) == {KERNEL[kernels]}


@our_kernels
def test_more_sequences_than_are_looked_at_at_once(kernels, backend, device, schedules):
    new, total = [0] * 600, [0] * 600
    for at, tokens in ((3, 70), (127, 1), (128, 2), (511, 1), (512, 40), (599, 1)):
        new[at], total[at] = tokens, tokens + 150
    arguments = step(new, total, device, 2, 1, 64 if HAS_GPU else 16, page_size=64)
    assert_right(backend, arguments, None)
    assert schedules[0].shares > 1


@our_kernels
@pytest.mark.parametrize(
    ("tokens", "heads", "dims"),
    [(1, 16, (576, 512)), (8, 10, (576, 512)), (2, 128, (576, 512)), (3, 4, (288, 256))],
    ids=str,
)
def test_a_latent_cache(kernels, backend, device, tokens, heads, dims, schedules, launched):
    new, total = [tokens, 1, tokens], [150 * SCALE, 1, 70]
    arguments = step(new, total, device, heads, 1, *dims, is_packed=tokens == 8, is_latent=True)
    assert_right(backend, arguments | {"softmax_scale": 0.07}, None)
    assert set(launched) == {"latent_kernel" if kernels == "hopper" else "decode_kernel"}
    assert schedules[0].shares > 1


@our_kernels
@pytest.mark.parametrize("form", ["contiguous", "fp8", "separate", "prefill"])
def test_other_forms_of_a_latent_cache(kernels, backend, device, form, launched):
    tokens = 130 if form == "prefill" else 2
    arguments = step([tokens] * 2, [140, 133], device, 2, 1, 576, 512, 160, False)
    k, table = arguments["k"].nan_to_num(), arguments["page_table"]
    if form == "contiguous":
        k = k[arguments.pop("page_table")[:, 0]]
    elif form == "fp8":
        k, descale = quantize_fp8(k)
        arguments |= {"k_descale": descale, "v_descale": descale, "page_table": table}
    arguments |= {"k": k} if form == "separate" else {"k": k, "v": k[..., :512]}
    assert_right(backend, arguments, None)
    is_portable = kernels == "triton" or form in ("fp8", "separate")
    assert set(launched) == {"decode_kernel" if is_portable else "latent_kernel"}


@our_kernels
def test_items_count_for_fewer_steps_before_units_overflow(
    kernels, backend, device, schedules, monkeypatch
):
    schedule_for = splits.schedule_for
    monkeypatch.setattr(splits, "schedule_for", lambda *x: schedule_for(*x)._replace(most_steps=2))
    arguments = step([70, 1], [600, 900], device, 2, 1, 64 if HAS_GPU else 16, page_size=64)
    assert_right(backend, arguments, None)
    assert schedules[0].shares > 1
    assert schedules[0].most_steps * schedules[0].items * 2 < 2**30


def test_a_latent_prefill_keeps_all_rows_of_a_block_mask():
    device = "cuda" if HAS_GPU else "cpu"
    q, k = torch.randn(2, 1, 200, 1, 576, device=device).half()
    block_mask = BlockMask.from_mask_mod(lambda b, h, i, j: j <= i, 200, 200, device=device)
    arguments = {"q": q, "k": k, "v": k[..., :512], "block_mask": block_mask}
    assert_right(None, arguments, None)
    with pytest.raises(NoBackendError, match="at most 127 queries"):
        attention(**arguments, backend="triton")


def forked(device, new=(1, 2, 1, 1, 3, 20, 0, 1), **options):
    """Sequences 0, 3, 4 and 5 share five pages, and 1, 6 and 7 two others."""
    shared = [(3, 0, 5), (4, 0, 5), (5, 0, 5), (6, 1, 2), (7, 1, 2)]
    total = [100, 40, 90, 81, 150, 120, 32, 33]
    arguments = step(new, total, device, 8, 2, 64 if HAS_GPU else 16, shared=shared, **options)
    return arguments | {"seqlens_prefix": int32([85, 32, 0, 80, 95, 80, 32, 32], device)}


@our_kernels
@pytest.mark.parametrize("is_packed", [True, False])
def test_a_shared_prefix_is_read_once(kernels, backend, device, is_packed, monkeypatch):
    arguments, keys_read = forked(device, is_packed=is_packed), []
    arguments |= {"sinks": torch.randn(8, device=device), "softcap": 5.0}
    forward = prefixes.forward

    def count(attend, call):
        queries = call.queries.lengths(8, device)
        keys_read.append((call.used_kv * (queries > 0)).tolist())
        return attend(call)

    monkeypatch.setattr(prefixes, "forward", lambda x, run: forward(x, lambda y: count(run, y)))
    assert_right(backend, arguments, None)
    # The sequence with 20 new tokens stays alone, and the one with none reads nothing.
    assert keys_read[:2] == [[20, 8, 90, 1, 70, 120, 0, 1], [80, 32, 0, 0, 0, 0, 0, 0]]


@our_kernels
@pytest.mark.parametrize("fault", ["too_long", "negative", "other_pages", "all_keys", "window"])
def test_a_wrong_prefix_changes_no_result(kernels, backend, device, fault, launched):
    arguments = forked(device)
    if fault == "too_long":
        arguments["seqlens_prefix"] = arguments["seqlens_kv"].clone()
    elif fault == "negative" and device == "cuda":  # On a CPU it is refused.
        arguments["seqlens_prefix"][::2] = -(2**31)
    elif fault == "other_pages":
        arguments["page_table"][3, 1] = arguments["page_table"][2, 1]
    elif fault == "all_keys":
        arguments["seqlens_kv"][3], arguments["attn_mask_type"] = 80, "padding"
        arguments["sinks"] = torch.full((8,), 4.0, device=device)
    elif fault == "window":
        arguments["window_size"] = 30, 0
    assert_right(backend, arguments, None)
    assert ("_join_kernel" in launched) == (fault != "window")


@our_kernels
def test_gradients_pass_through_shared_pages(kernels, backend, device, launched):
    arguments = forked(device, new=(1, 2, 1, 1, 3, 2, 1, 1)) | {"return_lse": False}
    arguments |= {name: arguments[name].nan_to_num() for name in "kv"}
    assert_right(backend, arguments)
    assert "_join_kernel" in launched


@pytest.mark.parametrize(("backend", "device"), [on_gpu("triton"), on_gpu("hopper")])
@pytest.mark.parametrize("is_latent", [False, True])
def test_one_graph_serves_every_mix_and_repeats_its_bits(backend, device, is_latent):
    sizes = (32, 1, 576, 512) if is_latent else (32, 8, 128, 128)
    arguments = step([300] * 6, [5000] * 6, device, *sizes, is_latent=is_latent)
    arguments |= {"q": arguments["q"][:320], "backend": backend}
    offsets, totals = arguments["cu_seqlens_q"].clamp_(max=320), arguments["seqlens_kv"]
    attention(**arguments)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out, lse = attention(**arguments)
    for new, total in (
        ([1, 1, 1, 1, 1, 1], [5000, 3, 700, 64, 1, 2049]),
        ([300, 0, 5, 1, 14, 0], [300, 9, 4000, 5000, 14, 0]),
        ([0, 160, 0, 0, 0, 160], [0, 4999, 0, 0, 0, 161]),
    ):
        offsets[1:], totals[:] = int32(new, device).cumsum(0), int32(total, device)
        expected = attention(**arguments | {"backend": "unfused"})
        graph.replay()
        torch.testing.assert_close((out, lse), expected, atol=0.02, rtol=0.02)
        first = out.clone()
        for _ in range(100):
            graph.replay()
            assert torch.equal(out, first)
