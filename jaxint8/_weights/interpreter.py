"""Runs a program in which some inputs are references to weights."""

import abc
import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import InconclusiveDimensionOperation

from jaxint8._graph.bodies import called_program, opened
from jaxint8._graph.graph import Graph, Node
from jaxint8._graph.views import NoMatch
from jaxint8._numerics.arrays import Array
from jaxint8._weights.cells import recurrence_in
from jaxint8._weights.loops import Scan, run_cond, run_scan, run_while
from jaxint8._weights.reference import Reference, follow, is_reference
from jaxint8._weights.uses import Use, use_in

_NO_MATCH = NoMatch, InconclusiveDimensionOperation


def _with_derivative_of(original: Callable[[], Any], replacement: Callable[[], Any]) -> Any:
    """Keeps a custom derivative, which is then computed on the unpacked weights."""
    programs = [jax.make_jaxpr(function)() for function in (replacement, original)]

    def evaluate(at: int, constants: Sequence[Array]) -> list[Array]:
        return jax.core.eval_jaxpr(opened(programs[at]), constants)

    call = jax.custom_jvp(lambda own, _: evaluate(0, own))

    @call.defjvp
    def _(operands: Any, tangents: Any) -> Any:
        return call(*operands), jax.jvp(lambda own: evaluate(1, own), operands[1:], tangents[1:])[1]

    return call(*(list(program.consts) for program in programs))


class Interpreter(abc.ABC):
    """What does not touch a weight is copied as it is."""

    def __init__(self) -> None:
        self.scans = 0  # Around the node being run.

    @abc.abstractmethod
    def apply(self, use: Use, node: Node) -> Sequence[Array]:
        """The node's outputs. Raises `NoMatch` if no layer serves the use."""

    @abc.abstractmethod
    def note_read(self, weight: Reference, reader: str) -> None:
        """A weight's values are about to be computed."""

    def enters(self, inputs: Sequence[Any]) -> bool:
        return any(map(is_reference, inputs))

    def values(self, operand: Any, reader: str = "another product") -> Array:
        if not is_reference(operand):
            return operand
        self.note_read(operand, reader)
        return operand.values()

    def run(self, program: Any, inputs: Sequence[Any], wanted: Any = None) -> list[Any]:
        results = Graph(program, inlines=False, wanted=wanted).run(*inputs, step=self.step)
        found = iter(results)
        return results if wanted is None else [next(found) if own else None for own in wanted]

    def step(self, node: Node, inputs: Sequence[Any]) -> Sequence[Any]:
        if any(map(is_reference, inputs)):
            with contextlib.suppress(*_NO_MATCH):
                return follow(node, inputs)
            with contextlib.suppress(*_NO_MATCH):
                use = use_in(node, inputs, lambda own: jnp.asarray(self.values(own)))
                return self.apply(use, node)
        if self.enters(inputs) and (outputs := self._inside(node, inputs)) is not None:
            return outputs
        return node.run(*(self.values(own, f"'{node.name}'") for own in inputs))

    def _inside(self, node: Node, inputs: Sequence[Any]) -> Sequence[Any] | None:
        name, params = node.name, node.params
        if name == "scan":
            return self._scan(Scan(node, inputs))
        if name == "while":
            return run_while(self, node, inputs)
        # Rebuilt, the branches for other platforms would have to be lowered too.
        if name == "cond" and not params.get("branches_platforms"):
            return run_cond(self, node, inputs)
        program = params["jaxpr"] if name in ("jit", "remat2") else called_program(node.equation)
        if program is None:
            return None
        if not name.startswith("custom_"):
            return self.run(program, inputs, node.wanted)
        return _with_derivative_of(
            lambda: node.run(*(own.values() if is_reference(own) else own for own in inputs)),
            lambda: [self.values(own, f"'{name}'") for own in self.run(program, inputs)],
        )

    def _scan(self, scan: Scan) -> Sequence[Any]:
        with contextlib.suppress(*_NO_MATCH):
            return self.apply(recurrence_in(scan, self.values), scan.node)
        self.scans += 1
        try:
            return run_scan(self, scan)
        finally:
            self.scans -= 1
