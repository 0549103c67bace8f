"""Draws how much faster than stock each step is, on its usual batch."""

from __future__ import annotations

from .measures import Figures
from .scenario import BY_HAND, GRAPHFIX, PADDED, STOCK, TORCH, TORCH_CSR

_SERIES = {
    "graphfix": ((GRAPHFIX,), "o", "#1f6fc4"),
    "best form batched by hand": ((BY_HAND, PADDED), "x", "#b35900"),
    "PyTorch": ((TORCH, TORCH_CSR), "+", "#5c6770"),
}


def in_a_file(times: dict[str, Figures], path: str) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    usual = [next(iter(figures.values())) for figures in times.values()]
    figure = Figure((7, 1 + len(usual) / 4), layout="constrained")
    axes = figure.add_subplot(xscale="log", xlabel="times as fast as stock TensorFlow, on a CPU")
    for label, (subjects, marker, colour) in _SERIES.items():
        best = [min(filter(None, map(cells.get, subjects)), default=None) for cells in usual]
        rows = [row for row, time in enumerate(best) if time]
        gains = [usual[row][STOCK] / best[row] for row in rows]
        axes.scatter(gains, rows, marker=marker, color=colour, label=label)
    axes.set_yticks(range(len(usual)), list(times))
    axes.xaxis.set_major_formatter("{x:g}")
    axes.invert_yaxis()
    axes.axvline(1, color="#5c6770", linewidth=0.8)
    axes.grid(alpha=0.3)
    axes.legend()
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "graphfix"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})
