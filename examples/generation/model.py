"""GPT-2 as a stack of `TransformerLayer`, with the weights of a transformers model."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from attn_dispatch import InferenceParams, TransformerLayer

_OUR_NAMES = {
    "ln_1": "self_attention.layernorm_qkv.layer_norm_",
    "attn.c_attn": "self_attention.layernorm_qkv.",
    "attn.c_proj": "self_attention.proj.",
    "ln_2": "layernorm_mlp.layer_norm_",
    "mlp.c_fc": "layernorm_mlp.fc1_",
    "mlp.c_proj": "layernorm_mlp.fc2_",
}


def layer_from(block: nn.Module, config: Any, **options: Any) -> TransformerLayer:
    sizes = config.n_embd, 4 * config.n_embd, config.n_head
    options |= {"fuse_qkv_params": True, "qkv_weight_interleaved": False, "device": "meta"}
    layer, state = TransformerLayer(*sizes, **options), {}
    for key, value in block.state_dict().items():
        module, _, kind = key.rpartition(".")
        state[_OUR_NAMES[module] + kind] = value.t().contiguous()  # stored as [in, out]
    layer.load_state_dict(state, assign=True)
    return layer.eval()


class GPT2(nn.Module):
    """GPT-2 over a step's packed tokens, [t], so prompts and single tokens need no padding."""

    def __init__(self, published: Any) -> None:
        super().__init__()
        body, self.config = published.transformer, published.config
        self.tokens, self.positions, self.norm = body.wte, body.wpe, body.ln_f
        self.layers = nn.ModuleList(
            layer_from(block, self.config, layer_number=number, attn_input_format="thd")
            for number, block in enumerate(body.h, 1)
        )

    def new_cache(self, max_batch_size: int, **options: Any) -> InferenceParams:
        heads, length = self.config.n_head, self.config.n_positions
        options = {"dtype": self.tokens.weight.dtype, "qkv_format": "thd", **options}
        return InferenceParams(
            max_batch_size, length, heads, self.config.n_embd // heads, **options
        )

    def forward(self, tokens: Tensor, cache: InferenceParams, wanted: Tensor | slice) -> Tensor:
        """Return the logits of the token that follows each wanted one."""
        x = self.tokens(tokens) + self.positions(cache.positions(tokens))
        for layer in self.layers:
            x = layer(x, inference_params=cache)
        return F.linear(self.norm(x[wanted]), self.tokens.weight)
