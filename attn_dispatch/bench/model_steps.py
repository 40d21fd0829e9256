"""The steps that `bench.models` times. Each is built from a model and its rows' lengths."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

_NEW_TOKENS = 64
_LABELS_PER_TOKEN = 0.25
"""The length of an encoder-decoder's targets over that of its inputs, as in a summary."""
_IGNORED = -100

Answer = dict[str, list[Tensor]]
"""What a step computed, by name. The tensors under one name are compared as one vector."""
Step = Callable[[], Answer]


def blocks_of(model: nn.Module) -> list[nn.Module]:
    return [x for x in model.modules() if isinstance(x, GradientCheckpointingLayer)]


def both_passes(model: Any, lengths: tuple[int, ...]) -> Step:
    """Build a forward and backward pass on right-padded rows of these lengths."""
    inputs, where = _batch(model.train(), lengths)
    trained = [x for x in model.parameters() if x.requires_grad]
    # These gradients have passed through every layer's attention.
    watched = [x for x in blocks_of(model)[0].parameters() if x.requires_grad]

    def step() -> Answer:
        for parameter in trained:
            parameter.grad = None
        output = model(**inputs)
        output.loss.backward()
        return {
            "losses": [output.loss.detach()],
            "logits": [output.logits.detach()[where]],
            "gradients": [x.grad for x in watched if x.grad is not None],
        }

    return step


def inference(model: Any, lengths: tuple[int, ...]) -> Step:
    """Build a forward pass without gradients, on right-padded rows of these lengths."""
    inputs, where = _batch(model.eval(), lengths)
    del inputs["labels"]

    @torch.no_grad()
    def step() -> Answer:
        return {"logits": [model(**inputs).logits[where]]}

    return step


def _batch(model: Any, lengths: tuple[int, ...]) -> tuple[dict[str, Any], Any]:
    """Return a model's inputs, and an index that picks the logits of each row's last token."""
    config, device, rows = model.config, model.device, len(lengths)
    if model.main_input_name == "pixel_values":
        size = rows, config.num_channels, config.image_size, config.image_size
        pixels = torch.randn(size, dtype=model.dtype, device=device)
        classes = torch.randint(config.num_labels, (rows,), device=device)
        return {"pixel_values": pixels, "labels": classes}, ...

    ids = torch.randint(1, config.vocab_size, (rows, max(lengths)), device=device)
    ends = torch.tensor(lengths, device=device)
    is_token = torch.arange(max(lengths), device=device) < ends[:, None]
    inputs = {"input_ids": ids, "labels": ids.where(is_token, _IGNORED), "use_cache": False}
    if min(lengths) < max(lengths):
        inputs["attention_mask"] = is_token.long()
    if config.is_encoder_decoder:
        inputs["labels"] = ids[:, : max(int(max(lengths) * _LABELS_PER_TOKEN), 1)].contiguous()
        return inputs, (slice(None), -1)
    return inputs, (torch.arange(rows, device=device), ends - 1)


def training(model: Any, lengths: tuple[int, ...]) -> Step:
    """Build a step with an optimizer, on one row of documents of these lengths."""
    ids = torch.randint(model.config.vocab_size, (1, sum(lengths)), device=model.device)
    positions = torch.cat([torch.arange(length) for length in lengths])[None].to(model.device)
    optimizer = torch.optim.AdamW(model.train().parameters(), lr=0.0, fused=True)

    def step() -> Answer:
        loss = model(ids, position_ids=positions, labels=ids, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return {"losses": [loss.detach()]}

    return step


def generation(model: Any, lengths: tuple[int, ...], cache: str = "dynamic") -> Step:
    """Build a `generate` call on left-padded prompts of these lengths."""
    ids = torch.randint(model.config.vocab_size, (len(lengths), max(lengths)))
    mask = torch.arange(max(lengths), 0, -1) <= torch.tensor(lengths)[:, None]
    generate = partial(
        model.eval().generate,
        ids.to(model.device),
        attention_mask=mask.long().to(model.device),
        max_new_tokens=_NEW_TOKENS,
        do_sample=False,
        eos_token_id=None,
        pad_token_id=0,
        logits_processor=[_same_token_each_time],
        cache_implementation=cache,
        output_logits=True,
        return_dict_in_generate=True,
    )
    # All tokens count, as a mixture of experts can turn rounding into a large gap in one.
    return lambda: {"logits": list(generate().logits)}


def _same_token_each_time(_ids: Tensor, scores: Tensor) -> Tensor:
    """Force the same token each time, as near ties would make the two runs diverge."""
    return torch.zeros_like(scores)
