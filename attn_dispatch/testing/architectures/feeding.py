"""Making up calls of a model, going only by the names of its arguments."""

import inspect
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attn_dispatch.testing.architectures.configs import LARGEST_IMAGE, parts_of

Inputs = dict[str, Tensor]
ROWS, TOKENS, DECODER_TOKENS = 2, 16, 11
TOWERS = ("get_image_features", "get_audio_features")


class Trial(NamedTuple):
    """One call of a model's method."""

    name: str
    inputs: Inputs
    method: str = "__call__"
    is_step: bool = False
    """The last token is run alone, after the others have filled a cache."""

    def run(self, model: Any) -> Any:
        torch.manual_seed(0)
        inputs = {name: x.clone() for name, x in self.inputs.items()}
        if not self.is_step:
            return getattr(model, self.method)(**inputs)
        name = "decoder_input_ids" if "decoder_input_ids" in inputs else "input_ids"
        cache = model(**inputs | {name: inputs[name][:, :-1]}, use_cache=True)["past_key_values"]
        return model(**inputs | {name: inputs[name][:, -1:]}, past_key_values=cache, use_cache=True)


def guesses(model: Any) -> Iterator[Trial]:
    """Yield calls that the model might take, the fullest first, named for what they feed it."""
    takes = inspect.signature(model.forward).parameters
    lengths = {
        "input_ids": TOKENS,
        "qformer_input_ids": TOKENS,
        "decoder_input_ids": DECODER_TOKENS,
    }
    text = {name: torch.randint(4, 24, (ROWS, n)) for name, n in lengths.items() if name in takes}
    for kind, inputs in _media_for(model.config, model.forward):
        yield Trial(f"text, {kind}" if text else kind, text | inputs)
    if text:
        yield Trial("text", text)
    for method in TOWERS:
        yield from tower_guesses(model, method)


def tower_guesses(model: Any, method: str) -> Iterator[Trial]:
    """Yield calls of a tower alone, for a model whose text would need placeholders for it."""
    if hasattr(model, method):
        for kind, inputs in _media_for(model.config, getattr(model, method)):
            yield Trial(f"{kind} alone", inputs, method)


def variants(model: Any, plain: Trial) -> Iterator[Trial]:
    """Yield a call with padding on either side, and as a step of decoding."""
    if plain.method != "__call__":
        return
    takes, masks = inspect.signature(model.forward).parameters, {}
    for name in ("input_values", "input_features", "input_ids", "decoder_input_ids"):
        mask_name = "decoder_attention_mask" if "decoder" in name else "attention_mask"
        if name in plain.inputs and mask_name in takes:
            length = max(plain.inputs[name].shape[1:])
            masks[mask_name] = (torch.arange(length) < _lengths(length)[:, None]).long()
    if masks:
        yield Trial("right padding", plain.inputs | masks)
    if masks and "input_ids" in plain.inputs:
        yield Trial("left padding", plain.inputs | {name: x.flip(1) for name, x in masks.items()})
    if "input_ids" in plain.inputs or "decoder_input_ids" in plain.inputs:
        yield Trial("a cache", plain.inputs, is_step=True)


def _lengths(longest: int) -> Tensor:
    return torch.tensor([longest, longest - longest // 8])


def _setting(config: Any, default: Any, *names: str) -> Any:
    """Return the first of these fields that the configuration or one within it has."""
    values = (vars(part).get(name) for name in names for part in parts_of(config))
    return next((x for x in values if x), default)


def _media_for(config: Any, function: Any) -> Iterator[tuple[str, Inputs]]:
    takes = inspect.signature(function).parameters
    for kind, candidates in (("images", _images), ("video", _videos), ("audio", _audio)):
        for inputs in candidates(config):
            if inputs.keys() <= takes.keys():
                yield kind, inputs


def _frame(config: Any) -> tuple[int, ...]:
    size = _setting(config, 128, "image_size", "crop_size")
    sides = size[-2:] if isinstance(size, (list, tuple)) else (size, size)
    channels = _setting(config, 3, "num_channels")
    sides = sides if max(sides) <= LARGEST_IMAGE else (128, 128)
    return channels if isinstance(channels, int) else 3, *sides


def _images(config: Any) -> Iterator[Inputs]:
    """Yield flat patches of two images of different sizes, and then whole images."""
    if isinstance(patch := _setting(config, None, "patch_size"), int):
        grids = torch.tensor([[1, 4, 8], [1, 12, 12]])
        width = 3 * _setting(config, 1, "temporal_patch_size") * patch**2
        for shape in ((width,), (3, patch, patch)):
            patches = torch.randn(int(grids.prod(1).sum()), *shape)
            yield {"hidden_states": patches, "grid_thw": grids}
            yield {"pixel_values": patches, "grid_thw": grids}
            yield {"pixel_values": patches, "image_grid_thw": grids}
        sides = {"spatial_shapes": torch.tensor([[4, 4], [2, 7]])}
        mask = {"pixel_attention_mask": (torch.arange(16) < _lengths(16)[:, None]).long()}
        yield {"pixel_values": torch.randn(ROWS, 16, 3 * patch**2)} | sides | mask
    images = {"pixel_values": torch.randn(ROWS, *_frame(config))}
    yield images | {"image_sizes": torch.tensor([_frame(config)[1:]] * ROWS)}
    yield images


def _videos(config: Any) -> Iterator[Inputs]:
    video = torch.randn(ROWS, min(_setting(config, 2, "num_frames"), 4), *_frame(config))
    yield {"pixel_values": video}
    yield {"pixel_values_videos": video}


def _audio(config: Any) -> Iterator[Inputs]:
    bins = _setting(config, 80, "num_mel_bins", "feature_projection_input_dim", "feature_size")
    steps = 2 * _setting(config, 128, "max_source_positions")
    mask = torch.arange(steps) < _lengths(steps)[:, None]
    for shape in ((steps, bins), (bins, steps), (1, steps, bins)):
        features = {"input_features": torch.randn(ROWS, *shape)}
        yield features | {"input_features_mask": mask}
        yield features
    for wave in ((8000,), (1, 8000), (_setting(config, steps, "max_length"), bins)):
        yield {"input_values": torch.randn(ROWS, *wave)}
