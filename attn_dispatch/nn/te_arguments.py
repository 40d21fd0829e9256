"""TransformerEngine's conventions, and its arguments that we ignore or refuse by name."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from attn_dispatch.core.errors import as_softcap, warn
from attn_dispatch.core.torch_compat.dynamo import at_trace_time

UNMASKED_TYPES = ("no_mask", "causal", "causal_bottom_right")
"""The mask types under which TransformerEngine ignores `attention_mask`."""

_WITHOUT_EFFECT = (
    *("fast_zero_fill", "is_first_microbatch", "pad_between_seqs", "max_ctx_len"),
    *("name", "seq_length", "micro_batch_size"),
    *("bf16_backward", "symmetric_ar_type", "save_original_input", "sm_margin"),
)
_NEUTRAL_VALUES: dict[str, tuple[Any, ...]] = {
    "sequence_parallel": (False,),
    "tp_size": (1,),
    "tp_group": (None,),
    "set_parallel_mode": (False, True),  # over one rank
    "fuse_wgrad_accumulation": (False,),
    "delay_wgrad_compute": (False,),
    "activation_params": (None,),
    "thd_attention_policies": (None,),
    "thd_attention_policy_dispatch": ("auto",),
    "cp_size": (1,),
    "cp_rank": (0,),
    "get_rng_state_tracker": (None,),
    "cp_group": (None,),
    "cp_global_ranks": (None,),
    "cp_stream": (None,),
    # Without a group, the communication type has no effect.
    "cp_comm_type": (None, "p2p", "all_gather", "a2a", "a2a+p2p"),
    "custom_cache_manager": (None,),
    "fp8_output": (False, None),
    "num_splits": (1, None),
    "score_mod_bprop": (None,),
    "score_mod_tensors": (None,),
    "score_mod_bprop_tensors": (None,),
}
_TENSOR_PARALLEL = (
    ". Apply attn_dispatch.parallel.tensor_parallel_plan to the module, "
    "or import it from attn_dispatch.integrations.transformer_engine"
)
_INSTEAD = {
    "cp_": ". Call set_context_parallel_group on the module",
    "tp_": _TENSOR_PARALLEL,
    "sequence_": _TENSOR_PARALLEL,
    "fuse_": ". Gradients go to .grad; in Megatron, set gradient_accumulation_fusion=False",
    "delay_": ". The backward pass computes the weights' gradients with the others",
    "thd_": ". Pass a mask_mod that chooses its rule by the sequence's index b",
    "custom_": ". For a cache of your own, call attention() with a page_table",
    "score_": ". Here score_mod is FlexAttention's: it reads tensors itself, and is differentiated",
}
_warned: set[str] = set()


class TEModule(nn.Module):
    """A module that can load TransformerEngine's checkpoints, by skipping their FP8 state."""

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        for key in [key for key in state_dict if key.startswith(prefix)]:
            if key.endswith("_extra_state"):
                del state_dict[key]
        super()._load_from_state_dict(state_dict, prefix, *args)


def forwarded(name: str, *children: str) -> Any:
    """Make a property that reads an attribute from the first child, and sets it on all."""

    def read(module: nn.Module) -> Any:
        return getattr(getattr(module, children[0]), name)

    def write(module: nn.Module, value: Any) -> None:
        for child in children:
            if hasattr(module, child):
                setattr(getattr(module, child), name, value)

    return property(read, write)


def refuse_unsupported(owner: str, arguments: Mapping[str, Any]) -> None:
    for name, value in arguments.items():
        if name in _WITHOUT_EFFECT or name.startswith("ub_"):
            continue
        if name not in _NEUTRAL_VALUES:
            raise TypeError(f"{owner} does not support the argument {name!r}")
        if value not in _NEUTRAL_VALUES[name]:
            instead = _INSTEAD.get(name.split("_")[0] + "_", "")
            expected = " or ".join(map(repr, _NEUTRAL_VALUES[name])) + instead
            raise ValueError(f"{owner} does not support {name}={value!r}; expected {expected}")


@at_trace_time
def warn_once(message: str) -> None:
    """Warn once in a process, whatever its filters, and without breaking a graph."""
    if message not in _warned:
        _warned.add(message)
        warn(message, stacklevel=2)


def te_softcap(softcap: float | None) -> float | None:
    """Validate a softcap, and convert TransformerEngine's 0, meaning no cap, to None."""
    return None if isinstance(softcap, (int, float)) and softcap == 0 else as_softcap(softcap)


def te_mask_type(attn_mask_type: str) -> str:
    """Normalize TransformerEngine's "causal,padding", "padding,causal" and "causal_padding"."""
    if not isinstance(attn_mask_type, str):
        raise TypeError(f"attn_mask_type is {attn_mask_type!r}; expected a string")
    return attn_mask_type.replace(",", "_").replace("causal_padding", "padding_causal")
