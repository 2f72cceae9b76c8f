"""Runs a program in which some inputs are references to weights."""

import abc
import contextlib
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax.extend.core import InconclusiveDimensionOperation

from jaxint8._graph.bodies import called_program
from jaxint8._graph.graph import FUSED_CALL, Graph, Node
from jaxint8._graph.views import NoMatch, require
from jaxint8._numerics.arrays import Array, is_float
from jaxint8._ops.operation import operation_p, show_to_checkify
from jaxint8._ops.sharding import placed_like
from jaxint8._weights.calls import LayerCall
from jaxint8._weights.cells import recurrence_in, steers_derivatives
from jaxint8._weights.deferred import carry_out, is_deferred
from jaxint8._weights.folding import Folder
from jaxint8._weights.gathered import Gathered, gathered, is_gathered
from jaxint8._weights.loops import Scan, run_cond, run_scan, run_while
from jaxint8._weights.projections import ProjectedScan, with_projected_scans
from jaxint8._weights.reference import Reference, follow, is_reference
from jaxint8._weights.uses import READERS, use_in
from jaxint8._weights.wrappers import (
    followed_through,
    run_jit,
    run_remat,
    run_shard_map,
    with_derivative_of,
)

NO_MATCH = NoMatch, InconclusiveDimensionOperation
# These are entered even if they read only parameters, since they may merely pass a weight on.
_ENTERED = ("jit", "remat2", "closed_call", "eval_jaxpr", FUSED_CALL)
_REBUILT = {
    "jit": run_jit,
    "remat2": run_remat,
    "shard_map": run_shard_map,
    "while": run_while,
    "cond": run_cond,
}


class Interpreter(abc.ABC):
    """The base of the interpreters, which copy every node that touches no weight unchanged.

    A program with folds needs a `folder`.
    """

    def __init__(self, folder: Folder | None = None) -> None:
        self.folder = folder
        self.scans = 0  # The number of scans around the node being run.

    @abc.abstractmethod
    def apply(self, use: LayerCall, node: Node) -> Sequence[Array]:
        """Runs a use of weights, and returns the node's outputs. Raises `NoMatch` if it cannot."""

    @abc.abstractmethod
    def note_read(self, weight: Reference, reader: str) -> None:
        """Called before a weight's float values are computed for `reader`."""

    def note_gathered(self, matrices: Gathered, reader: str) -> None:  # noqa: B027
        """Called before gathered matrices are computed for `reader`, which is not a matmul."""

    def enters(self, inputs: Sequence[Any]) -> bool:
        return any(map(is_reference, inputs))

    def settled(self, operand: Any) -> Any:
        return self.folder.settled(operand) if self.folder else operand

    def _is_pending(self, operand: Any) -> bool:
        """Whether the operand's values can be had only by running its deferred work."""
        own = self.settled(operand)
        return is_deferred(own) or (own is not operand and not own.leaf.has_values)

    def _undeferred(self, operand: Any) -> Any:
        """Returns the operand as an array, or as a reference whose leaf has values."""
        if not self._is_pending(operand):
            return self.settled(operand)

        def execute(node: Node, inputs: Sequence[Any]) -> list[Array]:
            return [self.values(y, f"'{node.name}'") for y in self._now(node, inputs)]

        return carry_out(operand, execute, self._is_pending)

    def values(self, operand: Any, reader: str = "another product") -> Array:
        if is_gathered(operand):
            self.note_gathered(operand.leaf, reader)
            return operand.viewing(self._now(operand.leaf.node, operand.leaf.inputs)[0])
        if not is_reference(operand := self._undeferred(operand)):
            return operand
        self.note_read(operand, reader)
        return operand.values()

    def run(self, program: Any, inputs: Sequence[Any], wanted: Any = None) -> list[Any]:
        graph = with_projected_scans(Graph(program, inlines=False, wanted=wanted))
        results = graph.run(*inputs, step=self.step)
        found = iter(results)
        return results if wanted is None else [next(found) if own else None for own in wanted]

    def step(self, node: Node, inputs: Sequence[Any]) -> Sequence[Any]:
        if isinstance(node, ProjectedScan):
            with contextlib.suppress(*NO_MATCH), node.equation.ctx.manager:
                require(self.enters(inputs))
                return self._as_a_cell(node, inputs)
            return node.run_apart(inputs, self.step)
        if any(map(is_reference, inputs)):
            with contextlib.suppress(*NO_MATCH):
                return follow(node, inputs)
            with contextlib.suppress(*NO_MATCH):
                if node.name.startswith("custom_") and (program := called_program(node.equation)):
                    return followed_through(node, program, inputs)
            if any(map(is_gathered, inputs)) and node.name not in _ENTERED:
                with contextlib.suppress(*NO_MATCH):
                    require(node.name == "dot_general")
                    return self._as_a_layer(node, inputs)
                reader = f"'{node.name}'"
                inputs = [self.values(own, reader) if is_gathered(own) else own for own in inputs]
                return self.step(node, inputs)
            with contextlib.suppress(*NO_MATCH):
                if self.folder and node.name not in _ENTERED:
                    return self.folder.deferred(node, inputs)
            with contextlib.suppress(*NO_MATCH):
                require(node.name == "gather" and is_reference(weight := self.settled(inputs[0])))
                require(not is_deferred(weight) and is_float(node.outputs[0]))
                return [gathered(node, weight, inputs[0], self.values(inputs[1], "'gather'"))]
        outputs = self._now(node, inputs)
        if self.folder:
            self.folder.note(node, inputs, outputs)
        return outputs

    def _as_a_layer(self, node: Node, inputs: Sequence[Any]) -> Sequence[Any]:
        operands = list(map(self.settled, inputs))
        require(any(map(is_reference, operands)))
        use = use_in(node, operands, lambda own: jnp.asarray(self.values(own)))
        return self.in_place_of(node, use)

    def _now(self, node: Node, inputs: Sequence[Any]) -> Sequence[Any]:
        if node.name in READERS and any(map(is_reference, inputs)):
            inputs = [self.values(x) if is_deferred(self.settled(x)) else x for x in inputs]
            with contextlib.suppress(*NO_MATCH):
                return self._as_a_layer(node, inputs)
        if self.enters(inputs):
            with node.equation.ctx.manager:
                if (outputs := self._inside(node, inputs)) is not None:
                    return outputs
        arrays = [
            placed_like(value.aval, self.values(own, f"'{node.name}'"))
            if is_reference(own)
            else own
            for value, own in zip(node.inputs, inputs, strict=True)
        ]
        outputs = node.run(*arrays)
        if node.name == operation_p.name:  # The graph has dropped what nothing reads.
            rows, shared = node.params["use"].unflatten(arrays)
            show_to_checkify(node.params["use"].operation, rows, shared, outputs)
        return outputs

    def in_place_of(self, node: Node, use: LayerCall) -> list[Any]:
        """Applies the use on the node's mesh, and gives its results the node's shardings."""
        with node.equation.ctx.manager:
            results = zip(self.apply(use, node), node.outputs, node.wanted, strict=True)
            return [placed_like(out.aval, y) if wanted else None for y, out, wanted in results]

    def _inside(self, node: Node, inputs: Sequence[Any]) -> Sequence[Any] | None:
        name = node.name
        if name == "scan":
            return self._scan(Scan(node, inputs), inputs)
        if name == "shard_map":
            inputs = list(map(self._undeferred, inputs))
        # Rebuilt, the branches for other platforms would have to be lowered too.
        if name in _REBUILT and not node.params.get("branches_platforms"):
            return _REBUILT[name](self, node, inputs)
        if (program := called_program(node.equation)) is None:
            return None
        if not name.startswith("custom_"):
            return self.run(program, inputs, node.wanted)
        return with_derivative_of(
            node,
            list(map(self.settled, inputs)),
            lambda: [self.values(y, f"'{name}'") for y in self.run(program, inputs, node.wanted)],
        )

    def _as_a_cell(self, node: Node, inputs: Sequence[Any]) -> Sequence[Any]:
        inputs = list(map(self.settled, inputs))
        use = recurrence_in(node, inputs, self.values)
        if steers_derivatives(node):
            return with_derivative_of(node, inputs, lambda: self.in_place_of(node, use))
        return self.in_place_of(node, use)

    def _scan(self, scan: Scan, inputs: Sequence[Any]) -> Sequence[Any]:
        with contextlib.suppress(*NO_MATCH):
            return self._as_a_cell(scan.node, inputs)
        self.scans += 1
        try:
            return run_scan(self, scan)
        finally:
            self.scans -= 1
