"""Rule: GELU, SiLU, hard-swish and leaky ReLU become one node, however their factors are ordered.

A candidate is expanded into a polynomial in x and f(x), and compared with the known ones.
"""

import contextlib
import math
from collections.abc import Iterator

import jax.numpy as jnp

from jaxint8._graph.casts import FLOATS
from jaxint8._graph.graph import Graph, Node, Value, feeds_only
from jaxint8._graph.views import NoMatch, require
from jaxint8._program.ops import OPS

# Maps the powers of x and of f to their coefficient.
Polynomial = dict[tuple[int, int], float]

_ROOT_HALF, _TANH_SLOPE = math.sqrt(0.5), math.sqrt(2 / math.pi)
_HALF_OF_ONE_PLUS = {(1, 0): 0.5, (1, 1): 0.5}
# For each primitive f: the activation's name, f's argument and the whole formula.
_FORMS: dict[str, tuple[str, Polynomial, Polynomial]] = {
    "erfc": ("exact_gelu", {(1, 0): -_ROOT_HALF}, {(1, 1): 0.5}),
    "erf": ("exact_gelu", {(1, 0): _ROOT_HALF}, _HALF_OF_ONE_PLUS),
    "tanh": ("gelu", {(1, 0): _TANH_SLOPE, (3, 0): 0.044715 * _TANH_SLOPE}, _HALF_OF_ONE_PLUS),
    "logistic": ("silu", {(1, 0): 1.0}, {(1, 1): 1.0}),
    "min": ("hard_swish", {(1, 0): 1.0, (0, 0): 3.0}, {(1, 1): 1 / 6}),  # f is ReLU6.
}
_ARITHMETIC = ("add", "sub", "mul", "div", "neg", "square", "integer_pow", "pow")
_DEEPEST = 7


def _times(a: Polynomial, b: Polynomial) -> Polynomial:
    product: Polynomial = {}
    for (i, j), x in a.items():
        for (k, m), y in b.items():
            product[i + k, j + m] = product.get((i + k, j + m), 0) + x * y
    return product


def _expand(value: Value, x: Value, f: Value, depth: int = _DEEPEST) -> Polynomial:
    if value.scalar is not None:
        return {(0, 0): float(value.scalar)}
    require(value.shape == x.shape)
    if value.source in (x.source, f):
        return {(0, 1) if value.source is f else (1, 0): 1.0}
    node = value.source.made_by(*_ARITHMETIC)
    if not (node and depth):
        raise NoMatch
    a, *others = (_expand(operand, x, f, depth - 1) for operand in node.inputs)
    if node.name in ("add", "sub"):
        b = _times(others[0], {(0, 0): 1.0 if node.name == "add" else -1.0})
        return {powers: a.get(powers, 0) + b.get(powers, 0) for powers in a.keys() | b.keys()}
    if node.name in ("mul", "neg"):
        return _times(a, others[0] if others else {(0, 0): -1.0})
    number = node.inputs[-1].scalar if others else node.params.get("y", 2)
    if node.name == "div":
        require(number)
        return _times(a, {(0, 0): 1 / float(number)})
    require(number in (2, 3))
    return _times(a, a if number == 2 else _times(a, a))


def _equals(value: Value, x: Value, f: Value, expected: Polynomial) -> bool:
    with contextlib.suppress(NoMatch):
        found = _expand(value, x, f)
        # The constants were rounded to this dtype.
        rounding = max(1e-6, 2 * float(jnp.finfo(value.dtype).eps))
        return found.keys() == expected.keys() and all(
            math.isclose(found[powers], expected[powers], rel_tol=rounding) for powers in expected
        )
    return False


def _ancestors(value: Value, depth: int = _DEEPEST) -> Iterator[Value]:
    yield value
    if depth and (node := value.made_by(*_ARITHMETIC)):
        for operand in dict.fromkeys(node.inputs):
            yield from _ancestors(operand, depth - 1)


def _descendants(value: Value, depth: int = 4) -> Iterator[Node]:
    for user in value.users if depth else ():
        if user.name in _ARITHMETIC:
            yield user
            yield from _descendants(user.outputs[0], depth - 1)


def _clamped(node: Node | None, name: str, bound: float) -> Value:
    if not (node and node.name == name):
        raise NoMatch
    rest = [value for value in node.inputs if value.scalar != bound]
    require(len(rest) == 1)
    return rest[0]


def _replace(graph: Graph, last: Node, name: str, *inputs: Value) -> None:
    reference = OPS[name].reference
    graph.replace(last, Node("activation", inputs, lambda *x: [reference(*x)], {"name": name}))


def _slope(scaled: Value, x: Value) -> Value:
    product = scaled.made_by("mul")
    others = [own for own in product.inputs if own is not x] if product else []
    require(len(others) == 1 and others[0].scalar is not None and 0 < others[0].scalar < 1)
    return others[0]


def fuse_leaky_relu(graph: Graph, node: Node, backend: str) -> None:
    require(node.name in ("select_n", "max") and node.outputs[0].dtype in FLOATS)
    if node.name == "max":
        x, scaled = sorted(node.inputs, key=lambda own: own.node.position if own.node else -1)
    else:
        test = node.inputs[0].made_by("ge", "gt", "le", "lt")
        if not (test and len(node.inputs) == 3 and test.inputs[1].scalar == 0):
            raise NoMatch
        scaled, x = node.inputs[1:] if test.name in ("ge", "gt") else node.inputs[:0:-1]
        require(test.inputs[0] is x)
    _replace(graph, node, "leaky_relu", x, _slope(scaled, x))


def fuse(graph: Graph, node: Node, backend: str) -> None:
    require(node.name in _FORMS and node.outputs[0].dtype in FLOATS)
    argument, (f,), (name, inner, whole) = node.inputs[0], node.outputs, _FORMS[node.name]
    if node.name == "min":
        argument = _clamped(_clamped(node, "min", 6).source.node, "max", 0)
    for x in _ancestors(argument):
        if _equals(argument, x, f, inner):
            for last in _descendants(f):
                if _equals(last.outputs[0], x, f, whole) and feeds_only(node, last):
                    return _replace(graph, last, name, x)
