"""Reads the step of a scan as formulas, with the mask and the input projection that it may have."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxint8._graph.graph import Node, Value, evaluate
from jaxint8._graph.views import require
from jaxint8._numerics.arrays import Array
from jaxint8._weights.calls import Values
from jaxint8._weights.formulas import (
    FEATURES,
    Blocks,
    Condition,
    Formula,
    Reader,
    StepInput,
    given_rows,
    is_cell_float,
    symbol,
)
from jaxint8._weights.loops import Scan
from jaxint8._weights.projections import ProjectedScan
from jaxint8._weights.reference import is_reference


class Inputs(NamedTuple):
    """A sequence that may be the cell's input.

    Attributes:
        symbol: Stands for one step of it in the formulas.
        order: Transposes the operand to `[T, *batch, K]`.
        is_batch_major: Whether the model has it as `[B, T, K]`.
    """

    symbol: Formula
    operand: Any
    order: Sequence[int]
    is_batch_major: bool


def _rows(value: Value) -> Blocks:
    return given_rows(value, symbol(StepInput(value)))


class Step:
    """The step of a scan with one or two carries of one shape. Others raise `NoMatch`."""

    def __init__(self, node: Node, inputs: Sequence[Any]) -> None:
        operands = dict(zip(node.inputs, inputs, strict=True))
        loop = node.scan if isinstance(node, ProjectedScan) else node
        self.scan = scan = Scan(loop, list(map(operands.get, loop.inputs)))
        require(len(scan.carry) in (1, 2) and scan.xs and loop.params["length"] != 0)
        own = Scan(loop, scan.body.inputs)
        self.state, self.shape = own.carry, own.carry[0].shape
        require(self.shape and isinstance(self.shape[-1], int) and self.shape[-1] > 1)
        require(all(value.shape == self.shape and is_cell_float(value) for value in self.state))
        self._nodes = scan.body.nodes[:-1]
        require(not any(node.has_effects for node in self._nodes))  # A cell would drop them.
        self._constants = dict(zip(own.constants, scan.constants, strict=True))
        self._sequences: dict[Value, Any] = {}
        self._symbols = {value: _rows(value) for value in self.state}
        self.inputs: list[Inputs] = []
        for value, outer in zip(own.xs, Scan(loop, loop.inputs).xs, strict=True):
            if outer in operands:
                self._add_sequence(value, outer, operands[outer])
            else:
                self._add_projected(value, node.projection, operands)  # type: ignore[attr-defined]

    def _has_rows(self, value: Value) -> bool:
        return bool(value.shape) and value.shape[:-1] == self.shape[:-1] and is_cell_float(value)

    def _add_sequence(self, value: Value, outer: Value, operand: Any) -> None:
        self._sequences[value] = operand
        if self._has_rows(value):
            self._symbols[value] = rows = _rows(value)
            swap = outer.made_by("transpose")
            is_swapped = bool(swap and tuple(swap.params["permutation"]) == (1, 0, 2))
            self.inputs.append(Inputs(rows.items[0], operand, range(len(outer.shape)), is_swapped))

    def _add_projected(self, value: Value, nodes: Sequence[Node], operands: Any) -> None:
        x = max(nodes[0].inputs, key=lambda own: (len(own.shape), not is_reference(operands[own])))
        (out,), rank = nodes[-1].outputs, len(x.shape)
        require(self._has_rows(value) and is_cell_float(x) and len(out.shape) == rank)
        read = {own for node in nodes for own in node.inputs} - {x}
        constants = {own: operand for own, operand in operands.items() if own in read}
        projected = Reader(self.shape[-1], constants).run(nodes, {x: _rows(x)})[out]
        require(isinstance(projected, Blocks) and projected.axes[-1] == FEATURES)
        ones = (axis for axis in range(rank - 1) if axis not in projected.axes)
        order = [next(ones) if axis is None else axis for axis in projected.axes[:-1]]
        require(tuple(x.shape[axis] for axis in order) == out.shape[:-1])
        self._constants |= constants
        self._symbols[value] = projected._replace(axes=_rows(value).axes)
        self.inputs.append(
            Inputs(symbol(StepInput(x)), operands[x], [*order, rank - 1], order == [1, 0])
        )

    def results(self, assumed: bool) -> tuple[list[Formula], Condition | None]:
        """Returns the new state and the outputs, and the condition that was assumed for them."""
        reader = Reader(self.shape[-1], self._constants, assumed)
        symbols = reader.run(self._nodes, self._symbols)
        results = [symbols.get(value) for value in self.scan.body.results]
        require(all(isinstance(own, Blocks) for own in results))
        require(all(own == given_rows(self.state[0], own.items[0]) for own in results))  # type: ignore[union-attr]
        return [own.items[0] for own in results], reader.condition  # type: ignore[union-attr]

    def _behind(self, value: Value) -> tuple[list[Node], set[Value]]:
        """Returns the step's nodes that the value needs, and all the values that those read."""
        nodes, needed = [], {value}
        for node in reversed(self._nodes):
            if needed.intersection(node.outputs):
                nodes.append(node)
                needed.update(node.inputs)
        return nodes[::-1], needed

    def constant(self, value: Value, values: Values) -> Array:
        """Computes a value that is the same in every step."""
        nodes, needed = self._behind(value)
        given = {own: values(x) for own, x in self._constants.items() if own in needed}
        return jnp.asarray(evaluate(nodes, given).get(value, value.constant))

    def for_all_steps(self, condition: Condition) -> Callable[[], Array]:
        """Returns a function that computes the condition as `[T, *batch]`."""
        nodes, needed = self._behind(condition.value)
        constants, sequences = (
            {own: operand for own, operand in operands.items() if own in needed}
            for operands in (self._constants, self._sequences)
        )
        require(needed.intersection(self.scan.body.inputs) <= {*constants, *sequences})
        operands: Iterable[Any] = itertools.chain(constants.values(), sequences.values())
        require(not any(map(is_reference, operands)))
        batch, flag = self.shape[:-1], condition.value

        def one(*sliced: Array) -> Array:
            given = constants | dict(zip(sequences, sliced, strict=True))
            sizes = [size if axis in condition.axes else 1 for axis, size in enumerate(batch)]
            flags = evaluate(nodes, given).get(flag, flag.constant)
            return jnp.broadcast_to(jnp.reshape(flags, sizes), batch)

        return lambda: jax.vmap(one, axis_size=self.scan.node.params["length"])(*sequences.values())
