"""A bar chart of speed-ups over JAX FP32, sized for a README."""

from collections.abc import Mapping
from pathlib import Path

from matplotlib.figure import Figure

# Ours is the one strong colour, and the four also differ in lightness, for colour-blind readers.
_OURS = ("jaxint8", "#0b5cad")
_SERIES = {
    "auto": _OURS,
    "jaxint8": _OURS,
    "onnxruntime": ("ONNX Runtime INT8", "#eda33b"),
    "openvino": ("OpenVINO INT8", "#8c8299"),
    "pytorch": ("PyTorch INT8", "#c4c8cd"),
}
_INK = "#24292f"
_GROUP_HEIGHT = 0.8


def draw(seconds: Mapping[str, Mapping[str, float]], caption: str, path: Path) -> None:
    """Chart `seconds[case][contestant]`. Every case needs a time for "fp32"."""
    series = [name for name in _SERIES if any(name in times for times in seconds.values())]
    height = 1.3 + len(seconds) * (0.12 + 0.16 * len(series))
    figure = Figure(figsize=(9, height), facecolor="white", layout="constrained")
    axes = figure.subplots()
    for index, name in enumerate(series):
        label, colour = _SERIES[name]
        thickness = _GROUP_HEIGHT / len(series)
        offset = (index - (len(series) - 1) / 2) * thickness
        speed_ups = {
            row + offset: times["fp32"] / times[name]
            for row, times in enumerate(seconds.values())
            if name in times
        }
        bars = axes.barh(
            list(speed_ups), list(speed_ups.values()), 0.9 * thickness, color=colour, label=label
        )
        axes.bar_label(
            bars,
            fmt="%.1fx",
            padding=3,
            fontsize=9,
            color=_INK,
            weight="bold" if _SERIES[name] == _OURS else "normal",
            # Keeps the line at 1x from striking through the labels of short bars.
            bbox={"facecolor": "white", "edgecolor": "none", "pad": 0},
        )
    axes.axvline(1, color=_INK, linewidth=0.8, linestyle=":", zorder=0)
    axes.set_yticks(range(len(seconds)), [name.replace(", ", "\n", 1) for name in seconds])
    axes.set_ylim(len(seconds) - 0.5, -0.5)
    axes.margins(x=0.08)
    axes.set_xlabel(f"Speed-up over JAX FP32 (dotted line: 1x)\n{caption}", color=_INK)
    axes.tick_params(colors=_INK)
    axes.tick_params(axis="y", length=0)
    axes.spines[["top", "right"]].set_visible(False)
    if series:
        figure.legend(loc="outside upper center", ncols=len(series), frameon=False, fontsize=11)
    figure.savefig(path, dpi=150)
