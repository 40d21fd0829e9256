"""PyTorch's private functions and classes, each looked up on first use.

Write `private.name` where it is used. Dynamo then sees PyTorch's own object, which it recognises.
"""

from collections.abc import Callable
from contextlib import nullcontext
from pkgutil import resolve_name
from typing import Any, NamedTuple

import torch


class UnsupportedTorchError(RuntimeError):
    """A feature rests on a part of PyTorch that this version lacks or has changed."""

    def __init__(self, feature: str, problem: str) -> None:
        super().__init__(feature, problem)

    def __str__(self) -> str:
        feature, problem = self.args
        return (
            f"{feature} does not work with torch {torch.__version__}: {problem}. "
            "Upgrade attn-dispatch, or use a torch that its README lists"
        )


class Name(NamedTuple):
    path: str
    """The object's path, in the format of `pkgutil.resolve_name`."""
    feature: str
    """The feature that is lost if PyTorch lacks the object."""
    stand_in: Callable[..., Any] | None = None
    """A fallback that keeps every result correct, at some cost in speed."""


class _RefusingGuards:
    def __init__(self, *_tensors: object, **_options: object) -> None:
        self.check = lambda *_others: False


_INTERCEPT = "intercept_sdpa()"
_SCOPES = "use_backend() under activation checkpointing"
_SELECTIVE = "dropout under selective checkpointing, and tuning"
_TENSOR_PARALLEL = "tensor_parallel_plan()"
_COMPILED_PACKING = "a packed batch in compiled code"
_MODS = "score_mod and mask_mod"
_OVERRIDES = "the SDPA drop-in on a subclass with its own __torch_function__"
_SPEED = "some speed"
_TRANSFORMS = "torch.func"
_DUALS = "compiled or exported code in a dual_level block"
_PROFILES = "the names of passes in a profile"
_BATCHED_GRADIENTS = "is_grads_batched"

_AUTOGRAD = "torch._C._autograd:"
_MODES = "torch.utils._python_dispatch:"
_EVAL_FRAME = "torch._C:_dynamo.eval_frame."
_COLLECTIVES = "torch.distributed._functional_collectives:"
_ATEN = "torch:ops.aten."
_FUNCTORCH = "torch._C:_functorch."

NAMES = {
    # Every call uses these, so each has a stand-in.
    "dispatch_mode_count": Name("torch._C:_len_torch_dispatch_stack", _SPEED, lambda: 1),
    "dispatch_modes": Name(f"{_MODES}_get_current_dispatch_mode_stack", _SPEED, lambda: None),
    "is_forward_ad_enabled": Name("torch._C:_is_fwd_grad_enabled", _SPEED, lambda: False),
    "is_in_func_transform": Name(
        "torch._C:_are_functorch_transforms_active", _TRANSFORMS, lambda: False
    ),
    "is_old_batched": Name(
        f"{_FUNCTORCH}is_legacy_batchedtensor", _BATCHED_GRADIENTS, lambda _tensor: False
    ),
    "has_storage": Name("torch._C:_has_storage", _BATCHED_GRADIENTS, lambda _tensor: True),
    "is_profiling": Name(f"{_AUTOGRAD}_profiler_enabled", _PROFILES, lambda: False),
    "profiled_range": Name("torch._C._profiler:_RecordFunctionFast", _PROFILES, nullcontext),
    "peek_saved_tensors_hooks": Name(
        f"{_AUTOGRAD}_top_saved_tensors_default_hooks", _SPEED, lambda _even_if_tracing: ()
    ),
    # The public function is slower, and on its way out: torch 2.16 has dropped `torch.jit.trace`.
    "is_jit_tracing": Name("torch._C:_is_tracing", _SPEED, getattr(torch.jit, "is_tracing", bool)),
    "current_gpu": Name("torch._C:_cuda_getDevice", _SPEED, torch.cuda.current_device),
    "raw_stream": Name(
        "torch._C:_cuda_getCurrentRawStream",
        _SPEED,
        lambda device: torch.cuda.current_stream(device).cuda_stream,
    ),
    # Inductor allocates with this, as it skips the dispatcher. It takes only plain tuples.
    "empty_on_current_gpu": Name(
        "torch._C:_dynamo.guards._empty_strided_cuda",
        _SPEED,
        lambda size, stride, dtype: torch.empty_strided(size, stride, dtype=dtype, device="cuda"),
    ),
    "TensorGuards": Name("torch._C:_dynamo.guards.TensorGuards", _SPEED, _RefusingGuards),
    "FunctionalMode": Name(
        "torch._subclasses.functional_tensor:FunctionalTensorMode", _SPEED, type("Unused", (), {})
    ),
    "DynamicInt": Name("torch.fx.experimental.sym_node:DynamicInt", _SPEED, int),
    # Autograd's state.
    "next_node_number": Name(f"{_AUTOGRAD}_get_sequence_nr", _SCOPES),
    "running_node": Name("torch._C:_current_autograd_node", _SCOPES),
    "top_saved_tensors_hooks": Name(f"{_AUTOGRAD}_top_saved_tensors_default_hooks", _INTERCEPT),
    "pop_saved_tensors_hooks": Name(f"{_AUTOGRAD}_pop_saved_tensors_default_hooks", _INTERCEPT),
    "push_saved_tensors_hooks": Name(f"{_AUTOGRAD}_push_saved_tensors_default_hooks", _INTERCEPT),
    "CheckpointFrame": Name("torch.utils.checkpoint:_CheckpointFrame", _INTERCEPT),
    # Transforms, and the older `vmap` behind batched gradients.
    "transform_stack": Name(f"{_FUNCTORCH}get_interpreter_stack", _TRANSFORMS),
    "is_wrapped": Name(f"{_FUNCTORCH}is_functorch_wrapped_tensor", _TRANSFORMS),
    "is_batched": Name(f"{_FUNCTORCH}is_batchedtensor", _TRANSFORMS),
    "unwrapped": Name(f"{_FUNCTORCH}get_unwrapped", _TRANSFORMS),
    "excluding_key": Name("torch._C:_SetExcludeDispatchKeyGuard", _DUALS),
    "VIEW_KEY": Name("torch._C:DispatchKey.ADInplaceOrView", _DUALS),
    "add_old_batch_axis": Name("torch:_add_batch_dim", _BATCHED_GRADIENTS),
    "remove_old_batch_axis": Name("torch:_remove_batch_dim", _BATCHED_GRADIENTS),
    # Modes.
    "push_dispatch_mode": Name("torch._C:_push_on_torch_dispatch_stack", _SPEED),
    "pop_dispatch_mode": Name("torch._C:_pop_torch_dispatch_stack", _SPEED),
    "without_dispatch_modes": Name(f"{_MODES}_disable_current_modes", _SELECTIVE),
    "push_function_mode": Name("torch._C:_push_on_torch_function_stack", _INTERCEPT),
    "pop_function_mode": Name("torch._C:_pop_torch_function_stack", _INTERCEPT),
    "is_function_mode_open": Name("torch._C:_is_torch_function_mode_enabled", "attn-dispatch run"),
    "are_overrides_enabled": Name("torch._C:_is_torch_function_enabled", _OVERRIDES),
    # The compiler.
    "FrameAction": Name(f"{_EVAL_FRAME}_FrameAction", _INTERCEPT),
    "FrameStrategy": Name(f"{_EVAL_FRAME}_FrameExecStrategy", _INTERCEPT),
    "set_frame_strategy": Name(f"{_EVAL_FRAME}set_code_exec_strategy", _INTERCEPT),
    "call_with_side_effects": Name(
        "torch._dynamo.utils:_disable_side_effect_safety_checks_for_current_subtracer",
        f"{_INTERCEPT} around a compiled checkpoint",
    ),
    "functorch_config": Name("torch._functorch.config", "dropout in compiled code"),
    "new_unbacked_size": Name("torch._library.fake_impl:allocate_size", _COMPILED_PACKING),
    "comptime": Name(
        "torch._dynamo.comptime:comptime", f"{_MODS}, or torch.func, in compiled code"
    ),
    "assume": Name("torch:_check", "thd_arguments()"),
    "assert_on_device": Name("torch:_assert_async", "a check that must not wait for the device"),
    "spin_on_gpu": Name("torch.cuda:_sleep", "timing on a GPU"),
    "decompositions": Name("torch._decomp:decomposition_table", _MODS),
    # Collectives that can be compiled and differentiated.
    "all_to_all": Name(f"{_COLLECTIVES}all_to_all_single", _TENSOR_PARALLEL),
    "all_to_all_with_grad": Name(f"{_COLLECTIVES}all_to_all_single_autograd", _TENSOR_PARALLEL),
    # Kernels. A backend imports its own by name, and is rejected with the reason if one is missing.
    "flash_forward": Name(f"{_ATEN}_flash_attention_forward.default", "flash_torch"),
    "flash_backward": Name(f"{_ATEN}_flash_attention_backward.default", "flash_torch"),
    "cpu_flash_forward": Name("torch:_scaled_dot_product_flash_attention_for_cpu", "flash_torch"),
    "cpu_flash_backward": Name(
        f"{_ATEN}_scaled_dot_product_flash_attention_for_cpu_backward.default", "flash_torch"
    ),
    "cudnn_forward": Name("torch:_scaled_dot_product_cudnn_attention", "cudnn_torch"),
    "cudnn_backward": Name(
        f"{_ATEN}_scaled_dot_product_cudnn_attention_backward.default", "cudnn_torch"
    ),
    "efficient_forward": Name(f"{_ATEN}_efficient_attention_forward.default", "sdpa_torch"),
    "efficient_backward": Name(f"{_ATEN}_efficient_attention_backward.default", "sdpa_torch"),
}


def __getattr__(name: str) -> Any:
    if name not in NAMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    path, feature, stand_in = NAMES[name]
    try:
        found = resolve_name(path)
    except (ImportError, AttributeError) as error:
        if stand_in is None:
            raise UnsupportedTorchError(feature, f"it has no {path.replace(':', '.')}") from error
        found = stand_in
    globals()[name] = found
    return found
