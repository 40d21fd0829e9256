"""Run attention with each recipe's mask, check it against SDPA, and draw the masks.

python examples/masks.py [PICTURE]
"""

from pathlib import Path
from typing import Annotated

import torch
import typer
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from torch.nn.functional import scaled_dot_product_attention

from attn_dispatch import BlockMask, attention, recipes


def block_masks() -> dict[str, BlockMask]:
    """Return a small mask of each kind, by its title."""
    answer_ids = torch.repeat_interleave(torch.tensor([20, 14, 18, 12]))
    parents = torch.tensor([-1, -1, 0, 0, 0, 1, 1, 2, 2, 3, 5, 7, 7, 10])
    masks = {
        "prefix_lm\na prefix of 20": (recipes.prefix_lm(20), 64, 64),
        "shared_prefix\na prefix of 20, and 3 answers": (recipes.shared_prefix(answer_ids), 64, 64),
        "tree_drafts\n14 drafts after 4 cached keys": (recipes.tree_drafts(parents, 4), 14, 18),
        "neighbourhood\n32 tokens, window 5, dilation 2": (recipes.neighbourhood(32, 5, 2), 32, 32),
        "neighbourhood\n8 x 8 tokens, window 3 x 3": (recipes.neighbourhood((8, 8), 3), 64, 64),
        "sliding_tiles\n5 x 5 tiles, window 3 x 3, and text": (
            recipes.sliding_tiles((10, 10), tile=2, window=3, text_tokens=8),
            108,
            108,
        ),
    }
    return {title: BlockMask.from_mask_mod(*arguments) for title, arguments in masks.items()}


def check(mask: BlockMask) -> None:
    q = torch.randn(1, 2, mask.seqlen_q, 32)
    k, v = torch.randn(2, 1, 2, mask.seqlen_kv, 32)
    out = attention(q, k, v, qkv_format="bhsd", block_mask=mask)
    torch.testing.assert_close(out, scaled_dot_product_attention(q, k, v, mask.to_dense()))


def draw(masks: dict[str, BlockMask]) -> Figure:
    figure = Figure(figsize=(9, 6.6), layout="constrained")
    colours = ListedColormap(["#f0f0f0", "#2171b5"])
    for axes, (title, mask) in zip(figure.subplots(2, 3).flat, masks.items(), strict=True):
        axes.imshow(mask.to_dense()[0, 0], cmap=colours, interpolation="nearest", aspect="auto")
        axes.set_title(title, fontsize="medium")
        axes.set(xticks=[0, mask.seqlen_kv - 1], yticks=[0, mask.seqlen_q - 1])
    figure.supxlabel("Key (blue is visible)", fontsize="medium")
    figure.supylabel("Query", fontsize="medium")
    return figure


def main(picture: Annotated[Path, typer.Argument(dir_okay=False)] = Path("recipes.png")) -> None:
    masks = block_masks()
    for mask in masks.values():
        check(mask)
    draw(masks).savefig(picture, dpi=100)
    print(f"All {len(masks)} masks give SDPA's answer. Their picture is {picture}.")


if __name__ == "__main__":
    typer.run(main)
