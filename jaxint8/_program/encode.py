"""Writes a planned program as the numbers that xla_ffi/program/read.cc reads."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from jaxint8._program.ops import activation_number, native_ops
from jaxint8._program.program import DTYPES, Buffer, Head, Program, Stage, float_bits
from jaxint8._program.samples import merged

_AFFINE = ("add", "sub", "mul", "div")
_STORED_PRODUCT = -1


def _listed(entries: Sequence[Iterable[Any]]) -> list[Any]:
    return [len(entries), *(number for entry in entries for number in entry)]


def products_of(program: Program) -> dict[int, Stage]:
    """The first stage that uses each product, in the order of the call's operands."""
    found: dict[int, Stage] = {}
    for stage in program.stages:
        if stage.product:
            found.setdefault(stage.product.number, stage)
    return found


class _Encoder:
    def __init__(self, program: Program) -> None:
        self.buffers: dict[Buffer, int] = {}
        self._products = {number: at for at, number in enumerate(products_of(program))}
        stages = reversed(list(enumerate(program.stages)))
        self._first_reader = {stage.codes.storage: at for at, stage in stages if stage.codes}

    def _buffer(self, buffer: Buffer | None) -> int:
        return self.buffers.setdefault(buffer, len(self.buffers)) if buffer else -1

    def _head(self, stage: Stage) -> Iterator[int]:
        yield from (self._buffer(stage.input), self._buffer(stage.out), float_bits(stage.fill))
        if stage.matrix:
            yield from (_STORED_PRODUCT, self._buffer(stage.matrix))
        if product := stage.product:
            yield from (
                self._products[product.number],
                product.groups,
                len(stage.taps),
                *stage.taps,
            )
            yield self._buffer(stage.codes)
            yield self._first_reader[stage.codes.storage] if stage.codes else 0
        if stage.window:
            yield from stage.window.encoded(stage.margins)
        if stage.samples:
            for axis in (merged(stage.samples[:-1]), stage.samples[-1]):
                yield from (len(axis), axis.taps, axis.offsets.size, *axis.offsets.ravel().tolist())
                yield from axis.weights.astype(np.float32).view(np.int32).ravel().tolist()
        e = stage.epilogue
        yield from _listed([(_AFFINE.index(op), self._buffer(vector)) for op, vector in e.affine])
        yield from (self._buffer(e.residual), e.residual_last, activation_number(e.activation))
        yield from map(float_bits, (e.slope, e.low, e.high))

    def stage(self, stage: Stage) -> list[int]:
        head = list(self._head(stage)) if stage.head else []
        tail = [
            (
                native_ops()[op].code,
                *map(self._buffer, (out, *operands)),
                *(_listed(runs) if runs else ()),
            )
            for op, out, operands, runs in stage.tail
        ]
        writes = [(self._first_reader[b.storage], at, b.width, b.first) for at, b in stage.writes]
        return [stage.head, stage.joins, stage.pixels, *head, *_listed(tail), *_listed(writes)]


def encoded(program: Program) -> np.ndarray:
    encoder = _Encoder(program)
    stages = [encoder.stage(stage) for stage in program.stages]
    buffers = []
    for b in encoder.buffers:
        home, place = program.places[b.storage]
        kind = home, DTYPES.index(b.storage.dtype), b.storage.shared
        buffers.append((*kind, place, b.pixels, b.width, b.stride, b.first))
    products = [
        (own.depth, own.columns, x.width, stage.head is Head.DEPTHWISE, own.has_usual_range)
        for stage in products_of(program).values()
        if (own := stage.product) and (x := stage.input)
    ]
    numbers = [len(program.operands), *_listed(buffers), *_listed(products), *_listed(stages)]
    return np.array(numbers, np.int32)
