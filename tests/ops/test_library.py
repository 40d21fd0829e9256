"""Attention as one op: the matrix's cases when compiled, `opcheck`, and `torch.export`."""

import subprocess
import sys
from contextlib import nullcontext
from functools import partial
from itertools import islice

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_map_only

from attn_dispatch import (
    BlockMask,
    DotProductAttention,
    Platform,
    attention,
    functional,
    thd_arguments,
    use_backend,
)
from attn_dispatch.backends import registry
from attn_dispatch.ops import library
from attn_dispatch.testing import conformance
from attn_dispatch.testing.accuracy import evaluate
from tests.support import DATA, ROOT
from tests.support.derivatives import assert_derivative_right, penalty_gradients
from tests.support.helpers import (
    CPU_BACKENDS,
    EVERY,
    HAS_GPU,
    assert_acceptable,
    assert_near,
    both_passes,
    check_probe,
    dropout_probe,
    grad_for,
    half,
    int32,
    on_gpu,
    packed,
    qkv,
    results_of,
    small_layer,
    targets,
    with_dropout,
)

CPU_CASES = {"flash_torch": 6, "triton": 2, "unfused": 12}
GPU_CASES = 5
LONGEST = {"cpu": 24, "cuda": 300}


def cases(backend, device, count):
    drawn = conformance.random_cases(backend, Platform.current(device), seed=7)
    return islice((case for case in drawn if max(case.head_dims) <= 128), count)


some_cases = pytest.mark.parametrize(
    ("backend", "device", "case"),
    [
        pytest.param(backend, "cpu", case, id=f"{backend}-cpu-{case}")
        for backend in CPU_BACKENDS
        for case in cases(backend, "cpu", CPU_CASES[backend])
    ]
    + [
        on_gpu(backend, case, label=f"-{case}")
        for backend in (registry.BUILT_IN if HAS_GPU else ())
        for case in cases(backend, "cuda", GPU_CASES)
    ],
)


@some_cases
def test_compiled_calls_are_right(backend, device, case, ran, graphs):
    inputs = conformance.inputs_for(backend, case, torch.device(device), longest=LONGEST[device])
    compiled = torch.compile(attention, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_acceptable(conformance.deviations(backend, inputs, compiled))
    assert set(ran) == set(both_passes(backend)[: 1 if inputs.grad_out is None else 2])
    assert graphs()


@pytest.fixture
def op_calls(monkeypatch):
    """Sends eager calls through the ops, and lists the (op, arguments) of each."""
    calls = []

    def spy(op):
        def run(*arguments):
            calls.append((op, arguments))
            return op(*arguments)

        return run

    monkeypatch.setattr(functional, "is_traced", lambda **_: True)
    for name in ("attention", "attention_dropout", "attention_with_mods"):
        monkeypatch.setattr(library, name, spy(getattr(library, name)))
    backward = library._call_backward_op
    monkeypatch.setattr(
        library, "_call_backward_op", lambda pair, op, *rest: backward(pair, spy(op), *rest)
    )
    return calls


def detached(arguments):
    return tree_map_only(torch.Tensor, torch.Tensor.detach, list(arguments))


@some_cases
def test_fake_results_have_the_real_shapes_and_strides(backend, device, case, op_calls):
    arguments, *grads = conformance.inputs_for(
        backend, case, torch.device(device), longest=LONGEST[device]
    )
    evaluate(attention, {**arguments, "backend": backend}, *grads)
    for op, given in list(op_calls):
        mode, given = FakeTensorMode(), detached(given)
        with mode:
            fakes = op(*tree_map_only(torch.Tensor, mode.from_tensor, given))
        for real, fake in zip(op(*given), fakes, strict=True):
            assert (real.shape, real.dtype, real.storage_offset()) == (fake.shape, fake.dtype, 0)
            axes = [axis for axis, size in enumerate(real.shape) if size > 1]
            assert [real.stride(x) for x in axes] == [fake.stride(x) for x in axes]
    assert op_calls


def opcheck_calls(backend, device):
    sizes = {"h": 2, "hkv": 1, "dtype": half(device), "device": device}
    yield qkv(b=1, sq=16, **sizes) | {"attn_mask_type": "causal"}
    if backend != "cudnn_torch":
        yield packed([9, 8], **sizes) | {"attn_mask_type": "causal"}
    if backend in (None, "triton", "unfused"):
        extras = {"bias": torch.randn(9, 9, device=device), "sinks": torch.randn(2, device=device)}
        extras |= {"dropout_p": 0.3, "return_lse": True, "return_max_logit": True}
        yield qkv(b=1, sq=9, **sizes) | extras
        yield qkv(b=1, sq=9, **sizes) | {
            "score_mod": partial(lambda s, b, h, i, j, x: s * x[h, j], x=extras["bias"].T),
            "block_mask": BlockMask.from_dense(visible=extras["bias"] > 0),
        }


@targets(*EVERY)
def test_opcheck(backend, device, op_calls, ran):
    for arguments in opcheck_calls(backend, device):
        op_calls.clear()
        evaluate(attention, {**arguments, "backend": backend}, grad_for(arguments))
        (forward, inputs), (backward, saved) = op_calls
        results = torch.library.opcheck(forward, inputs)
        assert results == torch.library.opcheck(backward, detached(saved))
        assert set(results.values()) == {"SUCCESS"}
    assert backend is None or set(ran) == set(both_passes(backend))


def test_the_schemas_keep_what_exported_graphs_store():
    released = (DATA / "op_schemas_v1.txt").read_text().splitlines()
    for line in released:
        old = torch._C.parse_schema(line)
        current = getattr(torch.ops.attn_dispatch, old.name.split("::")[1]).default._schema
        assert current.is_backward_compatible_with(old)
    assert len(released) == 3


def our_nodes(graph):
    return [str(node.target) for node in graph.nodes if "attn_dispatch" in str(node.target)]


@pytest.mark.parametrize("mode", ["real", "symbolic"])
def test_make_fx_sees_one_op(mode):
    arguments = list(qkv().values())
    traced = make_fx(lambda q, k, v: attention(q, k, v), tracing_mode=mode)(*arguments)
    assert our_nodes(traced.graph) == ["attn_dispatch.attention.default"]
    torch.testing.assert_close(traced(*arguments), attention(*arguments))


@targets(*EVERY)
@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_layer_saves_loads_and_trains(backend, device, strict, tmp_path, ran):
    options = {"params_dtype": half(device), "device": device}
    layer = small_layer(128, 2, backend=backend, fuse_qkv_params=True, **options)
    x = torch.randn(2, 12, 128, dtype=half(device), device=device)
    sizes = [{0: torch.export.Dim("batch"), 1: torch.export.Dim("length")}]
    program = torch.export.export(layer, (x,), dynamic_shapes=sizes, strict=strict)
    torch.export.save(program, tmp_path / "layer.pt2")
    program = torch.export.load(tmp_path / "layer.pt2")
    assert our_nodes(program.run_decompositions().graph) == ["attn_dispatch.attention.default"]
    assert not ran

    loaded, other = program.module(), torch.randn(1, 21, 128, dtype=half(device), device=device)
    results = results_of(loaded, loaded, other)
    assert ran == both_passes(backend)
    assert_near(results[:2], results_of(layer, layer, other)[:2])


def test_an_exported_packed_layer_runs_in_another_process(tmp_path):
    layer, angles = small_layer(attn_input_format="thd"), torch.randn(64, 1, 1, 8)
    options = {"cu_seqlens_q": int32([0, 3, 8, 12]), "rotary_pos_emb": angles}
    any_size = {0: torch.export.Dim.DYNAMIC}
    sizes = torch.export.ShapesCollection()
    x = torch.randn(12, 32)
    sizes[x] = sizes[options["cu_seqlens_q"]] = any_size
    program = torch.export.export(layer, (x,), options, dynamic_shapes=sizes)
    torch.export.save(program, tmp_path / "layer.pt2")

    x, ids = torch.randn(20, 32), torch.arange(20) // 4
    options["cu_seqlens_q"] = thd_arguments(document_ids=ids)["cu_seqlens_q"]
    torch.save((x, options, layer(x, **options)), tmp_path / "call.pt")
    code = (
        "import sys, torch, attn_dispatch; x, options, out = torch.load(sys.argv[1] + '/call.pt'); "
        "layer = torch.export.load(sys.argv[1] + '/layer.pt2').module(); "
        "torch.testing.assert_close(layer(x, **options), out); "
        "print(attn_dispatch.last_decision().backend)"
    )
    printed = subprocess.check_output([sys.executable, "-c", code, tmp_path], cwd=ROOT, text=True)
    assert printed.split() == ["flash_torch"]


class Biased(torch.nn.Module):
    def forward(self, q, bias, slopes):
        return attention(q, q, q, bias=bias, alibi_slopes=slopes)


def test_an_exported_graph_trains_what_it_was_not_traced_to_train():
    q, bias, slopes = qkv()["q"], torch.randn(8, 8), torch.ones(4)
    exported = torch.export.export(Biased(), (q, bias, slopes)).module()
    bias.requires_grad_()
    grads = [torch.autograd.grad(run(q, bias, slopes).sum(), bias) for run in (exported, Biased())]
    torch.testing.assert_close(*grads)
    with pytest.raises(ValueError, match="alibi_slopes requires a gradient"):
        exported(q, bias, slopes.requires_grad_())


def test_an_exported_graph_follows_use_backend(ran):
    layer, x = small_layer(), torch.randn(2, 8, 32)
    exported = torch.export.export(layer, (x,)).module()
    with use_backend("unfused"):
        out = exported(x)
    out.sum().backward()
    exported(x)
    assert ran == [*both_passes("unfused"), ("flash_torch", "forward")]


@with_dropout
@pytest.mark.parametrize("offload", [False, True])
def test_the_backend_that_drew_the_mask_repeats_it(backend, device, offload, ran):
    q, k, v, _ = dropout_probe(device).values()
    module = DotProductAttention(4, 60, 2, 0.3, "bshd", "no_mask")
    exported, v = (
        torch.export.export(module, (q, k, v.clone())).module(),
        v.clone().requires_grad_(),
    )
    copying = torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.clone)
    with use_backend(backend), copying if offload else nullcontext():
        out = exported(q, k, v)
    with use_backend("unfused"):
        out.sum().backward()
    check_probe(out.detach().reshape(q.shape), v.grad)
    assert ran == both_passes(backend)


def test_a_graph_exported_in_fp32_runs_under_autocast():
    q, bias, slopes = qkv()["q"], torch.randn(8, 8), torch.ones(4) / 3
    exported = torch.export.export(Biased(), (q, bias, slopes)).module()
    with torch.autocast("cpu"):
        torch.testing.assert_close(exported(q, bias, slopes), Biased()(q, bias, slopes))


def test_the_op_has_second_order_gradients(op_calls):
    arguments = {**qkv(hkv=2, d=8), "bias": torch.randn(8, 8), "sinks": torch.randn(4)}
    assert_derivative_right(penalty_gradients, None, {**arguments, "return_lse": True})
    assert_derivative_right(penalty_gradients, "flash_torch", qkv(d=8))
    assert op_calls


@pytest.mark.parametrize("has_own_state", [False, True])
@pytest.mark.parametrize("offload", [False, True])
def test_another_packages_dropout(has_own_state, offload, monkeypatch, op_calls):
    unfused, names = registry.load("unfused"), registry.names()

    def forward(call):
        state = torch.randint(2**62, (2, 4))
        return unfused.forward(call._replace(seed=state[1]))._replace(rng_state=state)

    def backward(call, saved, *grads):
        return unfused.backward(call._replace(seed=saved.rng_state[1]), saved, *grads)

    foreign = unfused._replace(forward=forward, backward=backward) if has_own_state else unfused
    monkeypatch.setattr(registry, "load", lambda _: foreign)
    monkeypatch.setattr(registry, "BUILT_IN", tuple(set(names) - {"unfused"}))
    arguments = dropout_probe("cpu")
    v = arguments["v"] = arguments["v"].clone().requires_grad_()
    copying = torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.clone)
    with copying if offload else nullcontext():
        out = attention(**arguments, backend="unfused")
    if has_own_state and offload:
        with pytest.raises(RuntimeError, match="cannot repeat the dropout"):
            out.sum().backward()
    else:
        out.sum().backward()
        check_probe(out.detach(), v.grad)


def test_a_graph_exported_within_use_backend_keeps_the_released_op_and_trains(ran):
    layer, x = small_layer(), torch.randn(2, 8, 32)
    with use_backend("unfused"):
        program = torch.export.export(layer, (x,))
    program = program.run_decompositions()
    assert our_nodes(program.graph) == ["attn_dispatch.attention.default"]
    program.module()(x).sum().backward()
    assert ran == both_passes("unfused")
