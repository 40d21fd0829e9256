"""A GPT of megatron-core trains on our core attention as it does on its own."""

import ast
import inspect
import re
from contextlib import ExitStack
from functools import partial
from importlib.util import find_spec
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from packaging.version import Version
from torch.testing import assert_close

import attn_dispatch.integrations.transformer_engine as te
from attn_dispatch.parallel import Sharding
from tests.integrations.transformer_engine.support import DEVICE
from tests.support.ranks import on_ranks

pytestmark = pytest.mark.skipif(find_spec("megatron") is None, reason="needs megatron-core")
VOCABULARY, LENGTH = 64, 16
WRAPPERS = (
    *("TEDotProductAttention", "TELinear"),
    *("TELayerNormColumnParallelLinear", "TERowParallelLinear"),
)


def in_megatron(tp_size, cp_size, *checks):
    """Run checks with Megatron's groups and tracker. Without a GPU, the CPU passes for one."""
    from megatron.core import parallel_state
    from megatron.core.tensor_parallel import random

    with ExitStack() as patches:
        if DEVICE == "cpu":
            for owner, name, function in (
                (torch.cuda, "current_device", lambda: "cpu"),
                (torch.cuda, "manual_seed", torch.manual_seed),
                (torch.cuda, "get_rng_state", torch.get_rng_state),
                (torch.cuda, "set_rng_state", torch.set_rng_state),
                (random, "_get_cuda_rng_state", lambda *_, **__: torch.get_rng_state()),
                (random, "_set_cuda_rng_state", lambda x, *_, **__: torch.set_rng_state(x)),
            ):
                patches.enter_context(patch.object(owner, name, function))
        patches.enter_context(torch.compiler.set_stance("force_eager"))
        parallel_state.initialize_model_parallel(tp_size, context_parallel_size=cp_size)
        random.model_parallel_cuda_manual_seed(1)
        for check in checks:
            check()


def our_core():
    from attn_dispatch.integrations.transformer_engine.megatron import CoreAttention

    return CoreAttention


def wrappers_on_the_stand_in():
    """Define Megatron's subclasses of TransformerEngine anew, with the stand-in as their `te`."""
    from megatron.core.extensions import transformer_engine as extension

    module = ast.parse(inspect.getsource(extension))
    wanted = (*WRAPPERS, "_get_extra_te_kwargs")
    module.body = [x for x in module.body if getattr(x, "name", "") in wanted]
    names = vars(extension) | {"te": te, "HAVE_TE": True, "get_te_version": lambda: Version("2.22")}
    names["is_te_min_version"] = lambda *_, **__: True
    exec(compile(module, extension.__file__, "exec"), names)
    return names


def gpt(core=None, column=None, row=None, **options):
    from megatron.core import parallel_state
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed
    from megatron.core.transformer import TransformerConfig
    from megatron.core.transformer.identity_op import IdentityOp

    settings = {"num_layers": 2, "hidden_size": 32, "num_attention_heads": 8, "num_query_groups": 4}
    settings |= {"hidden_dropout": 0.0, "attention_dropout": 0.0, "init_method_std": 0.2}
    ranks = parallel_state.get_tensor_model_parallel_world_size()
    config = TransformerConfig(**settings | options, tensor_model_parallel_size=ranks)
    spec = get_gpt_layer_local_spec()
    if core is not None:
        spec.submodules.self_attention.submodules.core_attention = core
    if column is not None:
        layer = spec.submodules
        attention, mlp = layer.self_attention.submodules, layer.mlp
        mlp = mlp.keywords["submodules"] if isinstance(mlp, partial) else mlp.submodules
        layer.input_layernorm = layer.pre_mlp_layernorm = IdentityOp
        attention.linear_qkv = mlp.linear_fc1 = column
        attention.linear_proj = mlp.linear_fc2 = row
    model_parallel_cuda_manual_seed(1)
    return GPTModel(config, spec, VOCABULARY, LENGTH).to(DEVICE)


def batch():
    tokens = torch.randint(VOCABULARY, (3, LENGTH + 1), generator=torch.Generator().manual_seed(0))
    positions = torch.arange(LENGTH).expand(3, -1)
    return [x.contiguous().to(DEVICE) for x in (tokens[:, :-1], positions, tokens[:, 1:])]


def train(model, steps=5):
    """Each step's loss, and the parameters after the last."""
    tokens, positions, labels = batch()
    optimizer, losses = torch.optim.SGD(model.parameters(), 0.1), []
    for _ in range(steps):
        losses.append(model(tokens, positions, None, labels=labels).mean())
        optimizer.zero_grad()
        losses[-1].backward()
        optimizer.step()
    return torch.stack(losses).detach(), dict(model.named_parameters())


def causal_masks_on_the_cpu():
    """Megatron's own attention makes its masks on "cuda"."""
    ones = torch.ones
    return patch.object(
        torch, "ones", lambda *x, **options: ones(*x, **options | {"device": DEVICE})
    )


def check_training():
    for options in (
        {},
        {"window_size": (3, 0), "window_attn_skip_freq": 2, "softmax_type": "learnable"},
        {"recompute_granularity": "selective", "softmax_scale": 0.3},
    ):
        theirs = gpt(**options)
        start = {name: x.clone() for name, x in theirs.named_parameters()}
        with causal_masks_on_the_cpu():
            expected = train(theirs)
        assert expected[0][-1] < expected[0][0] - 0.5
        for core in (our_core(), wrappers_on_the_stand_in()["TEDotProductAttention"]):
            ours = gpt(core, **options)
            assert not ours.load_state_dict(start, strict=False).unexpected_keys
            assert_close(train(ours), expected, atol=2e-5, rtol=1e-4)
            attention = ours.decoder.layers[0].self_attention.core_attention
            assert attention.last_decision.backward_backend is not None


def check_megatrons_wrappers_of_the_linear_layers():
    def renamed(parameters):
        names = {
            "input_layernorm.": "self_attention.linear_qkv.layer_norm_",
            "pre_mlp_layernorm.": "mlp.linear_fc1.layer_norm_",
        }
        pattern = "|".join(names)
        return {re.sub(pattern, lambda x: names[x[0]], name): x for name, x in parameters.items()}

    wrappers, theirs = wrappers_on_the_stand_in(), gpt(our_core())
    ours = gpt(our_core(), *(wrappers[name] for name in WRAPPERS[2:]))
    ours.load_state_dict(renamed(dict(theirs.named_parameters())), strict=False)
    losses, parameters = train(theirs)
    assert_close(train(ours), (losses, renamed(parameters)), atol=2e-5, rtol=1e-4)


def check_dropout_under_megatrons_recompute():
    plain = train(gpt(our_core(), attention_dropout=0.3), 2)
    again = train(gpt(our_core(), attention_dropout=0.3, recompute_granularity="selective"), 2)
    assert_close(again, plain)
    assert not torch.allclose(plain[0], train(gpt(our_core()), 2)[0])


def check_packing_logits_and_checkpoints():
    from megatron.core.packed_seq_params import PackedSeqParams

    model = gpt(our_core(), log_max_attention_logit=True, softmax_type="learnable")
    tokens, positions, _ = batch()
    expected = model(tokens, positions, None)
    core = model.decoder.layers[0].self_attention.core_attention
    largest, core.current_max_attn_logits = core.current_max_attn_logits, None
    offsets = torch.arange(4, dtype=torch.int32, device=DEVICE) * LENGTH
    packing = PackedSeqParams("thd", offsets, offsets, offsets, offsets, LENGTH, LENGTH)
    out = model(tokens.view(1, -1), positions.view(1, -1), None, packed_seq_params=packing)
    assert_close(out.view_as(expected), expected)
    assert_close(core.current_max_attn_logits, largest)
    (sinks,) = core.sharded_state_dict("core.", metadata={"dp_cp_group": None}).values()
    assert (sinks.global_shape, sinks.global_offset) == ((8,), (4 * dist.get_rank(),))


def check_context_parallelism():
    tokens, positions, _ = batch()
    sharding = Sharding(tokens, dist.group.WORLD)
    expected = gpt(our_core())(tokens, positions, None)
    for mode in ("p2p", "a2a"):
        model = gpt(our_core(), context_parallel_size=2, cp_comm_type=mode)
        out = model(sharding.shard(tokens), sharding.shard(positions), None)
        assert_close(out, sharding.shard(expected))


def test_a_gpt_on_two_tensor_parallel_ranks():
    checks = (
        check_training,
        check_megatrons_wrappers_of_the_linear_layers,
        check_dropout_under_megatrons_recompute,
        check_packing_logits_and_checkpoints,
    )
    on_ranks(2, in_megatron, 2, 1, *checks)


def test_a_gpt_on_two_context_parallel_ranks():
    on_ranks(2, in_megatron, 1, 2, check_context_parallelism)
