"""A recording repeats a run's ops and launches on other tensors, or else leaves it to Python."""

import threading
from contextlib import nullcontext
from typing import NamedTuple

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

from attn_dispatch.core.recording import (
    Recording,
    as_step,
    note_launch,
    record_again,
    run_or_replay,
)
from attn_dispatch.core.replay import STREAM
from attn_dispatch.core.torch_compat import private
from attn_dispatch.selection.settings import current_settings

CONSTANT = torch.ones(3, 4)


class Pair(NamedTuple):
    first: torch.Tensor
    second: object


def runs_of(function, make=lambda: (torch.randn(3, 4), None, torch.randn(3, 4))):
    """Check three runs against the function itself, and return how many of them ran its Python."""
    seen = []
    recording = Recording(lambda inputs: seen.append(1) or function(inputs[0], inputs[2]))
    for _ in range(3):
        inputs = make()
        copies = [x if x is None else x.clone() for x in inputs]
        torch.testing.assert_close(recording.run(inputs), function(copies[0], copies[2]))
        torch.testing.assert_close(inputs[0], copies[0])
    return len(seen)


def into_a_view(x, y):
    result = x.new_empty(3, 8)
    result[:, :4] = x
    torch.add(result[:, :4], y, out=result[:, 4:])
    return result


REPLAYED = {
    "ops": lambda x, y: (x @ y.T).exp().clamp(max=2),
    "views": lambda x, y: (x[1:, ::2] + y.T[:2, 1:], x.T, y[2]),
    "another dtype": lambda x, y: x.view(torch.int32)[1:] + 1,
    "in place": lambda x, y: x[1].mul_(y[0]).sum(),
    "into a view": into_a_view,
    "several results": lambda x, y: Pair(x.max(1).values, (y.sort()[1], None, 3)),
    "indices": lambda x, y: x[:, y[0].argsort()],
    "a list": lambda x, y: torch.cat([*x.unbind(), y[0]]),
    "a tensor by name": lambda x, y: as_step(lambda a, *, b, n: a * b.tolist()[n], x, b=y[1], n=2),
    "no result": lambda x, y: x.copy_(y) is None or None,
    "zeros": lambda x, y: (torch.zeros(4, 3).T.add_(x), torch.zeros_like(y.T), x.new_zeros(2)),
    "empty": lambda x, y: x[:0].new_empty(0, 4),
}
LEFT_TO_PYTHON = {
    "a number": lambda x, y: x * float(y[0, 0]),
    "a branch": lambda x, y: x if y[0, 0] > 0 else -x,
    "a size that depends on values": lambda x, y: x.new_zeros(len(y[y > 0])),
    "a tensor from elsewhere": lambda x, y: x + CONSTANT[0],
    "such a result": lambda x, y: CONSTANT,
    "a change of shape in place": lambda x, y: (x + y).unsqueeze_(0)[0, 1],
}
in_and_out_of_inference_mode = pytest.mark.parametrize("mode", [nullcontext, torch.inference_mode])


@in_and_out_of_inference_mode
@pytest.mark.parametrize("name", REPLAYED)
def test_what_follows_from_the_signature_is_replayed(name, mode):
    with mode():
        assert runs_of(REPLAYED[name]) == 1


@in_and_out_of_inference_mode
@pytest.mark.parametrize("name", LEFT_TO_PYTHON)
def test_anything_else_is_not(name, mode, monkeypatch, caplog):
    monkeypatch.setenv("ATTN_DISPATCH_LOG", "debug")
    current_settings()
    with mode():
        assert runs_of(LEFT_TO_PYTHON[name]) == 3
    assert caplog.text.count("a pass is not replayed: it") == 1


def test_inputs_that_share_a_storage_may_lie_elsewhere_in_it_or_part():
    def make():
        whole = torch.randn(9, 4)
        return whole[next(starts) :][:3], None, whole[6:]

    starts = iter((0, 3, 1))
    assert runs_of(lambda x, y: x[1:] - y[:2], make) == 1


def test_a_launch_gets_addresses():
    def run(inputs):
        out, scratch, other = torch.empty(2, 4), torch.empty(8), torch.empty(3)
        note_launch(lambda *given: launches.append(given), (STREAM, Pair(inputs[0][1:], 1), out))
        note_launch(lambda *given: launches.append(given), ((scratch, (scratch[2:], 7)), other))
        return out.T

    launches, recording, (x, y) = [], Recording(run), torch.ones(2, 4)
    recording.run([x])
    out = recording.run([y])
    first, ((scratch, (within, size)), other) = launches
    assert first == (None, (y[1:].data_ptr(), 1), out.data_ptr())
    assert (within - scratch, size, other - scratch) == (8, 7, 512)
    assert (out.stride(), out._base) == ((1, 4), None)


def test_a_tensor_is_freed_after_its_last_use():
    def run(inputs):
        first = inputs[0].sort()[0].add_(1)
        as_step(lambda x: storages.append(StorageWeakRef(x.untyped_storage())), first[1:])
        second = torch.cat([first, first])
        del first
        as_step(lambda: expired.append(storages[-1].expired()))
        return second

    storages, expired, recording = [], [], Recording(run)
    for _ in range(2):
        recording.run([torch.ones(4)])
    assert expired == [True, True]


def test_a_run_that_launched_unseen_is_recorded_again():
    firsts = [record_again]
    assert runs_of(lambda x, y: (firsts and firsts.pop()()) or x + y) == 2


def test_a_run_that_fails_leaves_no_mode_behind():
    with pytest.raises(RuntimeError, match="must match"):
        Recording(lambda inputs: inputs[0] + inputs[0][:2]).run([torch.ones(3)])
    assert not private.dispatch_mode_count()
    assert runs_of(torch.add) == 1


def test_nothing_is_replayed_while_pytorch_asks_no_mode():
    x, recording = torch.zeros(1), Recording(lambda inputs: inputs[0].add_(1) is None or None)
    with torch._C._DisableTorchDispatch():
        for _ in range(3):
            recording.run([x])
    assert x.item() == 3


def test_a_recording_sees_through_one_within_it():
    def inner(x, y):
        return run_or_replay("sum", (x, y), torch.add)

    inner(*torch.ones(2, 3, 4).clone().unbind())
    assert runs_of(lambda x, y: inner(x, y).sin()) == 1


def test_a_recording_sees_only_its_own_thread():
    def run(x, y):
        other = threading.Thread(target=lambda: CONSTANT.sum().item())
        other.start()
        other.join()
        return x + y

    assert runs_of(run) == 1


def test_a_tensor_outlives_the_use_of_its_address_even_under_dynamo(graphs):
    @torch.compiler.disable
    def kernel(_address):
        expired.append(storages[-1].expired())

    @torch.compiler.disable
    def doubled(x):
        storages.append(StorageWeakRef((result := x * 2).untyped_storage()))
        return result

    storages, expired = [], []
    recording = Recording(lambda inputs: note_launch(kernel, [as_step(doubled, inputs[0])]))
    recording.run([torch.ones(4)])
    torch.compile(lambda x: recording.run([x]), backend="eager")(torch.ones(4))
    assert expired == [False]
