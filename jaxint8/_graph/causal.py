"""Finds convolutions that are padded in front only, so that they cannot read later inputs."""

from typing import Any

from jaxint8._graph.bodies import bodies
from jaxint8._graph.graph import Graph, Node, Value


def _lead(value: Value, axis: int) -> int:
    """Returns the padding added before the value along `axis`, less that added after it."""
    node = value.node
    if node and node.name == "concatenate":
        main = max(node.inputs, key=lambda own: own.size)
        sizes, at = [own.shape[axis] for own in node.inputs], node.inputs.index(main)
        own = sum(sizes[:at]) - sum(sizes[at + 1 :])
        return _lead(main, axis) + own * (node.params["dimension"] == axis)
    if node and node.name == "pad":
        before, after, _ = node.params["padding_config"][axis]
        return _lead(node.inputs[0], axis) + before - after
    if node and node.name == "transpose":
        return _lead(node.inputs[0], node.params["permutation"][axis])
    if node and node.name in ("convert_element_type", "copy"):
        return _lead(node.inputs[0], axis)
    return 0


def _is_causal(node: Node) -> bool:
    """Whether, along some axis, all the padding that its window needs is in front."""
    params, (image, kernel) = node.params, node.inputs
    numbers = params["dimension_numbers"]
    for at, (before, after) in enumerate(params["padding"]):
        reach = (kernel.shape[numbers.rhs_spec[2 + at]] - 1) * params["rhs_dilation"][at]
        lead = _lead(image, numbers.lhs_spec[2 + at]) + before - after
        if lead >= reach > 0 and params["lhs_dilation"][at] == 1:
            return True
    return False


def has_causal_convolution(program: Any) -> bool:
    """Whether a float program has a causal convolution over two or more spatial axes."""
    for node in Graph(program).nodes:
        is_convolution = node.name == "conv_general_dilated" and len(node.params["padding"]) > 1
        if is_convolution and _is_causal(node):
            return True
        inner = bodies(node.equation) if node.equation else ()
        if any(has_causal_convolution(body) for body, _ in inner):
            return True
    return False
