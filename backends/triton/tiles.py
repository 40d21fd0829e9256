"""Tile sizes, looked up in `configs/triton_tiles.toml`. Nothing is tuned at run time."""

import tomllib
from functools import cache
from typing import NamedTuple

from attn_dispatch import configs


class Tile(NamedTuple):
    own: int
    other: int
    warps: int
    stages: int


class Tiles(NamedTuple):
    forward: Tile
    dq: Tile
    dkdv: Tile


@cache
def tiles_for(sm: int, dim_qk: int, dim_v: int) -> Tiles:
    rows = tomllib.loads((configs.ROOT / "triton_tiles.toml").read_text("utf-8"))["tiles"]
    row = next(
        row
        for row in rows
        if sm in row.get("sm", [sm])
        and dim_qk <= row["head_dims"][0]
        and dim_v <= row["head_dims"][1]
    )
    return Tiles(*(Tile(*row[kernel]) for kernel in Tiles._fields))
