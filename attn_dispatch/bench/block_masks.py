"""Measure the time and memory that building the block mask of a long video takes.

python -m attn_dispatch.bench.block_masks [TILES TILES TILES]
"""

from functools import partial
from math import prod
from typing import Annotated

import torch
import typer

from attn_dispatch.bench.masks import SlidingTiles
from attn_dispatch.core.timing import peak_mib, synced_ms, wall_ms

_TILE_TOKENS, _WINDOW = 256, 3
_GPU_TILES, _CPU_TILES = (8, 8, 8), (4, 2, 2)
_REPEATS = 5


def main(
    tiles: Annotated[
        list[int] | None,
        typer.Argument(min=1, help="Along 1 to 3 axes. Default: 8 8 8, or 4 2 2 on a CPU."),
    ] = None,
) -> None:
    """Build a sliding-tile mask with tiles of 256 tokens, each of which sees 3 along each axis."""
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    counts = tuple(tiles or (_GPU_TILES if device.type == "cuda" else _CPU_TILES))
    if len(counts) > len(_GPU_TILES):
        raise typer.BadParameter(f"expected 1 to {len(_GPU_TILES)} numbers of tiles")
    window = tuple(min(_WINDOW, count) for count in counts)
    mask = SlidingTiles(kind="sliding_tiles", tiles=counts, tile_tokens=_TILE_TOKENS, window=window)
    tokens = prod(counts) * _TILE_TOKENS
    build = partial(mask.block_mask, tokens, 1, device)

    torch.zeros((), device=device)  # Starting CUDA is no part of a build.
    first = synced_ms(build, device)
    built = build()
    torch.testing.assert_close(built.density(), prod(window) / prod(counts), rtol=1e-6, atol=0)
    later = wall_ms({0: build}, device, _REPEATS)[0]
    held = sum(x.nbytes for x in (built.states, *built.captured)) / 2**20
    text = (
        f"{tokens} tokens on {device}: the first build takes {first:.0f} ms and later ones "
        f"{later:.2f} ms; the mask holds {held:.2f} MiB"
    )
    if (peak := peak_mib(build, device)) is not None:
        text += f", and a build peaks at {peak:.2f} MiB"
    print(text)


if __name__ == "__main__":
    typer.run(main)
