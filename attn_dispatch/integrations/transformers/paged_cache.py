"""Reading transformers' `PagedAttentionCache`, whose layout differs between its versions."""

from typing import Any, NamedTuple

from torch import Tensor

SLIDING = "sliding_attention"


class Group(NamedTuple):
    """Layers whose keys lie in the same slots, so that they share a step's indices."""

    layer_type: str
    window: int | None
    """The number of keys that a query sees, with its own. The slots then form a ring."""
    page_size: int
    spare_slot: int
    """The slot that takes the keys of padding."""
    holds_keys: bool
    """False for a latent cache, from which the model first computes its keys and values."""


def is_updated_by_layers(cache: Any) -> bool:
    """Tell whether the layers call `update`. In 5.17 they leave that to the attention function."""
    return hasattr(cache, "cache_allocators")


def groups_of(cache: Any) -> list[Group]:
    """List the groups in the order of a step's indices and block tables."""
    if is_updated_by_layers(cache):
        return [
            Group(
                layer_type,
                getattr(x, "sliding_window", None),
                x.tokens_per_page,
                x.write_trash_index,
                holds_keys=hasattr(x, "_kv_page_views"),
            )
            for layer_type, x in cache.cache_allocators.items()
        ]
    windows = [getattr(x, "sliding_window", None) for x in cache.group_cache_managers]
    slots = cache.block_size, cache.write_trash_index
    return [Group(SLIDING if x else "full_attention", x, *slots, holds_keys=True) for x in windows]


def group_of_layer(cache: Any, layer: int) -> int:
    if is_updated_by_layers(cache):
        return cache.layer_to_allocator[layer].index
    return cache.layer_index_to_group_indices[layer][0]


def pools_of_layer(cache: Any, layer: int, page_size: int) -> tuple[Tensor, Tensor]:
    """View the slots of a layer's keys and of its values as [pages, page size, h_kv, d]."""
    if is_updated_by_layers(cache):
        k, v = cache.layer_to_allocator[layer]._kv_page_views[layer]
    else:
        place = cache.layer_index_to_group_indices[layer][1]
        k, v = cache.key_cache[place], cache.value_cache[place]
    return k.view(-1, page_size, *k.shape[-2:]), v.view(-1, page_size, *v.shape[-2:])


def uninitialized_pools(cache: Any) -> list[Tensor]:
    """Return the pools that transformers allocates without filling them."""
    return [] if is_updated_by_layers(cache) else [*cache.key_cache, *cache.value_cache]
