"""A mask rule that is no band, kept as a function: all layers share its one `BlockMask`."""

from functools import cache
from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils

from attn_dispatch.backends import registry
from attn_dispatch.block_mask import BlockMask
from attn_dispatch.core.torch_compat import private
from attn_dispatch.core.torch_compat.dynamo import at_trace_time
from attn_dispatch.integrations.transformers.dense import Form
from attn_dispatch.integrations.transformers.rules import Rule
from attn_dispatch.selection import matrix
from attn_dispatch.selection.names import members
from attn_dispatch.selection.platform import Platform
from attn_dispatch.selection.scope import scoped_names
from attn_dispatch.selection.settings import current_settings


class MaskFunction:
    """A rule over a call's own indices, with padding included, and its block mask."""

    def __init__(
        self, rule: Rule, form: Form, use_vmap: bool, tokens: Tensor | None, block_mask: BlockMask
    ) -> None:
        self.rule, self.use_vmap, self.block_mask = rule, use_vmap, block_mask
        self.form = form
        """Its device is that of the tensors that the rule reads, wherever the block mask is."""
        self.tokens = tokens
        """This is [b, skv], and False for padding."""

    def to(self, device: torch.device) -> "MaskFunction":
        tokens = None if self.tokens is None else self.tokens.to(device)
        return MaskFunction(self.rule, self.form, self.use_vmap, tokens, self.block_mask.to(device))

    def fits(self, q: Tensor, k: Tensor) -> bool:
        """Tell whether a layer has the mask's sizes, which unlike a tensor cannot broadcast."""
        batch_size, _, queries, keys = self.form.shape
        return q.size(0) == batch_size and q.size(2) == queries and k.size(2) == keys

    def within(self, documents: Tensor) -> "MaskFunction":
        """Return the mask that also keeps apart tokens whose [b, s] document ids differ."""
        whole, ids = self.rule, documents.to(self.form.device, torch.int32)

        def rule(b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
            return whole(b, h, q_idx, kv_idx) & (ids[b, q_idx] == ids[b, kv_idx])

        block_mask = _block_mask(rule, self.form).to(self.block_mask.device)
        return MaskFunction(rule, self.form, self.use_vmap, self.tokens, block_mask)

    def hidden(self, rows: slice) -> Tensor:
        """Return [b, 1, rows, skv], True where a key is hidden, without building the other rows."""
        (batch_size, _, queries, keys), device = self.form.shape, self.form.device
        whole, kept = self.rule, torch.arange(queries, device=device)[rows]
        visible: Any = masking_utils.sdpa_mask(
            batch_size,
            kept.size(0),
            keys,
            mask_function=lambda b, h, row, kv_idx: whole(b, h, kept[row], kv_idx),
            allow_is_causal_skip=False,
            use_vmap=self.use_vmap,
            device=device,
        )
        return ~visible.to(self.block_mask.device)


def as_function(
    given: Rule,
    form: Form,
    offsets: tuple[int | Tensor, int],
    tokens: Tensor | None,
    use_vmap: bool,
) -> MaskFunction | None:
    """Return None if the rule cannot be compiled. `tokens` is [b, skv], and False for padding."""
    starts = None
    if isinstance(offsets[0], Tensor) or offsets[0] != 0 or offsets[1] != 0:
        # Numbers would make a plan for each step, and a static cache changes its own tensor.
        zero = torch.zeros(1, dtype=torch.int32, device=form.device)
        starts = zero + offsets[0], zero + offsets[1]

    def rule(b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        at = (q_idx, kv_idx) if starts is None else (q_idx + starts[0][0], kv_idx + starts[1][0])
        visible = given(b, h.new_zeros(()), *at)  # transformers makes one mask for all heads.
        return visible if tokens is None else visible & tokens[b, kv_idx]

    try:
        return MaskFunction(rule, form, use_vmap, tokens, _block_mask(rule, form))
    except Exception:  # A fault in the rule itself shows again when the dense mask is made.
        return None


def _block_mask(rule: Rule, form: Form) -> BlockMask:
    batch_size, _, queries, keys = form.shape
    return BlockMask.from_mask_mod(rule, queries, keys, batch_size=batch_size, device=form.device)


def takes_functions(device: torch.device | str) -> bool:
    """Tell whether a fused kernel would run a block mask. If not, a dense mask may get one."""
    if not torch.compiler.is_compiling() and private.is_jit_tracing():  # It cannot record mods.
        return False
    return _is_fused(str(device), scoped_names())


@at_trace_time
def _is_fused(device: str, scoped: tuple[str, ...]) -> bool:
    settings, platform = current_settings(), Platform.current(device)
    if forced := scoped or settings.forced:
        return any(_fuses_masks(name, platform) for name in members(forced))
    # On a CPU our own kernels run only in Triton's interpreter.
    left_out = (*settings.disabled, *(registry.BUILT_IN if platform.device == "cpu" else ()))
    return any(_fuses_masks(name, platform) for name in registry.names() if name not in left_out)


@cache
def _fuses_masks(backend: str, platform: Platform) -> bool:
    support = matrix.capabilities(backend).on(platform)
    if backend == "unfused" or support is None or "mask_mod" not in support.features:
        return False
    objections = list(matrix.platform_objections(backend, platform))
    return not objections and registry.import_error(backend) is None
