"""Chooses which stages write the uint8 activations (codes) that each convolution reads."""

import dataclasses
from collections.abc import Iterator, Sequence

from jaxint8._program.program import Buffer, Head, Joins, Program, Stage, new_buffer

_GROUP = 8  # Codes are reordered within groups of this many channels.


def _takes_codes(stage: Stage) -> bool:
    own = stage.product
    has_range = bool(own and own.is_integer and (own.has_range or own.has_usual_range))
    return has_range and stage.head is not Head.PRODUCT


def _parts(x: Buffer, makers: Sequence[tuple[int, Stage]]) -> list[tuple[int, int, int, int]]:
    """Returns the epilogues that can write the codes of `x`, or [] unless they cover it.

    Each is `(stage, its first channel, first channel in x, count)`.
    """
    parts = []
    for at, stage in makers:
        made = stage.final
        first, end = max(x.first, made.first), min(x.first + x.width, made.first + made.width)
        part = first - made.first, first - x.first, end - first
        is_aligned = made == x or not any(number % _GROUP for number in part)
        if made.pixels == x.pixels and end > first and is_aligned:
            parts.append((at, *part))
    return parts if sum(part[-1] for part in parts) == x.width else []


def _unstored(stage: Stage, numbers: Iterator[int]) -> Stage:
    made, own = stage.final, new_buffer(numbers, *stage.final.shape)
    return stage.mapped(lambda b: own if b == made else b)


def _is_only_read_within(part: Buffer, x: Buffer, program: Program) -> bool:
    """Whether `part` is some of the channels of `x`, and only that read of `x` needs them."""

    def overlaps(b: Buffer) -> bool:
        is_apart = b.first >= part.first + part.width or part.first >= b.first + b.width
        return b.pixels != part.pixels or not is_apart

    lies_within = x.first <= part.first and part.first + part.width <= x.first + x.width
    reads = [b for _, b in program.readers()[x.storage] if overlaps(b)]
    return lies_within and part != x and reads == [x] and x.storage not in program.results


def choose_codes(program: Program) -> Program:
    """Has each convolution's uint8 input written by the epilogues that make it, or by a copy."""
    numbers, stages = program.unused_numbers(), list[Stage]()
    makers: dict[object, list[tuple[int, Stage]]] = {}
    for stage in program.stages:
        if stage.joins is Joins.NOTHING:
            makers = {}
        x, last = stage.input, stages[-1] if stages else None
        if (
            x
            and last
            and last.codes
            and stage.taps
            and (x, stage.product) == (last.input, last.product)
        ):
            stage = dataclasses.replace(stage, codes=last.codes)
        elif x and _takes_codes(stage):
            codes = new_buffer(numbers, *x.shape, dtype="uint8")
            parts = _parts(x, makers.get(x.storage, ()))
            for at, first, to, count in parts:
                writes = (*stages[at].writes, (first, codes.channels(to, count)))
                stages[at] = dataclasses.replace(stages[at], writes=writes)
            # The range check ends just after the last part, which can rerun if it fails, so that
            # part's floats are not stored.
            if parts and _is_only_read_within(stages[parts[-1][0]].final, x, program):
                at = parts[-1][0]
                stages[at] = _unstored(stages[at], numbers)
            if not parts:
                unstored = new_buffer(numbers, *x.shape)
                stages.append(
                    Stage(Head.COPY, x, unstored, writes=((0, codes),), joins=stage.joins)
                )
            stage = dataclasses.replace(stage, codes=codes, joins=Joins.SECTION)
        if not stage.runs_by_rows:
            makers.setdefault(stage.final.storage, []).append((len(stages), stage))
        stages.append(stage)
    return program.with_stages(stages)
