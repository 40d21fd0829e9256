"""How calls are run: repeated, captured in graphs, on other streams, threads and GPUs."""

import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from attn_dispatch import (
    NoBackendError,
    attention,
    last_decision,
)
from attn_dispatch.testing.accuracy import Reference, evaluate
from tests.support.helpers import (
    EVERY,
    FLASH,
    OURS,
    RAGGED,
    assert_acceptable,
    attend_with,
    both_passes,
    grad_for,
    int32,
    on_gpus,
    packed,
    qkv,
    right_or_refused,
)


@on_gpus(None, "flash4", "flash2", "cudnn_frontend", "sdpa_torch", *OURS, "unfused")
@pytest.mark.parametrize("with_bias", [False, True])
def test_deterministic_runs_are_bitwise_equal(backend, device, with_bias, ran):
    arguments = qkv(sq=2048, h=16, hkv=2, dtype=torch.bfloat16, device=device)
    arguments |= {"attn_mask_type": "causal", "deterministic": True, "backend": backend}
    if with_bias:
        arguments["bias"] = torch.randn(1, 16, 2048, 2048, dtype=torch.bfloat16, device=device)
    if with_bias and backend in FLASH:
        with pytest.raises(NoBackendError, match="bias is not supported"):
            attention(**arguments)
        return
    grad = grad_for(arguments)
    first = evaluate(attention, arguments, grad)
    for _ in range(50):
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
    assert backend in (None, last_decision().backend)
    arguments["cu_seqlens_q"].copy_(int32([0, 30, 30, 170]))
    graph.replay()
    assert_acceptable(Reference(arguments).compare({"out": out}))


@on_gpus(None, *OURS)
def test_cuda_graph_follows_a_mask_changed_in_place(backend, device):
    arguments = qkv(sq=256, dtype=torch.bfloat16, device=device)
    mask = arguments["attention_mask"] = torch.zeros(2, 1, 256, 256, device=device).bool()
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        attention(**arguments, backend=backend)  # leaves a summary that the graph must not use
    with torch.cuda.graph(graph, stream=stream):
        out = attention(**arguments, backend=backend)
    mask[..., :140] = True
    graph.replay()
    assert last_decision().backend == (backend or "triton")
    assert_acceptable(Reference(arguments).compare({"out": out}))


@on_gpus(*EVERY)
def test_steady_state_makes_no_sync(backend, device, ran):
    sizes = {"dtype": torch.bfloat16, "device": device}
    calls = [qkv(sq=128, **sizes)]
    if backend in RAGGED:
        gaps = {"cu_seqlens_q_padded": int32([0, 104, 256], device)}
        calls += [packed([100, 150], spare=6, **sizes) | gaps]
        calls += [calls[0] | {"seqlens_kv": int32([5, 128], device)}]
    if backend in (None, "triton"):
        padding = torch.rand(2, 128, device=device) > 0.5
        extras = {"bias": torch.randn(128, 128, device=device), "dropout_p": 0.1}
        extras |= {"attention_mask": (padding, ~padding), "attn_mask_type": "causal_bottom_right"}
        calls += [calls[0] | extras]
    for mode in ("default", "error"):
        torch.cuda.set_sync_debug_mode(mode)
        try:
            for arguments in calls:
                evaluate(attention, {**arguments, "backend": backend}, grad_for(arguments))
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert len(ran) == 4 * len(calls)
    assert backend is None or set(ran) == set(both_passes(backend))


@on_gpus(*EVERY)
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


@on_gpus(None, *OURS)
def test_threads_share_a_mask(backend, device):
    arguments = qkv(sq=256, dtype=torch.bfloat16, device=device)
    arguments["attention_mask"] = torch.ones(2, 1, 256, 256, device=device).triu(70).bool()
    grad = grad_for(arguments)
    reference = Reference(arguments, grad)

    def work(_):
        with torch.cuda.stream(torch.cuda.Stream()):
            return reference.compare(evaluate(attend_with(backend), arguments, grad))

    with ThreadPoolExecutor(4) as threads:
        for found in threads.map(work, range(40)):
            assert_acceptable(found)


@on_gpus(*EVERY)
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_gpu_other_than_the_current_one(backend, device, ran):
    right_or_refused(backend, qkv(sq=128, dtype=torch.bfloat16, device=f"{device}:1"), ran)
    assert torch.cuda.current_device() == 0


@on_gpus("flash4")
def test_compiling_ignores_the_programs_command_line(backend, device, ran, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["train.py", "-d", "data"])
    arguments = qkv(sq=40, h=2, dtype=torch.bfloat16, device=device)
    right_or_refused(backend, {**arguments, "softcap": 1 + time.time() % 1}, ran)  # in no cache
    assert sys.argv == ["train.py", "-d", "data"]


@on_gpus(*EVERY)
def test_threads_make_their_first_calls_at_once(backend, device):
    """Each thread's head size needs a kernel or a plan of its own."""
    calls = [
        qkv(b=1, sq=70, h=1, d=d, dtype=torch.float16, device=device) for d in (24, 40, 56, 72)
    ]
    if backend == "flash4":
        calls = [call | {"softcap": 1 + time.time() % 1} for call in calls]  # in no cache
    together = threading.Barrier(len(calls))

    def work(arguments):
        together.wait()
        return attention(**arguments, backend=backend), last_decision().backend

    with ThreadPoolExecutor(len(calls)) as threads:
        for arguments, (out, name) in zip(calls, threads.map(work, calls), strict=True):
            assert_acceptable(Reference(arguments).compare({"out": out}))
            assert backend in (None, name)
