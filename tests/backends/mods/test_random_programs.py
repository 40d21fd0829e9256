"""Random programs match the oracle, with the gradients of the tensors that they read."""

import os
import random
from functools import partial

import pytest
import torch

from attn_dispatch import BlockMask
from tests.support.helpers import assert_right, both_passes, half, packed, qkv, targets
from tests.support.operations import as_function, random_expression, tensors

SEED = int(os.environ.get("CONFORMANCE_SEED", "0"))
TRAINED = ("row", "table", "scalar")


def random_call(rng, device):
    longest = 70 if device == "cpu" else 400
    sizes = {"h": 2, "hkv": rng.choice([1, 2]), "d": 32, "dtype": half(device), "device": device}
    lengths = rng.randint(longest // 3, longest), rng.randint(longest // 3, longest)
    arguments = rng.choice([qkv(2, *lengths, **sizes), packed([*lengths], **sizes)])
    captured = tensors(device, longest, 2) | {"n": longest}
    gate, bias = random_expression(rng, "f", 2), random_expression(rng, "f")
    score = f"s * (1 + torch.tanh({gate}) / 2) + {bias}"
    function = as_function(score, f"s, b, h, i, j, {', '.join(TRAINED)}", **captured)
    arguments["score_mod"] = partial(function, **{name: captured[name] for name in TRAINED})
    mask = random_expression(rng, "c")
    mask_mod = as_function(mask, "b, h, i, j", **captured)
    if rng.random() < 0.5:
        return arguments | {"mask_mod": mask_mod}, f"{score}; {mask}"
    extent = [max(lengths)] * 2 if "qkv_format" in arguments else lengths
    options = {
        "batch_size": 2,
        "num_heads": 2,
        "block_size": rng.choice([16, 128]),
        "device": device,
    }
    block_mask = BlockMask.from_mask_mod(mask_mod, *extent, **options)
    return arguments | {"block_mask": block_mask}, f"{score}; {mask}"


@targets("unfused", "triton", "hopper")
@pytest.mark.parametrize("number", range(24))
def test_a_random_program(backend, device, number, ran):
    torch.manual_seed(number)
    arguments, text = random_call(random.Random(f"{SEED} {number}"), device)
    print(text)
    assert_right(backend, arguments)
    assert set(ran) == set(both_passes(backend))
