"""The types of a program. xla_ffi/program/program.h describes how one runs.

An array holds `pixels` rows of `width` channels for each item. An item is an image or a sequence,
and a dense layer's row is an image of one pixel. As it is first read, a program has a stage for
each head and each step, and writes each value once. The passes then join and place them.
"""

import dataclasses
import enum
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxint8._numerics.window import Window
from jaxint8._program.channels import Run, runs_of
from jaxint8._program.ops import OPS, Reach
from jaxint8._program.samples import Samples

# These four are numbered as in xla_ffi/program/program.h.
DTYPES = ("float32", "bfloat16", "float16", "uint8", "int32")
Home = enum.IntEnum("Home", "OPERAND RESULT CONSTANT CALL ITEM BLOCK TILE", start=0)
Head = enum.IntEnum("Head", "NONE PRODUCT CONV DEPTHWISE MAX SUM RESAMPLE COPY", start=0)
Joins = enum.IntEnum("Joins", "NOTHING SECTION SEGMENT LOOP", start=0)

# A copy into part of a concatenation, or into a result, which a pass tries to make needless.
PLACE = "place"


def float_bits(number: Any) -> int:
    """Returns a float32's bits as an int32, which is what a call's attributes hold."""
    with np.errstate(over="ignore"):
        return int(np.float32(number).view(np.int32))


class Storage(NamedTuple):
    """An array of `size` values for each item, or for all of them if it is `shared`."""

    number: int  # Or the bits of a constant.
    size: int
    dtype: str = "float32"
    shared: bool = False
    is_constant: bool = False


class Buffer(NamedTuple):
    """Channels `first` to `first + width` of a storage that is read as `pixels` rows."""

    storage: Storage
    pixels: int
    width: int
    first: int = 0

    @property
    def stride(self) -> int:
        return self.storage.size // self.pixels

    @property
    def is_whole(self) -> bool:
        return self.width == self.stride

    @property
    def shape(self) -> tuple[int, int]:
        return self.pixels, self.width

    @property
    def constant(self) -> float | None:
        bits = np.int32(self.storage.number)
        return float(bits.view(np.float32)) if self.storage.is_constant else None

    def channels(self, first: int, width: int) -> "Buffer":
        return Buffer(self.storage, self.pixels, width, self.first + first)

    def moved_to(self, view: "Buffer") -> "Buffer":
        """Returns the same channels, after their whole storage has been moved into `view`."""
        if view.is_whole:
            return self._replace(storage=view.storage)
        return view.channels(self.first, self.width)


def constant(number: Any) -> Buffer:
    return Buffer(Storage(float_bits(number), 1, shared=True, is_constant=True), 1, 1)


def new_buffer(numbers: Iterator[int], pixels: int, width: int, **options: Any) -> Buffer:
    return Buffer(Storage(next(numbers), pixels * width, **options), pixels, width)


class Step(NamedTuple):
    """One operation, named in `OPS` or `PLACE`. An operand of one pixel or channel broadcasts."""

    op: str
    out: Buffer
    operands: tuple[Buffer, ...]
    runs: tuple[Run, ...] = ()  # The channels that "take_channels" takes.

    @property
    def reach(self) -> Reach:
        return Reach.ELEMENT if self.op == PLACE else OPS[self.op].reach

    @property
    def pixels(self) -> int:
        return self.operands[0].pixels if self.reach is Reach.ITEM else self.out.pixels


class Multiplier(NamedTuple):
    """What the passes know of a product's weights. `number` says which product it is."""

    number: int
    depth: int
    columns: int
    groups: int = 1
    has_range: bool = False  # Whether its input has a static range.
    has_usual_range: bool = False
    is_integer: bool = True


@dataclasses.dataclass(frozen=True)
class Epilogue:
    """The steps built into a head: `clip(activation(affine(x) + residual), low, high)`.

    With `residual_last`, the residual is added after the clip.
    """

    affine: tuple[tuple[str, Buffer], ...] = ()
    residual: Buffer | None = None
    activation: str | None = None
    slope: float = 0.0
    low: float = -math.inf
    high: float = math.inf
    residual_last: bool = False


@dataclasses.dataclass(frozen=True)
class Stage:
    """A head from `input` to `out` with its epilogue, then a tail of steps. Either may be absent.

    Attributes:
        margins: The part of the window's padding that came from a separate `pad` operation.
        fill: The value of the padding.
        samples: What a resampling takes along each axis of the image.
        matrix: In place of `product`, float weights as `StoredWeights` in xla_ffi/gemm/stored.h.
        taps: The kernel's taps that the window uses, if not all.
        codes: The input in uint8, which a convolution reads if the image suits its range.
        writes: The first channel and the place of each part of the result that becomes codes.
    """

    head: Head = Head.NONE
    input: Buffer | None = None
    out: Buffer | None = None
    window: Window | None = None
    margins: tuple[tuple[int, int], ...] = ()
    fill: float = 0.0
    samples: tuple[Samples, ...] = ()
    product: Multiplier | None = None
    matrix: Buffer | None = None
    taps: tuple[int, ...] = ()
    epilogue: Epilogue = Epilogue()
    tail: tuple[Step, ...] = ()
    codes: Buffer | None = None
    writes: tuple[tuple[int, Buffer], ...] = ()
    joins: Joins = Joins.NOTHING

    @property
    def pixels(self) -> int:
        return self.out.pixels if self.out else self.tail[0].pixels

    @property
    def final(self) -> Buffer:
        """The buffer that the last step writes, or the head's if there are no steps."""
        return self.tail[-1].out if self.tail or not self.out else self.out

    @property
    def step(self) -> Step | None:
        """The stage's only step, or None if it has a head or several steps."""
        return self.tail[0] if not self.head and len(self.tail) == 1 else None

    @property
    def runs_by_rows(self) -> bool:
        return self.head in (Head.NONE, Head.PRODUCT)

    @property
    def totals(self) -> bool:
        return any(step.reach is Reach.ITEM for step in self.tail)

    def read(self) -> list[Buffer]:
        vectors = (vector for _, vector in self.epilogue.affine)
        operands = (operand for step in self.tail for operand in step.operands)
        return [
            b for b in (self.input, self.matrix, *vectors, self.epilogue.residual, *operands) if b
        ]

    def written(self) -> list[Buffer]:
        return [b for b in (self.out, *(step.out for step in self.tail)) if b]

    def mapped(self, change: Callable[[Buffer], Buffer]) -> "Stage":
        """Returns the stage with `change` applied to each buffer of floats but `matrix`."""
        affine = tuple((op, change(vector)) for op, vector in self.epilogue.affine)
        residual = self.epilogue.residual and change(self.epilogue.residual)
        return dataclasses.replace(
            self,
            input=self.input and change(self.input),
            out=self.out and change(self.out),
            epilogue=dataclasses.replace(self.epilogue, affine=affine, residual=residual),
            tail=tuple(
                Step(s.op, change(s.out), tuple(map(change, s.operands)), s.runs) for s in self.tail
            ),
        )


def one_step(op: str, out: Buffer, *operands: Buffer) -> Stage:
    return Stage(tail=(Step(op, out, operands),))


def taking(out: Buffer, x: Buffer, channels: np.ndarray) -> Stage:
    """Returns a stage that gathers `channels` of `x`, or copies them if they are consecutive."""
    if (np.diff(channels) == 1).all():
        return one_step("copy", out, x.channels(int(channels[0]), len(channels)))
    return Stage(tail=(Step("take_channels", out, (x,), runs_of(channels)),))


@dataclasses.dataclass(frozen=True)
class Program:
    """What one call computes for each item.

    Attributes:
        places: The home of each storage and its place there, once memory has been planned.
    """

    stages: tuple[Stage, ...]
    results: tuple[Storage, ...]
    places: Mapping[Storage, tuple[Home, int]] = dataclasses.field(default_factory=dict)

    @property
    def operands(self) -> list[Storage]:
        """The storages that it only reads. Those with a row for each item come first."""
        written = {b.storage for stage in self.stages for b in stage.written()}
        read = dict.fromkeys(b.storage for stage in self.stages for b in stage.read())
        given = (s for s in read if s not in written and not s.is_constant)
        return sorted(given, key=lambda storage: storage.shared)

    def with_stages(self, stages: Iterable[Stage]) -> "Program":
        return dataclasses.replace(self, stages=tuple(stages))

    def readers(self) -> dict[Storage, list[tuple[int, Buffer]]]:
        """Maps each storage to its reads, as `(number of the stage, buffer)`."""
        found: dict[Storage, list[tuple[int, Buffer]]] = {}
        for at, stage in enumerate(self.stages):
            for buffer in stage.read():
                found.setdefault(buffer.storage, []).append((at, buffer))
        return found

    def unused_numbers(self) -> Iterator[int]:
        storages = (b.storage for stage in self.stages for b in (*stage.read(), *stage.written()))
        return iter(range(1 + max(s.number for s in storages if not s.is_constant), 2**31))

    def __str__(self) -> str:
        from jaxint8._program.text import as_text

        return as_text(self)
