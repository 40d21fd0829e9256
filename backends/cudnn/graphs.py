"""cuDNN graphs. Each is built from a `Problem` and nothing else, so that is the whole cache key."""

import math
import threading
import time
from functools import lru_cache, partial
from typing import Any, NamedTuple

import cudnn
import torch
from torch import Tensor

from attn_dispatch.core import log
from attn_dispatch.core.mask import OPEN, Band
from attn_dispatch.core.recording import note_launch
from attn_dispatch.core.torch_compat import private

PLAN_CACHE_SIZE = 256
KEY_SIDE = frozenset(("k", "v", "dk", "dv"))

PER_ROW = KEY_SIDE | {"q", "out", "lse", "dout", "dq"}
FP8_SCALES = ("descale_q", "descale_k", "descale_v", "descale_s", "scale_s", "scale_o")

_DATA_TYPES = {
    torch.float16: cudnn.data_type.HALF,
    torch.bfloat16: cudnn.data_type.BFLOAT16,
    torch.float32: cudnn.data_type.FLOAT,
    torch.float8_e4m3fn: cudnn.data_type.FP8_E4M3,
    torch.int32: cudnn.data_type.INT32,
    torch.int64: cudnn.data_type.INT64,
}


class Operand(NamedTuple):
    """A tensor as cuDNN sees it: [b, h, s, d]."""

    name: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype


class Problem(NamedTuple):
    device: int
    operands: tuple[Operand, ...]
    """They are q, k, v, out and lse, and for the backward pass also dout, dq, dk and dv.

    Then whichever the call has of bias, dbias, slopes, sinks, seed, offset and page_table.
    In FP8 also `FP8_SCALES`, amax_s and amax_o.
    """
    scale: float
    dropout: float
    band: Band
    has_lengths: bool
    packed: frozenset[str]
    """The operands that come with offsets."""
    token_bounds: tuple[int, int] | None
    """For a packed backward pass, bounds on the number of query and key tokens."""
    deterministic: bool


class BuiltGraph(NamedTuple):
    graph: Any
    uids: dict[str, int]
    workspace_bytes: int


class _Handles(threading.local):
    """A handle carries a stream, so threads must not share one."""

    def __init__(self) -> None:
        self.by_device: dict[int, int] = {}
        self.streams: dict[int, int] = {}

    def get(self, device: int) -> int:
        if device not in self.by_device:
            torch.cuda.set_device(device)  # gives a new thread, such as autograd's, its context
            self.by_device[device] = cudnn.create_handle()
        handle, stream = self.by_device[device], private.raw_stream(device)
        if self.streams.get(device) != stream:
            cudnn.set_stream(handle=handle, stream=stream)
            self.streams[device] = stream
        return handle


_handles = _Handles()


def execute(problem: Problem, tensors: dict[str, Tensor]) -> None:
    """Run on the current stream. `tensors` holds the operands, `lengths_*` and `*_offsets`."""
    graph, uids, workspace_bytes = build(problem)
    workspace = tensors["q"].new_empty(max(workspace_bytes, 1), dtype=torch.uint8)
    operands = workspace, *(tensors[name] for name in uids)
    run = partial(_launch, graph, tuple(uids.values()), problem.device)
    run(*map(Tensor.data_ptr, operands))
    note_launch(run, operands)


def _launch(
    graph: Any, uids: tuple[int, ...], device: int, workspace: int, *addresses: int
) -> None:
    graph.execute(dict(zip(uids, addresses, strict=True)), workspace, handle=_handles.get(device))


@lru_cache(maxsize=PLAN_CACHE_SIZE)
def objection(problem: Problem) -> str | None:
    """Return why cuDNN would not run this problem, or None. Asking compiles nothing."""
    try:
        _supported_graph(problem)
    except cudnn.cudnnGraphNotSupportedError as error:
        return str(error).strip().splitlines()[0]
    return None


@lru_cache(maxsize=PLAN_CACHE_SIZE)
def build(problem: Problem) -> BuiltGraph:
    began = time.perf_counter()
    graph, uids = _supported_graph(problem)
    graph.build_plans()
    log.first_use("cudnn_frontend's plan for a new shape", began)
    return BuiltGraph(graph, uids, graph.get_workspace_size())


def _supported_graph(problem: Problem) -> tuple[Any, dict[str, int]]:
    builder = _Builder(problem)
    if "dout" in builder.operands:
        builder.add_backward()
    elif "scale_o" in builder.operands:
        builder.add_fp8_forward()
    else:
        builder.add_forward()
    graph = builder.graph
    graph.validate()
    graph.build_operation_graph()
    graph.create_execution_plans([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
    graph.check_support()
    return graph, builder.uids


class _Builder:
    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.operands = {operand.name: operand for operand in problem.operands}
        self.batch_size = self.operands["q"].shape[0]
        self.uids: dict[str, int] = {}
        self.graph = cudnn.pygraph(
            io_data_type=_DATA_TYPES[self.operands["q"].dtype],
            intermediate_data_type=cudnn.data_type.FLOAT,
            compute_data_type=cudnn.data_type.FLOAT,
            handle=_handles.get(problem.device),
        )

    def add_forward(self) -> None:
        q, k, v = map(self._input, ("q", "k", "v"))
        out, lse = self.graph.sdpa(q=q, k=k, v=v, generate_stats=True, **self._options())
        self._output("out", out)
        self._output("lse", lse)

    def add_fp8_forward(self) -> None:
        inputs = {name: self._input(name) for name in ("q", "k", "v", *FP8_SCALES)}
        options = {name.removeprefix("diagonal_band_"): x for name, x in self._options().items()}
        results = self.graph.sdpa_fp8(**inputs, generate_stats=True, **options)
        for name, result in zip(("out", "lse", "amax_s", "amax_o"), results, strict=True):
            self._output(name, result)

    def add_backward(self) -> None:
        q, k, v, out, dout, lse = map(self._input, ("q", "k", "v", "out", "dout", "lse"))
        rows_q, rows_kv = self.problem.token_bounds or (None, None)
        grads = self.graph.sdpa_backward(
            q=q,
            k=k,
            v=v,
            o=out,
            dO=dout,
            stats=lse,
            max_total_seq_len_q=rows_q,
            max_total_seq_len_kv=rows_kv,
            use_deterministic_algorithm=self.problem.deterministic,
            **self._options(),
        )
        for name, grad in zip(("dq", "dk", "dv"), grads, strict=True):
            self._output(name, grad)

    def _options(self) -> dict[str, Any]:
        left, right, bottom_right = self.problem.band
        alignment = cudnn.diagonal_alignment
        options: dict[str, Any] = {"attn_scale": self.problem.scale}
        if "slopes" in self.operands:
            options["score_mod"] = partial(_causal_alibi, self._input("slopes"))
        else:
            options |= {
                "diagonal_alignment": alignment.BOTTOM_RIGHT
                if bottom_right
                else alignment.TOP_LEFT,
                # cuDNN's left bound counts the query's own key.
                "diagonal_band_left_bound": None if left == OPEN else left + 1,
                "diagonal_band_right_bound": None if right == OPEN else right,
            }
        for name, option in (("bias", "bias"), ("dbias", "dBias"), ("sinks", "sink_token")):
            if name in self.operands:
                options[option] = self._input(name)
        if "page_table" in self.operands:
            table = self._input("page_table")
            longest = self.operands["page_table"].shape[2] * self.operands["k"].shape[2]
            options["paged_attention_k_table"] = options["paged_attention_v_table"] = table
            options["paged_attention_max_seq_len_kv"] = longest
        if self.problem.dropout:
            options["dropout"] = self.problem.dropout, self._input("seed"), self._input("offset")
        if self.problem.has_lengths:
            options["use_padding_mask"] = True
            for side in ("q", "kv"):
                lengths = self._vector(f"lengths_{side}", self.batch_size, cudnn.data_type.INT32)
                options[f"seq_len_{side}"] = lengths
        return options

    def _input(self, name: str) -> Any:
        _, shape, strides, _ = self.operands[name]
        tensor = self.graph.tensor(name=name, dim=list(shape), stride=list(strides))
        return self._bind(name, tensor)

    def _output(self, name: str, tensor: Any) -> None:
        _, shape, strides, _ = self.operands[name]
        tensor.set_output(True).set_dim(list(shape)).set_stride(list(strides))
        self._bind(name, tensor)

    def _bind(self, name: str, tensor: Any) -> Any:
        tensor.set_data_type(_DATA_TYPES[self.operands[name].dtype])
        tensor.set_uid(self._new_uid(name))
        if name in self.problem.packed:
            offsets = self._vector(f"{name}_offsets", self.batch_size + 1, cudnn.data_type.INT64)
            tensor.set_ragged_offset(offsets)
        return tensor

    def _vector(self, name: str, size: int, data_type: Any) -> Any:
        tensor = self.graph.tensor(
            name=name, dim=[size, 1, 1, 1], stride=[1, 1, 1, 1], data_type=data_type
        )
        tensor.set_uid(self._new_uid(name))
        return tensor

    def _new_uid(self, name: str) -> int:
        self.uids[name] = len(self.uids) + 1
        return self.uids[name]


def _causal_alibi(slopes: Any, graph: Any, scores: Any) -> Any:
    """Apply ALiBi and the causal mask as a score modifier, as cuDNN's own has fixed slopes.

    The nodes are in the order that cuDNN recognises as causal, so that it still skips tiles.
    """
    integer, boolean = cudnn.data_type.INT32, cudnn.data_type.BOOLEAN

    def indices(of: Any) -> list[Any]:
        made = (graph.gen_index(input=of, axis=axis, compute_data_type=integer) for axis in (2, 3))
        return [index.set_data_type(integer) for index in made]

    rows, columns = indices(scores)
    distance = graph.sub(a=columns, b=rows, compute_data_type=integer).set_data_type(integer)
    scores = graph.add(a=scores, b=graph.mul(a=distance, b=slopes))
    rows, columns = indices(scores)
    visible = graph.cmp_ge(input=rows, comparison=columns, compute_data_type=boolean)
    hidden = graph.tensor_scalar(-math.inf, cudnn.scalar_type.RUNTIME_PARAM)
    return graph.binary_select(input0=scores, input1=hidden, mask=visible.set_data_type(boolean))
