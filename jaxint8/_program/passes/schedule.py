"""Orders the steps that no head took, and says which stages run together."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence

from jaxint8._program.ops import Reach
from jaxint8._program.program import Head, Joins, Program, Stage, Step, Storage

_MOST_POOLED_DEPTH = 256


def hoist(program: Program) -> Program:
    """Moves work that all items share to the front, then the widening of operands to float32."""

    def rank(stage: Stage) -> int:
        widens = stage.step and stage.read()[0].storage.dtype != "float32"
        return 0 if stage.final.storage.shared else 1 if widens else 2

    return program.with_stages(sorted(program.stages, key=rank))


def _by_pixels(steps: Sequence[Step]) -> Iterator[Stage]:
    """Groups steps into stages, each with all the ready steps that run over the same pixels."""
    while steps:
        key = steps[0].pixels, steps[0].out.storage.shared
        own, later, waiting, rows = list[Step](), list[Step](), set[Storage](), set[Storage]()
        for step in steps:
            is_ready = not any(
                b.storage in waiting or (b.storage in rows and b.pixels != key[0])
                for b in step.operands
            )
            joins = is_ready and (step.pixels, step.out.storage.shared) == key
            (own if joins else later).append(step)
            (rows if joins and step.reach is not Reach.ITEM else waiting).add(step.out.storage)
        yield Stage(tail=tuple(own))
        steps = later


def group_steps(program: Program) -> Program:
    stages: list[Stage] = []
    for has_head, group in itertools.groupby(program.stages, lambda stage: bool(stage.head)):
        run = list(group)
        stages += run if has_head else _by_pixels([step for own in run for step in own.tail])
    return program.with_stages(stages)


def _crossing_bytes(program: Program) -> list[int]:
    """Returns, at each stage boundary, the bytes of scratch per item that are still needed."""
    made: dict[Storage, int] = {}
    for at, stage in enumerate(program.stages):
        for buffer in stage.written():
            made.setdefault(buffer.storage, at)
    changes = [0] * (len(program.stages) + 1)
    for storage, reads in program.readers().items():
        if storage in made and not (storage.shared or storage in program.results):
            changes[made[storage] + 1] += 4 * storage.size
            changes[reads[-1][0] + 1] -= 4 * storage.size
    return list(itertools.accumulate(changes))


def _section_starts(program: Program) -> set[int]:
    """Returns where sections begin.

    One-pixel products get a section that takes all the items at once, if rereading their weights
    for each item would cost more than storing what crosses its boundaries.
    """

    def kind(at: int) -> str:
        stage = program.stages[at]
        is_small = stage.pixels == 1 and not (stage.input and stage.input.pixels > 1)
        return "shared" if stage.final.storage.shared else "small" if is_small else "image"

    crossing, starts = _crossing_bytes(program), {0}
    for own, group in itertools.groupby(range(len(program.stages)), kind):
        run = list(group)
        products = filter(None, (program.stages[at].product for at in run))
        weights = sum(product.depth * product.columns for product in products)
        matrices = filter(None, (program.stages[at].matrix for at in run))
        weights += sum(4 * matrix.storage.size for matrix in matrices)
        if own == "shared":
            starts.update(run, [run[-1] + 1])
        elif own == "small" and weights > crossing[run[0]] + crossing[run[-1] + 1]:
            starts |= {run[0], run[-1] + 1}
    return starts


def _follows(copy: Stage, head: Stage) -> bool:
    """Whether the copy can take each tile of the head's result while that is in cache."""
    is_copy = copy.head is Head.COPY and not head.runs_by_rows and head.joins is not Joins.LOOP
    return is_copy and [b for b in copy.read() if b.storage == head.final.storage] == [
        head.final
    ] == [copy.input]


def _pools(pool: Stage, head: Stage, program: Program) -> bool:
    """Whether the pool alone reads a convolution too shallow to hide storing its result."""
    made = head.final
    is_stem = head.head is Head.CONV and head.product and head.product.depth <= _MOST_POOLED_DEPTH
    return bool(
        is_stem
        and pool.head in (Head.MAX, Head.SUM)
        and pool.input == made
        and made.is_whole
        and made.storage not in program.results
        and len(program.readers()[made.storage]) == 1
    )


def divide(program: Program) -> Program:
    """Marks the sections, and within them the segments that a block of rows goes through whole."""
    starts, stages, rows = _section_starts(program), list[Stage](), set[Storage]()
    for at, stage in enumerate(program.stages):
        pair = (stage, *stages[-1:])
        goes_on = all(s.runs_by_rows and not s.totals and s.pixels == stage.pixels for s in pair)
        reshapes = any(b.storage in rows and b.pixels != stage.pixels for b in stage.read())
        joins = max(stage.joins, Joins.SEGMENT) if goes_on and not reshapes else Joins.SECTION
        follows = stages and (_follows(stage, stages[-1]) or _pools(stage, stages[-1], program))
        joins = Joins.LOOP if follows else joins
        joins = Joins.NOTHING if at in starts else joins
        rows = rows if joins >= Joins.SEGMENT else set()
        rows.update(buffer.storage for buffer in stage.written())
        stages.append(dataclasses.replace(stage, joins=joins))
    return program.with_stages(stages)
