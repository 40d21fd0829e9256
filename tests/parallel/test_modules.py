"""Layers under context, tensor and sequence parallelism against the same layer whole."""

import copy
import pickle
import random
from functools import partial
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import parallelize_module
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from attn_dispatch import (
    BlockMask,
    DotProductAttention,
    InferenceParams,
    MultiheadAttention,
    NoBackendError,
    RotaryPositionEmbedding,
    apply_rotary_pos_emb,
    use_backend,
)
from attn_dispatch.parallel import Sharding, tensor_parallel_plan
from attn_dispatch.parallel.transport import Peers
from tests.support.helpers import assert_near, int32, qkv, results_of, small_layer
from tests.support.ranks import MODES, cp_groups, on_ranks
from tests.support.sharded import own_rows, summed

SIZE, HEADS = 48, 12
CHOICES = {
    "attn_input_format": ("bshd", "sbhd", "thd"),
    "layer_type": ("encoder", "encoder", "decoder"),
    "self_attn_mask_type": ("causal", "causal", "no_mask"),
    "window_size": (None, (5, 0)),
    "num_gqa_groups": (4, 12),
    "activation": ("gelu", "swiglu"),
    "normalization": ("LayerNorm", "RMSNorm"),
    "bias": (True, True, False),
    "fuse_qkv_params": (True, True, False),
    "qkv_weight_interleaved": (True, False),
    "qk_norm_type": (None, "LayerNorm"),
    "softmax_type": ("vanilla", "off-by-one", "learnable"),
    "output_layernorm": (False, True),
    "apply_residual_connection_post_layernorm": (False, True),
    "drop_path_rate": (0.0, 0.4),
}


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def compare_with_whole(seed, cp_group, mode, tp_mesh, sequence_parallel):
    rng = random.Random(seed)
    options = {name: rng.choice(choices) for name, choices in CHOICES.items()}
    layer = small_layer(SIZE, HEADS, params_dtype=torch.float64, **options)
    spread, qkv_format = copy.deepcopy(layer), options["attn_input_format"]
    spread.set_context_parallel_group(cp_group, cp_comm_type=mode)
    parts, part = (tp_mesh.size(), tp_mesh.get_local_rank()) if sequence_parallel else (1, 0)
    if tp_mesh is not None:
        parallelize_module(spread, tp_mesh, tensor_parallel_plan(sequence_parallel))
    axis = int(qkv_format == "bshd")

    def side(name):
        lengths = [rng.randint(1, 20), 0, rng.randint(1, 30)]
        shape = {"bshd": (2, lengths[2]), "sbhd": (lengths[2], 2), "thd": (sum(lengths),)}
        states = torch.randn(*shape[qkv_format], SIZE, dtype=torch.float64, requires_grad=True)
        offsets = torch.tensor([0, *lengths]).cumsum(0) if qkv_format == "thd" else None
        sharding = Sharding(
            states, cp_group, qkv_format=qkv_format, cu_seqlens=offsets, multiple_of=parts
        )
        given = sharding.arguments if name == "_q" else sharding.key_arguments
        return states, sharding, {f"cu_seqlens{name}": offsets}, given

    def shard(sharding, tensor):
        return sharding.shard(tensor).chunk(parts, axis)[part]

    x, sharding, alone, shared = side("_q")
    angles = (
        RotaryPositionEmbedding(SIZE // HEADS)(32 if cp_group is None else 30)
        .double()
        .requires_grad_()
    )
    common, leaves = {"rotary_pos_emb": angles}, [x]
    if options["layer_type"] == "decoder":
        memory, of_memory, more_alone, more_shared = side("_kv")
        alone |= more_alone | {"encoder_output": memory}
        shared |= more_shared | {"encoder_output": shard(of_memory, memory)}
        leaves.append(memory)
    else:
        common["core_attention_bias_type"] = rng.choice(["no_bias", "alibi"])

    grad = torch.randn_like(x)
    torch.manual_seed(seed)
    expected = layer(x, **alone, **common)
    right = torch.autograd.grad(expected, [*leaves, angles, *layer.parameters()], grad)
    torch.manual_seed(seed)
    out = spread(shard(sharding, x), **shared, **common)
    found = torch.autograd.grad(out, [*leaves, angles, *spread.parameters()], shard(sharding, grad))

    is_token = shard(sharding, torch.ones_like(x)).bool()
    torch.testing.assert_close(out * is_token, shard(sharding, expected), atol=1e-10, rtol=0)
    copies = 1 if tp_mesh is None else tp_mesh.size()
    totals = [summed(whole(each)) / copies for each in found]
    totals[: len(leaves)] = [each * parts for each in totals[: len(leaves)]]
    torch.testing.assert_close(totals, list(right), atol=1e-10, rtol=0)
    assert bool(spread.last_decision.context_parallel) == (cp_group is not None)


def with_context_parallelism(device="cpu"):
    groups = cp_groups()
    torch.set_default_device(device)
    for seed in range(24):
        mode = MODES[seed % 4]
        compare_with_whole(seed + 100 * dist.get_world_size(), groups[mode], mode, None, False)


@pytest.mark.parametrize("ranks", [2, 3, 4])
def test_random_layers_with_context_parallelism(ranks):
    on_ranks(ranks, with_context_parallelism)


@pytest.mark.gpu
def test_random_layers_on_a_shared_gpu():
    on_ranks(2, with_context_parallelism, "cuda")


def with_tensor_parallelism(cp, tp, device="cpu"):
    mesh = init_device_mesh(device, (cp, tp), mesh_dim_names=("cp", "tp"))
    torch.set_default_device(device)
    for seed in range(24):
        cp_group = mesh["cp"] if cp > 1 else None
        compare_with_whole(seed + 100 * tp + cp, cp_group, MODES[seed % 3], mesh["tp"], seed % 2)


@pytest.mark.parametrize(("cp", "tp"), [(1, 1), (1, 2), (1, 4), (2, 2)])
def test_random_layers_with_tensor_parallelism(cp, tp):
    on_ranks(cp * tp, with_tensor_parallelism, cp, tp)


@pytest.mark.gpu
def test_the_plan_over_nccl_with_one_rank():
    on_ranks(1, with_tensor_parallelism, 1, 1, "cuda", backend="nccl")


def split_copy(module, **options):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    return parallelize_module(copy.deepcopy(module), mesh, tensor_parallel_plan(**options)), mesh


def arguments_over_all_heads():
    attention = MultiheadAttention(32, 4, attention_dropout=0, qkv_format="bshd", return_bias=True)
    (split, mesh), x = split_copy(attention), torch.randn(2, 8, 32)
    torch.nn.init.normal_(attention.proj.bias)
    split.proj.bias.detach().to_local().copy_(attention.proj.bias.detach())
    mask = torch.rand(2, 4, 8, 8) > 0.7
    for shape in ((1, 4, 8, 8), (8, 8)):
        bias = torch.randn(shape, requires_grad=True)
        given = {"core_attention_bias_type": "post_scale_bias", "core_attention_bias": bias}
        outs = [sum(each(x, mask, **given)) for each in (split, attention)]
        assert_near(
            *([out.detach(), *torch.autograd.grad(out.square().sum(), bias)] for out in outs)
        )
    given = {"core_attention_bias_type": "alibi", "alibi_slopes": torch.rand(2, 4)}
    sharded = DTensor.from_local(x, mesh, [Replicate()]).redistribute(placements=[Shard(1)])
    torch.testing.assert_close(split(sharded, **given), attention(x, **given))
    with pytest.raises(ValueError, match="expected the 4 heads of all ranks"):
        split(x, core_attention_bias_type="alibi", alibi_slopes=torch.rand(2))

    cache = InferenceParams(2, 8, 2, 8, torch.float32)
    with torch.no_grad():
        for start, stop in ((0, 7), (7, 8)):
            cache.pre_step(dict.fromkeys("ab", stop - start))
            step = split(x[:, start:stop], inference_params=cache)[0]
            torch.testing.assert_close(step, attention(x)[0][:, start:stop])


def test_biases_masks_and_caches_under_tensor_parallelism():
    on_ranks(2, arguments_over_all_heads)


def mods_over_all_heads():
    layer, x = small_layer(num_gqa_groups=2), torch.randn(2, 8, 32)
    (split, mesh), table = split_copy(layer), torch.randn(4, 8, requires_grad=True)
    sharded = distribute_tensor(table.detach(), mesh, [Shard(0)]).requires_grad_()
    shared = BlockMask.from_dense(visible=torch.rand(2, 1, 8, 8) > 0.3)

    def mods(table):
        return {
            "score_mod": lambda score, b, h, q, kv: score + table[h, q - kv],
            "mask_mod": lambda b, h, q, kv: q - kv <= h + 1,
        }

    def results(module, table):
        out = module(x, block_mask=shared, **mods(table))
        return [out.detach(), whole(*torch.autograd.grad(out.square().sum(), table))]

    compiled = torch.compile(split, backend="aot_eager", fullgraph=True)
    for module, read in ((split, table), (split, sharded), (compiled, table)):
        assert_near(results(module, read), results(layer, table))

    cache = InferenceParams(2, 8, 1, 8, torch.float32)
    with torch.no_grad():
        for start, stop in ((0, 7), (7, 8)):
            cache.pre_step(dict.fromkeys("ab", stop - start))
            step = split(x[:, start:stop], inference_params=cache, **mods(sharded))
            assert_near([step], [layer(x, **mods(table))[:, start:stop]])

    one_block = torch.zeros(1, 1, dtype=torch.int32)
    for per_head in (
        BlockMask.from_dense(visible=torch.rand(2, 8, 8) > 0.3),
        BlockMask.from_mask_mod(mods(table)["mask_mod"], 8, 8, num_heads=4),
        BlockMask.from_blocks(one_block, 8, 8, mask_mod=mods(table)["mask_mod"]),
        BlockMask.from_blocks(one_block, 8, 8, mask_mod=lambda b, h, q, kv: table[h, kv] > 0),
    ):
        with pytest.raises(ValueError, match="block_mask differs between heads"):
            split(x, block_mask=per_head)


def test_mods_count_the_heads_of_all_ranks():
    on_ranks(2, mods_over_all_heads)


def mods_across_ranks():
    layer, x = small_layer(), torch.randn(2, 8, 32)
    unusable = dict.fromkeys(("swap", "_collective", "maximum", "gather_objects"))
    for mode, group in cp_groups().items():
        layer.set_context_parallel_group(group, cp_comm_type=mode)
        for given in (
            {"score_mod": lambda score, b, h, q, kv: score + q},
            {"mask_mod": lambda b, h, q, kv: q != kv},
            {"block_mask": BlockMask.from_mask_mod(lambda b, h, q, kv: q != kv, 16, 16)},
        ):
            with (
                patch.multiple(Peers, **unusable),
                pytest.raises(NoBackendError, match="a rank's own"),
            ):
                layer(x, **given)


def test_context_parallelism_refuses_mods_before_it_sends():
    on_ranks(2, mods_across_ranks)


def dtensor_arguments():
    layer, x = small_layer(attn_input_format="sbhd", activation="swiglu"), torch.randn(8, 2, 32)
    split, mesh = split_copy(layer, sequence_parallel=True)
    given = {"rotary_pos_emb": RotaryPositionEmbedding(8)(8)}
    given["core_attention_bias"] = torch.randn(2, 4, 8, 8)
    spread = {name: distribute_tensor(each, mesh, [Shard(0)]) for name, each in given.items()}
    expected = layer(x, core_attention_bias_type="post_scale_bias", **given).chunk(2)
    for mode in (torch.enable_grad, torch.inference_mode):
        with mode():
            states = distribute_tensor(x, mesh, [Replicate()])
            out = split(states, core_attention_bias_type="post_scale_bias", **spread)
        torch.testing.assert_close(out, expected[dist.get_rank()])
    with pytest.raises(ValueError, match="hidden_states's length is 7"):
        split(distribute_tensor(x[:7], mesh, [Shard(0)]))


def test_only_hidden_states_are_cut_along_the_tokens():
    on_ranks(2, dtensor_arguments)


def saved_for_backward():
    mlp, saved = split_copy(small_layer(activation="swiglu"))[0].layernorm_mlp, []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        mlp(torch.randn(2, 3, 32))
    weight = mlp.fc1_weight.to_local()
    assert {x.data_ptr() for x in saved if x.numel() == weight.numel()} <= {weight.data_ptr()}


def test_no_copy_of_a_traded_weight_is_saved():
    on_ranks(2, saved_for_backward)


def refused_plans():
    for layer, words in (
        (small_layer(num_gqa_groups=1), "num_gqa_groups is 1"),
        (small_layer(33, kv_channels=8), "ffn_hidden_size is 49"),
        (torch.nn.Linear(4, 4), "applied to a Linear"),
    ):
        mesh = init_device_mesh("cpu", (2,))
        with pytest.raises((ValueError, TypeError), match=words):
            parallelize_module(layer, mesh, tensor_parallel_plan())
        assert not any(isinstance(parameter, DTensor) for parameter in layer.parameters())
    with pytest.raises(ValueError, match="sharded already"):
        split_copy(split_copy(small_layer())[0])


def test_a_plan_that_does_not_fit_changes_nothing():
    on_ranks(2, refused_plans)


def compiled_layers():
    layer, x = small_layer(activation="swiglu", num_gqa_groups=2), torch.randn(2, 8, 32)
    angles = RotaryPositionEmbedding(8)(16)
    split, shared = split_copy(layer, sequence_parallel=True)[0], copy.deepcopy(layer)
    shared.set_context_parallel_group(dist.group.WORLD)
    for module, fullgraph in ((split, True), (shared, False)):
        compiled = torch.compile(module, backend="aot_eager", fullgraph=fullgraph)
        found = (results_of(run, module, x, rotary_pos_emb=angles) for run in (compiled, module))
        assert_near(*([whole(each) for each in results] for results in found))


def test_parallel_layers_compile():
    on_ranks(2, compiled_layers)


def recomputed_layers():
    layer, x = small_layer(attention_dropout=0.3, hidden_dropout=0.3), torch.randn(2, 8, 32)
    policy = partial(create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default])
    runs = (
        layer,
        partial(checkpoint, layer, use_reentrant=True),
        partial(checkpoint, layer, use_reentrant=False),
        partial(checkpoint, layer, use_reentrant=False, context_fn=policy),
        partial(layer, checkpoint_core_attention=True),
    )
    for mode, group in cp_groups().items():
        layer.set_context_parallel_group(group, cp_comm_type=mode)
        results = []
        for run in runs:
            torch.manual_seed(0)
            results.append(results_of(use_backend("unfused")(run), layer, x))
            assert_near(results[-1], results[0])


def test_a_recompute_repeats_the_exchange_and_the_dropout():
    on_ranks(2, recomputed_layers)


def dropped_by_ranks():
    """With the same input on each rank, only dropout can tell them apart."""
    x, outputs = torch.randn(2, 8, 32), {}
    layer = small_layer(hidden_dropout=0.5, self_attn_mask_type="no_mask")
    outputs["same tokens"] = split_copy(layer)[0](x)
    outputs["sequence"] = split_copy(layer, sequence_parallel=True)[0](x)
    layer.set_context_parallel_group(dist.group.WORLD)
    outputs["context"] = layer(x)
    core = split_copy(small_layer(attention_dropout=0.5))[0].self_attention.core_attention
    outputs["heads"] = core(*qkv(h=2, d=8).values())
    return {name: out.tolist() for name, out in outputs.items()}


def test_dropout_differs_exactly_where_the_ranks_data_do():
    first, second = on_ranks(2, dropped_by_ranks)
    assert [name for name in first if first[name] == second[name]] == ["same tokens"]


def spellings_of_a_group():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("p2p", "a2a"))
    tensors = list(qkv(sq=16, d=8).values())
    build = partial(DotProductAttention, 4, 8, qkv_format="bshd")
    rows, expected = own_rows(16), build()(*tensors)
    pairs = [mesh["a2a"], mesh["p2p"]], (mesh.get_group("a2a"), mesh.get_group("p2p")), mesh
    cores = [build(cp_group=pair, cp_comm_type="a2a+p2p") for pair in pairs]
    cores.append(build(cp_group=init_device_mesh("cpu", (4,))))
    cores.append(copy.deepcopy(build(cp_group=dist.group.WORLD, cp_global_ranks=range(4))))
    for core in cores:
        torch.testing.assert_close(core(*(x[:, rows] for x in tensors)), expected[:, rows])

    for arguments, words in (
        ((mesh,), "two levels"),
        ((dist.group.WORLD, None, None, "a2a+p2p"), "is one group"),
        (([dist.group.WORLD, mesh["a2a"]], None, None, "a2a+p2p"), "overlap"),
        ((dist.group.WORLD, [0, 1]), "cp_global_ranks"),
        ((dist.group.WORLD, None, None, "ring"), "cp_comm_type is 'ring'"),
        (("world",), "expected a process group"),
    ):
        with pytest.raises((ValueError, TypeError), match=words):
            core.set_context_parallel_group(*arguments)
    torch.testing.assert_close(core(*(x[:, rows] for x in tensors)), expected[:, rows])
    with pytest.raises(ValueError, match="takes no cache"):
        core(*tensors, inference_params=InferenceParams(2, 16, 4, 8, torch.float32))
    with pytest.raises(TypeError, match="cannot be pickled"):
        pickle.dumps(core)
    core.set_context_parallel_group(None)
    torch.testing.assert_close(pickle.loads(pickle.dumps(core))(*tensors), expected)


def test_groups_meshes_and_pairs_of_them():
    on_ranks(4, spellings_of_a_group)


@pytest.mark.parametrize("rank", range(3))
def test_rope_at_the_positions_of_a_rank(rank):
    angles, place = RotaryPositionEmbedding(8)(32), {"cp_size": 3, "cp_rank": rank}
    x, offsets = torch.randn(36, 2, 8), int32([0, 24, 24, 36])
    rows = own_rows(36, offsets, rank, 3)
    expected = apply_rotary_pos_emb(x, angles, "thd", cu_seqlens=offsets)[rows]
    assert apply_rotary_pos_emb(x[rows], angles, "thd", cu_seqlens=offsets, **place).equal(expected)
    x, rows = torch.randn(24, 2, 1, 8), own_rows(24, None, rank, 3)
    assert apply_rotary_pos_emb(x[rows], angles, **place).equal(
        apply_rotary_pos_emb(x, angles)[rows]
    )
    with pytest.raises(ValueError, match="holds 8 positions; expected at least 24"):
        apply_rotary_pos_emb(x[rows], angles[:8], **place)
