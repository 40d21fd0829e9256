"""The chart of `bench --plot`: a bar for the dispatcher, and a mark for each peer."""

from pathlib import Path

from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure

from attn_dispatch.bench.runner import DISPATCHER
from attn_dispatch.bench.summary import Rows, summaries

_PEERS = {
    "peer:sdpa": ("SDPA", "o", "tab:red"),
    "peer:flex": ("FlexAttention", "s", "tab:purple"),
    "peer:flex_flash": ("Flex FLASH", "P", "tab:pink"),
    "peer:fa2": ("FlashAttention-2", "v", "tab:brown"),
    "peer:fa4": ("FlashAttention-4", "^", "tab:orange"),
    "peer:cudnn": ("cuDNN", "D", "tab:green"),
    "peer:flashinfer": ("FlashInfer", "X", "tab:olive"),
    "peer:flashinfer_fa2": ("FlashInfer FA2", "<", "tab:cyan"),
    "peer:flashinfer_fa3": ("FlashInfer FA3", ">", "tab:gray"),
}
_LEGEND_COLUMNS = 7
_WIDEST = 2.0
"""The longest bar that is drawn. A longer one is cut off, and its label gives the value."""


def check_path(path: Path) -> None:
    kinds = FigureCanvasBase.get_supported_filetypes()
    if path.suffix.lower()[1:] not in kinds or not path.parent.is_dir() or path.is_dir():
        raise ValueError(f"--plot is {str(path)!r}; expected a .png, .svg or .pdf file in a folder")


def draw(rows: Rows, platform: str) -> Figure:
    """Draw the chart, leaving out the workloads that no peer ran."""
    speeds = [
        (name, {x.contender: x.vs_best_peer for x in of if x.vs_best_peer}) for name, of in rows
    ]
    speeds = [(name, of) for name, of in speeds if of]
    figure = Figure(figsize=(9, 1.9 + 0.3 * len(speeds)), layout="constrained")
    axes = figure.subplots()

    def points(contender: str) -> list[tuple[float, int]]:
        return [(of[contender], at) for at, (_, of) in enumerate(speeds) if contender in of]

    ours = points(DISPATCHER)
    widths = [min(speed, _WIDEST) for speed, _ in ours]
    axes.barh([at for _, at in ours], widths, 0.7, color="#9ecae9", label="attn-dispatch")
    for width, (speed, at) in zip(widths, ours, strict=True):
        axes.text(max(width, 1) + 0.03, at, f"{speed:.2f}x", va="center", fontweight="bold")
    for peer, (label, marker, color) in _PEERS.items():
        if theirs := points(peer):
            x, y = zip(*theirs, strict=True)
            axes.plot(x, y, marker, color=color, label=label, markersize=5)
    axes.axvline(1, color="black", linewidth=0.8, zorder=1.5)
    axes.set_yticks(range(len(speeds)), [name for name, _ in speeds], parse_math=False)
    axes.set(xlim=(0, max([1, *widths]) * 1.13), ylim=(len(speeds) - 0.4, -0.6))
    axes.set_xlabel("Speed over the best peer: forward plus backward, if the workload trains")
    axes.spines[["top", "right"]].set_visible(False)
    title = [platform, *map(str, summaries(rows)[:1])] if speeds else ["No peer could be timed"]
    figure.suptitle("\n".join(title), fontsize="medium", parse_math=False)
    figure.legend(
        loc="outside lower center", ncols=_LEGEND_COLUMNS, frameon=False, fontsize="small"
    )
    return figure
