"""A window that slides over an image. xla_ffi/operators/window.h does the same arithmetic."""

import math
import numbers
from typing import Any, NamedTuple

import jax
import numpy as np

Sizes = tuple[int, ...]
MOST_AXES = 3
# As `jnp.pad` names them, in the order of `Edge`.
EDGES = ("constant", "wrap", "reflect")
# Those of `lax.reduce_window`, in the order of the fields of `Window`.
POOL_PARAMETERS = (
    "window_dimensions",
    "window_strides",
    "window_dilation",
    "base_dilation",
    "padding",
)
_MODES = ("SAME", "SAME_LOWER", "VALID", "CIRCULAR", "REFLECT", "CAUSAL")


class Window(NamedTuple):
    """Each field but the last has an entry for each spatial axis."""

    sizes: Sizes
    taps: Sizes
    strides: Sizes
    dilation: Sizes
    input_dilation: Sizes
    padding: tuple[tuple[int, int], ...]
    edge: str = "constant"

    def _axes(self) -> list[Any]:
        return list(zip(*self[:-1], strict=True))

    @property
    def outputs(self) -> Sizes:
        return tuple(
            max((_dilated(size, spread) + sum(pads) - _dilated(taps, dilation)) // stride + 1, 0)
            for size, taps, stride, dilation, spread, pads in self._axes()
        )

    def encoded(self) -> list[int]:
        axes = [
            (size, outputs, *steps, before)
            for (size, *steps, (before, _)), outputs in zip(self._axes(), self.outputs, strict=True)
        ]
        idle = [(1, 1, 1, 1, 1, 1, 0)] * (MOST_AXES - len(axes))
        return [EDGES.index(self.edge), *(number for axis in idle + axes for number in axis)]

    def pixels_under(self, outputs: np.ndarray) -> np.ndarray:
        """`[outputs, taps]` indices of pixels, negative in the padding. Both are row-major."""
        found = np.zeros((len(outputs), 1), np.int64)
        places = np.unravel_index(outputs, self.outputs)
        for at, (size, taps, stride, dilation, spread, pads) in zip(
            places, self._axes(), strict=True
        ):
            line = np.full(_dilated(size, spread), -1)
            line[::spread] = np.arange(size)
            fill: Any = {"constant_values": -1} if self.edge == "constant" else {}
            line = np.pad(line, np.maximum(pads, 0), self.edge, **fill)[max(-pads[0], 0) :]  # type: ignore[call-overload]
            own = line[at[:, None] * stride + np.arange(taps) * dilation][:, None]
            outer = found[:, :, None]
            found = np.where((outer < 0) | (own < 0), -1, outer * size + own).reshape(len(at), -1)
        return found


def _dilated(size: int, dilation: int) -> int:
    return max((size - 1) * dilation + 1, 0)


def pointwise(pixels: int) -> Window:
    return Window((pixels,), (1,), (1,), (1,), (1,), ((0, 0),))


def per_axis(name: str, value: Any, axes: int) -> Sizes:
    """An int or None stands for every axis, as in Flax."""
    values = np.asarray(1 if value is None else value)
    if values.dtype.kind not in "iu" or values.shape not in ((), (axes,)) or (values < 1).any():
        raise ValueError(f"{name} must be a positive int, or {axes} of them, but is {value!r}.")
    return tuple(map(int, np.broadcast_to(values, axes)))


def _explicit(padding: Any, axes: int) -> tuple[tuple[int, int], ...]:
    each = [padding] * axes if isinstance(padding, numbers.Integral) else padding
    try:
        pairs: Any = [(pad, pad) if isinstance(pad, numbers.Integral) else pad for pad in each]
        if np.shape(pairs) == (axes, 2) and np.asarray(pairs).dtype.kind in "iu":
            return tuple((int(before), int(after)) for before, after in pairs)
    except (TypeError, ValueError):
        pass
    raise ValueError(
        f"padding must be one of {_MODES}, an int, or an int or a pair for each of {axes} axes, "
        f"but is {padding!r}."
    )


def window_of(
    sizes: Sizes, taps: Sizes, strides: Any, padding: Any, input_dilation: Any, dilation: Any
) -> Window:
    """From the options of Flax's `Conv`."""
    if any(map(jax.export.is_symbolic_dim, sizes)):
        raise ValueError(
            f"An INT8 convolution needs fixed spatial sizes, but got {sizes}. Export it once for "
            "each size. The batch may stay symbolic."
        )
    strides = per_axis("strides", strides, len(taps))
    dilation = per_axis("kernel_dilation", dilation, len(taps))
    input_dilation = per_axis("input_dilation", input_dilation, len(taps))
    spans = list(map(_dilated, taps, dilation))
    mode = padding.upper() if isinstance(padding, str) else None
    if mode in _MODES and math.prod(input_dilation) > 1:
        raise ValueError(f"With input_dilation, padding must be numbers, but is {padding!r}.")
    if mode == "CAUSAL":
        if len(taps) > 1:
            raise ValueError(f"Causal padding is for one axis, but the kernel has {len(taps)}.")
        padding = [(spans[0] - 1, 0)]
    elif mode in ("CIRCULAR", "REFLECT"):
        padding = [((span - 1) // 2, span // 2) for span in spans]
    elif mode in _MODES:
        padding = jax.lax.padtype_to_pads(sizes, spans, strides, mode)
    edge = {"CIRCULAR": "wrap", "REFLECT": "reflect"}.get(mode or "", "constant")
    pads = _explicit(padding, len(taps))
    return Window(tuple(sizes), taps, strides, dilation, input_dilation, pads, edge)
