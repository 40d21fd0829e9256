"""Under `torch.compile`: changing lengths, overrides, dropout, recomputes and CUDA graphs."""

import random
from contextlib import nullcontext
from functools import partial

import numpy as np
import pytest
import torch
from functorch.compile import make_boxed_func
from torch._dynamo.utils import counters
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from attn_dispatch import (
    DotProductAttention,
    NoBackendError,
    RotaryPositionEmbedding,
    attention,
    checkpoint_context_fn,
    last_decision,
    thd_arguments,
    use_backend,
)
from attn_dispatch.testing.accuracy import Reference, evaluate
from tests.support.helpers import (
    DROPOUT,
    EVERY,
    RAGGED,
    assert_acceptable,
    assert_near,
    both_passes,
    check_probe,
    dropout_probe,
    grad_for,
    half,
    int32,
    on_gpus,
    packed,
    qkv,
    results_of,
    small_layer,
    targets,
    traced,
    with_dropout,
)

pytestmark = pytest.mark.usefixtures("graphs")


def compiled_for(device, function, **options):
    """Inductor takes long to build for a CPU, so there only a few tests use it."""
    return traced(function, backend="aot_eager" if device == "cpu" else "inductor", **options)


def lengths_for(backend, device):
    count = 3 if (backend, device) == ("triton", "cpu") else 30
    return random.Random(0).sample(range(9, 60 if device == "cpu" else 300), count)


@targets(*EVERY)
def test_30_lengths_make_one_graph(backend, device, graphs, ran):
    compiled = compiled_for(device, attention, dynamic=True)
    for length in lengths_for(backend, device):
        arguments = qkv(sq=length, h=6, hkv=3, dtype=half(device), device=device)
        arguments |= {"attn_mask_type": "causal", "softmax_scale": 0.1, "backend": backend}
        grad = grad_for(arguments)
        ran.clear()
        assert_acceptable(Reference(arguments, grad).compare(evaluate(compiled, arguments, grad)))
        assert ran == both_passes(backend)
    assert graphs() == 1


@targets(*RAGGED)
def test_a_layer_takes_any_packing_with_no_more_graphs(backend, device, graphs):
    options = {"normalization": "RMSNorm", "activation": "swiglu", "num_gqa_groups": 1}
    options |= {"params_dtype": half(device), "device": device, "fuse_qkv_params": True}
    layer = small_layer(128, 2, attn_input_format="thd", backend=backend, **options)
    compiled, angles = compiled_for(device, layer), RotaryPositionEmbedding(64).to(device)(300)
    for number, length in enumerate(lengths_for(backend, device)[:10]):
        ids = torch.arange(length, device=device) * (2 + number % 3) // length
        call = {"rotary_pos_emb": angles, **thd_arguments(document_ids=ids)}
        x = torch.randn(length, 128, dtype=half(device), device=device)
        results = results_of(compiled, layer, x, **call)
        assert backend in (None, layer.last_decision.backend)
        assert_near(results, results_of(layer, layer, x, **call))
    assert graphs() == 2  # the first is for the first sizes alone


@pytest.mark.parametrize("attn_input_format", ["sbhd", "bshd", "thd"])
def test_a_decoder_with_every_option_is_one_graph(attn_input_format, graphs):
    options = {"layer_type": "decoder", "qk_norm_type": "RMSNorm", "softmax_type": "learnable"}
    options |= {"softcap": 5.0, "window_size": (3, 0), "zero_centered_gamma": True}
    options |= {"hidden_dropout": 0.1, "attention_dropout": 0.1, "drop_path_rate": 0.2}
    layer = small_layer(attn_input_format=attn_input_format, num_gqa_groups=2, **options)
    rope = RotaryPositionEmbedding(8, 0.5, 2, 4)

    def model(x, memory, **call):
        call |= {"rotary_pos_emb": rope(memory.size(0) + memory.size(1)), "encoder_output": memory}
        return layer(x, core_attention_bias_type="alibi", **call)

    compiled = traced(model, dynamic=True)
    for queries, keys in ((5, 9), (7, 13)):
        x, memory = torch.randn(3, queries, 32), torch.randn(3, keys, 32)
        call = {"attention_mask": torch.rand(3, queries) < 0.2}
        call["enc_dec_attn_mask"] = torch.rand(3, keys) < 0.2
        if attn_input_format == "sbhd":
            x, memory = x.transpose(0, 1), memory.transpose(0, 1)
        elif attn_input_format == "thd":
            x, memory = x.flatten(0, 1), memory.flatten(0, 1)
            call = {"cu_seqlens_q": int32([0, 2, 9]), "cu_seqlens_kv": int32([0, 8, 20])}
        both = []
        for run in (compiled, model):
            torch.manual_seed(1)
            both.append(results_of(run, layer, x, memory, **call))
        assert_near(*both)
    assert graphs() == 1


def test_inductor_trains_a_checkpointed_layer_under_autocast():
    layer, x = small_layer(fuse_qkv_params=True, attn_input_format="sbhd"), torch.randn(9, 2, 32)

    def model(x):
        with torch.autocast("cpu"):
            return layer(x, checkpoint_core_attention=True)

    results = results_of(torch.compile(model, fullgraph=True), layer, x)
    assert_near(*([x.bfloat16() for x in each] for each in (results, results_of(model, layer, x))))


def test_layers_share_a_graph_and_keep_their_own_decisions(graphs):
    layers, x = [small_layer() for _ in range(3)], torch.randn(2, 8, 32)
    for layer in layers:
        layer.compile(fullgraph=True, backend="aot_eager")
        layer(x)
    assert graphs() == 1
    with use_backend("unfused"):
        layers[1](x)
    chosen = [layer.last_decision.backend for layer in layers]
    assert chosen == ["flash_torch", "unfused", "flash_torch"]


def test_every_override_reaches_compiled_code(monkeypatch, ran):
    compiled, q = traced(lambda q: attention(q, q, q)), qkv()["q"].requires_grad_()
    compiled(q)
    with use_backend("unfused"):
        scoped = compiled(q)
    monkeypatch.setenv("ATTN_DISPATCH_BACKEND", "unfused")
    by_variable = compiled(q)
    monkeypatch.setenv("ATTN_DISPATCH_BACKEND", "cudnn")
    with pytest.raises(NoBackendError):
        compiled(q)
    monkeypatch.delenv("ATTN_DISPATCH_BACKEND")
    (scoped + by_variable).sum().backward()
    compiled(q)
    assert [name for name, _ in ran] == ["flash_torch", *["unfused"] * 4, "flash_torch"]


def test_a_block_inside_the_graph(ran):
    def model(q):
        with use_backend("unfused"):
            q = attention(q, q, q)
        return attention(q, q, q)

    traced(model)(qkv()["q"].requires_grad_()).sum().backward()
    assert [name for name, _ in ran] == ["unfused", "flash_torch", "flash_torch", "unfused"]


def assert_independent(first, second):
    assert ((first != 0) & (second != 0)).float().mean().item() == pytest.approx(0.49, abs=0.018)


@with_dropout
def test_equal_calls_in_a_graph_drop_different_weights(backend, device):
    def twice(**arguments):
        return torch.cat([attention(**arguments, backend=backend) for _ in range(2)])

    out = compiled_for(device, twice)(**dropout_probe(device))
    assert_independent(*out.chunk(2))
    assert backend in (None, last_decision().backend)


@with_dropout
@pytest.mark.parametrize(
    "kind", ["inside", "context_fn", "core", "outside", "outside_reentrant", "offload"]
)
def test_a_recompute_repeats_the_mask_outside_the_override(backend, device, kind, ran):
    module = DotProductAttention(4, 60, 2, 0.3, "bshd", "no_mask")
    q, k, v, _ = dropout_probe(device).values()
    build, function = partial(compiled_for, device), partial(attention, dropout_p=0.3)
    plain, carried = {"use_reentrant": False}, {"context_fn": checkpoint_context_fn}
    run = {
        "inside": build(lambda *x: checkpoint(module, *x, **plain)),
        "context_fn": build(lambda *x: checkpoint(function, *x, **plain, **carried)),
        "core": build(lambda *x: module(*x, checkpoint_core_attention=True)),
        "outside": partial(checkpoint, build(module), **plain),
        "outside_reentrant": partial(checkpoint, build(module), use_reentrant=True),
        "offload": build(module),
    }[kind]
    v = v.clone().requires_grad_()
    offload = torch.autograd.graph.save_on_cpu(True) if kind == "offload" else nullcontext()
    with use_backend(backend), offload:
        out = run(q, k, v).reshape(q.shape)
    shown = out.detach().clone()
    out.sum().backward()
    check_probe(shown, v.grad)
    forward, backward = both_passes(backend or last_decision().backend)
    assert ran == [forward] * (1 if kind == "offload" else 2) + [backward]


@targets("triton")
def test_a_mask_buffer_that_is_refilled_unseen(backend, device):
    arguments = qkv(b=1, sq=130, h=1, dtype=half(device), device=device)
    mask = arguments["attention_mask"] = torch.ones(1, 1, 130, 130, device=device).bool()
    compiled = compiled_for(device, attention)
    compiled(**arguments, backend=backend)
    mask.data.fill_(False)  # as Inductor's kernels write
    assert_acceptable(Reference(arguments).compare({"out": compiled(**arguments, backend=backend)}))


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"k": torch.zeros(2, 8, 4, 32)}, ValueError, "same head size"),
        ({"window_size": 4}, TypeError, "window_size is 4"),
        ({"seqlens_q": [8, 8]}, TypeError, "seqlens_q is a list"),
        ({"seqlens_q": int32([8, 9])}, ValueError, "a length of 9"),
        ({"bias": torch.zeros(7, 7)}, ValueError, "bias has shape"),
        ({"alibi_slopes": torch.ones(4, requires_grad=True)}, ValueError, "requires a gradient"),
        ({"backend": "quick"}, ValueError, "backend names 'quick'"),
        ({"max_seqlen_q": 2.5}, TypeError, "max_seqlen_q is 2.5"),
        ({"k": torch.zeros(8, 4, 64)}, ValueError, "expected 4 axes"),
        (qkv(hkv=3), ValueError, "to be a multiple"),
        ({"v": torch.zeros(2, 8, 4, 64).long()}, TypeError, "v has dtype torch.int64"),
        ({"v": torch.zeros(2, 8, 4, 16, device="meta")}, ValueError, "v is on meta"),
        ({"qkv_format": "sbdh"}, ValueError, "qkv_format is 'sbdh'"),
        ({"attn_mask_type": "casual"}, ValueError, "attn_mask_type is 'casual'"),
        ({"attn_mask_type": None}, ValueError, "attn_mask_type is None"),
        ({"attn_mask_type": "causal", "bottom_right_diagonal": True}, ValueError, "contradicts"),
        ({"dropout_p": 1.5}, ValueError, "dropout_p is 1.5"),
        ({"softcap": -1.0}, ValueError, "softcap is -1.0"),
        ({"softcap": torch.nan}, ValueError, "softcap is nan"),
    ],
)
@pytest.mark.parametrize("trains", [False, True])
def test_bad_input_raises_as_in_eager(change, error, words, trains):
    arguments = qkv() | change
    arguments["q"] = arguments["q"].detach().requires_grad_(trains)
    with pytest.raises(error, match=words):
        torch.compile(attention, backend="aot_eager")(**arguments)


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize(
    "change", [{"attn_mask_type": "casual"}, {"dropout_p": 1.5}, {"softcap": 0.0}, {"v": "twisted"}]
)
def test_compiled_code_can_catch_an_error_that_needs_no_length(change, device):
    def model(q):
        arguments = {"v": q.transpose(1, 3)} if "v" in change else {"v": q, **change}
        try:
            return attention(q, q, **arguments)
        except ValueError:
            return q.flatten()

    assert torch.compile(model, backend="aot_eager")(qkv(device=device)["q"]).dim() == 1


def test_a_diagonal_that_depends_on_lengths():
    def model(q, k):
        return attention(q, k, k, window_size=(2, 0), bottom_right_diagonal=q.size(1) < k.size(1))

    compiled = torch.compile(model, backend="aot_eager", fullgraph=True, dynamic=True)
    for rows in (5, 11):
        q, k, _ = qkv(sq=rows, skv=9).values()
        assert torch.equal(compiled(q, k), model(q, k))


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("options", [{"attn_mask_type": "casual"}, {"dropout_p": 1.5}])
def test_an_export_refuses_bad_values_at_once(options, strict):
    class Model(torch.nn.Module):
        def forward(self, q):
            return attention(q, q, q, **options)

    with pytest.raises((ValueError, torch._dynamo.exc.Unsupported), match=next(iter(options))):
        torch.export.export(Model(), (qkv()["q"],), strict=strict)


def test_dynamo_traces_no_check_of_the_usual_options():
    options = {"attn_mask_type": "causal", "bottom_right_diagonal": False, "softmax_scale": 0.2}
    guards = torch._dynamo.explain(lambda q: attention(q, q, q, **options))(qkv()["q"]).out_guards
    names = " ".join(guard.name for guard in guards)
    assert "normalize" in names
    assert not any(check in names for check in ("resolve_band", "as_finite", "ARGUMENTS"))


@pytest.mark.parametrize(
    "options",
    [
        {"max_seqlen_q": torch.tensor(5)},
        {"max_seqlen_q": np.int64(5), "window_size": (np.int64(2), 0), "return_lse": np.False_},
        {"window_size": (2**70, 0), "softmax_scale": np.float32(-0.5)},
    ],
)
def test_arguments_that_are_no_plain_numbers(options):
    arguments = packed([3, 5]) | options
    compiled = torch.compile(attention, backend="aot_eager")
    torch.testing.assert_close(compiled(**arguments), attention(**arguments))


def test_a_window_that_follows_the_length(graphs):
    module = DotProductAttention(4, 64, qkv_format="bshd")

    def model(q):
        return module(q, q, q, window_size=(q.size(1) // 2, 0))

    for length in (9, 14, 23):
        q = qkv(sq=length)["q"]
        torch.testing.assert_close(traced(model, dynamic=True)(q), model(q))
    assert graphs() == 1


def test_a_warning_breaks_no_graph():
    layer, x = small_layer(window_size=(3, 3)), torch.randn(1, 8, 32)
    with pytest.warns(UserWarning, match="does not fit"):
        torch.testing.assert_close(traced(layer)(x), layer(x))


def test_a_token_count_that_depends_on_data(graphs):
    layer, angles = small_layer(attn_input_format="thd"), RotaryPositionEmbedding(8)(8)

    def model(x, valid):
        offsets = torch.nn.functional.pad(valid.sum(1).cumsum(0), (1, 0))
        return layer(x[valid], cu_seqlens_q=offsets, max_seqlen_q=8, rotary_pos_emb=angles)

    x = torch.randn(3, 8, 32)
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        for valid in torch.rand(2, 3, 8) < 0.6:
            assert_near(*(results_of(run, layer, x, valid) for run in (traced(model), model)))
    assert graphs() == 1


def test_the_decision_read_inside_compiled_code_is_the_calls_own():
    module, q = DotProductAttention(4, 64), qkv()["q"]

    @torch.compile(backend="aot_eager")
    def model(q):
        return module(q, q, q), module.last_decision.backend, last_decision().backend

    for backend in ("unfused", "flash_torch", "unfused"):
        with use_backend(backend):
            assert model(q)[1:] == (backend, backend)


def test_a_transform_in_compiled_code_runs_eagerly_unless_the_graph_must_be_whole(graphs, calls):
    def model(q):
        return torch.func.jvp(lambda x: attention(x, x, x), (q,), (q,))

    q = qkv()["q"]
    torch.testing.assert_close(torch.compile(model, backend="aot_eager")(q), model(q))
    assert len(calls) == 2
    torch.compiler.reset()
    with pytest.warns(UserWarning, match="keeps all of its scores"):
        assert_near(traced(model)(q), model(q))


def test_offsets_made_inside_the_graph(graphs):
    def model(q, ids):
        return attention(q, q, q, qkv_format="thd", **thd_arguments(document_ids=ids))

    q = torch.randn(12, 2, 8)
    with torch._dynamo.config.patch(
        capture_dynamic_output_shape_ops=True, capture_scalar_outputs=True
    ):
        for ids in (torch.arange(12) // 5, torch.arange(12) // 2):
            torch.testing.assert_close(traced(model)(q, ids), model(q, ids))
    assert graphs() == 1


def assert_replayed(ran, steps):
    assert not counters["inductor"]["cudagraph_skips"]
    assert 0 < [which for _, which in ran].count("backward") < steps


@on_gpus(*DROPOUT)
@pytest.mark.parametrize("recompute", [False, True])
def test_reduce_overhead_draws_a_new_mask_each_step(backend, device, recompute, ran):
    module = DotProductAttention(4, 60, 2, 0.3, "bshd", "no_mask", backend=backend)
    compiled, shown = torch.compile(module, fullgraph=True, mode="reduce-overhead"), []
    q, k, v, _ = dropout_probe(device).values()
    for _ in range(5):
        leaf = v.clone().requires_grad_()
        out = compiled(q, k, leaf, checkpoint_core_attention=recompute)
        shown.append(out.detach().reshape(q.shape).clone())
        out.sum().backward()
        check_probe(shown[-1], leaf.grad)
    assert_independent(shown[-2], shown[-1])
    assert_replayed(ran, 5)
    assert backend in (None, module.last_decision.backend)


@on_gpus(*EVERY)
def test_reduce_overhead_trains_a_layer(backend, device, ran):
    is_packed = backend in RAGGED
    options = {"params_dtype": torch.bfloat16, "device": device, "backend": backend}
    layer = small_layer(128, 2, attn_input_format="thd" if is_packed else "bshd", **options)
    compiled = torch.compile(layer, fullgraph=True, mode="reduce-overhead")
    angles, steps = RotaryPositionEmbedding(64).to(device)(256), []
    for step in range(5):
        x = torch.randn(2, 128, 128, dtype=torch.bfloat16, device=device)
        call = {"rotary_pos_emb": angles}
        if is_packed:
            call |= {"cu_seqlens_q": int32([0, 30 * step, 250], device), "max_seqlen_q": 256}
            x = x.flatten(0, 1)
        steps.append((x, call, results_of(compiled, layer, x, **call)))
    assert_replayed(ran, 5)
    assert backend in (None, layer.last_decision.backend)
    for x, call, results in steps:
        assert_near(results, results_of(layer, layer, x, **call))


@on_gpus(*RAGGED)
def test_a_captured_training_step_follows_offsets_changed_in_place(backend, device):
    arguments = packed([100, 150, 6], dtype=torch.bfloat16, device=device)
    arguments |= {"attn_mask_type": "causal", "backend": backend}
    grad, graph = grad_for(arguments), torch.cuda.CUDAGraph()
    evaluate(attention, arguments, grad)
    with torch.cuda.graph(graph):
        results = evaluate(attention, arguments, grad)
    assert backend in (None, last_decision().backend)
    arguments["cu_seqlens_q"].copy_(int32([0, 30, 30, 170]))
    graph.replay()
    assert_acceptable(Reference(arguments, grad).compare(results))


def test_use_backend_as_a_decorator_in_a_full_graph(graphs, ran):
    attend = use_backend("unfused")(lambda q: attention(q, q, q))
    torch.compile(lambda q: attend(q) + 1, backend="aot_eager", fullgraph=True)(qkv()["q"])
    assert ran == [("unfused", "forward")]


def ops_that_run(function, *arguments):
    """Train through a compiled function, and return the nodes of our ops in both of its graphs."""
    from torch._dynamo.backends.common import aot_autograd
    from torch._functorch.partitioners import min_cut_rematerialization_partition as partition

    def note(graph, _inputs):
        nodes.extend(node for node in graph.graph.nodes if "attn_dispatch" in str(node.target))
        return make_boxed_func(graph.forward)

    nodes, backend = [], aot_autograd(fw_compiler=note, partition_fn=partition)
    torch.compile(function, fullgraph=True, backend=backend)(*arguments).sum().backward()
    return nodes


def test_compiled_graphs_pass_only_the_tensors_that_a_call_has():
    q = qkv()["q"].requires_grad_()
    forward, backward = ops_that_run(lambda q: attention(q, q, q, attn_mask_type="causal"), q)
    assert [str(node.target).split(".")[1] for node in (forward, backward)] == [
        "lean_attention",
        "lean_attention_backward",
    ]
    assert [(len(node.args), len(node.args[1])) for node in (forward, backward)] == [(4, 2), (4, 5)]
    assert [len(node.meta["val"]) for node in (forward, backward)] == [2, 3]


def test_the_partitioner_can_find_the_device_of_a_call_with_dropout():
    forward, _ = ops_that_run(
        lambda q: attention(q, q, q, dropout_p=0.5), qkv()["q"].requires_grad_()
    )
    assert "lean" in str(forward.target)
    assert isinstance(forward.meta["val"], tuple)


@pytest.mark.parametrize("is_kept", [False, True])
def test_a_compiled_policy_may_keep_the_released_op(is_kept):
    kept = [torch.ops.attn_dispatch.attention.default] if is_kept else []
    policy = partial(create_selective_checkpoint_contexts, kept)

    def model(q):
        block = lambda q: attention(q, q, q).sin()  # noqa: E731
        return checkpoint(block, q, use_reentrant=False, context_fn=policy)

    assert len(ops_that_run(model, qkv()["q"].requires_grad_())) == (2 if is_kept else 3)
