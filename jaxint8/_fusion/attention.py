"""Rule: a product, element-wise work on its scores, a softmax and a second product."""

import contextlib
import dataclasses
from collections.abc import Iterator

import numpy as np

from jaxint8._fusion.attention_call import Attention, Bias, attention_node
from jaxint8._fusion.masks import conditions, two_valued
from jaxint8._fusion.softmax import node_of, softmax_input
from jaxint8._graph.casts import FLOATS, origin_through_casts
from jaxint8._graph.graph import Graph, Node, feeds_only
from jaxint8._graph.identities import is_unsharded
from jaxint8._graph.views import Axis, NoMatch, View, atoms, new_axes, require

_MOST_STEPS = 16


def _uncast(view: View) -> View:
    """Half-precision attention is computed in float32, so casts between its steps mean nothing."""
    view = view.origin(broadcasts=False)
    require(view.value.dtype in FLOATS and is_unsharded(view.value))
    node = view.value.made_by("convert_element_type")
    if node and node.inputs[0].dtype in FLOATS:
        return _uncast(View(node.inputs[0], view.layout))
    return view


def _scaled(view: View) -> tuple[View, float] | None:
    """Reads a product with a known positive number, or a division by one."""
    if node := view.value.made_by("mul", "div"):
        for at in (1, 0) if node.name == "mul" else (1,):
            number = node.inputs[at].scalar
            if number is not None and 0 < float(number) < np.inf:
                return view.operands()[1 - at], float(number) ** (1 if node.name == "mul" else -1)
    return None


def _widest(view: View) -> View:
    """Its origin, or the float32 array that it was cast from."""
    earlier = origin_through_casts(view)
    return earlier if earlier.value.dtype == np.float32 else view.origin()


def _unscaled(view: View) -> tuple[View, float]:
    view = _widest(view)
    scaled = _scaled(view) if view.value.dtype in FLOATS else None
    return (_widest(scaled[0]), scaled[1]) if scaled else (view, 1.0)


def _first_product(scores: View, keys: list[Axis]) -> Attention:
    dot = node_of(scores, "dot_general")
    (contracted, batch), own = dot.params["dimension_numbers"], scores.dimensions
    free = iter(own[len(batch[0]) :])
    depth = [new_axes(dot.inputs[0].shape[at]) for at in contracted[0]]
    sides = []
    for side, value in enumerate(dot.inputs):
        require(value.dtype in FLOATS and is_unsharded(value))
        known = dict(zip(contracted[side], depth, strict=True))
        known |= zip(batch[side], own, strict=False)
        layout = [known[at] if at in known else next(free) for at in range(len(value.shape))]
        sides.append(View(value, atoms(*layout)))
    query, key = sides if set(atoms(keys)).isdisjoint(sides[0].axes) else sides[::-1]
    require(set(atoms(keys)).isdisjoint(query.axes))
    (query, query_scale), (key, key_scale) = _unscaled(query), _unscaled(key)
    return Attention(dot, query, key, keys, atoms(*depth), query_scale * key_scale)


def _times(a: Attention, factor: float) -> Attention:
    biases = tuple(bias._replace(factor=bias.factor * factor) for bias in a.biases)
    scaling = {"cap": a.cap * factor} if a.cap else {"scale": a.scale * factor}
    fill = None if a.fill is None else a.fill * factor
    return dataclasses.replace(a, biases=biases, fill=fill, **scaling)  # type: ignore[arg-type]


def _masked(a: Attention, mask: View, wanted: bool, fill: float, adds: bool) -> Attention:
    require(a.fill is None or (a.fill == fill and not (adds or a.fill_adds)))
    require(not any(bias.after_mask for bias in a.biases))
    allowed = (*a.conditions, *conditions(mask, wanted))
    return dataclasses.replace(a, conditions=allowed, fill=fill, fill_adds=adds)


def _plus(a: Attention, bias: View, sign: float) -> Attention:
    known = two_valued(bias)
    if known and a.fill is None and 0 in (known.when_false, known.when_true):
        fill = sign * (float(known.when_false) + float(known.when_true))
        return _masked(a, known.condition, bool(known.when_true == 0), fill, adds=True)
    bias, factor = _unscaled(bias)
    return dataclasses.replace(a, biases=(*a.biases, Bias(bias, sign * factor, a.fill is not None)))


def _read_scores(scores: View, keys: list[Axis], budget: Iterator[int]) -> Attention:
    """Works back from the softmax to the first product."""
    require(next(budget, None) is not None)
    scores = _uncast(scores)

    def earlier(operand: View) -> Attention:
        require(operand.axes == scores.axes)
        return _read_scores(operand, keys, budget)

    node = node_of(scores, "dot_general", "mul", "div", "add", "sub", "select_n", "tanh")
    if node.name == "dot_general":
        return _first_product(scores, keys)
    if scaled := _scaled(scores):
        return _times(earlier(scaled[0]), scaled[1])
    operands = scores.operands()
    if node.name == "tanh":
        a = earlier(operands[0])
        require(not (a.cap or a.biases) and a.fill is None)
        return dataclasses.replace(a, cap=1.0)
    if node.name == "select_n":
        require(len(operands) == 3 and operands[0].value.dtype == np.bool_)
        wanted = operands[1].value.scalar is not None
        fill = operands[1 if wanted else 2].value.scalar
        require(fill is not None)
        return _masked(
            earlier(operands[2 if wanted else 1]), operands[0], wanted, float(fill), False
        )
    require(node.name in ("add", "sub"))
    with contextlib.suppress(NoMatch):
        return _plus(earlier(operands[0]), operands[1], 1.0 if node.name == "add" else -1.0)
    require(node.name == "add")
    return _plus(earlier(operands[1]), operands[0], 1.0)


def _fuse_side(graph: Graph, dot: Node, side: int, backend: str) -> None:
    """Tries the operand on that side of the second product as the weights."""
    weights, values = dot.inputs[side], dot.inputs[1 - side]
    own = [new_axes(size) for size in weights.shape]
    scores, keys = softmax_input(_uncast(View(weights, atoms(*own))))
    contracted, batch = dot.params["dimension_numbers"]
    require(keys and set(atoms(keys)) == set(atoms(*(own[at] for at in contracted[side]))))
    require(values.dtype in FLOATS and dot.outputs[0].dtype in FLOATS and is_unsharded(values))
    a = _read_scores(scores, keys, iter(range(_MOST_STEPS)))

    pairs = zip(contracted[1 - side] + batch[1 - side], contracted[side] + batch[side], strict=True)
    shared = {theirs: own[at] for theirs, at in pairs}
    fresh = {at: new_axes(size) for at, size in enumerate(values.shape) if at not in shared}
    free = [axes for at, axes in enumerate(own) if at not in contracted[side] + batch[side]]
    ordered = [*fresh.values(), *free] if side else [*free, *fresh.values()]
    out = View(dot.outputs[0], atoms(*(own[at] for at in batch[side]), *ordered)).onward()
    value = View(values, atoms(*((shared | fresh)[at] for at in range(len(values.shape)))))

    assert out.value.node
    require(feeds_only(a.product, dot))
    a = dataclasses.replace(a, rounded_from=dot.permits and dot.permits.rounded_from)
    new = attention_node(a, _widest(value), atoms(*fresh.values()), out, backend)
    graph.replace(out.value.node, new)


def fuse(graph: Graph, node: Node, backend: str) -> None:
    require(node.name == "dot_general")
    with contextlib.suppress(NoMatch):
        return _fuse_side(graph, node, 0, backend)
    _fuse_side(graph, node, 1, backend)
