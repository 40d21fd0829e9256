"""The models that `bench.models` builds, and the cases that it runs on them."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor, nn

from attn_dispatch.bench.model_steps import (
    Step,
    blocks_of,
    both_passes,
    generation,
    inference,
    training,
)

MODES = EAGER, BLOCKS, WHOLE = "eager", "blocks", "whole"
"""A model runs eagerly, with each of its blocks compiled, or compiled whole."""

_LORA_RANK = 16


class Model(NamedTuple):
    kind: str
    changes: dict[str, Any]
    """The changes to the default configuration of that model type."""
    head: str = "AutoModelForCausalLM"
    depth: str = "num_hidden_layers"
    """The configuration's name for the number of layers."""
    has_dropout: bool = False
    has_lora: bool = False

    def build(self, attention: str, device: torch.device, layers: int | None = None) -> Any:
        """Build the model with seeded bf16 weights, and at most this many layers."""
        configure = partial(transformers.AutoConfig.for_model, self.kind, **self.changes)
        config = configure()
        if layers is not None and layers < getattr(config, self.depth):
            config = configure(**{self.depth: layers})
        torch.manual_seed(0)
        with device:
            model = getattr(transformers, self.head).from_config(
                config, dtype=torch.bfloat16, attn_implementation=attention
            )
        if self.has_lora:
            for block in blocks_of(model.requires_grad_(False)):
                layer: Any = block.self_attn
                layer.q_proj, layer.v_proj = _LowRank(layer.q_proj), _LowRank(layer.v_proj)
        return model


class _LowRank(nn.Module):
    """A frozen linear layer plus a trained one of low rank, as in LoRA."""

    def __init__(self, frozen: nn.Linear) -> None:
        super().__init__()
        self.frozen = frozen
        self.down = nn.Linear(frozen.in_features, _LORA_RANK, bias=False).to(frozen.weight)
        self.up = nn.Linear(_LORA_RANK, frozen.out_features, bias=False).to(frozen.weight)

    def forward(self, x: Tensor) -> Tensor:
        return self.frozen(x) + self.up(self.down(x))


_LLAMA_1B = {
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "tie_word_embeddings": True,
    "max_position_embeddings": 16384,
}
_SMOLLM2_135M = {
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "vocab_size": 49152,
    "tie_word_embeddings": True,
    "max_position_embeddings": 8192,
}
_LLAMA = Model("llama", _LLAMA_1B)
_SMOLLM2 = Model("llama", _SMOLLM2_135M)
_MISTRAL = Model("mistral", {"num_hidden_layers": 8})
# Eager attention has no room for more at this length.
_GPT_OSS = Model("gpt_oss", {"num_hidden_layers": 2, "num_local_experts": 8, "vocab_size": 32000})
_GPT2 = Model("gpt2", {}, depth="n_layer", has_dropout=True)
_BERT = Model("bert", {}, "AutoModelForMaskedLM", has_dropout=True)
_VIT = Model("vit", {"num_labels": 1000}, "AutoModelForImageClassification")
_T5 = Model(
    "t5", {"decoder_start_token_id": 0}, "AutoModelForSeq2SeqLM", "num_layers", has_dropout=True
)


class Case(NamedTuple):
    model: Model
    build: Callable[..., Step]
    lengths: tuple[int, ...]
    peer: str = "sdpa"
    modes: tuple[str, ...] = MODES
    repeats: int = 21
    """The number of timed steps. Short steps need many, as the host's speed varies."""


def _uneven(rows: int, longest: int) -> tuple[int, ...]:
    """Return lengths that fall evenly from the longest to about a quarter of it."""
    return tuple(longest - 3 * longest * row // (4 * rows) for row in range(rows))


EVERYDAY = {
    "llama": Case(_LLAMA, both_passes, (2048,)),
    "smollm2": Case(_SMOLLM2, both_passes, (1024,) * 4),
    "gpt2": Case(_GPT2, both_passes, (1024,) * 8),
    "bert": Case(_BERT, both_passes, _uneven(32, 128)),
    "vit": Case(_VIT, both_passes, (197,) * 64),
    "llama_padded": Case(_LLAMA, both_passes, _uneven(4, 512)),
    "t5": Case(_T5, both_passes, _uneven(8, 512)),
    "llama_lora": Case(_LLAMA._replace(has_lora=True), both_passes, (1024,) * 2),
    "llama_inference": Case(_LLAMA, inference, (512,)),
    "bert_inference": Case(_BERT._replace(has_dropout=False), inference, _uneven(32, 128)),
}
"""Steps of the size that fine-tuning and small models make, whose pace the host often sets."""

_DOCUMENTS = (2671, 212, 1377, 64, 903, 1050, 411, 128, 1299, 77)
"""The document lengths of a packed row, 8,192 tokens in all."""
_long = partial(Case, modes=(EAGER,), repeats=7)
LONG = {
    "train_causal": _long(_LLAMA, training, (8192,)),
    "train_packed": _long(_LLAMA, training, _DOCUMENTS),
    "train_window": _long(_MISTRAL, training, (8192,)),
    "train_sinks": _long(_GPT_OSS, training, (8192,), "eager"),
}
GENERATE = {
    "generate_long": _long(_LLAMA, generation, (8192,)),
    "generate_short": _long(_LLAMA, generation, (32,)),
    "generate_padded": _long(_LLAMA, generation, (1024, 311, 870, 64, 555, 990, 200, 731)),
    "generate_window": _long(_MISTRAL, generation, (8192,)),
    "generate_sinks": _long(_GPT_OSS, generation, (8192,), "eager"),
    "generate_static": _long(_LLAMA, partial(generation, cache="static"), (8192,)),
}
GROUPS = {"everyday": EVERYDAY, "long": LONG, "generate": GENERATE}
CASES = EVERYDAY | LONG | GENERATE
