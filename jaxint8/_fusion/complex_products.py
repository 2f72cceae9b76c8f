"""Rewrites a complex multiplication in real arithmetic, if only its parts are used.

That is how Llama's own code rotates its queries and keys, and programs hold only real numbers.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from jax import lax

from jaxint8._graph.graph import Graph, Node
from jaxint8._numerics.arrays import Array


class _Parts(NamedTuple):
    real: Array
    imag: Array


def _whole(x: Any) -> Array:
    return lax.complex(*x) if isinstance(x, _Parts) else x


def _is_rotation(node: Node) -> bool:
    if node.name != "mul" or not any(value.made_by("complex") for value in node.inputs):
        return False
    return all(user.name in ("real", "imag") for user in node.outputs[0].users)


def _step(node: Node, inputs: Sequence[Any]) -> Sequence[Any]:
    if node.name == "complex" and node.inputs[0].shape == node.inputs[1].shape:
        return [_Parts(*inputs)]
    if node.name in _Parts._fields and isinstance(inputs[0], _Parts):
        return [getattr(inputs[0], node.name)]
    if not _is_rotation(node):
        return node.run(*map(_whole, inputs))
    (a, b), (c, d) = (x if isinstance(x, _Parts) else (lax.real(x), lax.imag(x)) for x in inputs)
    return [_Parts(a * c - b * d, a * d + b * c)]


def in_real_numbers(graph: Graph) -> Graph:
    if not any(map(_is_rotation, graph.nodes)):
        return graph

    def run(*arguments: Array) -> list[Array]:
        return list(map(_whole, graph.run(*arguments, step=_step)))

    return Graph(graph.traced(run), graph.permits)
