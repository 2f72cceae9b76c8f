"""Gives each storage the nearest home that holds all its uses, and a place there."""

import dataclasses
import itertools
from collections.abc import Sequence

from jaxint8._program.ops import Reach
from jaxint8._program.program import Buffer, Home, Joins, Program, Stage, Storage

_LINE_BYTES = 64
Span = tuple[int, int]  # The first and the last of some stages.


def _spans(stages: Sequence[Stage], joins: Joins) -> list[Span]:
    """For each stage, those that join it at least so closely."""
    starts = [at for at, stage in enumerate(stages) if stage.joins < joins]
    bounds = itertools.pairwise([*starts, len(stages)])
    return [(begin, end - 1) for begin, end in bounds for _ in range(begin, end)]


def _uses(program: Program) -> dict[Storage, list[tuple[int, Buffer]]]:
    found: dict[Storage, list[tuple[int, Buffer]]] = {}
    for at, stage in enumerate(program.stages):
        codes = [buffer for _, buffer in stage.writes] + ([stage.codes] if stage.codes else [])
        for buffer in (*stage.read(), *stage.written(), *codes):
            found.setdefault(buffer.storage, []).append((at, buffer))
    return found


def _only_codes(program: Program) -> set[Storage]:
    """The floats whose every reader gets codes instead. They are made again if one declines."""
    readers, stages, found = program.readers(), program.stages, set()
    for stage in stages:
        out, written = stage.final, {codes for _, codes in stage.writes}
        reads = readers.get(out.storage, ())
        own = [(stages[at], b) for at, b in reads]
        is_spared = all(b == out == s.input and s.codes in written for s, b in own)
        if written and out.is_whole and is_spared and len(dict(reads)) == len(reads):
            found.add(out.storage)
    return found


class _Arena:
    """Hands out the lowest gap that fits, so that stages keep to memory that is in cache."""

    def __init__(self) -> None:
        self._taken: list[tuple[int, int, int]] = []  # The place, its end, and when it is freed.

    def take(self, size: int, span: Span, place: int | None = None) -> int:
        """Requests come in the order in which their spans begin."""
        self._taken = sorted(own for own in self._taken if own[2] >= span[0])
        if place is None:
            place = 0
            for begin, end, _ in self._taken:
                if begin - place >= size:
                    break
                place = max(place, end)
        self._taken.append((place, place + size, span[1]))
        return place


def _tiles(stage: Stage, homes: dict[Storage, Home]) -> dict[Storage, int]:
    steps = [(step.out, *step.operands) for step in stage.tail]
    spans: dict[Storage, Span] = {}
    for at, buffers in enumerate([(stage.out,), *steps] if stage.out else steps):
        for own in (b.storage for b in buffers if homes[b.storage] is Home.TILE):
            spans[own] = spans.get(own, (at, at))[0], at
    arena = _Arena()
    return {storage: arena.take(1, span) for storage, span in spans.items()}


class _Planner:
    def __init__(self, program: Program) -> None:
        self._stages, self.uses = program.stages, _uses(program)
        self._together = {
            Home.BLOCK: _spans(program.stages, Joins.LOOP),
            Home.ITEM: _spans(program.stages, Joins.SEGMENT),
            Home.CALL: _spans(program.stages, Joins.SECTION),
        }
        self.places = {s: (Home.TILE, 0) for s in _only_codes(program)}
        self.places |= {s: (Home.OPERAND, at) for at, s in enumerate(program.operands)}
        self.places |= {s: (Home.RESULT, at) for at, s in enumerate(program.results)}
        self.places |= {s: (Home.CONSTANT, s.number) for s in self.uses if s.is_constant}
        self.homes = {
            s: self.places[s][0] if s in self.places else self._home(s) for s in self.uses
        }

    def _home(self, storage: Storage) -> Home:
        first, last = self.uses[storage][0][0], self.uses[storage][-1][0]
        stage = self._stages[first]
        is_total = any(s.out.storage == storage and s.reach is Reach.ITEM for s in stage.tail)
        if first == last and not is_total:
            return Home.TILE
        if stage.runs_by_rows and self._together[Home.ITEM][first][1] >= last > first:
            return Home.BLOCK
        return Home.ITEM if self._together[Home.CALL][first][1] >= last else Home.CALL

    def _span(self, storage: Storage) -> Span:
        """Blocks and items take turns, so a place is held through all that they take turns at."""
        spans, uses = self._together[self.homes[storage]], self.uses[storage]
        return spans[uses[0][0]][0], spans[uses[-1][0]][1]

    def _lines(self, storage: Storage) -> int:
        if self.homes[storage] is Home.BLOCK:
            return -(-4 * self.uses[storage][0][1].stride // _LINE_BYTES)
        is_codes = storage.dtype == "uint8"  # Tiles read a line past the end of those.
        return -(-storage.size * (1 if is_codes else 4) // _LINE_BYTES) + is_codes

    def _overwritten(self, storage: Storage) -> int | None:
        """The place of a residual that is read for the last time as this is written."""
        at = self.uses[storage][0][0]
        stage, home = self._stages[at], self.homes[storage]
        out, added = stage.final, stage.epilogue.residual
        if not (added and out.storage == storage and out.is_whole and added.is_whole):
            return None
        is_last = [own for own, _ in self.uses[added.storage] if own >= at] == [at]
        begin, end = self._together[home][at]
        is_alone = (
            begin == at
            and (end == at or not stage.runs_by_rows)
            and self.homes[added.storage] is home
        )
        return (
            self.places[added.storage][1]
            if is_last and is_alone and not added.storage.shared
            else None
        )

    def plan(self) -> None:
        for stage in self._stages:
            self.places |= {s: (Home.TILE, at) for s, at in _tiles(stage, self.homes).items()}
        arenas: dict[tuple[Home, bool], _Arena] = {}
        for storage in sorted((s for s in self.uses if s not in self.places), key=self._span):
            home = self.homes[storage]
            arena = arenas.setdefault((home, storage.shared), _Arena())
            place = arena.take(
                self._lines(storage), self._span(storage), self._overwritten(storage)
            )
            self.places[storage] = home, place


def plan_memory(program: Program) -> Program:
    planner = _Planner(program)
    planner.plan()
    return dataclasses.replace(program, places=planner.places)
