"""Prints a program, with a line for each head, each step and each write of codes."""

import math
from collections.abc import Iterator

import numpy as np

from jaxint8._program.channels import Run, channels_of
from jaxint8._program.program import Buffer, Head, Joins, Program, Stage, Storage

_DIVIDERS = {Joins.NOTHING: "section", Joins.SECTION: "segment"}


def _taken(runs: tuple[Run, ...]) -> str:
    return np.array2string(channels_of(runs), threshold=6, formatter={"int": str})


class _Printer:
    def __init__(self, program: Program) -> None:
        self._places = program.places
        self._names = {s: f"in{at}" for at, s in enumerate(program.operands)}
        self._names |= {s: f"out{at}" for at, s in enumerate(program.results)}
        self._scratch: dict[Storage, int] = {}

    def name(self, b: Buffer | None) -> str:
        assert b
        if b.storage.is_constant:
            return f"{b.constant:g}"
        name = self._names.get(b.storage)
        name = name or f"v{self._scratch.setdefault(b.storage, len(self._scratch))}"
        return name if b.is_whole else f"{name}[{b.first}:{b.first + b.width}]"

    def _made(self, b: Buffer) -> str:
        home = f" in {self._places[b.storage][0].name.lower()}" if self._places else ""
        return f"{self.name(b)}: {b.storage.dtype}[{b.pixels}, {b.width}]{home} ="

    def _head(self, stage: Stage) -> Iterator[str]:
        e, taps = stage.epilogue, "x".join(map(str, stage.window.taps)) if stage.window else ""
        source = self.name(stage.input) + (f" or {self.name(stage.codes)}" if stage.codes else "")
        source += f", {self.name(stage.matrix)}" if stage.matrix else ""
        yield f"{stage.head.name.lower()}{taps}({source})"
        yield from (f"{op} {self.name(vector)}" for op, vector in e.affine)
        residual = [f"add {self.name(e.residual)}"] if e.residual else []
        yield from [] if e.residual_last else residual
        yield from [e.activation] if e.activation else []
        yield from (f"{n} {x:g}" for n, x in (("max", e.low), ("min", e.high)) if math.isfinite(x))
        yield from residual if e.residual_last else []

    def lines(self, stage: Stage) -> Iterator[str]:
        if self._places and stage.joins in _DIVIDERS:
            yield _DIVIDERS[stage.joins]
        if stage.head is not Head.NONE and stage.out:
            yield f"  {self._made(stage.out)} {' | '.join(self._head(stage))}"
        indent = "    " if stage.head else "  "
        for op, out, operands, runs in stage.tail:
            arguments = [*map(self.name, operands), *([_taken(runs)] if runs else [])]
            yield f"{indent}{self._made(out)} {op}({', '.join(arguments)})"
        for first, codes in stage.writes:
            part = stage.final.channels(first, codes.width)
            yield f"{indent}{self._made(codes)} codes({self.name(part)})"


def as_text(program: Program) -> str:
    printer = _Printer(program)
    return "\n".join(line for stage in program.stages for line in printer.lines(stage))
