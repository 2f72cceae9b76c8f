"""Makes each part of a concatenation, and each result, in its final place."""

from collections.abc import Iterator

from jaxint8._program.passes.simplify import substituted
from jaxint8._program.program import PLACE, Buffer, Program, Stage, Storage, one_step


def _joined(a: Buffer, b: Buffer) -> Buffer | None:
    follows = (a.storage, a.pixels, a.first + a.width) == (b.storage, b.pixels, b.first)
    return a._replace(width=a.width + b.width) if follows else None


def _with_neighbours_joined(stages: tuple[Stage, ...]) -> Iterator[Stage]:
    """Merges neighbouring parts, so an array that was split and rejoined is one part."""
    last = stages[0]
    for stage in stages[1:]:
        a, b = last.step, stage.step
        if a and b and a.op == b.op == PLACE:
            out, source = _joined(a.out, b.out), _joined(a.operands[0], b.operands[0])
            if out and source and out.width == source.width:
                last = one_step(PLACE, out, source)
                continue
        yield last
        last = stage
    yield last


def place_views(program: Program) -> Program:
    """Turns `PLACE` steps into views, going backwards so that outer concatenations come first."""
    stages = list(_with_neighbours_joined(program.stages))
    pixels: dict[Storage, set[int]] = {}
    for stage in stages:
        for buffer in (*stage.read(), *stage.written()):
            pixels.setdefault(buffer.storage, set()).add(buffer.pixels)
    given, moved, kept = set(program.operands), dict[Storage, Buffer](), []
    for stage in reversed(stages):
        if (step := stage.step) and step.op == PLACE:
            (source,), view = step.operands, substituted(stage, moved).final
            is_free = not (
                source.storage in given or source.storage in moved or source.storage.shared
            )
            fits = source.is_whole and source.shape == view.shape
            if is_free and fits and (view.is_whole or len(pixels[source.storage]) == 1):
                moved[source.storage] = view
                continue
            stage = one_step("copy", step.out, source)
        kept.append(stage)
    return program.with_stages(substituted(stage, moved) for stage in reversed(kept))
