"""Joins stages into depth-first blocks, which take an image through them a band at a time."""

import dataclasses
from collections import Counter

from jaxint8._program.program import Head, Joins, Program, Stage

# Weights are read again for each band. A window with more inputs also has kernels that need the
# whole image to pay.
_MOST_WINDOW_DEPTH = 64


def _is_pointwise(stage: Stage) -> bool:
    return stage.head is Head.CONV and bool(stage.window and max(stage.window.taps) == 1)


def _is_light(stage: Stage) -> bool:
    is_shallow = stage.product and stage.product.depth <= _MOST_WINDOW_DEPTH
    return _is_pointwise(stage) or (stage.head is Head.CONV and bool(is_shallow))


def _links(program: Program) -> set[int]:
    """Returns the stages that alone read the previous stage's result, and could do so in bands."""
    stages, readers, found = program.stages, program.readers(), set()
    code_readers = Counter(stage.codes for stage in stages)
    for at in range(1, len(stages)):
        maker, stage, made = stages[at - 1], stages[at], stages[at - 1].final
        is_followed = at + 1 < len(stages) and stages[at + 1].joins is Joins.LOOP
        if maker.joins is Joins.LOOP or stage.joins is not Joins.SECTION or is_followed:
            continue
        reads = readers.get(made.storage, [])
        is_private = made.is_whole and made.storage not in program.results and made.pixels > 1
        if stage.codes:
            feeds = maker.writes == ((0, stage.codes),) and code_readers[stage.codes] == 1
        else:
            feeds = not maker.writes and made == stage.input
        if is_private and feeds and reads == ([(at, made)] if made == stage.input else []):
            found.add(at)
    return found


def join_chains(program: Program) -> Program:
    """Joins stages that do little work for the size of the array between them.

    Those are a depthwise layer with the layer that feeds it and the one that narrows it, and a copy
    with its pointwise reader.
    """
    stages, links, joined = program.stages, _links(program), set[int]()
    for at, stage in enumerate(stages):
        if stage.head is not Head.DEPTHWISE:
            continue
        maker = stages[at - 1]
        if at in links and at - 1 not in joined and (maker.head is Head.COPY or _is_light(maker)):
            joined.add(at)
            if at - 1 in links and stages[at - 2].head is Head.COPY and _is_pointwise(maker):
                joined.add(at - 1)
        after = stages[at + 1] if at + 1 in links else None
        if after and _is_pointwise(after) and after.final.width <= stage.final.width:
            joined.add(at + 1)
    joined |= {at for at in links if stages[at - 1].head is Head.COPY and _is_pointwise(stages[at])}
    return program.with_stages(
        dataclasses.replace(stage, joins=Joins.SEGMENT) if at in joined else stage
        for at, stage in enumerate(stages)
    )
