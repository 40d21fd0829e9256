"""Every mode gives one device's output and gradients, in real processes."""

import random

import pytest
import torch
import torch.distributed as dist

from attn_dispatch import NoBackendError, attention, last_decision
from attn_dispatch.core.request import Request
from attn_dispatch.parallel.attention import attend_in_shards
from attn_dispatch.parallel.group import ContextGroup, levels_of
from attn_dispatch.testing.accuracy import Reference, evaluate
from attn_dispatch.testing.conformance import deviations
from attn_dispatch.testing.dropout import nonzero_weights
from attn_dispatch.testing.inputs import Inputs
from tests.support.helpers import (
    DROPOUT,
    FUSED,
    assert_acceptable,
    grad_for,
    int32,
    on_gpus,
    packed,
    qkv,
)
from tests.support.ranks import MODES, cp_groups, on_ranks
from tests.support.sharded import across, make_call
from tests.support.spies import passes_run

COMBINATIONS = (
    "bshd causal",
    "sbhd gqa",
    "bhsd causal mqa wide_v",
    "thd causal gqa",
    "thd gqa gaps",
    "thd causal gaps mqa",
    "thd causal tail",
    "bshd lengths gqa",
    "sbhd causal lengths",
    "bshd causal window gqa",
    "sbhd short_window",
    "thd causal window gaps gqa",
    "thd window gaps",
    "bshd lengths short_window causal",
    "bshd causal softcap gqa",
    "bshd causal sinks gqa",
    "thd gaps sinks causal short_window many_heads gqa",
    "thd gaps sinks lse",
    "sbhd lengths lse max_logit causal",
    "bshd causal alibi",
    "thd gaps alibi_per_sequence gqa softcap",
    "sbhd lengths window alibi_per_sequence",
    "bshd alibi_per_sequence",
    "bshd causal dropout gqa",
    "thd gaps window dropout sinks",
    "bshd cross gqa",
    "thd cross gaps",
    "bshd causal deterministic gqa",
    "thd causal gaps inference lse sinks",
    "bshd causal inference",
    "sbhd lengths inference sinks max_logit",
)
ONLY_A2A = (
    "bshd causal bias",
    "sbhd mask gqa",
    "bshd padding_mask causal",
    "bshd cross causal",
    "thd cross gaps window",
    "bshd alibi max_logit",
)
WORDS = (
    ("bshd", "sbhd lengths", "thd", "thd gaps", "thd tail"),
    ("", "causal", "causal"),
    ("", "window", "short_window"),
    ("", "gqa", "mqa"),
    *(("", "", word) for word in ("alibi", "softcap", "sinks", "lse", "dropout", "inference")),
)
SIZE_LIMITS = ("one_by_one_backward", "single_key", "low_scores_")
"""cuDNN's, which a piece can meet where the whole call does not."""


def check(groups, backend, mode, case, inputs, function=None):
    """Whether it ran. A backend may refuse only what it refuses on one device too, or ALiBi."""
    attend = across(groups[mode], mode, *[function] if function else [])
    try:
        with passes_run() as ran:
            found = deviations(backend, inputs, attend)
    except NoBackendError as error:
        if backend is None:
            raise
        fields = [reason.field for reason in error.decision.rejected[backend]]
        is_excused = all(field.startswith((*SIZE_LIMITS, "bias")) for field in fields)
        if not is_excused or mode == "a2a":
            with pytest.raises(NoBackendError):
                evaluate(lambda **arguments: attention(**arguments, backend=backend), *inputs)
        return False
    faults = [str(each) for each in found if not each.is_acceptable]
    assert not faults, f"{mode}, {case}: {'; '.join(faults)}"
    decision = last_decision()
    assert decision.context_parallel.startswith(f"{mode} over {dist.get_world_size()} ranks")
    assert backend in (None, decision.backend)
    # The dropout probe's calls need no gradients, but get the same kernel.
    assert set(ran) <= {(decision.backend, "forward"), (decision.backward_backend, "backward")}
    assert ran or "gaps" in case  # a rank may hold nothing but padding
    return True


def run_cases(backend, pairs, sizes):
    groups, served = cp_groups(), []
    for seed, (mode, case) in enumerate(pairs):
        if check(groups, backend, mode, case, make_call(case, seed, **sizes)):
            served.append((mode, case))
    return served


def in_every_mode(cases):
    return [(mode, case) for case in cases for mode in MODES]


@pytest.mark.parametrize("ranks", [2, 3, 4])
@pytest.mark.parametrize("backend", [None, "unfused"])
def test_every_mode_and_combination(ranks, backend):
    pairs = in_every_mode(COMBINATIONS) + [("a2a", case) for case in ONLY_A2A]
    sizes = {"filler": torch.nan, "dtype": torch.float64} if backend else {}
    assert on_ranks(ranks, run_cases, backend, pairs, sizes)[0] == pairs


@pytest.mark.parametrize("ranks", [2, 3, 4])
def test_random_combinations(ranks):
    rng = random.Random(ranks)
    pairs = [(rng.choice(MODES), " ".join(map(rng.choice, WORDS))) for _ in range(40)]
    assert on_ranks(ranks, run_cases, None, pairs, {"chunk": ranks - 1})[0] == pairs


@pytest.mark.skipif(torch.cuda.is_available(), reason="the interpreter is off")
def test_the_triton_kernels_in_the_interpreter():
    cases = "bshd causal mqa sinks lse", "thd gaps short_window alibi mqa"
    pairs = [("p2p", case) for case in cases]
    assert on_ranks(2, run_cases, "triton", pairs, {"dtype": torch.float16})[0] == pairs


@on_gpus(None, *FUSED)
@pytest.mark.parametrize("ranks", [2, 3, 4])
def test_ranks_that_share_a_gpu(backend, device, ranks):
    """Each combination meets each mode at one of the three sizes."""
    cases = [case.replace("wide_v", "") for case in COMBINATIONS]
    pairs = [
        (mode, case)
        for number, (mode, case) in enumerate(in_every_mode(cases))
        if ranks == (4 if mode == "a2a+p2p" else 2 + (number + number // 4) % 3)
    ]
    pairs += [("a2a", case) for case in ONLY_A2A[ranks - 2 :: 3]]
    sizes = {"device": device, "dtype": torch.bfloat16, "chunk": 48, "dim": 64, "filler": 30.0}
    served = on_ranks(ranks, run_cases, backend, pairs, sizes)[0]
    assert served == pairs if backend in (None, "triton") else len(served) >= 3


def through_every_collective():
    def even_alone(cp_group, cp_comm_type, **arguments):
        group = ContextGroup(levels_of(cp_group), cp_comm_type)
        return attend_in_shards(Request(**arguments), group, None)

    world = dist.group.WORLD
    groups = dict.fromkeys(MODES, world) | {"a2a+p2p": [world, dist.new_group()]}
    sizes = {"device": "cuda", "dtype": torch.bfloat16, "chunk": 48, "dim": 64, "filler": 30.0}
    for mode, case in in_every_mode(["thd gaps causal window gqa", "bshd causal max_logit lse"]):
        inputs = make_call(case, 0, **sizes)
        assert check(groups, "triton", mode, case, inputs, even_alone)
        assert_acceptable(deviations("triton", inputs, across(groups[mode], mode)))

    sent = torch.randn(5, 3, device="cuda")
    (peers,) = levels_of(world)
    assert peers.swap({0: [sent]}, {0: 5})()[0].equal(sent)
    assert peers.gather_objects("call") == ["call"]


@pytest.mark.gpu
def test_nccl_with_one_rank():
    on_ranks(1, through_every_collective, backend="nccl")


def uneven_ring(backend, device):
    arguments = packed([12, 0, 8, 16], dtype=torch.bfloat16, device=device)
    arguments["cu_seqlens_q_padded"] = arguments["cu_seqlens_q"]
    arguments |= {"cu_seqlens_q": int32([0, 9, 9, 16, 29], device), "max_seqlen_q": 13}
    groups = cp_groups()
    for mode in MODES:
        for mask_type in ("padding_causal", "padding"):
            inputs = Inputs({**arguments, "attn_mask_type": mask_type}, grad_for(arguments))
            assert check(groups, backend, mode, "gaps", inputs)


@pytest.mark.parametrize("backend", ["flash_torch", "unfused"])
def test_an_uneven_ring(backend):
    on_ranks(2, uneven_ring, backend, "cpu")


@on_gpus("flash4", "flash_torch", "cudnn_frontend", "triton", "hopper")
def test_an_uneven_ring_on_a_gpu(backend, device):
    on_ranks(2, uneven_ring, backend, device)


def ring_errors(backend, device):
    """Of the output and each gradient, over those of one rank."""
    arguments = qkv(b=1, sq=3360 if device == "cuda" else 1680, h=2, dtype=torch.bfloat16)
    arguments = {name: x.to(device) for name, x in arguments.items()}
    arguments |= {"attn_mask_type": "causal", "backend": backend}
    grad = grad_for(arguments)
    shared = evaluate(across(dist.group.WORLD, "p2p"), arguments, grad)
    assert last_decision().backend == backend
    if dist.get_rank():
        return None
    reference = Reference(arguments, grad)
    alone = reference.compare(evaluate(attention, arguments, grad))
    return [x.error / y.error for x, y in zip(reference.compare(shared), alone, strict=True)]


@pytest.mark.parametrize("ranks", range(1, 9))
def test_rounding_does_not_grow_with_the_ring(ranks):
    assert max(on_ranks(ranks, ring_errors, "flash_torch", "cpu")[0]) <= 2


@on_gpus("flash_torch", "cudnn_frontend", "triton", "hopper")
def test_rounding_in_a_ring_of_eight_on_a_gpu(backend, device):
    assert max(on_ranks(8, ring_errors, backend, device)[0]) <= 2


def dropout_masks(backend, device):
    """Both ranks have the same seed. Each chunk of queries and of keys must drop its own way."""
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    arguments = {**qkv(b=1, sq=416, h=2, dtype=dtype, device=device), "dropout_p": 0.5}
    for mode, group in cp_groups().items():
        attend = across(group, mode)

        def replay(**arguments):
            torch.manual_seed(0)
            return attend(**arguments, backend=backend)  # noqa: B023

        kept = nonzero_weights(replay, arguments)[0]
        assert backend in (None, last_decision().backend)
        tiles = kept.view(2, 4, 104, 4, 104).transpose(2, 3).reshape(32, -1).float() * 2 - 1
        likeness = (tiles @ tiles.T / tiles.size(1)).fill_diagonal_(0)
        assert likeness.abs().max() < 0.15, mode
        assert not replay(**arguments).equal(attend(**arguments, backend=backend))
    return torch.rand(3, device=device).tolist()


def test_ranks_drop_independently_and_stay_seeded_alike():
    first, second = on_ranks(2, dropout_masks, None, "cpu")
    assert first == second


@on_gpus(*DROPOUT[1:-1])
def test_ranks_drop_independently_on_a_gpu(backend, device):
    first, second = on_ranks(2, dropout_masks, backend, device)
    assert first == second
