"""Rewrites a scan over layers so that it copies neither weights nor caches.

A scan copies each slice of its inputs, and each of its outputs into a new stack. Here its inputs
become constants that are indexed by a counter, which lets a call read them in place, and a cache
that goes in and comes out updated becomes part of the carry.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxint8._fusion.precision import permitted_graph
from jaxint8._fusion.updates import InPlace, in_place
from jaxint8._graph.axes import is_array
from jaxint8._graph.bodies import all_equations, carry_of_scan, opened
from jaxint8._graph.graph import Graph, Node, Value
from jaxint8._graph.located import holder
from jaxint8._graph.parts import Parts
from jaxint8._numerics.arrays import Array
from jaxint8._ops.operation import operation_p

_WORTH_IT = (operation_p.name, "dot_general")
_MOST_UNROLLED = 16  # Layers in one body. Each adds to the time to compile.


def _counts_up(first: Value, inside: Value, following: Value) -> bool:
    plus = following.source.made_by("add")
    adds_one = plus and plus.inputs[0].source is inside and plus.inputs[1].scalar == 1
    return bool(adds_one) and first.scalar == 0 and first.shape == () and first.dtype == np.int32


def _is_range(stack: Value) -> bool:
    if len(stack.shape) != 1 or stack.dtype != np.int32:
        return False
    if stack.is_static and stack.constant is not None:
        return np.array_equal(stack.constant, np.arange(stack.size))
    return bool(stack.made_by("iota"))


def _stored_axis(stack: Value) -> int:
    """Returns the stack's layer axis as stored, before Flax moved it to the front for a scan."""
    moved = stack.made_by("transpose")
    first, *others = moved.params["permutation"] if moved else (0,)
    return first if others == sorted(others) else 0


def _carry_of(node: Node) -> slice:
    return carry_of_scan(node.inputs, node.outputs, opened(node.params["jaxpr"]))


def _run_unrolled(node: Node, arrays: Sequence[Array]) -> list[Array]:
    at, body = _carry_of(node), permitted_graph(node.params["jaxpr"], node.permits)
    carry, order, ys = arrays[at], -1 if node.params["reverse"] else 1, []
    for index in range(node.params["length"])[::order]:
        xs = (jax.lax.index_in_dim(x, index, keepdims=False) for x in arrays[at.stop :])
        results = body.run(*arrays[: at.start], *carry, *xs)
        carry = results[: len(carry)]
        ys.append(results[len(carry) :])
    return [*carry, *map(jnp.stack, zip(*ys[::order], strict=True))]


def _without_inner_scans(body: Graph, first_slice: int, most: int = _MOST_UNROLLED) -> Graph:
    """Unrolls short scans over a block's layers, for which XLA would copy the block's slices."""
    slices = body.inputs[first_slice:]
    inner = [
        node
        for node in filter(is_over_layers, body.nodes)
        if node.params["length"] <= most
        and any(
            holder(x) in slices and len(x.shape) > 2 for x in node.inputs[_carry_of(node).stop :]
        )
    ]
    if not inner:
        return body

    def step(node: Node, arrays: Sequence[Array]) -> Sequence[Array]:
        return _run_unrolled(node, arrays) if node in inner else node.run(*arrays)

    unrolled = permitted_graph(body.traced(functools.partial(body.run, step=step)), body.permits)
    longest = max(node.params["length"] for node in inner)
    return _without_inner_scans(unrolled, first_slice, most // longest)


class _Scan:
    """A scan over layers being rewritten. Inputs and outputs are named by their positions.

    Attributes:
        counters: The inputs that hold the step's number.
        unchanged: For each output that is an input unchanged, that input.
        caches: For each output that is an update of an input, that input.
    """

    def __init__(self, node: Node) -> None:
        self.node, at = node, _carry_of(node)
        body = permitted_graph(node.params["jaxpr"], node.permits)
        self.body = _without_inner_scans(body, at.stop)
        self.carry, self.xs = range(at.start, at.stop), range(at.stop, len(node.inputs))
        self.ys = range(len(self.carry), len(node.outputs))
        self.counters = {x for x in self.xs if _is_range(node.inputs[x])}
        for x, following in zip(self.carry, self.body.results, strict=False):
            if _counts_up(node.inputs[x], self.body.inputs[x], following):
                self.counters |= set() if node.params["reverse"] else {x}
        self.unchanged, self.caches = dict[int, int](), dict[int, int]()
        parts = Parts(self.body, {})
        stacks = {self.body.inputs[x]: x for x in self.xs if x not in self.counters}
        for y in (y for y in self.ys if node.wanted[y]):
            part = parts[self.body.results[y]]
            if part.stack not in stacks:
                continue
            x = stacks[part.stack]
            if node.outputs[y].shape != node.inputs[x].shape:
                continue
            if not part.updates:
                self.unchanged[y] = x
            elif x not in self.caches.values():
                self.caches[y] = x

    @property
    def _axes(self) -> dict[int, int]:
        return {x: _stored_axis(self.node.inputs[x]) for x in self.caches.values()}

    def _as_stored(self, *arrays: Array) -> list[Array]:
        axes = self._axes
        return [jnp.moveaxis(a, 0, axes[x]) if x in axes else a for x, a in enumerate(arrays)]

    def _step(self, index: Array, *operands: Array) -> list[Array]:
        """Runs the body on one slice of the whole stacks, and returns each cache as a whole."""
        inputs, axes = list(operands), self._axes
        for x in self.xs:
            inputs[x] = jax.lax.dynamic_index_in_dim(
                operands[x], index, axes.get(x, 0), False, allow_negative_indices=False
            )
        results = self.body.run(*(index if x in self.counters else a for x, a in enumerate(inputs)))
        for y, x in self.caches.items():
            results[y] = jax.lax.dynamic_update_index_in_dim(
                operands[x], results[y], index, axes[x], allow_negative_indices=False
            )
        return results

    def _edited(self) -> InPlace:
        """Returns the step with its caches updated in place.

        A cache that cannot be is dropped from `caches`, or each step would copy all of it.
        """
        stored = jax.make_jaxpr(self._as_stored)(*(value.aval for value in self.node.inputs))
        graph = permitted_graph(
            jax.make_jaxpr(self._step)(np.int32(0), *stored.out_avals), self.node.permits
        )
        edited = in_place(graph, {graph.inputs[0]: self.node.params["length"]})
        kept = {y: x for y, x in self.caches.items() if graph.inputs[1 + x] in edited.stacks}
        if kept == self.caches:
            return edited
        self.caches = kept
        return self._edited()

    def run(self, *arrays: Array) -> list[Any]:
        edited, params = self._edited(), self.node.params
        operands = self._as_stored(*arrays)
        carried = dict(enumerate(self.carry)) | self.caches
        stacked = [y for y in self.ys if self.node.wanted[y] and y not in carried | self.unchanged]

        def step(carry: tuple[Array, dict[int, Array]], _: None) -> Any:
            index, given = carry
            results = edited.run(index, *(given.get(x, own) for x, own in enumerate(operands)))
            following = index + np.int32(-1 if params["reverse"] else 1)
            new = {x: results[y] for y, x in carried.items()}
            return (following, new), {y: results[y] for y in stacked}

        first: Array = np.array(params["length"] - 1 if params["reverse"] else 0, np.int32)
        options = {name: params[name] for name in ("length", "reverse", "unroll")}
        start = first, {x: operands[x] for x in carried.values()}
        (_, last), outputs = jax.lax.scan(step, start, **options)
        outputs |= {y: last[x] for y, x in enumerate(self.carry)}
        outputs |= {y: jnp.moveaxis(last[x], self._axes[x], 0) for y, x in self.caches.items()}
        outputs |= {y: arrays[x] for y, x in self.unchanged.items()}
        return [outputs.get(y) for y in range(len(self.node.outputs))]


def is_over_layers(node: Node) -> bool:
    if node.name != "scan" or not all(map(is_array, (*node.inputs, *node.outputs))):
        return False
    equations = all_equations(opened(node.params["jaxpr"]))
    has_steps = isinstance(node.params["length"], int) and node.params["length"] > 0
    return has_steps and any(own.primitive.name in _WORTH_IT for own in equations)


def _step(node: Node, inputs: Sequence[Any]) -> Sequence[Any]:
    return _Scan(node).run(*inputs) if is_over_layers(node) else node.run(*inputs)


def with_stacks_in_place(graph: Graph) -> Graph:
    if not any(map(is_over_layers, graph.nodes)):
        return graph
    return permitted_graph(graph.traced(functools.partial(graph.run, step=_step)), graph.permits)
