"""Plots histograms of activations with their static ranges."""

from collections.abc import Mapping
from typing import Any

import numpy as np


def plot_histograms(
    histograms: Mapping[str, tuple[np.ndarray, np.ndarray, tuple[float, float]]],
) -> Any:
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError("Plots need Matplotlib. Run: pip install matplotlib") from error
    if not histograms:
        raise ValueError("There is nothing to plot. Name at least one input.")

    columns = min(len(histograms), 3)
    rows = -(-len(histograms) // columns)
    figure, grid = pyplot.subplots(
        rows,
        columns,
        figsize=(3.4 * columns, 2.2 * rows + 0.4),
        squeeze=False,
        layout="constrained",
    )
    for axes, (name, (counts, edges, bounds)) in zip(grid.flat, histograms.items(), strict=False):
        axes.stairs(counts, edges, fill=True, color="#4c78a8", label="values seen")
        for bound, label in zip(bounds, ("static range", None), strict=True):
            axes.axvline(bound, color="#e45756", linestyle="--", linewidth=1.2, label=label)
        axes.set_yscale("log")  # What a range clips is in the tails.
        axes.set_ylim(bottom=0.5)  # A lone outlier shows, and a flat histogram looks flat.
        axes.set_title(name, fontsize=10, parse_math=False)
        axes.spines[["top", "right"]].set_visible(False)
    for axes in grid.flat[len(histograms) :]:
        axes.remove()
    for axes in grid[:, 0]:
        axes.set_ylabel("count")
    handles = grid[0, 0].get_legend_handles_labels()
    figure.legend(*handles, loc="outside lower center", ncols=2, frameon=False)
    if "inline" in pyplot.get_backend():
        # A notebook shows every open figure and also the cell's value, so this would show twice.
        pyplot.close(figure)
    return figure
