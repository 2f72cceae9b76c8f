"""Element-wise work that a rule moves to the operands of its replacement."""

from collections.abc import Callable, Iterable, Iterator, Sequence

import jax
import numpy as np

from jaxint8._graph.graph import Graph, Node, Value
from jaxint8._graph.views import AxisLayout, View, arranged, atoms
from jaxint8._numerics.arrays import Array

DERIVED = "derived"  # The name of a node whose result the original program does not have.


class _Derived(Value):
    def __init__(self, compute: Callable[..., Array], views: Sequence[View], axes: AxisLayout):
        super().__init__(
            jax.core.ShapedArray(tuple(axis.size for axis in axes), np.dtype(np.float32))
        )
        self.compute, self.views, self.axes = compute, views, axes

    def run(self, *arrays: Array) -> list[Array]:
        spread = (arranged(x, v.layout, self.axes) for x, v in zip(arrays, self.views, strict=True))
        wide = (x if x.dtype == np.bool_ else x.astype(np.float32) for x in spread)
        return [self.compute(*wide).astype(np.float32).reshape(self.shape)]


def derived(compute: Callable[..., Array], *views: View) -> View:
    """Returns a view of the float32 result of `compute`, applied element-wise to the views.

    A node that reads it needs `add_derived`.
    """
    first, *others = (view.axes for view in views)
    added = [axis for axis in dict.fromkeys(atoms(*others)) if axis not in first]
    axes = [*first[:-1], *added, *first[-1:]]
    return View(_Derived(compute, views, axes), axes)


def _nodes(values: Iterable[Value]) -> Iterator[Node]:
    for value in values:
        if isinstance(value, _Derived) and not value.node:
            inputs = [view.value for view in value.views]
            yield from _nodes(inputs)
            yield Node(DERIVED, inputs, value.run).link([value])


def add_derived(graph: Graph, reader: Node) -> None:
    """Computes the derived inputs of a node of the graph just before it."""
    nodes = list(_nodes(reader.inputs))
    for node in nodes:
        node.scope, node.traceback = reader.scope, reader.traceback
    if nodes:
        graph.splice(reader.position, reader.position, nodes)


def sources(value: Value) -> Iterator[Value]:
    """Yields the values of the original program that a possibly derived value is made from."""
    if isinstance(value, _Derived):
        yield from (source for view in value.views for source in sources(view.value))
    else:
        yield value
