"""Passes that skip the zeros around a window's input, and between its dilated pixels."""

import dataclasses
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jaxint8._numerics.window import Window
from jaxint8._program.program import PLACE, Head, Program, Stage, new_buffer, one_step
from jaxint8._program.samples import PADDING, Samples

_MOST_PHASES = 1024  # Each is a stage. A 2-D stride of 32 has this many.


def _margins(pad: Stage, sizes: tuple[int, ...]) -> list[tuple[int, int]] | None:
    """Returns the padding before and after each axis, if the resampling does nothing else."""
    axes, margins, stride = [own for own in pad.samples if len(own) > 1], [], 1
    if [len(own) for own in axes] != [size for size in sizes if size > 1]:
        return None
    for size in reversed(sizes):
        own = axes.pop() if size > 1 else Samples.taking(np.zeros(1))
        inside = np.flatnonzero(own.offsets[:, 0] >= 0)
        if not len(inside):
            return None
        margins.append(margin := (int(inside[0]), size - 1 - int(inside[-1])))
        plain = np.pad(np.arange(size - sum(margin)) * stride, margin, constant_values=PADDING)
        if own != Samples.taking(plain):
            return None
        stride *= size - sum(margin)
    is_idle = all(own == Samples.taking(np.zeros(1)) for own in pad.samples if len(own) == 1)
    return margins[::-1] if is_idle and pad.input and stride == pad.input.pixels else None


def _with_padding(stage: Stage, pad: Stage | None) -> Stage:
    window = stage.window
    if not (pad and window and window.edge == "constant" and max(window.input_dilation) == 1):
        return stage
    may_change_fill = not stage.product and not np.any(window.padding)
    margins = _margins(pad, window.sizes) if pad.fill == stage.fill or may_change_fill else None
    if not margins:
        return stage
    window = window._replace(
        sizes=tuple(size - sum(own) for size, own in zip(window.sizes, margins, strict=True)),
        padding=tuple(
            (a + c, b + d) for (a, b), (c, d) in zip(window.padding, margins, strict=True)
        ),
    )
    changes = {"input": pad.input, "window": window, "margins": tuple(margins), "fill": pad.fill}
    return dataclasses.replace(stage, **changes)  # type: ignore[arg-type]


def fold_padding(program: Program) -> Program:
    """Folds padding in front of a convolution or a pool into its window."""
    pads = {stage.out: stage for stage in program.stages if stage.head is Head.RESAMPLE}
    return program.with_stages(_with_padding(s, pads.get(s.input)) for s in program.stages)


class _Phase(NamedTuple):
    """The outputs along one axis of a transposed convolution that use the same taps."""

    taps: list[int]
    dilation: int
    padding: tuple[int, int]


def _phases(window: Window, axis: int) -> Iterator[_Phase]:
    size, taps, _, dilation, spread, (before, _) = window.by_axis()[axis]
    outputs, step = -(-window.outputs[axis] // spread), dilation // math.gcd(spread, dilation)
    for phase in range(spread):
        live = [tap for tap in range(taps) if (phase + tap * dilation - before) % spread == 0]
        # A phase that meets no input has one tap, which lies in the padding.
        own_before = (before - phase - live[0] * dilation) // spread if live else outputs
        span = (max(len(live), 1) - 1) * step + 1
        yield _Phase(live or [0], step, (own_before, outputs - 1 + span - size - own_before))


def _interleaving(window: Window) -> Iterator[Samples]:
    """Yields the samples that interleave `[*outputs of a phase, *phases]` into the outputs."""
    spreads = window.input_dilation
    each = [-(-size // spread) for size, spread in zip(window.outputs, spreads, strict=True)]
    for axis, size in enumerate(window.outputs):
        place, phase = np.divmod(np.arange(size), spreads[axis])
        place_stride = math.prod(each[axis + 1 :]) * math.prod(spreads)
        yield Samples.taking(place * place_stride + phase * math.prod(spreads[axis + 1 :]))


def _by_phase(stage: Stage, numbers: Iterator[int]) -> Iterator[Stage]:
    window, out = stage.window, stage.out
    assert window and out
    count, ones, whole = math.prod(window.input_dilation), (1,) * len(window.taps), None
    for at, axes in enumerate(itertools.product(*(_phases(window, n) for n in range(len(ones))))):
        taps, dilation, padding = zip(*axes, strict=True)
        own = Window(window.sizes, tuple(map(len, taps)), ones, dilation, ones, padding)
        part = new_buffer(numbers, math.prod(own.outputs), out.width)
        whole = whole or new_buffer(numbers, part.pixels, count * out.width)
        kept = tuple(map(int, np.ravel_multi_index(np.ix_(*taps), window.taps).ravel()))
        yield dataclasses.replace(stage, out=part, window=own, taps=kept)
        yield one_step(PLACE, whole.channels(at * out.width, out.width), part)
    assert whole
    pixels = whole._replace(pixels=whole.pixels * count, width=out.width)
    yield Stage(Head.RESAMPLE, pixels, out, samples=tuple(_interleaving(window)))


def _divisible_window(stage: Stage) -> Window | None:
    """Returns the window if its taps can be split, which needs a multiple of eight channels."""
    window, product = stage.window, stage.product
    if not (stage.head is Head.CONV and window and product and stage.input):
        return None
    is_plain = window.edge == "constant" and stage.final.storage.dtype == "float32"
    return window if is_plain and stage.input.width // product.groups % 8 == 0 else None


def _has_phases(stage: Stage) -> bool:
    window = _divisible_window(stage)
    is_transposed = window and 1 < math.prod(window.input_dilation) <= _MOST_PHASES
    return bool(window and is_transposed and max(window.strides) == 1)


def split_phases(program: Program) -> Program:
    """Splits each transposed convolution into an ordinary one for each phase of its outputs."""
    numbers = program.unused_numbers()
    parts = (_by_phase(s, numbers) if _has_phases(s) else [s] for s in program.stages)
    return program.with_stages(itertools.chain(*parts))


def _without_idle_taps(stage: Stage) -> Stage:
    window = _divisible_window(stage)
    if not window or stage.taps or max(window.input_dilation) > 1:
        return stage
    live, padding = [], []
    for (size, taps, stride, gap, _, (before, after)), outputs in zip(
        window.by_axis(), window.outputs, strict=True
    ):
        places = np.arange(taps) * gap - before
        live.append(own := np.flatnonzero((places + (outputs - 1) * stride >= 0) & (places < size)))
        if not len(own):
            return stage
        padding.append((before - int(own[0]) * gap, after - (taps - 1 - int(own[-1])) * gap))
    kept = tuple(map(int, np.ravel_multi_index(np.ix_(*live), window.taps).ravel()))
    if 2 * len(kept) > math.prod(window.taps):  # Copying the weights would cost more.
        return stage
    window = window._replace(taps=tuple(map(len, live)), padding=tuple(padding))
    return dataclasses.replace(stage, window=window, taps=kept)


def drop_idle_taps(program: Program) -> Program:
    """Drops the taps that read only padding, as many do on a tiny image."""
    return program.with_stages(map(_without_idle_taps, program.stages))
