"""Tile sizes, looked up in `configs/triton_tiles.toml`. Nothing is tuned at run time."""

import math
import tomllib
from functools import cache, lru_cache
from typing import Any, NamedTuple

import torch

from attn_dispatch import configs
from attn_dispatch.backends.triton.device.addressing import tile_width
from attn_dispatch.backends.triton.device.group_steps import leading_columns
from attn_dispatch.backends.triton.device.pairs import has_unaligned_rows
from attn_dispatch.backends.triton.device.scoring import is_in_base_e
from attn_dispatch.backends.triton.prepass.bias_copy import is_worth_copying
from attn_dispatch.backends.triton.prepass.masks import is_worth_packing
from attn_dispatch.core.call import Call

EXTRAS = (
    "softcap",
    "alibi",
    "dropout",
    "paged",
    "padding",
    "mask",
    "bias",
    "fp32_bias",
    "unaligned",
)
"""These features make a kernel need more registers or shared memory."""
WARPGROUP_ROWS = 64
"""A tile with this many rows takes Hopper's larger products, and arithmetic may set its pace."""
_INTERPRETER_CORES = 8
_SHORTEST_STEP, _BUFFERS = 16, 2


class Tile(NamedTuple):
    own: int
    other: int
    warps: int
    stages: int
    registers: int | None = None
    """A cap on each thread's registers, where a few less let another program share the core."""


class Tiles(NamedTuple):
    forward: Tile
    dq: Tile
    dkdv: Tile
    dbias: Tile
    dv: Tile | None = None
    """The tile for dV, if heads are too wide to share registers with dK.

    `dkdv` then sums only dK.
    """


def tiles_of(call: Call) -> Tiles:
    """Never chosen by length, so that a new one compiles nothing but for a bias or mask's sake."""
    extras = (
        call.params.softcap is not None,
        call.alibi_slopes is not None,
        call.params.attention_dropout > 0,
        _has_many_pages(call),
        call.padding_kv is not None,
        # A mod takes registers as the next three do, and no shared memory.
        call.hidden is not None or call.params.has_mask_mod,
        is_in_base_e(call),
        call.params.score_mod_requires_grad
        or (call.bias is not None and call.bias.element_size() > 2),
        (has_unaligned_rows(call.bias) and not is_worth_copying(call))
        or (has_unaligned_rows(call.hidden) and not is_worth_packing(call)),
    )
    q, dims = call.q, (call.q.size(3), call.v.size(3))
    is_grouped = q.size(2) > call.k.size(2)
    return _look_up(architecture(q.device), q.dtype == torch.float32, is_grouped, dims, extras)


@cache
def table(name: str = "tiles") -> list[dict[str, Any]]:
    return tomllib.loads((configs.ROOT / "triton_tiles.toml").read_text("utf-8"))[name]


@cache
def _look_up(
    sm: int, fp32: bool, grouped: bool, dims: tuple[int, int], extras: tuple[bool, ...]
) -> Tiles:
    used = {name for name, is_used in zip(EXTRAS, extras, strict=True) if is_used}
    row = next(
        row
        for row in table()
        if sm in row.get("sm", [sm])
        and fp32 == row.get("fp32", False)
        and grouped == row.get("grouped", grouped)
        and dims[0] <= row["head_dims"][0]
        and dims[1] <= row["head_dims"][1]
        and used <= set(row.get("extras", EXTRAS))
    )
    return tiles_in(row)


def tiles_in(row: dict[str, Any]) -> Tiles:
    given = {kernel: Tile(*row[kernel]) for kernel in Tiles._fields if kernel in row}
    return Tiles(**{"dbias": given["dq"], **given})


def decode_tile_of(call: Call) -> tuple[Tile, int]:
    """Return the decode kernel's tile, and how many programs keep the GPU's memory busy."""
    q, k, is_fp32 = call.q, call.k, call.q.dtype == torch.float32
    tile, per_core = _look_up_decode(
        architecture(q.device),
        rows=call.queries.max_length * q.size(2) // k.size(2),
        widths=_widths(call),
        is_latent=has_values_in_keys(call),
        element_size=q.element_size() if is_fp32 else k.element_size(),
        is_plain=not is_fp32 and call.bias is None and call.hidden is None and call.mods is None,
        is_indirect=_has_many_pages(call) or call.has_block_mask,
    )
    return tile, per_core * cores(q.device)


@lru_cache(maxsize=1024)
def _look_up_decode(
    sm: int,
    *,
    rows: int,
    widths: tuple[int, int],
    is_latent: bool,
    element_size: int,
    is_plain: bool,
    is_indirect: bool,
) -> tuple[Tile, int]:
    fitting = [
        row
        for row in table("decode")
        if sm in row.get("sm", [sm])
        and sum(widths) * max(element_size, 2) <= row.get("key_bytes", math.inf)
        and min(widths) >= row.get("narrowest_head", 0)
        and (is_latent or not row.get("latent"))
        and (is_plain or not row.get("plain"))
        and ((is_indirect and element_size == 2) or not row.get("paged_16_bits"))
    ]
    fitting = [row for row in fitting if row.get("sm") == fitting[0].get("sm")]
    row = next((row for row in fitting if rows <= row["rows"]), fitting[-1])
    keys = row["kib_in_flight"] * 1024 // ((widths[0] if is_latent else sum(widths)) * element_size)
    buffers = row.get("buffers", _BUFFERS)
    step = max(min(1 << (keys // buffers).bit_length() >> 1, row["keys"]), _SHORTEST_STEP)
    # Looking pages or listed tiles up takes half of a pipeline's stages.
    stages = 1 + min(keys // step, buffers) * (1 + is_indirect)
    return Tile(row["rows"], step, row["warps"], stages), row["programs"]


def invariant_tile_of(call: Call) -> Tile:
    """Return the batch-invariant kernel's tile. Only its stages, which change no bit, may vary."""
    sm, key_bytes = architecture(call.q.device), sum(_widths(call)) * max(call.q.element_size(), 2)
    row = next(
        row
        for row in table("invariant")
        if sm in row.get("sm", [sm])
        and key_bytes <= row.get("key_bytes", math.inf)
        and min(_widths(call)) >= row.get("narrowest_head", 0)
        and (call.q.dtype != torch.float32 or not row.get("half"))
    )
    buffers = row["buffers"] if call.bias is None else 1
    return Tile(row["rows"], row["keys"], row["warps"], 1 + buffers * (1 + _has_many_pages(call)))


def jvp_tile_of(call: Call) -> Tile:
    sm, size = architecture(call.q.device), call.q.element_size()
    key_bytes = (tile_width(call.q.size(3)) + tile_width(call.v.size(3))) * size
    extras = call.bias, call.hidden, call.mods, call.page_table
    is_plain = size == 2 and all(x is None for x in extras)
    return next(
        Tile(*row["tile"])
        for row in table("jvp")
        if sm in row.get("sm", [sm])
        and key_bytes <= row.get("key_bytes", math.inf)
        and (is_plain or not row.get("plain"))
    )


def has_values_in_keys(call: Call) -> bool:
    """Tell whether v is the first part of k, as in latent attention, so that one read has both."""
    k, v = call.k, call.v
    is_view = v.data_ptr() == k.data_ptr() and v.stride() == k.stride() and v.dtype == k.dtype
    return is_view and v.size(3) == leading_columns(k.size(3))


def _widths(call: Call) -> tuple[int, int]:
    """Return the columns that a tile of a KV group has for a key, and for a value."""
    dim, leading = call.q.size(3), leading_columns(call.q.size(3))
    rest = tile_width(dim - leading) if dim > leading else 0
    return tile_width(leading) + rest, tile_width(call.v.size(3))


def finds_edges(call: Call, tile: Tile) -> bool:
    """Tell whether a tile of a KV group skips the mask in steps that need none.

    Off Hopper, that branch would change how Triton spreads the scores over warps, and so the bits.
    """
    return tile.own >= WARPGROUP_ROWS and architecture(call.q.device) in (0, 90)


def overlap_options(call: Call) -> dict[str, bool]:
    """Return the options of a kernel that may start while the one before it runs, from sm90 on."""
    return dict.fromkeys(("OVERLAPS", "launch_pdl"), architecture(call.q.device) >= 90)


def _has_many_pages(call: Call) -> bool:
    return call.page_table is not None and call.page_table.size(1) > 1


@cache
def cores(device: torch.device) -> int:
    if device.type != "cuda":
        return _INTERPRETER_CORES
    return torch.cuda.get_device_properties(device).multi_processor_count


@cache
def architecture(device: torch.device) -> int:
    if device.type != "cuda":
        return 0
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor
