"""Rebuilds loops and branches with their weights held outside, where they stay references."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from jaxint8._graph.bodies import carry_of_scan, opened
from jaxint8._graph.graph import Graph, Node
from jaxint8._numerics.arrays import Array
from jaxint8._weights.reference import Reference, is_reference


class Evaluator(Protocol):
    def run(self, program: Any, inputs: Sequence[Any], wanted: Any = None) -> list[Any]:
        """Runs a program and returns its results, with None for each that is not wanted."""

    def values(self, operand: Any, reader: str = "") -> Array: ...


class Scan:
    """A scan's node, with its operands split into constants, carries and sequences."""

    def __init__(self, node: Node, inputs: Sequence[Any]) -> None:
        self.node, self.program = node, node.params["jaxpr"]
        at = carry_of_scan(node.inputs, node.outputs, opened(self.program))
        self.constants, self.carry, self.xs = inputs[: at.start], inputs[at], inputs[at.stop :]
        self.wanted = [True] * len(self.carry) + node.wanted[len(self.carry) :]

    @functools.cached_property
    def body(self) -> Graph:
        return Graph(self.program, wanted=self.wanted)


def _returned_inputs(program: Any) -> list[int | None]:
    """Returns for each result the index of the input that it is, or None if it is computed."""
    graph = Graph(program)
    return [graph.inputs.index(own) if own in graph.inputs else None for own in graph.results]


def _unchanged(carry: Sequence[Any], first: int, returned: Sequence[int | None]) -> list[Any]:
    """Returns the weights that a loop carries without changing them, and None for all else."""
    return [
        own if is_reference(own) and returned[at] == first + at else None
        for at, own in enumerate(carry)
    ]


def _arrays(evaluator: Evaluator, operands: Sequence[Any], held: Sequence[Any]) -> list[Any]:
    pairs = zip(operands, held, strict=True)
    return [None if weight else evaluator.values(own, "a loop") for own, weight in pairs]


def merged(held: Sequence[Any], arrays: Sequence[Any]) -> list[Any]:
    return [weight or array for weight, array in zip(held, arrays, strict=True)]


def _slice_of(evaluator: Evaluator, weight: Reference, aval: Any, index: Array | None) -> Any:
    def take(stack: Array, index: Array) -> Array:
        return jax.lax.dynamic_index_in_dim(stack, index, 0, False, allow_negative_indices=False)

    return evaluator.run(jax.make_jaxpr(take)(aval, index), [weight, index])[0]


def run_scan(evaluator: Evaluator, scan: Scan) -> list[Any]:
    params, count, first = scan.node.params, len(scan.carry), len(scan.constants)
    returned, stacks = (
        _returned_inputs(scan.program),
        [x if is_reference(x) else None for x in scan.xs],
    )
    held = _unchanged(scan.carry, first, returned)
    # NNX's scan returns the parameters that it was given.
    held += [dict(enumerate(stacks, first + count)).get(at) for at in returned[count:]]  # type: ignore[arg-type]

    def step(carry: list[Any], sliced: tuple[Array | None, list[Any]]) -> Any:
        xs = [
            _slice_of(evaluator, weight, value.aval, sliced[0]) if weight else own
            for weight, value, own in zip(
                stacks, scan.node.inputs[first + count :], sliced[1], strict=True
            )
        ]
        inputs = [*scan.constants, *merged(held[:count], carry), *xs]
        results = _arrays(evaluator, evaluator.run(scan.program, inputs, scan.wanted), held)
        return results[:count], results[count:]

    indices = jnp.arange(params["length"], dtype=np.int32) if any(stacks) else None
    carry, ys = jax.lax.scan(
        step,
        _arrays(evaluator, scan.carry, held[:count]),
        (indices, _arrays(evaluator, scan.xs, stacks)),
        length=None if scan.xs else params["length"],  # JAX refuses a symbolic one.
        reverse=params["reverse"],
        unroll=params["unroll"],
    )
    return merged(held, carry + ys)


def run_while(evaluator: Evaluator, node: Node, inputs: Sequence[Any]) -> list[Any]:
    params = node.params
    middle, first = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
    held = _unchanged(inputs[first:], first - middle, _returned_inputs(params["body_jaxpr"]))

    def goes_on(carry: list[Any]) -> Array:
        (flags,) = evaluator.run(params["cond_jaxpr"], [*inputs[:middle], *merged(held, carry)])
        return jnp.asarray(flags)

    def step(carry: list[Any]) -> list[Any]:
        operands = [*inputs[middle:first], *merged(held, carry)]
        results = _arrays(evaluator, evaluator.run(params["body_jaxpr"], operands), held)
        if not opened(params["cond_jaxpr"]).outvars[0].aval.shape:
            return results
        flags = goes_on(carry)  # Under `vmap`, each example stops by itself.

        def kept(new: Array, old: Array) -> Array:
            return jnp.where(jnp.expand_dims(flags, range(flags.ndim, jnp.ndim(old))), new, old)

        return jax.tree.map(kept, results, carry)

    start = _arrays(evaluator, inputs[first:], held)
    return merged(held, jax.lax.while_loop(lambda carry: goes_on(carry).any(), step, start))


def run_cond(evaluator: Evaluator, node: Node, inputs: Sequence[Any]) -> list[Any]:
    def branch(program: Any) -> Callable[[], list[Any]]:
        return lambda: [
            evaluator.values(result, "a branch")
            for result in evaluator.run(program, inputs[1:], node.wanted)
        ]

    return jax.lax.switch(inputs[0], list(map(branch, node.params["branches"])))
