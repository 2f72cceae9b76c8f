"""Rule: fuses attention, read as a matmul, work on its scores, a softmax and a second matmul."""

import dataclasses

from jaxint8._fusion.attention_call import attention_node
from jaxint8._fusion.attention_weights import read_weights
from jaxint8._fusion.derived import add_derived, sources
from jaxint8._fusion.steps import (
    Refusal,
    Scaling,
    followers,
    is_product,
    maker_behind,
    needed,
    scalings,
)
from jaxint8._graph.casts import FLOATS
from jaxint8._graph.graph import Graph, Node
from jaxint8._graph.views import NoMatch, View, atoms, new_axes, require


def _scaling_of(out: View) -> tuple[Scaling | None, View]:
    """Finds a scaling right after the second matmul, where a softmax may divide by its sum.

    Returns it with its result, or None with `out`.
    """
    if len(out.value.users) == 1 and (user := out.value.users[0]).outputs:
        result = View(user.outputs[0], out.layout)
        if user.name == "convert_element_type" and result.value.dtype in FLOATS:
            return _scaling_of(result.onward())
        if user.name in ("mul", "div") and result.value.shape == out.value.shape:
            try:
                return next(s for s in scalings(result) if s.operand.value is out.value), result
            except (NoMatch, StopIteration):
                pass
    return None, out


def _check_unshared(first: Node, last: Node, new: Node) -> None:
    """Refuses if anything else reads the scores or the weights, which are never stored."""
    inside = {first, *followers(first, last)} & needed(first, last)
    read = {source for value in new.inputs for source in sources(value)}
    for node in sorted(inside, key=lambda node: node.position):
        if not read.isdisjoint(node.outputs):
            raise Refusal(node, "a factor, a bias or a mask is computed from the scores themselves")
        for user in (user for value in node.outputs for user in value.users):
            if user not in inside and user is not last:
                reason = "the scores or the weights are also returned or used elsewhere"
                raise Refusal(user if user.equation else node, reason)


def _fuse_side(graph: Graph, dot: Node, side: int, backend: str) -> None:
    """Fuses, taking operand `side` of the second matmul as the attention weights."""
    weights, values = dot.inputs[side], dot.inputs[1 - side]
    for array in (values, *dot.outputs):
        require(array.dtype in FLOATS, f"it works in {array.dtype}")
    own = [new_axes(size) for size in weights.shape]
    contracted, batch = dot.params["dimension_numbers"]
    pairs = zip(contracted[1 - side] + batch[1 - side], contracted[side] + batch[side], strict=True)
    shared = {theirs: own[at] for theirs, at in pairs}
    fresh = {at: new_axes(size) for at, size in enumerate(values.shape) if at not in shared}
    free = [axes for at, axes in enumerate(own) if at not in contracted[side] + batch[side]]
    ordered = [*fresh.values(), *free] if side else [*free, *fresh.values()]
    out = View(dot.outputs[0], atoms(*(own[at] for at in batch[side]), *ordered)).onward()
    value = View(values, atoms(*((shared | fresh)[at] for at in range(len(values.shape)))))

    keys, (late, divided) = atoms(*(own[at] for at in contracted[side])), _scaling_of(out)
    a, value, divides_late = read_weights(View(weights, atoms(*own)), keys, value, late)
    out = divided.onward() if divides_late else out
    a = dataclasses.replace(a, rounded_from=dot.permits and dot.permits.rounded_from)
    new = attention_node(a, value, atoms(*fresh.values()), out, backend)
    assert out.value.node
    _check_unshared(a.product, out.value.node, new)
    graph.replace(out.value.node, new)
    add_derived(graph, new)


def _first_product(dot: Node, side: int) -> Node | None:
    """Returns the matmul behind operand `side`, if an `exp` lies between and it sums over keys."""
    weights, contracted = dot.inputs[side], dot.params["dimension_numbers"][0][side]
    if weights.size == 0 or all(weights.shape[at] == 1 for at in contracted):
        return None
    powers = maker_behind(weights, "exp")
    return powers and maker_behind(powers.inputs[0], "dot_general")


def _resembles_attention(first: Node, dot: Node) -> bool:
    """Whether a failed match is worth reporting as attention.

    An activation such as ELU has no sum, and a router multiplies by a stored matrix.
    """
    used = needed(first, dot)
    summed = (node.inputs[0] for node in followers(first, dot) if node.name == "reduce_sum")
    is_layer = any(not x.source.node and len(x.shape) == 2 for x in first.inputs)
    return not is_layer and any(maker_behind(x, "exp") in used for x in summed)


def fuse(graph: Graph, node: Node, backend: str) -> None:
    require(is_product(node))
    refusals = []
    for side in (0, 1):
        if first := _first_product(node, side):
            try:
                return _fuse_side(graph, node, side, backend)
            except NoMatch as error:
                refusals += [Refusal.of(node, error)] if _resembles_attention(first, node) else []
    for refusal in refusals[:1]:
        refusal.node.refusal, refusal.node.leaves = refusal.args[0], "attention"
