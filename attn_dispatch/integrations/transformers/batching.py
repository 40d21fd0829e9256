"""Letting transformers' continuous batching, as in `generate_batch`, run on "attn_dispatch".

It knows its attention implementations by name, and has no way to register another. So the
functions that go by the name are wrapped. They do nothing more for models of other names.
"""

import inspect
import sys
from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from transformers import PreTrainedModel

from attn_dispatch.integrations.transformers import paged_cache
from attn_dispatch.integrations.transformers.inputs import begin_call, end_call
from attn_dispatch.integrations.transformers.paged_step import STEP, PagedStep
from attn_dispatch.integrations.transformers.structure import NAME, is_chosen

_Wrapper = Callable[..., Any]
"""It takes the wrapped function, and then that function's arguments."""


def watch_batching() -> None:
    """Wrap what this transformers has. If a step cannot be wrapped, it keeps refusing our name."""
    _wrap(PreTrainedModel, "get_correct_attn_implementation", _without_prefix)
    try:
        from transformers.generation.continuous_batching import (
            cache,
            continuous_api,
            initialization,
            input_outputs,
            model_runner,
        )
    except ImportError:
        return
    has_steps = _wrap(model_runner.ModelRunner, "_forward_process_and_sample", _run_step)
    _wrap(model_runner.ModelRunner, "compute_batch", _after_inputs)
    _wrap(input_outputs.ContinuousBatchingAsyncIOs, "get_model_kwargs", _after_reset)
    keep = _keep_attention if has_steps else _refuse_attention
    _wrap(continuous_api.ContinuousBatchingManager, "switch_to_cb_friendly_attn", keep)
    for name in ("ensure_decode_fast_path_is_available", "ensure_block_table_is_available"):
        _wrap(initialization, name, _keep_block_table)
    _wrap(cache, "is_flash_attention_requested", _needs_no_mask)
    _wrap(cache.PagedAttentionCache, "__init__", _clear_pools)
    if "kwargs" in inspect.signature(cache.PagedAttentionCache.update).parameters:
        _wrap(cache.PagedAttentionCache, "update", _note_update)


def _wrap(owner: Any, name: str, wrapper: _Wrapper) -> bool:
    if (function := getattr(owner, name, None)) is None:
        return False

    @wraps(function, updated=())  # Its attributes may tell Dynamo to skip the wrapper.
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(function, *args, **kwargs)

    setattr(owner, name, wrapped)
    return True


def _without_prefix(check: Any, model: Any, requested_attention: Any, *args: Any, **kw: Any) -> Any:
    """Take 5.17's spelling for continuous batching as our name, as later versions do."""
    is_ours = requested_attention == f"paged|{NAME}"
    return check(model, NAME if is_ours else requested_attention, *args, **kw)


def _keep_attention(switch: Any, manager: Any, model: Any, *args: Any, **kwargs: Any) -> None:
    """Keep transformers from refusing our name, or from switching to flash-attn if it has that."""
    if not is_chosen(model.config.get_text_config()):
        switch(manager, model, *args, **kwargs)


def _refuse_attention(switch: Any, manager: Any, model: Any, *args: Any, **kwargs: Any) -> None:
    if is_chosen(model.config.get_text_config()):
        raise NotImplementedError(f"{NAME!r} does not support this transformers' generate_batch")
    switch(manager, model, *args, **kwargs)


def _keep_block_table(turn_off: Any, config: Any, *args: Any, **kwargs: Any) -> None:
    """A block table spares the host a list of every cached token. Rings and latents have none."""
    text = config.get_text_config()
    lacks_table = getattr(text, "sliding_window", None) or getattr(text, "kv_lora_rank", None)
    if lacks_table or not is_chosen(text):
        turn_off(config, *args, **kwargs)


def _needs_no_mask(is_flash: Any, config: Any = None, *args: Any, **kwargs: Any) -> bool:
    """For any attention but flash-attn, 5.17 keeps memory from the cache for dense masks."""
    return is_chosen(config) or is_flash(config, *args, **kwargs)


def _clear_pools(create: Any, cache: Any, *args: Any, **kwargs: Any) -> None:
    """Vendors' kernels read whole pages, and a NaN in an unused slot would reach the output."""
    create(cache, *args, **kwargs)
    if is_chosen(cache.config.get_text_config()):
        for pool in paged_cache.uninitialized_pools(cache):
            pool.zero_()
        if torch.device(cache.device).type == "cuda":
            torch.cuda.synchronize(cache.device)  # The steps run on a stream of their own.


def _after_inputs(compute: Any, runner: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    """Make the step's stream wait for the current one, on which transformers writes its inputs.

    Without that, a step may read the indices of its cache before they have been written.
    """
    _follow_current_stream(runner.inputs_and_outputs.compute_stream, model.config)
    return compute(runner, model, *args, **kwargs)


def _after_reset(send: Any, ios: Any, *args: Any, **kwargs: Any) -> Any:
    """In 5.17, the first asynchronous step's inputs may arrive before their buffers are zeroed."""
    _follow_current_stream(ios.h2d_stream, ios.io_pairs[0].device_io.cache.config)
    return send(ios, *args, **kwargs)


def _follow_current_stream(stream: Any, config: Any) -> None:
    if isinstance(stream, torch.cuda.Stream) and is_chosen(config.get_text_config()):
        stream.wait_stream(torch.cuda.current_stream(stream.device))


def _run_step(run: Any, runner: Any, model: Any, batch_data: dict[str, Any], *rest: Any) -> None:
    if not is_chosen(model.config.get_text_config()):
        run(runner, model, batch_data, *rest)
        return
    # As a call within another, the model's hook does not wait for the GPU to read the positions.
    begin_call(model, {}, False, None if torch.compiler.is_compiling() else sys._getframe())
    try:
        run(runner, model, batch_data | PagedStep(batch_data).model_arguments(), *rest)
    finally:
        end_call()


def _note_update(
    update: Any, cache: Any, key_states: Any, value_states: Any, layer_idx: int, kwargs: Any
) -> Any:
    key, value = update(cache, key_states, value_states, layer_idx, kwargs)
    if (step := kwargs.get(STEP)) is not None:
        step.note_update(layer_idx, key, value)
    return key, value
