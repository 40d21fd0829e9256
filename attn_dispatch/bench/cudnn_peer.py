"""The cuDNN peer: frontend graphs with their inputs prepared once, and nothing of our adapter."""

from typing import Any

import torch
from torch import Tensor

from attn_dispatch.bench.peers import (
    MODS,
    Attend,
    UnsupportedError,
    heads_first,
    require_half_on_gpu,
    require_none_of,
)
from attn_dispatch.bench.workloads import Workload
from attn_dispatch.testing.accuracy import DIFFERENTIABLE


def cudnn_graphs(workload: Workload, arguments: dict[str, Any]) -> Attend:
    require_half_on_gpu(arguments)
    require_none_of(workload, "softcap", "fp8", "latent", "new_tokens", "batch_invariant", *MODS)
    forward = _Graph(workload, arguments, backward=False)
    backward = _Graph(workload, arguments, backward=True) if workload.train else None

    class Attention(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, *inputs: Tensor) -> Tensor:
            tensors = dict(zip(forward.differentiable, inputs, strict=True))
            tensors |= forward.run(tensors)
            ctx.names = list(tensors)
            ctx.save_for_backward(*tensors.values())
            return tensors["out"]

        @staticmethod
        def backward(ctx: Any, dout: Tensor) -> tuple[Tensor, ...]:
            tensors = dict(zip(ctx.names, ctx.saved_tensors, strict=True))
            return tuple(backward.run({**tensors, "dout": dout}).values()) if backward else ()

    def attend(**inputs: Tensor) -> Tensor:
        if "sinks" in inputs:
            inputs["sinks"] = inputs["sinks"].float().view(1, -1, 1, 1)
        return Attention.apply(*(inputs[name] for name in forward.differentiable))

    return attend


class _Graph:
    def __init__(self, workload: Workload, arguments: dict[str, Any], backward: bool) -> None:
        import cudnn

        self.cudnn, self.workload, self.arguments = cudnn, workload, arguments
        q, v = arguments["q"], arguments["v"]
        self.device, self.handle = q.device, cudnn.create_handle()
        cudnn.set_stream(handle=self.handle, stream=torch.cuda.current_stream().cuda_stream)
        self.graph = cudnn.pygraph(
            io_data_type=cudnn.data_type.HALF
            if q.dtype == torch.half
            else cudnn.data_type.BFLOAT16,
            intermediate_data_type=cudnn.data_type.FLOAT,
            compute_data_type=cudnn.data_type.FLOAT,
            handle=self.handle,
        )
        self.differentiable: list[str] = [name for name in DIFFERENTIABLE if name in arguments]
        self.like = {name: arguments[name].to("meta") for name in self.differentiable}
        self.like["out"] = self.like["q"].new_empty(*q.shape[:-1], v.size(-1))
        lse = self.like["q"].new_empty(*q.shape[:-1], 1, dtype=torch.float32)
        self.like["lse"] = lse if workload.packed else heads_first(lse).contiguous().transpose(1, 2)
        if workload.sinks:
            self.like["sinks"] = self.like["sinks"].float().view(1, -1, 1, 1)
        self.like |= {f"d{name}": like for name, like in self.like.items()}
        self.nodes: dict[str, Any] = {}
        self.constants: dict[Any, Tensor] = {}

        try:
            self.outputs = self._backward() if backward else self._forward()
            self.graph.build([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
        except cudnn.cudnnGraphNotSupportedError as error:
            raise UnsupportedError(str(error).strip().splitlines()[0]) from None
        self.workspace_bytes = max(self.graph.get_workspace_size(), 1)

    def run(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        outputs = {
            name: torch.empty_like(self.like[name], device=self.device) for name in self.outputs
        }
        tensors = inputs | outputs
        bound = {node: tensors[name] for name, node in self.nodes.items()}
        workspace = torch.empty(self.workspace_bytes, dtype=torch.uint8, device=self.device)
        self.graph.execute(bound | self.constants, workspace, handle=self.handle)
        return outputs

    def _forward(self) -> list[str]:
        train = self.workload.train
        out, lse = self.graph.sdpa(*map(self._node, "qkv"), generate_stats=train, **self._options())
        self._node("out", out)
        if train:
            self._node("lse", lse)
        return ["out", "lse"] if train else ["out"]

    def _backward(self) -> list[str]:
        options = self._options()
        if self.workload.bias:
            options["dBias"] = self._node("dbias")
        if self.workload.sinks:
            options["dSink_token"] = self._node("dsinks")
        if self.workload.packed:
            tokens = -(-self.workload.rows[0] // 128) * 128
            options["max_total_seq_len_q"] = options["max_total_seq_len_kv"] = tokens
        inputs = map(self._node, ("q", "k", "v", "out", "dout", "lse"))
        for name, grad in zip("qkv", self.graph.sdpa_backward(*inputs, **options), strict=True):
            self._node(f"d{name}", grad)
        return [f"d{name}" for name in self.differentiable]

    def _options(self) -> dict[str, Any]:
        workload, arguments = self.workload, self.arguments
        rows, keys = workload.rows
        options: dict[str, Any] = {"attn_scale": workload.head_dim**-0.5}
        if workload.causal and (rows > 1 or workload.window is not None):
            options["diagonal_band_right_bound"] = 0
        if workload.window is not None:
            options["diagonal_band_left_bound"] = workload.window + 1
        if len(options) > 1 and rows != keys:
            options["diagonal_alignment"] = self.cudnn.diagonal_alignment.BOTTOM_RIGHT
        if lengths := workload.packed or workload.lengths:
            options["use_padding_mask"] = True
            for side in ("q", "kv"):
                options[f"seq_len_{side}"] = self._constant(torch.tensor(lengths).int())
        if workload.cached or workload.page_size:
            options["use_padding_mask"] = True
            options["seq_len_q"] = self._constant(torch.full_like(arguments["seqlens_kv"], rows))
            options["seq_len_kv"] = self._constant(arguments["seqlens_kv"])
        if workload.page_size:
            table = self._constant(arguments["page_table"].unsqueeze(1))
            options["paged_attention_k_table"] = options["paged_attention_v_table"] = table
        if workload.alibi:
            options["use_alibi_mask"] = True
        if workload.bias:
            options["bias"] = self._node("bias")
        if workload.prefix_docs:
            additive = torch.where(arguments["attention_mask"], -torch.inf, 0)
            options["bias"] = self._constant(additive.to(arguments["q"].dtype))
        if workload.sinks:
            options["sink_token"] = self._node("sinks")
        if workload.dropout:
            seed, offset = (self._constant(torch.tensor([number])) for number in (1, 0))
            options["dropout"] = workload.dropout, seed, offset
        return options

    def _node(self, name: str, output: Any = None) -> Any:
        like, packed = self.like[name], self.workload.packed
        like = like if name.endswith(("bias", "sinks")) else heads_first(like)
        shape, strides = list(like.shape), list(like.stride())
        is_ragged = packed and not name.endswith("sinks")
        if is_ragged:
            shape[0], shape[2], strides[0] = len(packed), max(packed), max(packed) * strides[2]
        if output is None:
            node = self.graph.tensor(name=name, dim=shape, stride=strides, data_type=like.dtype)
        else:
            node = output.set_output(True).set_dim(shape).set_stride(strides)
            node.set_data_type(like.dtype)
        if is_ragged:
            node.set_ragged_offset(
                self._constant(self.arguments["cu_seqlens_q"].long() * strides[2])
            )
        self.nodes[name] = node
        return node

    def _constant(self, values: Tensor) -> Any:
        values = values.to(self.device).view(*values.shape, *[1] * (4 - values.dim()))
        node = self.graph.tensor(
            dim=list(values.shape), stride=list(values.stride()), data_type=values.dtype
        )
        self.constants[node] = values
        return node
