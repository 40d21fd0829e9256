"""Random calls: any features together, in any layout, at any size.

Compiling takes far longer than running, so each kind of call is drawn at many sizes.
"""

import os
import random
from itertools import islice

import pytest
import torch

from attn_dispatch import NoBackendError, Platform, last_decision
from attn_dispatch.testing import conformance
from tests.support.helpers import CPU_BACKENDS, HAS_GPU, VENDORS, both_passes, on_gpu

SEED = 1 + int(os.environ.get("CONFORMANCE_SEED", "0"))
KINDS = {
    "cpu": {"triton": 12, "flash_torch": 6, "unfused": 30, None: 10},
    "cuda": {
        **{"triton": 32, "flash4": 6, "flash2": 6, "flash_torch": 8},
        **{"cudnn_frontend": 8, "cudnn_torch": 3, "unfused": 6, None: 8, "sdpa_torch": 12},
        "hopper": 32,
    },
}
DRAWS = {"cpu": 3, "cuda": 16}
FEW_KEYS = 7
LONGEST = {"cpu": (8, 40, 80), "cuda": (8, 70, 300, 1100)}


def is_near_miss(deviation):
    return deviation.name in ("dq", "dk") and 1 < deviation.error / deviation.allowed < 1.5


def kinds(device):
    for number, (backend, count) in enumerate(KINDS[device].items()):
        claims = backend or ("triton" if device == "cuda" else "unfused")
        cases = conformance.random_cases(claims, Platform.current(device), 10 * SEED + number)
        yield from ((backend, case) for case in islice(cases, count))


@pytest.mark.parametrize(
    ("backend", "device", "case"),
    [
        pytest.param(backend, "cpu", case, id=f"{backend}-cpu-{case}")
        for backend, case in kinds("cpu")
        if backend in (*CPU_BACKENDS, None)
    ]
    + [on_gpu(name, case, label=f"-{case}") for name, case in (kinds("cuda") if HAS_GPU else ())],
)
def test_random_calls(backend, device, case, ran, record_property):
    rng, faults, served = random.Random(case.seed), [], 0
    for draw in range(1, DRAWS[device] + 1):
        sizes = {"longest": rng.randint(1, rng.choice(LONGEST[device])), "draw": draw}
        sizes["batch_size"] = rng.randint(2, 5) if "bias" in case.features else rng.randint(1, 5)
        inputs = conformance.inputs_for(backend, case, torch.device(device), **sizes)
        ran.clear()
        try:
            found = conformance.deviations(backend, inputs)
        except NoBackendError:
            assert backend in VENDORS  # Their limits go by size too.
            continue
        served += 1
        assert set(ran) == set(both_passes(backend)[: 1 if inputs.grad_out is None else 2])
        assert device == "cpu" or backend == "unfused" or last_decision().backend != "unfused"
        if backend in VENDORS and sizes["longest"] <= FEW_KEYS and any(map(is_near_miss, found)):
            # The vendors' known limit, which routing must keep from anyone who forces nothing.
            found = [x for x in found if not is_near_miss(x)] + conformance.deviations(None, inputs)
        faults += [f"{sizes}: {deviation}" for deviation in found if not deviation.is_acceptable]
    record_property("calls", served)
    assert served > DRAWS[device] / 2
    assert not faults, "\n".join(faults)
