"""A guard accepts new tensors with its key, and nothing that has another key."""

from itertools import product

import numpy as np
import pytest
import torch

from attn_dispatch import attention, last_decision, use_backend
from attn_dispatch.core import guards, plan_cache
from attn_dispatch.core.guards import Recent, guard_of
from attn_dispatch.core.signature import key_of, read_state
from attn_dispatch.dispatch import plan
from tests.support.helpers import assert_right, qkv, targets


def freed():
    tensor = torch.ones(8, 4)[4:]
    tensor.untyped_storage().resize_(0)
    return tensor


def plain():
    return torch.ones(4, 4)


VALUES = {
    "plain": lambda _first: plain(),
    "another shape": lambda _first: torch.ones(4, 2, 2),
    "other strides": lambda _first: plain().T,
    "one row": lambda _first: torch.ones(1, 4),
    "one row of a wider tensor": lambda _first: torch.ones(1, 8)[:, :4],
    "another dtype": lambda _first: plain().int(),
    "trained": lambda _first: plain().requires_grad_(),
    "unaligned": lambda _first: torch.ones(17)[1:].view(4, 4),
    "the same tensor": lambda first: first,
    "a view of it": lambda first: first[:],
    "a pair": lambda first: (first, plain()),
    "none": lambda _first: None,
    "1": lambda _first: 1,
    "2": lambda _first: 2,
    "True": lambda _first: True,
    "1.0": lambda _first: 1.0,
    "NumPy's 1": lambda _first: np.float64(1),
    "text": lambda _first: "1",
    "a window": lambda _first: (1, 0),
    "a window of floats": lambda _first: (1.0, 0),
    "a longer one": lambda _first: (1, 0, 0),
    "a list": lambda _first: [1, 0],
}
WITHOUT_A_KEY = {
    "negated": lambda _first: torch._neg_view(plain()),
    "freed": lambda _first: freed(),
    "zeros without memory": lambda _first: torch._efficientzerotensor((4, 4)),
    "meta": lambda _first: plain().to("meta"),
    "sparse": lambda _first: plain().to_sparse(),
    "compressed": lambda _first: plain().to_sparse_csr(),
    "in blocks": lambda _first: plain().to_sparse_bsc(2),
    "nested": lambda _first: torch.nested.nested_tensor([plain(), plain()[1:]]),
    "jagged": lambda _first: torch.nested.nested_tensor([plain()], layout=torch.jagged),
    "a subclass": lambda _first: plain().as_subclass(type("Sub", (torch.Tensor,), {})),
    "an object": lambda _first: object(),
}


def values_of(name):
    first = plain()
    return first, (VALUES | WITHOUT_A_KEY)[name](first)


@pytest.mark.parametrize("name", VALUES)
def test_it_accepts_its_own_kind_and_no_other_key(name):
    values = values_of(name)
    guard = guard_of(values, {})
    assert guard(values_of(name))
    for other in VALUES | WITHOUT_A_KEY:
        assert not guard(given := values_of(other)) or key_of(given, {}) == key_of(values, {}), (
            other
        )


def test_it_follows_the_grad_mode_the_state_and_a_list_that_changes():
    state, values = [1], (plain().requires_grad_(), [1, 0])
    guard = guard_of(values, read_state(lambda: state[0]))
    with torch.no_grad():
        assert not guard(values)
    for state[0], values[1][0] in product((1, 2), (1, 2)):
        assert guard(values) == (state[0] == values[1][0] == 1)


def test_a_guard_is_written_for_what_is_missed_twice_and_only_the_latest_are_kept():
    recent, kinds = Recent(), [(plain(), number) for number in range(20)]
    for values in kinds * 2:
        recent.missed(values, values, {})
    assert not any(map(recent.find, kinds))
    for values in kinds:
        recent.missed(values, values, {})
        recent.missed(values, values, {})
        assert recent.find(kinds[0]) is kinds[0]
    assert [values[1] for values in kinds if recent.find(values)] == [0, *range(13, 20)]


@targets("triton", "flash_torch", "unfused")
def test_a_second_call_builds_no_key(backend, device, monkeypatch):
    for turn in range(2):
        if turn:
            monkeypatch.setattr(plan_cache, "key_of", None)
            monkeypatch.setattr(guards, "guard_of", None)
        tensors = {x: y.requires_grad_() for x, y in qkv(dtype=torch.half, device=device).items()}
        out = attention(**tensors, window_size=(3, 0), backend=backend)
        out.backward(torch.ones_like(out))
    monkeypatch.undo()
    assert_right(backend, qkv(dtype=torch.half, device=device) | {"window_size": (3, 0)})


def test_a_steady_call_follows_an_override(monkeypatch):
    def backends():
        return {attention(**tensors) is None or last_decision().backend for _ in range(4)}

    tensors = qkv()
    assert backends() == {"flash_torch"}
    with use_backend("unfused"):
        assert backends() == {"unfused"}
    assert backends() == {"flash_torch"}
    monkeypatch.setenv("ATTN_DISPATCH_DISABLE", "flash,triton")
    assert backends() == {"unfused"}


def test_a_variable_that_changes_during_the_selection_is_followed_from_the_next_call(monkeypatch):
    def select_and_change(*arguments, select=plan.select):
        monkeypatch.setenv("ATTN_DISPATCH_BACKEND", "unfused")
        return select(*arguments)

    monkeypatch.setattr(plan, "select", select_and_change)
    for backend in ("flash_torch", "unfused", "unfused"):
        attention(**qkv())
        assert last_decision().backend == backend
