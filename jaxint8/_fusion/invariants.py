"""Hoists the loop-invariant operands and results of custom calls out of a scan.

XLA's CPU compiler does not move such work out of a loop. It is done after the rules, which need to
see how masks and angles are made.
"""

from typing import Any

import jax

from jaxint8._graph.bodies import carry_of_scan, opened
from jaxint8._graph.graph import Graph, Node, Value, evaluate

_CALL = "ffi_call"


def _invariant_nodes(body: Graph, constants: set[Value]) -> list[Node]:
    nodes = []
    for node in body.nodes:
        if not node.has_effects and all(
            v in constants or v.constant is not None for v in node.inputs
        ):
            nodes.append(node)
            constants = constants | set(node.outputs)
    return nodes


def _is_stored(value: Value) -> bool:
    """Whether a custom call makes or reads the value, so that XLA would store it in any case."""
    return bool(value.made_by(_CALL)) or any(user.name == _CALL for user in value.users)


def run_scan(node: Node, program: Any, *arrays: Any) -> list[Any]:
    """Runs the scan with `program` as its body."""
    body = Graph(program, inlines=False)
    at = carry_of_scan(node.inputs, node.outputs, opened(program))
    constants = dict(zip(body.inputs, arrays[: at.start], strict=False))
    invariant = _invariant_nodes(body, set(constants))
    hoisted = {value.source.node for own in invariant for value in own.outputs if _is_stored(value)}
    before = evaluate(invariant, constants)
    known = constants | {v: before[v] for own in invariant if own in hoisted for v in own.outputs}

    def step(carry: list[Any], xs: list[Any]) -> tuple[list[Any], list[Any]]:
        given = known | dict(zip(body.inputs[at.start :], [*carry, *xs], strict=True))
        found = evaluate((own for own in body.nodes[:-1] if own not in hoisted), given)
        results = [found.get(value, value.constant) for value in body.results]
        return results[: len(carry)], results[len(carry) :]

    options = {name: node.params[name] for name in ("length", "reverse", "unroll")}
    carry, ys = jax.lax.scan(step, list(arrays[at]), list(arrays[at.stop :]), **options)
    return carry + ys
