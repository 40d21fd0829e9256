"""Runs the Hopper kernels in Triton's interpreter, in place of `backends/hopper/gluon.py`.

Each role is a thread, and one runs at a time until it has to wait. What the hardware does in the
background happens here as late as it may: a load poisons its buffer until its barrier is waited
for, and a product or an addition reads its buffers when it is waited for. So a missing wait or an
early release gives a wrong result, and a wrong count raises an error where a GPU would hang.

It checks our logic. It knows no layouts, so it says nothing about the code that Gluon compiles.
"""

import ctypes
import sys
import threading
from collections import defaultdict
from dataclasses import dataclass, field
from functools import partial
from math import prod
from types import ModuleType, SimpleNamespace

import numpy as np
import torch
import triton
import triton.language as tl
from triton.runtime import interpreter

TIMEOUT = 600
DTYPES = {torch.float8_e4m3fn: tl.float8e4nv, torch.float16: tl.float16, torch.float32: tl.float32}


class DeadlockError(RuntimeError):
    pass


def _plain(value):
    value = getattr(value, "value", value)
    return int(value.handle.data.item()) if isinstance(value, tl.tensor) else value


def _tensor(array, dtype):
    handle = interpreter.TensorHandle(np.array(array), dtype)
    return tl.tensor(handle, tl.block_type(dtype, list(array.shape)))


def _poison(dtype):
    """NaN, which in FP8 is held as its bits, or an integer that is out of any range."""
    return 0x7F if dtype.is_fp8() else np.nan if dtype.is_floating() else 2**30


def _in_fp32(operand):
    array = operand.array if isinstance(operand, Buffer) else operand.handle.data
    values = torch.tensor(array)
    return (values.view(torch.float8_e4m3fn) if operand.dtype.is_fp8() else values).float().numpy()


class _Roles:
    """The threads of one program. A thread that waits hands the baton to the next that can run."""

    def __init__(self, works):
        self.ready = dict.fromkeys(range(len(works)), lambda: True)
        self.batons = [threading.Semaphore(0) for _ in works]
        self.barriers = defaultdict(lambda: SimpleNamespace(arrived=[], rounds=0))
        self.error = None
        threads = [
            threading.Thread(target=self._run, args=x, daemon=True) for x in enumerate(works)
        ]
        for thread in threads:
            thread.start()
        self.batons[-1].release()
        for thread in threads:
            thread.join(TIMEOUT)
        if self.error is not None:
            raise self.error

    def _run(self, rank, work):
        vars(_own).update(roles=self, rank=rank, products=[], additions=[], copies=[])
        try:
            self._sleep()
            work()
            assert not _own.products + _own.additions + _own.copies, "a role left work in flight"
            del self.ready[rank]
            self._hand_on()
        except BaseException as error:
            self.error = self.error or error
            for baton in self.batons:
                baton.release()

    def _sleep(self):
        self.batons[_own.rank].acquire()
        if self.error is not None:
            raise SystemExit

    def _hand_on(self):
        # The helpers go first, so that they refill a buffer as soon as that is released.
        runnable = [rank for rank, is_ready in self.ready.items() if is_ready()]
        if runnable:
            self.batons[max(runnable)].release()
        elif self.ready:
            raise DeadlockError(f"roles {sorted(self.ready)} wait for each other")

    def wait_until(self, is_ready):
        self.ready[_own.rank] = is_ready
        self._hand_on()
        self._sleep()


_own = threading.local()


class Buffer:
    def __init__(self, array, dtype):
        self.array, self.dtype, self.shape = array, dtype, list(array.shape)

    def index(self, at):
        return Buffer(self.array[_plain(at)], self.dtype)

    def slice(self, start, length, dim=0):
        start, length = _plain(start), _plain(length)
        assert start + length <= self.shape[dim]
        return Buffer(
            self.array[(slice(None),) * dim + (slice(start, start + length),)], self.dtype
        )

    def permute(self, order):
        return Buffer(self.array.transpose([*map(_plain, order)]), self.dtype)

    def load(self, _layout):
        return _tensor(self.array, self.dtype)

    def store(self, values):
        assert values.dtype == self.dtype
        self.array[...] = values.handle.data


@dataclass
class _Barrier:
    count: int
    arrived: int = 0
    bytes_left: int = 0
    phase: int = 0
    loads: list = field(default_factory=list)

    def settle(self):
        assert self.arrived <= self.count, "a barrier got too many arrivals"
        if self.arrived == self.count and not self.bytes_left:
            self.arrived, self.phase = 0, self.phase ^ 1


def _allocate(dtype, shape, layout):
    shape = [*map(_plain, shape)]
    if layout == "barrier":
        return Buffer(np.empty(shape, object), dtype)
    return Buffer(np.full(shape, _poison(dtype), interpreter._get_np_dtype(dtype)), dtype)


def _init(barrier, count):
    barrier.array[0] = _Barrier(_plain(count))


def _arrive(barrier, bytes_to_come=0):
    state = barrier.array[0]
    state.arrived += 1
    state.bytes_left += _plain(bytes_to_come)
    state.settle()
    _own.roles.wait_until(lambda: True)


def _wait(barrier, phase):
    state, phase = barrier.array[0], _plain(phase)
    _own.roles.wait_until(lambda: state.phase != phase)
    while state.loads:
        buffer, values = state.loads.pop()
        buffer.array[...] = values


def _named_barrier(number, threads, waits):
    state = _own.roles.barriers[_plain(number)]
    assert _own.rank not in state.arrived, "a warpgroup arrived twice at one barrier"
    state.arrived.append(_own.rank)
    before = state.rounds
    if 128 * len(state.arrived) == _plain(threads):
        state.arrived, state.rounds = [], before + 1
    _own.roles.wait_until(lambda: state.rounds > before or not _plain(waits))


class TensorDescriptor:
    def __init__(self, base, shape, strides, block_shape, layout):
        assert base.data_ptr() % 16 == 0
        assert all(x * base.dtype.itemsize % 16 == 0 for x in strides[:-1])
        assert max(block_shape) <= 256
        self.base, self.shape, self.strides = base, shape, strides
        self.block_shape, self.layout = block_shape, layout
        self.dtype = DTYPES[base.dtype]

    def box(self, corner):
        """Return the memory of the tensor, the offsets of a box in it, and which are in bounds."""
        offsets, inside = 0, True
        axes = np.ix_(
            *(_plain(x) + np.arange(n) for x, n in zip(corner, self.block_shape, strict=True))
        )
        for at, size, stride in zip(axes, self.shape, self.strides, strict=True):
            offsets, inside = offsets + at * stride, inside & (at >= 0) & (at < size)
        tensor = self.base
        span = 1 + sum((n - 1) * x for n, x in zip(tensor.shape, tensor.stride(), strict=True))
        assert ((offsets >= 0) & (offsets < span))[inside].all(), "TMA went outside its tensor"
        memory = (ctypes.c_byte * (span * tensor.itemsize)).from_address(tensor.data_ptr())
        return np.frombuffer(memory, interpreter._get_np_dtype(self.dtype)), offsets, inside


def _tma_load(descriptor, corner, barrier, buffer):
    memory, offsets, inside = descriptor.box(corner)
    values = np.where(inside, memory[offsets * inside], 0).reshape(buffer.shape)
    buffer.array[...] = _poison(buffer.dtype)
    state = barrier.array[0]
    state.loads.append((buffer, values))
    state.bytes_left -= prod(buffer.shape) * memory.itemsize
    state.settle()


def _async_copy(buffer, pointers, inside, _cache):
    values = tl.load(pointers, mask=inside, other=0.0).handle.data
    buffer.array[...] = _poison(buffer.dtype)
    _own.copies.append((buffer, values))


def _async_wait(pending):
    assert _plain(pending) == 0
    while _own.copies:
        buffer, values = _own.copies.pop()
        buffer.array[...] = values


def _arrive_after_copies(barrier, increment_count):
    """Each of the warpgroup's threads arrives."""
    assert not increment_count
    state = barrier.array[0]
    state.loads, _own.copies = state.loads + _own.copies, []
    state.arrived += 127
    _arrive(barrier)


def _tma_add(descriptor, corner, buffer):
    _own.additions.append((*descriptor.box(corner), buffer))


def _tma_store_wait(pending):
    while len(_own.additions) > _plain(pending):
        memory, offsets, inside, buffer = _own.additions.pop(0)
        assert inside.all()
        memory[offsets] += buffer.array


class Product:
    def __init__(self, *operands):
        self.operands, self.value = operands, None

    def run(self):
        a, b, total, uses_total = self.operands
        total = total.value if isinstance(total, Product) else total.handle.data
        self.value = _in_fp32(a) @ _in_fp32(b) + (total if uses_total else 0)


def _warpgroup_mma(a, b, total, use_acc=True, is_async=False):
    assert is_async
    _own.products.append(Product(a, b, total, _plain(use_acc)))
    return _own.products[-1]


def _warpgroup_mma_wait(pending, deps):
    while len(_own.products) > _plain(pending):
        _own.products.pop(0).run()
    (product,) = deps
    assert product.value is not None, "a product was used before it had finished"
    return _tensor(product.value, tl.float32)


def _specialize(compute, common, of_warpgroups, helpers, _registers, large_helpers=()):
    roles = [(compute, *own, tl.constexpr(rank)) for rank, own in enumerate(of_warpgroups)]
    _Roles(
        [partial(function, *common, *own) for function, *own in (*roles, *large_helpers, *helpers)]
    )


class _Language:
    allocate_shared_memory = staticmethod(_allocate)
    arange = staticmethod(lambda start, end, _layout: tl.arange(start, end))
    full = staticmethod(lambda shape, value, dtype, _layout: tl.full(shape, value, dtype))
    num_warps = staticmethod(lambda: 4)
    convert_layout = set_auto_layout = staticmethod(lambda values, *_: values)

    def __getattr__(self, name):
        if name.endswith("Layout"):
            return lambda *_, **__: None
        raise AttributeError(name)


def install():
    """Call it before the Hopper backend is imported, in a process that interprets Triton."""
    from attn_dispatch.backends.triton.device import ptx

    ptx.named_barrier = _named_barrier
    tl.block_type.layout = None
    to_tensor = interpreter.interpreter_semantic.to_tensor
    # The interpreter makes a tensor of whatever a kernel assigns to a name.
    interpreter.interpreter_semantic.to_tensor = lambda x, *rest, **named: (
        x if isinstance(x, (Buffer, Product)) else to_tensor(x, *rest, **named)
    )
    module = sys.modules["attn_dispatch.backends.hopper.gluon"] = ModuleType("gluon")
    vars(module).update(
        IS_THRIFTY_WITH_REGISTERS=True,
        gl=_Language(),
        jit=triton.jit,
        specialize=_specialize,
        TensorDescriptor=TensorDescriptor,
        Buffer=Buffer,
        Descriptor=TensorDescriptor,
        Product=Product,
        mbarrier=SimpleNamespace(
            MBarrierLayout=lambda: "barrier", init=_init, arrive=_arrive, expect=_arrive, wait=_wait
        ),
        fence_async_shared=lambda: None,
        warpgroup_barrier=lambda: None,
        warpgroup_mma=_warpgroup_mma,
        warpgroup_mma_wait=_warpgroup_mma_wait,
        tma_load=_tma_load,
        async_copy=_async_copy,
        async_commit=lambda: None,
        async_wait=_async_wait,
        arrive_after_copies=_arrive_after_copies,
        tma_add=_tma_add,
        tma_store_wait=_tma_store_wait,
    )
