"""The `NVTE_*` attention variables that we do not follow. `selection/settings.py` has the rest."""

import os

from attn_dispatch.nn.te_arguments import warn_once
from attn_dispatch.selection.settings import VARIABLES

_FP8 = "there is no FP8 training"
_REASONS = {
    "NVTE_FLASH_ATTN": "ATTN_DISPATCH_DISABLE turns off single backends",
    "NVTE_FUSED_ATTN": "ATTN_DISPATCH_BACKEND and ATTN_DISPATCH_CONFIG choose each pass's kernel",
    "NVTE_APPLY_QK_LAYER_SCALING": "scores are held in fp32, so they need no scaling",
    "NVTE_MASKED_SOFTMAX_FUSION": "the fused backends have no softmax kernel apart",
    "NVTE_BATCH_MHA_P2P_COMM": "context parallelism always batches its sends",
    "NVTE_PRINT_": "ATTN_DISPATCH_LOG logs the decisions of all layers and ranks",
    "NVTE_DPA_": _FP8,
    "NVTE_FP8_DPA": _FP8,
    "NVTE_UnfusedDPA": _FP8,
    "NVTE_FUSED_MLA": _FP8,
}
"""Why the variables with each prefix have no effect."""


def warn_of_variables() -> None:
    for name in [name for name in os.environ if name.startswith("NVTE_") and name not in VARIABLES]:
        for prefix, reason in _REASONS.items():
            if name.startswith(prefix) and os.environ[name].strip():
                warn_once(f"{name} has no effect in attn_dispatch: {reason}")
