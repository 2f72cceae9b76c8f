"""Computes an array that depends on no input of the program, such as the weights of a resize."""

from typing import Any

import jax
import numpy as np

from jaxint8._graph.axes import is_array
from jaxint8._graph.graph import Node, Value
from jaxint8._graph.views import require


def _makers(value: Value) -> list[Node]:
    found, pending = set[Node](), [value]
    while pending:
        if (node := pending.pop().node) and node not in found:
            found.add(node)
            pending += node.inputs
    return sorted(found, key=lambda node: node.position)


def static_array(value: Value) -> np.ndarray:
    """Computes a static value with XLA, so that it is rounded as in the original program."""
    makers = _makers(value)
    shapes = (own.shape for node in makers for own in node.outputs if is_array(own))
    require(all(isinstance(size, int) for shape in shapes for size in shape))

    def compute() -> Any:
        arrays: dict[Value, Any] = {}
        for node in makers:
            inputs = (arrays.get(own, own.constant) for own in node.inputs)
            arrays.update(zip(node.outputs, node.run(*inputs), strict=True))
        return arrays.get(value, value.constant)

    return np.asarray(jax.jit(compute).lower().compile()())
