"""The norms, the linear layers, the MLP and `checkpoint`, on one rank."""

import copy
import pickle
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import attn_dispatch.integrations.transformer_engine as te
from tests.integrations.transformer_engine.support import DEVICE, randn, scrambled
from tests.support.helpers import assert_near, results_of, traced
from tests.support.reference_layer import ACTIVATIONS, GATES

PARTS = {
    "LayerNorm": partial(te.LayerNorm, 16),
    "RMSNorm": partial(te.RMSNorm, 16, zero_centered_gamma=True),
    "Linear": partial(te.Linear, 16, 24, parameters_split=("a", "b")),
    "LayerNormLinear": partial(te.LayerNormLinear, 16, 24),
    "LayerNormMLP": partial(te.LayerNormMLP, 16, 24, activation="swiglu", checkpoint=True),
}


def normalized(x, weight, bias, eps, axes=(-1,)):
    if bias is not None:
        x = x - x.mean(axes, keepdim=True)
    x = x * (x.square().mean(axes, keepdim=True) + eps).rsqrt() * weight
    return x if bias is None else x + bias


@pytest.mark.parametrize("kind", [te.LayerNorm, te.RMSNorm])
@pytest.mark.parametrize("shape", [(5,), (4, 5)])
@pytest.mark.parametrize("zero_centered", [False, True])
def test_a_norm_follows_its_equation(kind, shape, zero_centered):
    norm, x = kind(shape, 0.1, zero_centered_gamma=zero_centered), randn(3, 4, 5)
    assert (norm.weight == 1 - zero_centered).all()
    assert list(scrambled(norm).state_dict()) == ["weight", "bias"][: 1 + (kind is te.LayerNorm)]
    for eps in (0.1, 0.5):
        axes = tuple(range(-len(shape), 0))
        assert_close(norm(x), normalized(x, norm.weight + zero_centered, norm.bias, eps, axes))
        norm.eps = 0.5


def test_a_norm_computes_in_the_dtype_of_autocast_or_of_its_weight():
    norm, x = te.LayerNorm(hidden_size=8, sequence_parallel=True), randn(3, 8)
    assert norm(x.bfloat16()).dtype == torch.float32
    assert te.RMSNorm(8, dtype=torch.bfloat16)(x).dtype == torch.bfloat16
    with torch.autocast(DEVICE, torch.bfloat16):
        assert norm(x).dtype == torch.bfloat16
    assert copy.deepcopy(norm).bias.sequence_parallel


@pytest.mark.parametrize(
    ("parts", "rows"),
    [
        (None, {"": 12}),
        (("query_", "key"), {"query_": 6, "key_": 6}),
        ({"q": 8, "kv": 4}, {"q_": 8, "kv_": 4}),
    ],
)
@pytest.mark.parametrize("bias", [False, True])
def test_a_linear_layer_has_transformer_engines_keys_and_results(parts, rows, bias):
    linear, x = scrambled(te.Linear(8, 12, bias=bias, parameters_split=parts)), randn(3, 2, 8)
    shapes = [(f"{prefix}weight", (n, 8)) for prefix, n in rows.items()]
    shapes += [(f"{prefix}bias", (n,)) for prefix, n in rows.items() if bias]
    state = linear.state_dict()
    assert [(name, value.shape) for name, value in state.items()] == shapes
    product = x @ torch.cat([state[f"{prefix}weight"] for prefix in rows]).T
    added = torch.cat([state[f"{prefix}bias"] for prefix in rows]) if bias else x.new_empty(0)
    assert_close(linear(x), product + added if bias else product)
    deferring = te.Linear(8, 12, bias=bias, parameters_split=parts, return_bias=True)
    deferring.load_state_dict(state | {"_extra_state": torch.empty(0)})
    assert_close(deferring(x), (product, added))


@pytest.mark.parametrize("normalization", ["LayerNorm", "RMSNorm"])
def test_a_norm_and_a_linear_layer_return_the_bias_and_then_the_norm(normalization):
    options = {"return_bias": True, "return_layernorm_output": True, "zero_centered_gamma": True}
    module = scrambled(te.LayerNormLinear(8, 12, 0.1, normalization=normalization, **options))
    keys = ["layer_norm_weight", "layer_norm_bias"][: 1 + (normalization == "LayerNorm")]
    assert list(module.state_dict()) == [*keys, "weight", "bias"]
    x = randn(3, 8)
    norm = normalized(x, 1 + module.layer_norm_weight, module.layer_norm_bias, 0.1)
    assert_close(module(x), (norm @ module.weight.T, module.bias, norm))
    with torch.autocast(DEVICE, torch.bfloat16):
        assert {result.dtype for result in module(x)} == {torch.bfloat16}


@pytest.mark.parametrize("activation", [*ACTIVATIONS, *GATES, "clamped_swiglu"])
def test_the_mlp_follows_its_equation(activation):
    settings = {"limit": 0.5, "alpha": 1.5} if activation == "clamped_swiglu" else None
    options = {"activation": activation, "activation_params": settings}
    mlp, x = scrambled(te.LayerNormMLP(8, 12, **options)), randn(3, 8)
    state = mlp.state_dict()
    assert list(state) == [
        f"{a}_{b}" for a in ("layer_norm", "fc1", "fc2") for b in ("weight", "bias")
    ]
    norm = normalized(x, mlp.layer_norm_weight, mlp.layer_norm_bias, 1e-5)
    inner = F.linear(norm, mlp.fc1_weight, mlp.fc1_bias)
    gate, value = inner.chunk(2, -1)
    if settings:
        gate = gate.clamp(max=0.5)
        inner = gate * torch.sigmoid(1.5 * gate) * (value.clamp(-0.5, 0.5) + 1)
    else:
        inner = (
            GATES[activation](gate) * value
            if activation in GATES
            else ACTIVATIONS[activation](inner)
        )
    assert_close(mlp(x), F.linear(inner, mlp.fc2_weight, mlp.fc2_bias))
    deferring = te.LayerNormMLP(8, 12, return_bias=True, return_layernorm_output=True, **options)
    deferring.load_state_dict(state)
    assert_close(deferring(x), (inner @ mlp.fc2_weight.T, mlp.fc2_bias, norm))


@pytest.mark.parametrize("name", PARTS)
def test_a_part_compiles_whole_can_be_copied_and_starts_on_the_meta_device(name):
    module, x = scrambled(PARTS[name]()), randn(3, 16)
    expected = results_of(module, module, x)
    assert_near(results_of(traced(module), module, x), expected)
    for twin in (copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        assert_near(results_of(twin, twin, x), expected)

    deferred = PARTS[name](device="meta")
    assert all(parameter.is_meta for parameter in deferred.parameters())
    torch.manual_seed(0)
    deferred.reset_parameters()
    torch.manual_seed(0)
    assert_close(deferred.state_dict(), PARTS[name]().state_dict())


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        *((te.LayerNorm, "weight"), (te.RMSNorm, "weight"), (te.Linear, "weight")),
        *((te.LayerNormLinear, "weight"), (te.LayerNormMLP, "fc2_weight")),
    ],
)
def test_a_subclass_initializes_itself_in_reset_parameters(kind, name):
    class Sevens(kind):
        def reset_parameters(self, defer_init=False):
            super().reset_parameters(defer_init)
            torch.nn.init.constant_(getattr(self, name), 7.0)

    assert (getattr(Sevens(4, 4), name) == 7).all()


@pytest.mark.parametrize("mode", [None, "column"])
def test_a_norm_on_sharded_tokens_is_marked_for_the_sum_of_its_gradients(mode):
    module = te.LayerNormLinear(4, 4, sequence_parallel=True, tp_size=2, parallel_mode=mode)
    marked = [name for name, x in module.named_parameters() if vars(x).get("sequence_parallel")]
    assert marked == ["layer_norm_weight", "layer_norm_bias"]


def new_tracker(seed=5):
    tracker = te.CudaRNGStatesTracker()
    tracker.add("model-parallel-rng", seed)
    return tracker


def test_weights_and_attention_dropout_draw_from_the_tracker_alone():
    def run(default_seed, tracker_seed):
        tracker = new_tracker(tracker_seed)
        torch.manual_seed(default_seed)
        first = randn(1)
        torch.manual_seed(default_seed)
        module = te.MultiheadAttention(16, 2, None, 0.5, get_rng_state_tracker=lambda: tracker)
        outs = [module(x) for _ in range(2)]
        assert torch.equal(randn(1), first)
        assert not torch.equal(*outs)
        return outs[0]

    x = randn(6, 2, 16)
    assert torch.equal(run(0, 5), run(1, 5))
    assert not torch.equal(run(0, 5), run(0, 6))


@pytest.mark.parametrize("use_reentrant", [True, False, "core"])
@pytest.mark.parametrize("has_tracker", [False, True])
def test_a_checkpoint_repeats_dropout_and_leaves_the_generators_as_they_were(
    use_reentrant, has_tracker
):
    def train(is_checkpointed):
        torch.manual_seed(0)
        tracker, calls = new_tracker(), []
        get_tracker = (lambda: tracker) if has_tracker else None
        layer = run = te.TransformerLayer(16, 24, 2, get_rng_state_tracker=get_tracker)
        layer.register_forward_pre_hook(lambda *_: calls.append(1))
        if is_checkpointed and use_reentrant == "core":
            run = partial(layer, checkpoint_core_attention=True)
        elif is_checkpointed:
            options = {"get_rng_state_tracker": get_tracker, "use_reentrant": use_reentrant}
            run = partial(te.checkpoint, layer, tp_group=None, **options)
        x = randn(6, 2, 16)
        steps = [results_of(run, layer, x, self_attn_mask_type="no_mask") for _ in range(2)]
        return steps[0] + steps[1], len(calls)

    (results, calls), (expected, _) = train(True), train(False)
    assert_near(results, expected)
    assert calls == (2 if use_reentrant == "core" else 4)


@pytest.mark.parametrize("form", ["keyword", "closure", "old", "compiled"])
def test_a_checkpoint_repeats_dropout_however_the_input_is_passed(form):
    x, tracker = torch.ones(64, device=DEVICE, requires_grad=True), new_tracker()

    def in_fork(x):
        with tracker.fork():
            return F.dropout(x)

    out = {
        "keyword": lambda: te.checkpoint(F.dropout, input=x),
        "closure": lambda: te.checkpoint(lambda: F.dropout(x)),
        "old": lambda: te.checkpoint(in_fork, False, lambda: tracker, None, x),
        "compiled": traced(lambda: te.checkpoint(F.dropout, x, p=0.5)),
    }[form]()
    out.sum().backward()
    assert_close(x.grad, out)


def test_a_checkpoint_shows_pytorch_the_device_whose_generator_it_must_save(monkeypatch):
    """The meta device passes for a GPU, as PyTorch always saves the CPU's generator."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(te.distributed, "as_device", lambda: torch.device("meta"))
    monkeypatch.setattr(torch.utils.checkpoint, "checkpoint", lambda _, *args, **__: args)
    assert any(x.is_meta for x in te.checkpoint(F.dropout, input=torch.ones(1)))


def test_distributing_saved_activations_is_refused():
    with pytest.raises(ValueError, match=r"distribute_saved_activations=True.*sequence_parallel"):
        te.checkpoint(torch.sin, torch.ones(1), distribute_saved_activations=True)
