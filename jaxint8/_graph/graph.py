"""A jaxpr as a graph that rules can edit, with its calls inlined, and the interpreter that runs it.

Fusion builds it when a program is lowered. Nothing is differentiated after that, so custom
derivatives can be inlined too. An equation that is not understood is copied as it is.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn, Literal

from jaxint8._graph import identities
from jaxint8._graph.axes import Move
from jaxint8._graph.bodies import called_program, opened
from jaxint8._graph.sources import has_own_line
from jaxint8._numerics.arrays import is_traced

FUSED_CALL = "jaxint8_fused"


class Value:
    """An array in a graph: an input, a constant or an output of a node.

    Attributes:
        scalar: The number that all of its elements are known to equal, if any.
        is_static: Whether it depends on no input of the program.
    """

    def __init__(self, aval: Any, node: "Node | None" = None, constant: Any = None) -> None:
        self.aval, self.node, self.constant = aval, node, constant
        self.scalar = identities.as_scalar(self)
        self.is_static = constant is not None and not is_traced(constant)
        self.users: list[Node] = []

    @property
    def shape(self) -> tuple[Any, ...]:
        return self.aval.shape

    @property
    def size(self) -> Any:
        return math.prod(self.aval.shape)

    @property
    def dtype(self) -> np.dtype:
        return self.aval.dtype

    @property
    def source(self) -> "Value":
        """The earliest value with the same elements in the same order."""
        value = self
        while value.node and value.node.passes:
            value = value.node.passes
        return value

    def made_by(self, *names: str) -> "Node | None":
        return self.node if self.node and self.node.name in names else None


class Node:
    """One equation, or a rule's replacement for several.

    Attributes:
        run: Computes the outputs from the inputs.
        moves: How each output is made of the first input, if it is only rearranged or cast.
        move: Its only move, if it keeps every element, the dtype and the devices.
        passes: The input that the output merely reshapes or copies.
        fused: What a replacement stands for, by kind, for the report.
        rule: The name of the rule that made a replacement.
        inner: The graphs of its bodies, once they have been rewritten.
        permits: The `Permits` of the innermost fused call around it that has any.
        traceback: Where it was traced, or the call around it if that lies in a library.
        refusal: Why it could not join the fused call before it.
        leaves: What XLA has to compute because of that, such as "attention".
        takes_slices: The inputs for which a replacement's `run` also accepts a `Slice`.
    """

    def __init__(
        self,
        name: str,
        inputs: Iterable[Value],
        run: Callable[..., Sequence[Any]],
        params: Any = None,
        fused: dict[str, int] | None = None,
    ) -> None:
        self.name, self.inputs, self.run = name, list(inputs), run
        self.params, self.fused = params or {}, fused or {}
        self.outputs: list[Value] = []
        self.equation: Any = None
        self.scope: Any = None
        self.permits: Any = None
        self.traceback: Any = None
        self.refusal: str | None = None
        self.leaves: str | None = None
        self.takes_slices: list[Value] = []
        self.moves: list[Move] = []
        self.move: Move | None = None
        self.passes: Value | None = None
        self.inner: list[Graph] = []
        self.rule: str | None = None
        self.position = 0

    def __repr__(self) -> str:
        return self.name

    @property
    def has_effects(self) -> bool:
        return self.name == "return" or bool(self.equation and self.equation.effects)

    @property
    def wanted(self) -> list[bool]:
        return [bool(value.users) for value in self.outputs]

    def link(self, outputs: Iterable[Value]) -> "Node":
        self.outputs = list(outputs)
        for value in self.outputs:
            value.node = self
        for value in self.inputs:
            value.users.append(self)
        return self

    def unlink(self) -> None:
        for value in self.inputs:
            value.users.remove(self)


def bind(equation: JaxprEqn, params: Any, *inputs: Any) -> Sequence[Any]:
    primitive = equation.primitive
    with equation.ctx.manager:
        results = primitive.bind(*inputs, **primitive.get_bind_params(params))
    return results if primitive.multiple_results else [results]


def evaluate(
    nodes: Iterable[Node],
    given: Mapping[Value, Any],
    step: Callable[[Node, list[Any]], Any] | None = None,
) -> dict[Value, Any]:
    """Runs the nodes, and returns the given arrays together with all that they compute."""
    arrays, outer = dict(given), source_info_util.current_name_stack()
    for node in nodes:
        inputs = [arrays.get(value, value.constant) for value in node.inputs]
        scope = outer + node.scope if node.scope else outer
        with source_info_util.user_context(node.traceback, name_stack=scope):
            outputs = step(node, inputs) if step else node.run(*inputs)
        arrays.update(zip(node.outputs, outputs, strict=True))
    return arrays


class Graph:
    """An editable jaxpr. `nodes` are in execution order, and the last one returns the results.

    `permits` are those of the fused call that the program lies in.
    `wanted` says which of the results to keep. Without `enters_fused`, fused calls stay whole.
    """

    def __init__(
        self,
        program: Any,
        permits: Any = None,
        inlines: bool = True,
        wanted: Sequence[bool] | None = None,
        enters_fused: bool = True,
    ) -> None:
        self.permits, self._inlines, self._enters_fused = permits, inlines, enters_fused
        self.inputs = [Value(variable.aval) for variable in opened(program).invars]
        self.nodes: list[Node] = []
        results = self._add(program, self.inputs, source_info_util.new_name_stack(), permits)
        results = results if wanted is None else list(itertools.compress(results, wanted))
        self.nodes.append(Node("return", results, lambda *_: ()).link(()))
        self.prune()

    def _add(
        self, program: Any, inputs: Sequence[Value], scope: Any, outer: Any, caller: Any = None
    ) -> list[Value]:
        jaxpr = opened(program)
        constants = zip(jaxpr.constvars, getattr(program, "consts", ()), strict=True)
        values = {variable: Value(variable.aval, constant=array) for variable, array in constants}
        values |= zip(jaxpr.invars, inputs, strict=True)

        def read(atom: Any) -> Value:
            return (
                Value(atom.aval, constant=atom.val) if isinstance(atom, Literal) else values[atom]
            )

        for equation in jaxpr.eqns:
            operands, own = (
                list(map(read, equation.invars)),
                scope + equation.source_info.name_stack,
            )
            permits = equation.params.get("permits") or outer
            traceback = equation.source_info.traceback
            traceback = caller if caller and not has_own_line(traceback) else traceback
            inlines = self._inlines and (
                self._enters_fused or equation.primitive.name != FUSED_CALL
            )
            if inlines and (called := called_program(equation)) is not None:
                outputs = self._add(called, operands, own, permits, traceback)
            else:
                run = functools.partial(bind, equation, equation.params)
                node = Node(equation.primitive.name, operands, run, equation.params)
                node.equation, node.scope, node.permits = equation, own, permits
                node.traceback = traceback
                outputs = node.link(Value(variable.aval) for variable in equation.outvars).outputs
                identities.annotate(node)
                self.nodes.append(node)
            values |= zip(equation.outvars, outputs, strict=True)
        return list(map(read, jaxpr.outvars))

    def prune(self) -> None:
        self.splice(0, len(self.nodes), self.nodes)

    def splice(self, begin: int, end: int, nodes: Sequence[Node]) -> None:
        """Replaces `self.nodes[begin:end]` with `nodes`, dropping those that nothing needs."""
        kept = []
        for node in reversed(nodes):
            if node.has_effects or any(node.wanted):
                kept.append(node)
            else:
                node.unlink()
        self.nodes[begin:end] = kept[::-1]
        for position in range(begin, len(self.nodes)):
            self.nodes[position].position = position

    def replace(self, old: Node, new: Node) -> None:
        """Puts `new` in place of `old`. Nodes that only `old` needed stay until `prune`."""
        old.unlink()
        new.position, new.scope, new.traceback = old.position, old.scope, old.traceback
        self.nodes[old.position] = new.link(old.outputs)

    @property
    def results(self) -> list[Value]:
        return self.nodes[-1].inputs

    def run(
        self, *arguments: Any, step: Callable[[Node, list[Any]], Any] | None = None
    ) -> list[Any]:
        """Runs the graph. If given, `step(node, inputs)` replaces each node's own `run`."""
        arrays = evaluate(self.nodes[:-1], dict(zip(self.inputs, arguments, strict=True)), step)
        return [arrays.get(value, value.constant) for value in self.results]

    def traced(self, run: Callable[..., Any] | None = None) -> Any:
        """Traces `run`, by default the graph's own, on the graph's input types."""
        return jax.make_jaxpr(run or self.run)(*(value.aval for value in self.inputs))


def feeds_only(first: Node, last: Node) -> bool:
    """Whether all that `first` computes goes nowhere but into `last`."""
    seen, pending = {first, last}, [first]
    while pending:
        node = pending.pop()
        if node.has_effects or node.position > last.position:
            return False
        fresh = {user for value in node.outputs for user in value.users} - seen
        seen |= fresh
        pending += fresh
    return True
