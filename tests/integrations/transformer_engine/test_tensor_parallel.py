"""Local shards on several ranks, against the same module whole."""

import copy
import pickle
from functools import partial
from itertools import product

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import parallelize_module
from torch.testing import assert_close

import attn_dispatch.integrations.transformer_engine as te
from attn_dispatch.parallel import Sharding, tensor_parallel_plan
from tests.integrations.transformer_engine.support import DEVICE, NO_DROPOUT, randn, scrambled
from tests.support.helpers import traced
from tests.support.ranks import on_ranks

FP64 = {"params_dtype": torch.float64}
LAYERS = [
    {"num_gqa_groups": 2, "activation": "swiglu", "qk_norm_type": "LayerNorm"},
    {"fuse_qkv_params": True, "softmax_type": "learnable", "parallel_attention_mlp": True},
    {"fuse_qkv_params": True, "num_gqa_groups": 2, "output_layernorm": True},
    {"fuse_qkv_params": True, "num_gqa_groups": 4, "layer_type": "decoder", "bias": False},
    {"fuse_qkv_params": True, "num_gqa_groups": 4, "qkv_weight_interleaved": False},
]


def share(tensor, axis, group=None, parts=None):
    """This rank's share of each of the parts along an axis."""
    rank, ranks = dist.get_rank(group), dist.get_world_size(group)
    pieces = tensor.split(parts or tensor.size(axis), axis)
    return torch.cat([piece.chunk(ranks, axis)[rank] for piece in pieces], axis)


def gathered(tensor):
    tensors = [None] * dist.get_world_size()
    dist.all_gather_object(tensors, tensor.detach().cpu())
    return tensors


def compare(build, x, axes, parts=(), run=lambda module: module, **call):
    """`axes` are those along which the input and the output are sharded, or None.

    `parts` gives the sizes of the stacked parts of a parameter, or of "out".
    """
    whole, spread = scrambled(build()), build(tp_group=dist.group.WORLD)

    def own(name, tensor):
        parameter = spread.get_parameter(name)
        if not getattr(parameter, "tensor_model_parallel", False):
            return tensor
        return share(tensor, parameter.partition_dim, parts=dict(parts).get(name))

    def local(tensor, axis, name=None):
        return tensor if axis is None else share(tensor, axis, parts=dict(parts).get(name))

    spread.load_state_dict({name: own(name, value) for name, value in whole.state_dict().items()})
    x, own_x = x.requires_grad_(), local(x.detach(), axes[0]).requires_grad_()
    own_call = {k: local(v, axes[0]) if k == "encoder_output" else v for k, v in call.items()}
    expected, out = whole(x, **call), run(spread)(own_x, **own_call)
    assert_close(out, local(expected, axes[1], "out"))
    grad = torch.randn_like(expected)
    expected.backward(grad)
    out.backward(local(grad, axes[1], "out"))
    assert_close(own_x.grad, local(x.grad, axes[0]))
    for name, parameter in spread.named_parameters():
        if getattr(parameter, "sequence_parallel", False):
            dist.all_reduce(parameter.grad)
        assert_close(parameter.grad, own(name, whole.get_parameter(name).grad))


def check_parts():
    for sequence_parallel, run in product((False, True), (lambda module: module, traced)):
        torch.compiler.reset()
        options = {"sequence_parallel": sequence_parallel, **FP64}
        tokens, x = 0 if sequence_parallel else None, partial(randn, 6, 3, 8, dtype=torch.float64)
        for kind, parts in ((te.Linear, None), (te.LayerNormLinear, {"q": 8, "k": 4})):
            column = partial(kind, 8, 12, parallel_mode="column", parameters_split=parts, **options)
            compare(column, x(), (tokens, -1), {"out": parts and [8, 4]}, run)
        compare(
            partial(te.Linear, 8, 12, parallel_mode="row", **options), x(), (-1, tokens), run=run
        )
        compare(partial(te.Linear, 8, 12, **options), x(), (None, None), run=run)
        mlp = partial(te.LayerNormMLP, 8, 12, activation="geglu", set_parallel_mode=True, **options)
        compare(mlp, x(), (tokens, tokens), {"fc1_weight": 12, "fc1_bias": 12}, run)

    options = {"return_layernorm_output": True, "return_layernorm_output_gathered": True}
    options |= {"tp_group": dist.group.WORLD, "sequence_parallel": True}
    x = randn(6, 8)
    for module in (
        te.LayerNormLinear(8, 12, parallel_mode="column", **options),
        te.LayerNormMLP(8, 12, set_parallel_mode=True, **options),
    ):
        assert_close(module(share(x, 0))[1], te.LayerNorm(8)(x))


def check_layers():
    for (index, options), sequence_parallel in product(enumerate(LAYERS), (False, True)):
        options = options | {"sequence_parallel": sequence_parallel, "set_parallel_mode": True}
        build = partial(te.TransformerLayer, 32, 20, 8, **options, **NO_DROPOUT, **FP64)
        parts = {"layernorm_mlp.fc1_weight": 20, "layernorm_mlp.fc1_bias": 20}
        if options.get("qkv_weight_interleaved") is False:
            parts |= {f"self_attention.layernorm_qkv.{x}": [32, 16, 16] for x in ("weight", "bias")}
        call = {"rotary_pos_emb": te.RotaryPositionEmbedding(4)(6)}
        call["core_attention_bias_type"] = "alibi"
        if options.get("layer_type"):
            call["encoder_output"] = randn(4, 3, 32, dtype=torch.float64)
        tokens, run = 0 if sequence_parallel else None, traced if index == 0 else lambda x: x
        compare(build, randn(6, 3, 32, dtype=torch.float64), (tokens, tokens), parts, run, **call)


def check_the_plan_still_applies():
    whole, x = (
        scrambled(te.TransformerLayer(32, 20, 8, device="cpu", **NO_DROPOUT)),
        torch.randn(6, 3, 32),
    )
    spread = copy.deepcopy(whole)
    mesh = init_device_mesh("cpu", (2,))
    parallelize_module(spread, mesh, tensor_parallel_plan())
    assert_close(spread(x), whole(x))
    local = te.TransformerLayer(32, 20, 8, tp_size=2, set_parallel_mode=True)
    with pytest.raises(ValueError, match="holds local shards"):
        parallelize_module(local, mesh, tensor_parallel_plan())


def check_a_late_group():
    world, x = dist.group.WORLD, randn(6, 3, 32)
    layer = te.TransformerLayer(32, 20, 8, tp_size=2, set_parallel_mode=True).eval()
    with pytest.raises(RuntimeError, match="call set_tensor_parallel_group"):
        layer(x)
    alone, _ = dist.new_subgroups(1)
    with pytest.raises(ValueError, match="tp_group has 1 ranks; expected the 2"):
        layer.set_tensor_parallel_group(alone)
    layer.router = te.Linear(32, 4)
    layer.set_tensor_parallel_group(world)
    assert (layer.router.tp_group, layer.router.split.size) == (None, 1)
    assert layer.self_attention.core_attention.tp_group is world
    unpickled = pickle.loads(pickle.dumps(layer))
    unpickled.set_tensor_parallel_group(world)
    assert torch.equal(unpickled(x), layer(x))
    assert torch.equal(copy.deepcopy(layer)(x), layer(x))


def check_randomness():
    """The ranks were seeded alike."""
    world, q = dist.group.WORLD, randn(6, 3, 2, 8)
    tracker = te.CudaRNGStatesTracker()
    tracker.add("model-parallel-rng", 7 + dist.get_rank())
    for get_tracker, sequence_parallel in product((None, lambda: tracker), (False, True)):
        options = {"get_rng_state_tracker": get_tracker, "sequence_parallel": sequence_parallel}
        core = te.DotProductAttention(4, 8, None, 0.5, tp_group=world, **options)
        assert not torch.equal(*gathered(core(q, q, q)))
        assert torch.equal(*gathered(core.eval()(q, q, q)))
        layer = te.TransformerLayer(32, 20, 8, tp_group=world, set_parallel_mode=True, **options)
        assert not torch.equal(*gathered(layer.layernorm_mlp.fc1_weight))
        assert torch.equal(*gathered(layer(randn(6, 3, 32)))) != sequence_parallel
        assert torch.equal(*gathered(te.Linear(8, 8, tp_group=world).weight))


def check_local_heads(cp_size):
    mesh = init_device_mesh("cpu", (cp_size, 2), mesh_dim_names=("cp", "tp"))
    tp, cp = mesh.get_group("tp"), mesh.get_group("cp")
    slopes, bias = randn(12).abs(), randn(1, 12, 8, 8)
    alibi, added = ({"core_attention_bias_type": x} for x in ("alibi", "post_scale_bias"))
    for mode, call, own_call in (
        ("p2p", alibi, {}),
        ("all_gather", alibi | {"alibi_slopes": slopes}, {"alibi_slopes": share(slopes, 0, tp)}),
        ("a2a", added | {"core_attention_bias": bias}, {"core_attention_bias": share(bias, 1, tp)}),
    ):
        build = partial(te.DotProductAttention, 12, 8, 4, softmax_type="learnable")
        whole = scrambled(build())
        spread = build(tp_group=tp, cp_group=cp, cp_comm_type=mode)
        assert (spread.cp_group, spread.cp_comm_type, spread.tp_size) == (cp, mode, 2)
        spread = copy.deepcopy(spread)
        spread.load_state_dict({"softmax_offset": share(whole.softmax_offset, 0, tp)})
        inputs = [randn(8, 2, heads, 8, requires_grad=True) for heads in (12, 4, 4)]
        sharding = Sharding(inputs[0], cp, qkv_format="sbhd")

        def own(tensor, sharding=sharding):
            return sharding.shard(share(tensor.detach(), 2, tp))

        own_inputs = [own(x).requires_grad_() for x in inputs]
        expected, out = whole(*inputs, **call), spread(*own_inputs, **call | own_call)
        grad = torch.randn_like(expected)
        expected.backward(grad)
        out.backward(own(grad))
        assert out.device.type == DEVICE
        assert_close(
            [out, *(x.grad for x in own_inputs)], [own(expected), *(own(x.grad) for x in inputs)]
        )
        dist.all_reduce(spread.softmax_offset.grad, group=cp)
        assert_close(spread.softmax_offset.grad, share(whole.softmax_offset.grad, 0, tp))


@pytest.mark.parametrize(
    "check",
    [check_parts, check_layers, check_the_plan_still_applies, check_a_late_group, check_randomness],
)
def test_on_two_ranks(check):
    on_ranks(2, check)


@pytest.mark.parametrize("cp_size", [1, 2])
def test_local_heads_have_their_own_slopes_biases_and_sinks(cp_size):
    on_ranks(2 * cp_size, check_local_heads, cp_size)
