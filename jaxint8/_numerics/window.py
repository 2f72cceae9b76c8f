"""A window that slides over an image. xla_ffi/program/window.h does the same arithmetic."""

import math
import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

Sizes = tuple[int, ...]
MOST_AXES = 3
# As `jnp.pad` names them, in the order of `Edge`.
EDGES = ("constant", "wrap", "reflect")
# The parameters of `lax.reduce_window`, in the order of the fields of `Window`.
POOL_PARAMETERS = (
    "window_dimensions",
    "window_strides",
    "window_dilation",
    "base_dilation",
    "padding",
)
_LARGEST = 2**31 - 1  # The handlers take int32.
_MODES = ("SAME", "SAME_LOWER", "VALID", "CIRCULAR", "REFLECT", "CAUSAL")


class Window(NamedTuple):
    """A sliding window's geometry. Each field but `edge` has an entry for each spatial axis."""

    sizes: Sizes
    taps: Sizes
    strides: Sizes
    dilation: Sizes
    input_dilation: Sizes
    padding: tuple[tuple[int, int], ...]
    edge: str = "constant"

    def by_axis(self) -> list[Any]:
        return list(zip(*self[:-1], strict=True))

    @property
    def outputs(self) -> Sizes:
        return tuple(
            max((_dilated(size, spread) + sum(pads) - _dilated(taps, dilation)) // stride + 1, 0)
            for size, taps, stride, dilation, spread, pads in self.by_axis()
        )

    def encoded(self, margins: Sequence[tuple[int, int]] = ()) -> list[int]:
        """Returns the integers that describe the window to a handler.

        `margins` are the part of the padding that came from a separate `pad` operation.
        """
        each = zip(self.by_axis(), self.outputs, margins or [(0, 0)] * len(self.sizes), strict=True)
        axes = [(size, n, *steps, before, *own) for (size, *steps, (before, _)), n, own in each]
        idle = [(1, 1, 1, 1, 1, 1, 0, 0, 0)] * (MOST_AXES - len(axes))
        return [EDGES.index(self.edge), *(number for axis in idle + axes for number in axis)]

    def pixels_under(self, outputs: np.ndarray) -> np.ndarray:
        """Returns the row-major indices of the pixels read, `[outputs, taps]`, -1 in padding."""
        found = np.zeros((len(outputs), 1), np.int64)
        places = np.unravel_index(outputs, self.outputs)
        for at, (size, taps, stride, dilation, spread, pads) in zip(
            places, self.by_axis(), strict=True
        ):
            length = _dilated(size, spread)
            own = (at[:, None] * stride + np.arange(taps) * dilation - pads[0])[:, None]
            if self.edge == "wrap":
                own %= length
            elif self.edge == "reflect":
                own = length - 1 - abs(own % max(2 * length - 2, 1) - (length - 1))
            own = np.where((own >= 0) & (own < length) & (own % spread == 0), own // spread, -1)
            outer = found[:, :, None]
            found = np.where((outer < 0) | (own < 0), -1, outer * size + own).reshape(len(at), -1)
        return found


def _dilated(size: int, dilation: int) -> int:
    return max((size - 1) * dilation + 1, 0)


def per_axis(name: str, value: Any, axes: int) -> Sizes:
    """Returns a positive int for each axis. As in Flax, one int serves all, and None means 1."""
    values = np.asarray(1 if value is None else value)
    is_shaped = values.dtype.kind in "iu" and values.shape in ((), (axes,))
    if not (is_shaped and (values >= 1).all() and int(values.max()) <= _LARGEST):
        raise ValueError(
            f"{name} must be a positive int below 2^31, or {axes} of them, but is {value!r}."
        )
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
        f"padding must be one of {_MODES}, an int below 2^31, or one or a pair for each of {axes} "
        f"axes, but is {padding!r}."
    )


def window_of(
    sizes: Sizes, taps: Sizes, strides: Any, padding: Any, input_dilation: Any, dilation: Any
) -> Window:
    """Builds a `Window` from the options of Flax's `Conv`, and checks them."""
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
    window = Window(tuple(sizes), taps, strides, dilation, input_dilation, pads, edge)
    pixels = max(math.prod(sizes), math.prod(window.outputs))
    if max(map(abs, window.encoded())) > _LARGEST or pixels >= _LARGEST:
        raise ValueError(
            f"This convolution is too large: with a padding of {pads} it turns {tuple(sizes)} "
            f"pixels into {window.outputs}. The padding, and an image's pixels in all, must be "
            "below 2^31. Check its padding and dilations."
        )
    return window
