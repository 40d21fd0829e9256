"""PyTorch's tools see our calls as they see SDPA's."""

from contextlib import nullcontext
from functools import partial
from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.func import functional_call, grad, jvp, vmap
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import (
    FlopCounterMode,
    sdpa_backward_flop_count,
    sdpa_flop_count,
)

from attn_dispatch import attention, intercept_sdpa, last_decision
from attn_dispatch import scaled_dot_product_attention as sdpa
from attn_dispatch.bench.ring import Loopback
from attn_dispatch.core.request import Request
from attn_dispatch.integrations.flash_attn import flash_attn_func, flash_attn_varlen_func
from attn_dispatch.integrations.flex_attention import flex_attention
from attn_dispatch.parallel.attention import attend_across
from attn_dispatch.parallel.group import ContextGroup
from attn_dispatch.testing.accuracy import textbook
from tests.support.derivatives import gradients, penalty_gradients, tangents
from tests.support.drop_ins import leaves, with_gradients
from tests.support.helpers import (
    OURS,
    assert_near,
    half,
    int32,
    packed,
    qkv,
    small_layer,
    targets,
    traced,
)

DERIVATIVES = pytest.mark.parametrize("derive", [gradients, tangents, penalty_gradients])


def trained(arguments):
    return {name: x.requires_grad_() if name in "qkv" else x for name, x in arguments.items()}


def flops_of(function, arguments):
    with FlopCounterMode(display=False) as counter:
        out = function(**arguments)
        forward = counter.get_total_flops()
        out.sum().backward()
    return forward, counter.get_total_flops() - forward


def sdpas_flops(batch, heads, queries, keys, dim, dim_v):
    q, k, v = (batch, heads, queries, dim), (batch, heads, keys, dim), (batch, heads, keys, dim_v)
    return sdpa_flop_count(q, k, v), sdpa_backward_flop_count((*q[:3], dim_v), q, k, v)


@targets(None, "unfused", "flash_torch", "cudnn_torch", "triton", "hopper")
def test_flops_are_counted_as_sdpas_even_after_a_replay(backend, device):
    arguments = trained(qkv(1, 24, 40, h=2, hkv=1, d=16, dtype=half(device), device=device))
    attend = partial(attention, backend=backend)
    for _ in range(2):
        attend(**arguments).sum().backward()
        assert flops_of(attend, arguments) == sdpas_flops(1, 2, 24, 40, 16, 16)
    assert backend in (None, last_decision().backend)


@pytest.mark.parametrize("counted", ["forward", "backward"])
def test_a_checkpoint_may_be_counted_in_only_one_pass(counted):
    (x,), counter = leaves((2, 8, 4, 16)), FlopCounterMode(display=False)
    with counter if counted == "forward" else nullcontext():
        out = checkpoint(attention, x, x, x, use_reentrant=False)
    with counter if counted == "backward" else nullcontext():
        found = torch.autograd.grad(out.sum(), x)
    assert_near(found, torch.autograd.grad(attention(x, x, x).sum(), x))
    assert counter.get_total_flops() >= sdpas_flops(2, 4, 8, 8, 16, 16)[0]


def test_flops_are_counted_for_the_module_that_makes_the_call():
    layer, x = small_layer(), torch.randn(2, 8, 32)
    with FlopCounterMode(display=False) as counter:
        layer(x).sum().backward()
    counts, ops = counter.get_flop_counts(), torch.ops.attn_dispatch
    for op in (ops.attention, ops.attention_backward):
        assert counts["TransformerLayer"][op] == counts["Global"][op] > 0


@pytest.mark.parametrize(
    "options", [{"dropout_p": 0.5}, {"score_mod": lambda x, *_: x * 2}, {"window_size": (1, 1)}]
)
def test_features_change_no_count(options):
    found = flops_of(partial(attention, **options), trained(qkv(dv=16)))
    assert found == sdpas_flops(2, 4, 8, 8, 64, 16)


def test_packed_sequences_count_by_their_lengths():
    each = [sdpas_flops(1, 4, *lengths, 64, 64) for lengths in ((3, 5), (7, 2))]
    found = flops_of(attention, trained(packed([3, 7], [5, 2])))
    assert found == tuple(map(sum, zip(*each, strict=True)))


def test_paged_sequences_count_by_their_lengths_and_fake_ones_as_the_longest():
    def count():
        q, pool = torch.randn(2, 1, 4, 64), torch.randn(6, 4, 4, 64)
        with FlopCounterMode(display=False) as counter:
            attention(q, pool, pool, page_table=int32([[0, 1, 2]] * 2), seqlens_kv=int32([3, 7]))
        return counter.get_total_flops()

    assert count() == sdpas_flops(1, 4, 1, 10, 64, 64)[0]
    with FakeTensorMode():
        assert count() == sdpas_flops(2, 4, 1, 12, 64, 64)[0]


def test_an_exported_program_is_counted():
    layer, x = small_layer(), torch.randn(2, 8, 32)
    program = torch.export.export(layer, (x,)).module()
    assert flops_of(lambda: program(x), {}) == flops_of(lambda: layer(x), {})


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_models_train_on_fake_tensors_and_are_counted(device):
    def run():
        options = {"attention_dropout": 0.1, "num_gqa_groups": 2, "device": device}
        layer, x = small_layer(**options), torch.randn(2, 8, 32, device=device)
        theirs = torch.nn.TransformerEncoderLayer(32, 4, 16, device=device)
        padding = torch.zeros(2, 1, 1, 8, dtype=torch.bool, device=device)
        with intercept_sdpa():
            count = flops_of(lambda: theirs(layer(x, attention_mask=padding)), {})
        return count, [(p.grad.shape, p.grad.stride()) for p in layer.parameters()]

    with FakeTensorMode():
        found = run()
    assert found == run()


def passes_in(run):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        run()
    names = [event.name for event in sorted(profile.events(), key=lambda x: x.time_range.start)]
    return [name for name in names if name.startswith("attn_dispatch::") and " " in name]


@targets("flash_torch", "unfused", "hopper")
@pytest.mark.parametrize("wrap", [lambda x: x, traced], ids=["eager", "compiled"])
@pytest.mark.usefixtures("graphs")
def test_a_profile_names_the_backend_of_each_pass_once(backend, device, wrap):
    arguments = trained(
        qkv(dtype=torch.float32 if device == "cpu" else half(device), device=device)
    )
    attend = wrap(lambda: attention(**arguments, backend=backend))
    expected = [f"attn_dispatch::{backend} {name}" for name in ("forward", "backward")]
    for _ in range(3):  # These record and replay.
        assert passes_in(lambda: attend().sum().backward()) == expected


def test_a_profile_names_the_passes_of_other_derivatives():
    function, primals = (lambda *x: (attention(*x, backend="unfused"),)), tuple(qkv().values())
    assert "attn_dispatch::unfused jvp" in passes_in(lambda: tangents(function, primals))
    found = passes_in(lambda: penalty_gradients(function, primals))
    assert "attn_dispatch::unfused higher order" in found


def jagged(values, offsets, lengths=None):
    return torch.nested.nested_tensor_from_jagged(values, offsets, lengths)


@pytest.mark.parametrize("has_gaps", [False, True])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_jagged_tensors_get_sdpas_answer_for_each_sequence(device, has_gaps):
    q, k, v = leaves((12, 4, 16), (9, 2, 16), (9, 2, 16), device=device)
    starts = [torch.tensor(x, device=device) for x in ([0, 5, 12], [0, 3, 9])]
    lengths = [x.diff() - 1 if has_gaps else None for x in starts]
    sides = [(starts[at], lengths[at]) for at in (0, 1, 1)]
    options = {"is_causal": True, "enable_gqa": True}

    def nested(*values):
        return [jagged(x, *side).transpose(1, 2) for x, side in zip(values, sides, strict=True)]

    def ours(*values):
        given = nested(*values)
        out = sdpa(*given, **options)
        assert out.shape == given[0].shape
        return out.transpose(1, 2).values()

    def by_sequence(q, k, v):
        spans = [[slice(a, b - has_gaps) for a, b in pairwise(x.tolist())] for x in starts]
        out = torch.zeros_like(q)
        for rows, keys in zip(*spans, strict=True):
            own = (x.transpose(0, 1).double() for x in (q[rows], k[keys], v[keys]))
            out[rows] = F.scaled_dot_product_attention(*own, **options).transpose(0, 1)
        return out

    assert_near(with_gradients(ours, q, k, v), with_gradients(by_sequence, q, k, v))


@pytest.mark.parametrize("wrap", [lambda x: x, traced], ids=["eager", "compiled"])
@pytest.mark.usefixtures("graphs")
def test_a_jagged_output_joins_a_residual_stream(wrap):
    (x,), offsets = leaves((12, 2, 8)), torch.tensor([0, 5, 12])
    block = wrap(lambda x: x + attention(x, x, x, window_size=(2, 0)))
    options = {"qkv_format": "thd", "cu_seqlens_q": offsets, "window_size": (2, 0)}
    assert_near(
        with_gradients(lambda x: block(jagged(x, offsets)).values(), x),
        with_gradients(lambda x: x + textbook(q=x, k=x, v=x, **options), x),
    )


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize(
    ("layout", "shape"),
    [(torch.strided, (2, -1, 8)), (torch.jagged, (-1, 8)), (torch.jagged, (-1, 2, 3, 8))],
)
def test_the_drop_in_takes_other_nested_tensors(layout, shape):
    parts = [torch.randn([length if x < 0 else x for x in shape]) for length in (3, 5)]
    x = torch.nested.nested_tensor(parts, layout=layout)
    with intercept_sdpa():
        found = F.scaled_dot_product_attention(x, x, x).unbind()
    assert_near(found, [F.scaled_dot_product_attention(x, x, x) for x in parts])


@pytest.mark.parametrize("dropout_p", [0.0, 1.0])
def test_jagged_keys_and_values_may_each_have_their_own_offsets(dropout_p):
    parts = [[torch.randn(length, 2, 8) for length in (3, 5)] for _ in range(3)]
    given = [torch.nested.nested_tensor(x, layout=torch.jagged).transpose(1, 2) for x in parts]
    each = zip(*(x.unbind() for x in given), strict=True)
    expected = [F.scaled_dot_product_attention(*x, dropout_p=dropout_p) for x in each]
    assert_near(sdpa(*given, dropout_p=dropout_p).unbind(), expected)


def test_what_does_not_go_with_jagged_tensors_is_refused():
    values, offsets = torch.randn(12, 2, 8), torch.tensor([0, 5, 12])
    x = jagged(values, offsets)
    with pytest.raises(TypeError, match="k is not a jagged"):
        attention(x, values, x)
    with pytest.raises(ValueError, match="seqlens_kv is given"):
        attention(x, x, x, seqlens_kv=int32([1, 1]))
    with pytest.raises(ValueError, match="with a ragged s"):
        attention(x, x, x, qkv_format="bhsd")
    with pytest.raises(ValueError, match="different offsets"):
        attention(x, x, jagged(values, torch.tensor([0, 4, 12])))
    with pytest.raises(ValueError, match="attn_mask is given"):
        sdpa(x, x, x, values)


@DERIVATIVES
def test_intercepting_keeps_every_derivative_of_a_model(derive):
    model = torch.nn.TransformerEncoderLayer(16, 2, 8, dropout=0.0, batch_first=True).double()
    x, padding = torch.randn(2, 5, 16).double(), torch.arange(5) >= torch.tensor([[5], [3]])

    def run():
        return derive(lambda x: (model(x, src_key_padding_mask=padding),), (x,))

    with sdpa_kernel(SDPBackend.MATH):
        expected = run()
        with intercept_sdpa():
            torch.testing.assert_close(run(), expected)


@pytest.mark.gpu
def test_a_program_that_asks_for_sdpas_math_gets_second_derivatives_of_dropout():
    (x,) = leaves((2, 4, 64, 64), device="cuda")
    with sdpa_kernel(SDPBackend.MATH), intercept_sdpa():
        found = penalty_gradients(
            lambda x: (F.scaled_dot_product_attention(x, x, x, None, 0.5),), [x]
        )
    assert last_decision().backend in OURS
    assert found[0].isfinite().all()


@pytest.mark.parametrize("is_autocast", [False, True])
def test_an_expanded_mask_beneath_a_vmap_gets_the_gradient_of_each_element(is_autocast):
    x, masks = torch.randn(2, 2, 3, 8), torch.randn(3).expand(1, 2, 2, 3, 3)

    def derive(attend):
        return grad(lambda masks: vmap(partial(attend, x, x, x))(masks).float().sin().sum())(masks)

    with sdpa_kernel(SDPBackend.MATH):
        expected = derive(F.scaled_dot_product_attention)
    with torch.autocast("cpu", enabled=is_autocast):
        tolerance = 0.1 if is_autocast else 1e-5
        torch.testing.assert_close(derive(sdpa), expected, atol=tolerance, rtol=0)


@pytest.mark.filterwarnings("ignore:attention keeps all of its scores")
@pytest.mark.parametrize("is_autocast", [False, True])
@pytest.mark.usefixtures("graphs")
def test_a_graph_of_a_transform_takes_scores_beyond_the_range_of_fp16(is_autocast):
    x = torch.randn(1, 4, 2, 16).half() * 300

    def derive(x, direction):
        return jvp(lambda x: attention(x, x, x), (x,), (direction,))

    with torch.autocast("cpu", torch.float16, enabled=is_autocast):
        found = torch.compile(derive, fullgraph=True, backend="aot_eager")(x, x.cos())
    torch.testing.assert_close(found, [y.half() for y in derive(x.double(), x.cos().double())])


def _flex(q, k, v):
    heads_first = (x.transpose(1, 2) for x in (q, k, v))
    return flex_attention(
        *heads_first, lambda x, b, h, i, j: x.where(j <= i, -torch.inf)
    ).transpose(1, 2)


def _varlen(*given):
    offsets = int32([0, 8, 16])
    tokens = (x.flatten(0, 1) for x in given)
    return flash_attn_varlen_func(*tokens, offsets, offsets, 8, 8, causal=True).unflatten(0, (2, 8))


@DERIVATIVES
@pytest.mark.parametrize("drop_in", [partial(flash_attn_func, causal=True), _varlen, _flex])
def test_the_drop_ins_have_every_derivative(drop_in, derive):
    primals = tuple(qkv(d=8).values())
    expected = derive(lambda q, k, v: (textbook(q=q, k=k, v=v, attn_mask_type="causal"),), primals)
    assert_near(derive(lambda *x: (drop_in(*x),), primals), expected)


def test_a_layer_has_per_sample_gradients_and_passes_a_check_of_its_derivatives():
    layer, x = small_layer(8, 2).double(), torch.randn(3, 1, 4, 8).double()
    parameters = dict(layer.named_parameters())

    def loss(parameters, x):
        return functional_call(layer, parameters, x).sin().sum()

    found = vmap(grad(loss), (None, 0))(parameters, x)
    for number, sample in enumerate(x):
        expected = torch.autograd.grad(loss(parameters, sample), list(parameters.values()))
        torch.testing.assert_close([each[number] for each in found.values()], list(expected))
    sample = x[0].requires_grad_()
    assert torch.autograd.gradcheck(layer, sample, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(layer, sample, check_fwd_over_rev=True, fast_mode=True)


def test_context_parallelism_refuses_a_transform():
    q = torch.randn(1, 8, 2, 8)
    group = ContextGroup([Loopback(0, [[q, q]] * 2)], "p2p")
    with pytest.raises(NotImplementedError, match="context parallelism has no"):
        jvp(lambda q: attend_across(Request(q, q, q), group), (q,), (q,))
    with pytest.raises(RuntimeError, match="second-order gradients under context parallelism"):
        penalty_gradients(lambda q: (attend_across(Request(q, q, q), group),), (q,))


def test_an_exported_program_takes_transforms_and_refuses_duals():
    layer, x = small_layer().requires_grad_(False), torch.randn(2, 8, 32)
    program = torch.export.export(layer, (x,)).module()
    for derive in (tangents, gradients):
        assert_near(derive(lambda x: (program(x),), (x,)), derive(lambda x: (layer(x),), (x,)))
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match=r"torch\.func\.jvp"):
        program(forward_ad.make_dual(x, x))


@pytest.mark.usefixtures("graphs")
@pytest.mark.parametrize("score_mod", [None, lambda x, b, h, i, j: 2 * x], ids=["lean", "mods"])
@pytest.mark.parametrize("dual_of", ["input", "gradient"])
def test_a_compiled_call_never_drops_a_tangent(score_mod, dual_of):
    """The call is refused, unless PyTorch notices the tangent and runs it eagerly."""

    def attend(q):
        return attention(q, q, q, score_mod=score_mod)

    def backward(function, grad):
        return torch.autograd.grad(function(leaf), leaf, grad)[0]

    q, compiled = torch.randn(1, 4, 2, 8), torch.compile(attend, backend="aot_eager")
    if dual_of == "input":
        out, expected = jvp(attend, (q,), (q.cos(),))
    else:
        leaf, compiled = q.sin().requires_grad_(), partial(backward, compiled)
        out, expected = backward(attend, q), backward(attend, q.cos())
    assert_near([compiled(q)], [out])
    with forward_ad.dual_level():
        assert_near([compiled(q)], [out])
        try:
            dual = compiled(forward_ad.make_dual(q, q.cos()))
        except NotImplementedError as error:
            if "use torch.func.jvp" not in str(error):
                raise
        else:
            assert_near([forward_ad.unpack_dual(dual).tangent], [expected])


def test_an_exported_program_carries_the_tangent_of_a_gradient():
    layer, x = small_layer().requires_grad_(False), torch.randn(2, 8, 32, requires_grad=True)
    program, grad = torch.export.export(layer, (x,)).module(), torch.randn(2, 8, 32)
    (expected,) = torch.autograd.grad(layer(x), x, grad.cos())
    out = program(x)
    with forward_ad.dual_level():
        (dual,) = torch.autograd.grad(out, x, forward_ad.make_dual(grad, grad.cos()))
        assert_near([forward_ad.unpack_dual(dual).tangent], [expected])


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_a_transformers_model_has_tangents_and_per_sample_gradients(name):
    small_models = pytest.importorskip("tests.support.small_models")
    ids, mask = small_models.batch("right").values()

    def derivatives(model):
        def loss(parameters, ids, mask):
            logits = functional_call(model, parameters, ids, {"attention_mask": mask}).logits
            return (logits.sin() * mask[..., None]).sum()

        parameters = {key: x.detach() for key, x in model.named_parameters()}
        _, tangent = jvp(lambda x: loss(x, ids, mask), (parameters,), (parameters,))
        each = vmap(grad(loss), (None, 0, 0))(parameters, ids[:, None], mask[:, None])
        return [tangent, *each.values()]

    small_models.assert_same(*map(derivatives, small_models.twins(name)), tolerance=1e-3)
