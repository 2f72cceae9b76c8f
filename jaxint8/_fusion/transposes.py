"""Moves transposes past the work that follows them, until they cancel.

Our operations have their features last. A program with channels first, or with its weights on the
left, gets a transpose around each one, and those would keep every rule from matching.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxint8._fusion.replacement import is_unsharded
from jaxint8._graph.graph import Graph, Node, bind
from jaxint8._numerics.arrays import Array
from jaxint8._numerics.window import POOL_PARAMETERS

_SCOPE = "jaxint8.layout"
_ELEMENT_WISE = {
    *("add", "sub", "mul", "div", "max", "min", "neg", "abs", "sqrt", "rsqrt", "square", "pow"),
    *("integer_pow", "exp", "expm1", "log", "log1p", "tanh", "logistic", "erf", "erfc", "clamp"),
    *("lt", "le", "gt", "ge", "eq", "ne", "select_n", "convert_element_type"),
}
# The parameters that have an entry for each axis, and those that name one.
_BY_AXIS = {
    "reduce_window_max": POOL_PARAMETERS,
    "reduce_window_sum": POOL_PARAMETERS,
    "pad": ("padding_config",),
    "slice": ("start_indices", "limit_indices", "strides"),
}
_AXIS = {"split": "axis", "concatenate": "dimension"}
_REDUCTIONS = ("reduce_sum", "reduce_max")


def transposed(x: Array, order: Sequence[int]) -> Array:
    """A transpose that fusion will try to cancel."""
    with jax.named_scope(_SCOPE):
        return x if list(order) == sorted(order) else jnp.transpose(x, order)


def _inverse(order: Sequence[int]) -> list[int]:
    return list(map(int, np.argsort(order)))


class _Pending:
    """`base.transpose(order)`, which is computed only if something needs it."""

    def __init__(self, base: Array, order: Sequence[int]) -> None:
        self.base, self.order = base, list(order)

    @functools.cached_property
    def array(self) -> Array:
        in_order = self.order == sorted(self.order)
        return self.base if in_order else self.base.transpose(self.order)


def _computed(x: Any) -> Array:
    return x.array if isinstance(x, _Pending) else x


def _transpose(x: Any, order: Sequence[int]) -> Any:
    if isinstance(x, _Pending):
        return _Pending(x.base, [x.order[axis] for axis in order])
    return _Pending(jnp.asarray(x), order)


def _with_unit_axes(x: _Pending, shape: Sequence[Any]) -> Any:
    """Axes of one go first in the base, so that its features stay last."""
    kept = [axis for axis in x.order if x.base.shape[axis] != 1]
    units = len(shape) - len(kept)
    base = x.base.reshape((1,) * units + tuple(size for size in x.base.shape if size != 1))
    places = iter(range(units)), iter(units + rank for rank in _inverse(_inverse(kept)))
    return _Pending(base, [next(places[size != 1]) for size in shape])


def _on_bases(node: Node, inputs: Sequence[Any], order: Sequence[int]) -> list[Any]:
    params, back, result = dict(node.params), _inverse(order), order
    for name in _BY_AXIS.get(node.name, ()):
        params[name] = params[name] and tuple(params[name][axis] for axis in back)
    if node.name in _AXIS:
        params[_AXIS[node.name]] = order[params[_AXIS[node.name]]]
    if node.name in _REDUCTIONS:
        params["axes"] = tuple(sorted(order[axis] for axis in params["axes"]))
        result = _inverse(_inverse([axis for axis in order if axis not in params["axes"]]))
    bases = [
        _computed(_transpose(x, back)) if value.shape else x
        for x, value in zip(inputs, node.inputs, strict=True)
    ]
    return [_Pending(y, result) for y in bind(node.equation, params, *bases)]


def _is_ours(node: Node) -> bool:
    return node.name == "transpose" and _SCOPE in str(node.scope) and is_unsharded(node.inputs[0])


def _step(node: Node, inputs: Sequence[Any]) -> Sequence[Any]:
    pending = [x for x in inputs if isinstance(x, _Pending)]
    if node.name == "transpose" and (pending or _is_ours(node)):
        return [_transpose(inputs[0], node.params["permutation"])]
    if pending and node.passes:
        x, (out,) = inputs[node.inputs.index(node.passes)], node.outputs
        sizes = ([size for size in value.shape if size != 1] for value in (node.passes, out))
        if isinstance(x, _Pending) and next(sizes) == next(sizes):
            return [x if node.passes.shape == out.shape else _with_unit_axes(x, out.shape)]
    elif pending and node.name in (*_ELEMENT_WISE, *_BY_AXIS, *_AXIS, *_REDUCTIONS):
        whole = [x for x in pending if x.base.size == node.outputs[0].size]
        if whole or node.name not in _ELEMENT_WISE:
            return _on_bases(node, inputs, (whole or pending)[0].order)
    return node.run(*map(_computed, inputs))


def without_transposes(graph: Graph) -> Graph:
    if not any(map(_is_ours, graph.nodes)):
        return graph

    def run(*arguments: Array) -> list[Array]:
        return list(map(_computed, graph.run(*arguments, step=_step)))

    return Graph(jax.make_jaxpr(run)(*(value.aval for value in graph.inputs)), graph.outer_scope)
