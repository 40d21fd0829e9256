"""Inputs of the kinds that have broken attention kernels, on each backend that takes them."""

import threading

import pytest
import torch

from attn_dispatch import NoBackendError, attention, last_decision
from attn_dispatch.backends import registry
from attn_dispatch.testing.accuracy import Reference, evaluate
from attn_dispatch.testing.cases import STORAGES, Case
from attn_dispatch.testing.conformance import inputs_for
from tests.helpers import (
    FUSED,
    assert_acceptable,
    assert_right,
    both_passes,
    grad_for,
    half,
    int32,
    on_gpu,
    packed,
    qkv,
    targets,
)

RAGGED = tuple(name for name in registry.NAMES if name != "cudnn_torch")


def on_gpus(*names):
    return pytest.mark.parametrize(("backend", "device"), [on_gpu(name) for name in names])


def right_or_refused(backend, arguments, ran, refused_by=(), grad="random"):
    """Only the backends named may refuse."""
    try:
        assert_right(backend, arguments, grad)
    except NoBackendError:
        assert backend in refused_by
        assert not ran
    else:
        assert ran == both_passes(backend)


@targets(*RAGGED)
@pytest.mark.parametrize("d", [128, 256])
@pytest.mark.parametrize("swap", [False, True])
def test_empty_sequences(backend, device, d, swap, ran):
    lengths = [[0, 90, 40, 0], [70, 100, 40, 130]][:: -1 if swap else 1]
    assert_right(backend, packed(*lengths, h=2, hkv=1, d=d, dtype=half(device), device=device))
    assert ran == both_passes(backend)


@targets(*RAGGED)
def test_rows_before_and_after_the_sequences_are_zero(backend, device, ran):
    arguments = packed([100, 140], spare=16, h=2, dtype=half(device), device=device)
    arguments["cu_seqlens_q_padded"] = int32([7, 110, 250], device)
    assert_right(backend, arguments)
    for result in evaluate(
        attention, {**arguments, "backend": backend}, grad_for(arguments)
    ).values():
        assert not torch.cat([result[:7], result[107:110], result[250:]]).any()
    assert set(ran) == set(both_passes(backend))


@targets(*RAGGED)
@pytest.mark.parametrize("side", ["q", "kv"])
def test_lengths_on_one_side_only(backend, device, side, ran):
    arguments = qkv(b=3, sq=40, skv=150, h=2, dtype=half(device), device=device)
    arguments |= {f"seqlens_{side}": int32([33, 0, 1], device)}
    arguments["attn_mask_type"] = "padding_causal_bottom_right"
    right_or_refused(backend, arguments, ran, ["flash_torch"] if device == "cpu" else [])


@targets(*RAGGED)
def test_packed_single_queries(backend, device, ran):
    arguments = packed([1, 0, 1], [50, 7, 200], spare=2, hkv=2, dtype=half(device), device=device)
    assert_right(backend, {**arguments, "attn_mask_type": "causal_bottom_right"})
    assert ran == both_passes(backend)


@targets()
@pytest.mark.parametrize(("sq", "skv"), [(1, 1), (1, 8), (3, 8), (8, 3), (8, 1)])
@pytest.mark.parametrize("mask", ["causal", "causal_bottom_right"])
def test_diagonals(backend, device, sq, skv, mask, ran):
    arguments = qkv(sq=sq, skv=skv, h=2, dtype=half(device), device=device)
    refused_by = ["flash4", "flash_torch", "cudnn_torch"]
    refused_by += ["cudnn_frontend"] if sq == skv else []
    right_or_refused(backend, {**arguments, "attn_mask_type": mask}, ran, refused_by)


@targets(*RAGGED)
@pytest.mark.parametrize("window", [(0, 0), (127, 0), (128, 0), (159, 0), (2**40, 0), (0, -1)])
def test_window_edges(backend, device, window, ran):
    arguments = qkv(b=1, sq=160, h=1, dtype=half(device), device=device)
    refused_by = ["flash_torch"] if device == "cpu" else []
    right_or_refused(backend, {**arguments, "window_size": window}, ran, refused_by)


@targets()
@pytest.mark.parametrize("layout", ["broadcast", "transposed", "sliced"])
def test_output_gradient_layouts(backend, device, layout, ran):
    arguments = {**qkv(sq=48, h=2, dtype=half(device), device=device), "attn_mask_type": "causal"}
    grad = grad_for(arguments)
    assert_right(backend, arguments, grad)  # a plan made for this layout must not get the next
    layouts = {
        "broadcast": grad[0, 0, 0, 0].expand_as(grad),
        "transposed": grad.transpose(1, 2).contiguous().transpose(1, 2),
        "sliced": torch.cat([grad, grad], 3)[..., 64:],
    }
    assert_right(backend, arguments, layouts[layout])
    assert ran == both_passes(backend) * 2


@on_gpus(*FUSED)
@pytest.mark.parametrize("storage", STORAGES[1:])
@pytest.mark.parametrize("heads", ["mha", "mqa"])
@pytest.mark.parametrize(
    "layout",
    [("bshd", "dense"), ("sbhd", "padded"), ("bhsd", "dense"), ("thd", "packed_with_gaps")],
    ids="-".join,
)
def test_every_storage_reaches_the_kernel(backend, device, storage, heads, layout, ran):
    """At a head size that needs no padding, as the padded copy would hide the strides."""
    case = Case(
        "bfloat16", *layout, "causal", "either", heads, "equal", (64, 64), "is_training", storage, 0
    )
    arguments, grad, *_ = inputs_for(backend, case, torch.device(device))
    right_or_refused(
        backend, arguments, ran, ["cudnn_torch"] if "dense" not in layout else [], grad
    )


@on_gpus(*FUSED)
@pytest.mark.parametrize("sliced", ["q", "k", "v", "qkv", "g"])
@pytest.mark.parametrize("is_packed", [False, True])
def test_slices_of_a_fused_projection(backend, device, sliced, is_packed, ran):
    sizes = {"hkv": 2, "d": 128, "dtype": torch.bfloat16, "device": device}
    arguments = packed([55, 317, 0, 575], **sizes) if is_packed else qkv(sq=300, **sizes)
    arguments |= {"attn_mask_type": "causal", "g": grad_for(arguments)}
    for name in sliced:
        arguments[name] = torch.cat([arguments[name]] * 3, -2).chunk(3, -2)[1]
    grad = arguments.pop("g")
    right_or_refused(backend, arguments, ran, ["cudnn_torch"] if is_packed else [], grad)


@targets()
@pytest.mark.parametrize("axis", [0, 1, 2])
def test_keys_broadcast_by_a_zero_stride(backend, device, axis, ran):
    arguments = qkv(sq=24, h=2, dtype=half(device), device=device)
    k = arguments["k"].narrow(axis, 0, 1).expand_as(arguments["k"])
    assert_right(backend, {**arguments, "k": k})
    assert ran == both_passes(backend)


@targets()
@pytest.mark.parametrize(
    ("sq", "skv", "mask"),
    [
        (192, 192, "no_mask"),
        (192, 192, "causal"),
        (1, 128, "no_mask"),
        (256, 192, "causal"),
        (192, 128, "no_mask"),
        (70, 160, "no_mask"),
        (64, 224, "no_mask"),
        (70, 201, "no_mask"),
    ],
)
def test_very_low_scores(backend, device, sq, skv, mask, ran):
    arguments = qkv(b=1, sq=sq, skv=skv, h=2, dtype=half(device), device=device)
    arguments["q"][..., 0], arguments["k"][..., 0] = 32, -30
    refused_by = ["cudnn_torch", *(["flash4", "flash_torch"] if sq > skv else [])]
    right_or_refused(backend, {**arguments, "attn_mask_type": mask}, ran, refused_by)


@targets()
@pytest.mark.parametrize("scale", [-0.3, 0.0, 1.0])
def test_any_softmax_scale(backend, device, scale, ran):
    arguments = qkv(sq=20, h=2, dtype=half(device), device=device)
    assert_right(backend, {**arguments, "attn_mask_type": "causal", "softmax_scale": scale})
    assert ran == both_passes(backend)


@targets(*RAGGED)
def test_packed_sinks(backend, device, ran):
    arguments = packed([3, 100, 100], h=2, d=192, dv=128, dtype=half(device), device=device)
    sinks = 8 + torch.randn(2, device=device) / 4
    arguments |= {"attn_mask_type": "causal", "sinks": sinks}
    right_or_refused(backend, arguments, ran, ["flash4", "flash_torch", "cudnn_frontend"])


@targets("triton", "unfused")
def test_sink_gradient_does_not_come_from_the_rounded_output(backend, device, ran):
    arguments = qkv(b=1, sq=40, h=2, dtype=half(device), device=device)
    arguments["sinks"], grad = torch.randn(2, device=device), grad_for(arguments)
    dsinks = evaluate(attention, {**arguments, "backend": backend}, grad)["dsinks"]
    exact = Reference(arguments, grad).exact["dsinks"]
    torch.testing.assert_close(dsinks, exact.float(), atol=5e-6, rtol=5e-6)
    assert ran == both_passes(backend)


@on_gpus(*FUSED)
@pytest.mark.parametrize(
    "dims", [(8, 8), (40, 40), (72, 72), (136, 136), (192, 192), (200, 200), (128, 256)]
)
def test_odd_head_sizes(backend, device, dims, ran):
    arguments = qkv(sq=256, h=9, hkv=3, d=dims[0], dv=dims[1], dtype=torch.bfloat16, device=device)
    assert_right(backend, {**arguments, "attn_mask_type": "causal"})
    assert ran == both_passes(backend)


@on_gpus(None, "triton", "unfused")
@pytest.mark.parametrize("many", ["batch", "heads", "packed"])
def test_grid_limits(backend, device, many, ran):
    count = 70000
    dense = qkv(b=count, h=1, d=16, dtype=torch.bfloat16, device=device)
    dense["grad"] = grad_for(dense)
    view, back, extra = {
        "batch": (lambda x: x, lambda x: x, {}),
        "heads": (lambda x: x.transpose(0, 2), lambda x: x.transpose(0, 2), {}),
        "packed": (
            lambda x: x.flatten(0, 1),
            lambda x: x.unflatten(0, (count, 8)),
            {"qkv_format": "thd", "cu_seqlens_q": int32(range(0, 8 * count + 1, 8), device)},
        ),
    }[many]
    arguments = {name: view(dense[name]) for name in "qkv"} | extra
    results = evaluate(attention, {**arguments, "backend": backend}, view(dense["grad"]))
    assert ran == both_passes(backend or "triton")

    sample = [0, 1, 65535, 65536, count - 1]
    reference = Reference({name: dense[name][sample] for name in "qkv"}, dense["grad"][sample])
    found = reference.compare({name: back(x)[sample] for name, x in results.items()})
    assert_acceptable(found)


@on_gpus(*registry.NAMES)
def test_offsets_beyond_32_bits(backend, device, ran):
    arguments = qkv(b=1, sq=4224, h=2, dtype=torch.bfloat16, device=device)
    wide = torch.empty(1, 4224, 2**13, 64, dtype=torch.bfloat16, device=device)
    views = {
        name: view.copy_(arguments[name])
        for name, view in zip("qkv", wide.split(2, 2), strict=False)
    }
    assert_right(backend, {**views, "attn_mask_type": "causal"})
    assert ran == both_passes(backend)


@on_gpus("flash4", "cudnn_frontend", "triton", "unfused")
def test_deterministic_runs_are_bitwise_equal(backend, device, ran):
    arguments = qkv(sq=2048, h=16, hkv=2, dtype=torch.bfloat16, device=device)
    arguments |= {"attn_mask_type": "causal", "deterministic": True, "backend": backend}
    grad = grad_for(arguments)
    first = evaluate(attention, arguments, grad)
    for _ in range(20):
        again = evaluate(attention, arguments, grad)
        assert all(torch.equal(again[name], first[name]) for name in first)
    assert set(ran) == set(both_passes(backend))


@on_gpus(*RAGGED)
def test_cuda_graph_follows_offsets_changed_in_place(backend, device):
    arguments = packed([100, 150, 6], dtype=torch.bfloat16, device=device)
    arguments |= {"attn_mask_type": "causal", "backend": backend}
    attention(**arguments)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = attention(**arguments)
    assert last_decision().backend == backend
    arguments["cu_seqlens_q"].copy_(int32([0, 30, 30, 170]))
    graph.replay()
    assert_acceptable(Reference(arguments).compare({"out": out}))


@on_gpus(*registry.NAMES)
def test_steady_state_makes_no_sync(backend, device, ran):
    sizes = {"dtype": torch.bfloat16, "device": device}
    calls = [qkv(sq=128, **sizes)]
    if backend in RAGGED:
        gaps = {"cu_seqlens_q_padded": int32([0, 104, 256], device)}
        calls += [packed([100, 150], spare=6, **sizes) | gaps]
        calls += [calls[0] | {"seqlens_kv": int32([5, 128], device)}]
    for mode in ("default", "error"):
        torch.cuda.set_sync_debug_mode(mode)
        try:
            for arguments in calls:
                evaluate(attention, {**arguments, "backend": backend}, grad_for(arguments))
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert ran == both_passes(backend) * 2 * len(calls)


@on_gpus(*registry.NAMES)
def test_side_stream_in_another_thread(backend, device, ran):
    arguments = qkv(sq=128, dtype=torch.bfloat16, device=device)
    grad, results = grad_for(arguments), {}
    reference = Reference(arguments, grad)
    evaluate(attention, {**arguments, "backend": backend}, grad)
    late_q = torch.zeros_like(arguments["q"])
    torch.cuda.synchronize()

    def work():
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(1_000_000_000)  # a kernel on another stream would read zeros
            late_q.copy_(arguments["q"])
            results.update(
                evaluate(attention, {**arguments, "q": late_q, "backend": backend}, grad)
            )
            torch.cuda.synchronize()

    thread = threading.Thread(target=work)
    thread.start()
    thread.join()
    assert_acceptable(reference.compare(results))
    assert ran == both_passes(backend) * 2
