"""TransformerEngine's FP8 contexts, which pass when they are disabled and else refuse."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

__all__ = [
    "autocast",
    "fp8_autocast",
    "fp8_model_init",
    "get_default_fp8_recipe",
    "is_fp8_available",
    "is_fp8_block_scaling_available",
    "is_mxfp8_available",
    "is_nvfp4_available",
    "quantized_model_init",
]

_NO_FP8 = (
    "attn_dispatch has no FP8 or FP4 training. Train under torch.autocast in bf16; for inference, "
    "InferenceParams(dtype=torch.float8_e4m3fn) holds an FP8 cache"
)


def _refuse(owner: str, **flags: bool) -> None:
    for name, value in flags.items():
        if value:
            raise ValueError(f"{owner} does not support {name}=True: {_NO_FP8}")


@contextmanager
def autocast(
    enabled: bool = True,
    calibrating: bool = False,
    recipe: object = None,
    amax_reduction_group: object = None,
    _graph: bool = False,
) -> Iterator[None]:
    """Do nothing if disabled, and else raise `ValueError`."""
    _refuse("autocast", enabled=enabled, calibrating=calibrating)
    yield


@contextmanager
def fp8_autocast(
    enabled: bool = True,
    calibrating: bool = False,
    fp8_recipe: object = None,
    fp8_group: object = None,
    _graph: bool = False,
) -> Iterator[None]:
    """Do as `autocast`, under its older name and keywords."""
    _refuse("fp8_autocast", enabled=enabled, calibrating=calibrating)
    yield


@contextmanager
def quantized_model_init(
    enabled: bool = True, recipe: object = None, preserve_high_precision_init_val: bool = False
) -> Iterator[None]:
    """Do nothing if disabled, and else raise `ValueError`."""
    _refuse("quantized_model_init, or fp8_model_init,", enabled=enabled)
    yield


def get_default_fp8_recipe() -> NoReturn:
    """Raise `ValueError`. Programs import this whether or not they turn FP8 on."""
    raise ValueError(f"there is no default recipe: {_NO_FP8}")


def is_fp8_available(return_reason: bool = False) -> bool | tuple[bool, str]:
    """Return False, with the reason if asked, so that a program takes its 16-bit path."""
    return (False, _NO_FP8) if return_reason else False


fp8_model_init = quantized_model_init
is_fp8_block_scaling_available = is_mxfp8_available = is_nvfp4_available = is_fp8_available
