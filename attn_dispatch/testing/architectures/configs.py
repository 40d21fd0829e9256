"""Shrinking a model type's default configuration, going only by the names of its fields."""

import copy
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from transformers import PreTrainedConfig, ResNetConfig

VOCABULARY, WINDOW, HEADS, LARGEST_IMAGE = 512, 6, 4, 384
_CAPS = {
    r"(?!type_).*vocab(_size.*)?": VOCABULARY,
    r".*(intermediate_(size|dim)|ffn_(dim|hidden_size)|mlp_dim|feedforward).*|d_ff|dff|d_inner": 64,
    r"max_(position_embeddings|seq_len)|n_positions": 1024,
    r"max_source_positions": 128,
    r"(n|num|moe_num|zero)_(routed_|local_)?(experts|expert_num)": 4,
    r"num_experts_per_tok(en)?|moe_topk|moe_k|top_k_experts|index_kpool": 2,
    r"(n|num)_group|n_groups|topk_group": 1,
    r"num_frames": 4,
    r"depths": 2,
    r"conv_dim|num_queries|.*_initial_channel|base_channels": 32,
    r"linear_(key|value)_head_dim": 16,
    r"sliding_window(_size)?|attention_(chunk_size|window(_size)?)|local_attention": WINDOW,
    r"index_topk|keep_window_size": WINDOW,
    r"mamba_(d_state|chunk_size)|(ssm_)?state_size": 16,
}
"""The largest value of each field whose whole name matches."""
_DEPTH = r"(.*_)?(num|n)_(\w+_)?layers?|depth|(.*coder|l|r|x)_layers"
_HEADS = r"(.*_)?(n|num|attention|key_value|kv|query)_heads?"
_WIDTH = r".*(hidden|embed|embedding)_(size|dim)s?|.*_dim|dim|d_model|n_embd|.*_(width|channels)"
_UNSET = {
    "vocab_size": VOCABULARY,
    "vocabulary_map": {"<image>": VOCABULARY - 1},
    "pad_token_id": 0,
    "n_routed_experts": 4,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
    "attn_layer_indices": [1],
}
"""Values for fields that some defaults leave as None, although their models need them."""
_RESNET = {"depths": [1] * 4, "hidden_sizes": [32] * 4, "out_indices": [2, 3, 4]}
_MROPE = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5}
_SPECIAL: dict[str, dict[str, Any]] = {
    "clap_audio_model": {"patch_embeds_hidden_size": 32},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}},
    "esm": {"position_embedding_type": "rotary"},
    "falcon_h1": {"mamba_d_head": "auto"},
    "gemma3n_text": {"num_kv_shared_layers": 0},
    "glm4v_text": {"rope_parameters": _MROPE},
    "glm4v_moe_text": {"head_dim": 128},
    "glm_image_text": {"rope_parameters": _MROPE},
    "granitemoehybrid": {"num_hidden_layers": 2, "layer_types": ["mamba", "attention"]},
    "jamba": {"attn_layer_offset": 1},
    "lfm2_moe": {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"]},
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    "xmod": {"default_language": "en_XX"},
}
"""What the rules above cannot guess, by the type of a configuration or of a part of one."""


class Cut(NamedTuple):
    """What may shrink, besides the fields in `_CAPS`."""

    width: bool
    depth: bool


CUTS = tuple(Cut(width, depth) for width in (True, False) for depth in (True, False))
"""The smallest comes first. The others are for models whose fields depend on one another."""


def parts_of(config: PreTrainedConfig) -> Iterator[PreTrainedConfig]:
    """Yield a configuration and all those within it."""
    yield config
    for value in vars(config).values():
        if isinstance(value, PreTrainedConfig):
            yield from parts_of(value)


def shrink(config: PreTrainedConfig, cut: Cut) -> PreTrainedConfig:
    """Return a small copy. Heads keep their size, and widths that were equal stay equal."""
    widths = {}
    for part in parts_of(config) if cut.width else ():
        if (heads := _heads_of(part)) > HEADS:
            for name in ("hidden_size", "embed_dim", "d_model"):
                if type(width := vars(part).get(part.attribute_map.get(name, name))) is int:
                    widths[width] = max(width // heads // 8, 1) * 8 * HEADS
    return _shrink(config, cut, widths)


def _heads_of(config: PreTrainedConfig) -> int:
    counts = (x for name, x in vars(config).items() if re.fullmatch(_HEADS, name))
    name = config.attribute_map.get("num_attention_heads", "num_attention_heads")
    return next((x for x in (vars(config).get(name), *counts) if type(x) is int), 0)


def _shrink(config: PreTrainedConfig, cut: Cut, widths: dict[int, int]) -> PreTrainedConfig:
    if config.model_type == "timm_backbone":  # timm is optional, and convolutions do not matter.
        return ResNetConfig.from_dict(copy.deepcopy(_RESNET))
    fields, heads = _fields_of(config), _heads_of(config)
    for name, value in fields.items():
        if isinstance(value, PreTrainedConfig):
            fields[name] = _shrink(value, cut, widths)
        elif isinstance(value, (list, tuple)):
            fields[name] = type(value)(_smaller(name, x, heads, widths) for x in value)
        else:
            fields[name] = _smaller(name, value, heads, widths)
    size, patch = fields.get("image_size"), fields.get("patch_size")
    if isinstance(size, int) and isinstance(patch, int) and 8 <= patch <= 64:
        fields["image_size"] = min(size, min(16, LARGEST_IMAGE // patch) * patch)
    if cut.depth:
        fields |= _fewer_layers(fields)
    return type(config)(**fields)


def _fields_of(config: PreTrainedConfig) -> dict[str, Any]:
    """Return the arguments that would make a configuration again, with its gaps filled."""
    fields = {
        name: x
        for name, x in vars(config).items()
        if not name.startswith(("_", "ignore_keys")) and name != "dtype"
    }
    unset = dict(_UNSET)
    if (heads := _heads_of(config)) and type(width := fields.get("hidden_size")) is int:
        unset |= {"num_key_value_heads": heads, "head_dim": width // heads}
    fields |= {name: x for name, x in unset.items() if fields.get(name, 0) is None}
    if indices := vars(config).get("_out_indices"):
        fields["out_indices"] = indices
    return copy.deepcopy(fields | _SPECIAL.get(config.model_type, {}))


def _smaller(name: str, value: Any, heads: int, widths: dict[int, int]) -> Any:
    if type(value) is not int:
        return value
    if re.search(r"_(id|ids|token_index)$", name):
        return value if value < VOCABULARY else VOCABULARY // 2 + value % (VOCABULARY // 2)
    for pattern, cap in _CAPS.items():
        if re.fullmatch(pattern, name):
            return min(value, cap)
    if widths and heads > HEADS and re.fullmatch(_HEADS, name):
        is_grouped = value < heads and re.search("key_value|kv", name)
        in_proportion = 1 << max(value * HEADS // heads - 1, 0).bit_length()  # a power of 2
        return min(value, HEADS // 2) if is_grouped else in_proportion
    if re.fullmatch(_WIDTH, name) and "head_dim" not in name:
        return widths.get(value, value)
    return value


def _fewer_layers(fields: dict[str, Any]) -> dict[str, Any]:
    """Keep the first two layers of each stack, or as many as it takes to have one of each kind."""
    changes: dict[str, Any] = {}
    lists = {name: x for name, x in fields.items() if isinstance(x, (list, tuple))}
    for name, depth in fields.items():
        if type(depth) is not int or depth <= 2 or not re.fullmatch(_DEPTH, name):
            continue
        by_layer = {key: x for key, x in lists.items() if len(x) == depth}
        kinds = (x for x in by_layer.values() if isinstance(x[0], str))
        kept = max([2, *(x.index(kind) + 1 for x in kinds for kind in x)])
        changes |= {name: kept} | {key: x[:kept] for key, x in by_layer.items()}
        if "out_indices" in fields and "depths" not in fields:
            changes |= {"out_indices": None}
    return changes
