"""Rule: products, convolutions and the work between them become one call.

A program grows from a layer through whatever treats each item alone. Norms, gates and residuals
need no pattern of their own, so any spelling of them is fused.
"""

import contextlib
import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import jax

from jaxint8._fusion.program.counts import counts_of
from jaxint8._fusion.program.nodes import layer_of
from jaxint8._fusion.program.operands import OVER_SOME_ITEMS, Given, Operands
from jaxint8._fusion.program.region import Region
from jaxint8._fusion.program.resampling import Resamplings
from jaxint8._fusion.replacement import typed_as
from jaxint8._graph.casts import FLOATS
from jaxint8._graph.graph import Graph, Node, Value
from jaxint8._graph.views import NoMatch, require
from jaxint8._numerics.arrays import Array
from jaxint8._ops.operation import operation_p
from jaxint8._ops.program_call import run_program
from jaxint8._program.passes import prepared
from jaxint8._program.program import PLACE, Program, new_buffer, one_step

BatchShape = tuple[Any, ...]


def _batches(graph: Graph, seed: Node) -> Iterator[BatchShape]:
    """Yields the batch shapes to try. A dense layer's rows may be the pixels of fewer items."""
    layer = layer_of(seed)
    yield layer.batch
    if layer.window:
        return
    yield from (layer.batch[:count] for count in range(len(layer.batch) - 1, 0, -1))
    for node in graph.nodes[seed.position :]:
        with contextlib.suppress(NoMatch):
            if node.name == operation_p.name and (later := layer_of(node)).window:
                yield later.batch


def _grown(graph: Graph, seed: Node, batch: BatchShape, resamplings: Resamplings) -> Region:
    layer, items = layer_of(seed), math.prod(batch)
    by_rows = not layer.window and items == math.prod(layer.batch)
    region, scout, alone = (
        Region(graph, seed, Operands(items, by_rows, resamplings)) for _ in "123"
    )
    region.grow(scout.leading_up())
    # Something that no program can hold may lie between the seed and a step in front of it.
    return region if seed in region.members else alone.grow({seed})


def _layers(region: Region) -> list[Node]:
    return [node for node in region.members if node.name == operation_p.name]


def _merit(region: Region) -> tuple[int, bool]:
    """Ranks a region by its layers, then by whether it could fuse operands such as positions."""
    return len(_layers(region)), OVER_SOME_ITEMS not in region.refusals.values()


def _program(region: Region, results: list[Value]) -> Program:
    operands, storages = region.operands, []
    stages = [stage for member in region.members.values() for stage in member.stages]
    for value in results:
        made, dtype = operands.made[value], value.dtype.name if value.dtype in FLOATS else "float32"
        out = new_buffer(operands.numbers, *made.shape, dtype=dtype)
        stages.append(one_step(PLACE if dtype == "float32" else "copy", out, made))
        storages.append(out.storage)
    # Numbered from 0, so that the repeated layers of a model have equal programs.
    numbers = {node.position: number for number, node in enumerate(_layers(region))}
    for at, stage in enumerate(stages):
        if stage.product:
            product = stage.product._replace(number=numbers[stage.product.number])
            stages[at] = dataclasses.replace(stage, product=product)
    return prepared(Program(tuple(stages), tuple(storages)))


def _call(region: Region, results: list[Value], batch: BatchShape, backend: str) -> Node:
    program = _program(region, results)
    require(any(not storage.shared for storage in program.operands))
    given = {storage: region.operands.given[storage] for storage in program.operands}
    products = {number: layer_of(node).product for number, node in enumerate(_layers(region))}
    values = list(
        dict.fromkeys([*(own.value for own in given.values()), *jax.tree.leaves(products)])
    )

    def run(*operands: Array) -> list[Array]:
        arrays = dict(zip(values, operands, strict=True))
        inputs = {storage: expand(arrays[value]) for storage, (value, expand) in given.items()}
        outputs = run_program(program, inputs, jax.tree.map(arrays.get, products), batch, backend)
        return list(map(typed_as, results, outputs))

    changed = {
        own.value
        for storage, own in given.items()
        if not storage.shared or own != Given(own.value) or own.value.dtype not in FLOATS
    }
    node = Node("program", values, run, {"program": program}, counts_of(program))
    node.takes_slices = [own for own in values if own not in changed]
    return node


def fuse(graph: Graph, seed: Node, backend: str) -> None:
    resamplings = Resamplings()
    batches = {math.prod(batch): batch for batch in reversed(list(_batches(graph, seed)))}
    regions = [(_grown(graph, seed, own, resamplings), own) for own in reversed(batches.values())]
    region, batch = max(regions, key=lambda pair: _merit(pair[0]))
    for node, reason in region.refusals.items():
        node.refusal = node.refusal if node.leaves else reason
    require(sum(len(member.stages) for member in region.members.values()) > 1)
    results = region.results()
    region.replace(_call(region, results, batch, backend), results)
