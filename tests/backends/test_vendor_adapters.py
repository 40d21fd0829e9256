"""What the vendors' adapters do to tensors, on a CPU: offsets, layouts, pages and dead rows.

Stand-ins take the place of the kernels, so this says nothing about the real ones.
"""

from dataclasses import replace
from functools import partial
from itertools import islice

import pytest
import torch

from attn_dispatch import Platform, attention
from attn_dispatch.core.layout import from_rows
from attn_dispatch.dispatch import plan as plans
from attn_dispatch.dispatch.form import Form
from attn_dispatch.testing import conformance
from attn_dispatch.testing.accuracy import Reference, evaluate
from tests.support.adapters import adapter_on_cpu
from tests.support.helpers import VENDORS, assert_acceptable, both_passes, grad_for, qkv
from tests.support.spies import passes_run

CPU, H100 = torch.device("cpu"), Platform.named("h100")


@pytest.fixture
def adapter(name, monkeypatch):
    """Send every call to the adapter, as if it had been forced on an H100."""
    select = plans.select

    def forced(call, _backend, *rest):
        decision = select(call, "unfused", *rest)
        backward = decision.backward_backend and name
        # The selector would cache it, and plans go by its identity.
        return decisions.setdefault(
            backward, replace(decision, backend=name, backward_backend=backward)
        )

    decisions = {}
    monkeypatch.setattr(plans, "select", forced)
    with adapter_on_cpu(name) as backend:
        yield backend


def cases(name):
    """The stand-ins draw no dropout. Small heads keep them quick, and 20 needs padding."""
    found = (x for x in conformance.random_cases(name, H100, seed=3) if "dropout" not in x.features)
    return [
        pytest.param(name, case._replace(head_dims=(dim, dim)), id=f"{name}-{number}")
        for number, case in enumerate(islice(found, 30))
        for dim in [16 if number % 4 else 20]
    ]


@pytest.mark.usefixtures("adapter")
@pytest.mark.parametrize(("name", "case"), [case for name in VENDORS for case in cases(name)])
def test_what_it_claims_on_an_h100_is_right(name, case):
    with passes_run() as runs:
        for turn in range(2):
            inputs = conformance.inputs_for(name, case, CPU, longest=40, turn=turn)
            assert_acceptable(conformance.deviations(name, inputs))
    assert set(runs) == set(both_passes(name)[: 1 if inputs.grad_out is None else 2])


@pytest.mark.parametrize("name", [name for name in VENDORS if name != "flash2"])
@pytest.mark.parametrize("qkv_format", ["bshd", "sbhd", "bhsd"])
@pytest.mark.parametrize("mask_type", ["no_mask", "causal"])
@pytest.mark.parametrize("results", ["out", "lse", "gradients", "checkpointed"])
def test_a_plain_call_is_prepared(name, adapter, qkv_format, mask_type, results, calls):
    attend = attention
    if results == "checkpointed":
        attend = partial(torch.utils.checkpoint.checkpoint, attention, use_reentrant=False)
    for _ in range(2):
        tensors = qkv(sq=24, hkv=2, d=16, dtype=torch.bfloat16)
        arguments = {key: from_rows(x, qkv_format).contiguous() for key, x in tensors.items()}
        grad = None if results in ("out", "lse") else grad_for(arguments)
        arguments |= {"qkv_format": qkv_format, "attn_mask_type": mask_type}
        inputs = conformance.Inputs(arguments | {"return_lse": results == "lse"}, grad)
        assert_acceptable(conformance.deviations(name, inputs, attend))
    assert adapter.prepare(calls[-1]) is not None


@pytest.mark.usefixtures("adapter")
@pytest.mark.parametrize("name", [name for name in VENDORS if name != "flash2"])
@pytest.mark.parametrize("dim", [16, 20])
def test_both_passes_are_replayed_under_any_autocast(name, dim, monkeypatch):
    """Heads of 20 are padded, and without Triton the sinks' gradient is summed by matmuls."""
    for is_replayed in (False, True):
        arguments = qkv(sq=24, d=dim, dtype=torch.bfloat16) | {"sinks": torch.randn(4)}
        if is_replayed:
            monkeypatch.setattr(Form, "call_of", None)
        inputs = conformance.Inputs(arguments, grad_for(arguments))
        reference = Reference(*inputs)
        with torch.autocast("cpu", enabled=is_replayed):
            results = evaluate(partial(attention, backend=name), *inputs)
        assert_acceptable(reference.compare(results))
