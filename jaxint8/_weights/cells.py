"""Reads a scan as an LSTM or a GRU over the whole sequence."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxint8._graph.bodies import all_equations, opened
from jaxint8._graph.graph import Graph, Value
from jaxint8._graph.views import NoMatch, require
from jaxint8._layers.kind import LayerSpec
from jaxint8._layers.layer import Layer, State
from jaxint8._layers.recurrent.kind import GRU, LSTM, recur
from jaxint8._numerics.arrays import Array
from jaxint8._ops.operation import Products
from jaxint8._ops.product import Product
from jaxint8._ops.recurrent import Recurrence
from jaxint8._weights import formulas
from jaxint8._weights.calls import LayerCall, Operand, Values
from jaxint8._weights.formulas import (
    BiasBlock,
    Formula,
    Gate,
    Projection,
    StepInput,
    polynomial,
    symbol,
)
from jaxint8._weights.loops import Scan


class _GateInput(NamedTuple):
    """What one gate gets from one product."""

    projection: Projection
    bias: Formula


def _affine(terms: Formula, *inputs: StepInput) -> list[_GateInput]:
    """Reads the sum of a projection of each input and a bias, which goes with the first."""
    bias = polynomial(*(term for term in terms if all(isinstance(f, BiasBlock) for f in term[0])))
    found = {f.given: f for factors, _ in terms for f in factors if isinstance(f, Projection)}
    require(set(found) == set(inputs))
    require(terms == polynomial(*bias, *(([own], 1) for own in found.values())))
    return [_GateInput(found[own], polynomial() if at else bias) for at, own in enumerate(inputs)]


def _gates(terms: Formula, function: str) -> list[Gate]:
    factors = {factor for term, _ in terms for factor in term}
    return [own for own in factors if isinstance(own, Gate) and own.function == function]


def _the(candidates: Iterator[Any]) -> Any:
    if (found := next(candidates, None)) is None:
        raise NoMatch
    return found


def _lstm(x: StepInput, c: StepInput, h: StepInput, new_c: Formula, new_h: Formula) -> list[Any]:
    """For each gate, the `_GateInput` of the input and that of the hidden state."""
    squashed = Gate("tanh", new_c)
    o = _the(o for o in _gates(new_h, "logistic") if new_h == polynomial(([o, squashed], 1)))
    i, f, g = _the(
        (i, f, g)
        for i, f in itertools.permutations(_gates(new_c, "logistic"), 2)
        for g in _gates(new_c, "tanh")
        if new_c == polynomial(([f, c], 1), ([i, g], 1))
    )
    return [_affine(gate.argument, x, h) for gate in (i, f, g, o)]


def _gru(x: StepInput, h: StepInput, new_h: Formula) -> list[Any]:
    z, n = _the(
        (z, n)
        for z, n in itertools.product(_gates(new_h, "logistic"), _gates(new_h, "tanh"))
        if new_h == polynomial(([n], 1), ([z, n], -1), ([z, h], 1))
    )
    r = _the(iter(_gates(n.argument, "logistic")))
    plain = polynomial(*(term for term in n.argument if r not in term[0]))
    reset = polynomial(*((term - {r}, number) for term, number in n.argument if r in term))
    return [
        *(_affine(gate.argument, x, h) for gate in (r, z)),
        _affine(plain, x) + _affine(reset, h),
    ]


def _matrix(gates: Sequence[_GateInput]) -> Operand:
    weight = gates[0].projection.weight
    for other in (gate.projection.weight for gate in gates):
        require(other.seeing(weight.view).is_same(weight))
    return Operand.of(weight, *(gate.projection.block for gate in gates))


def _bias(gates: Sequence[_GateInput], vector: Callable[[Value], Array], units: int) -> Array:
    def term(factors: frozenset[BiasBlock], coefficient: float) -> Array | np.float32:
        blocks = (vector(own.value).reshape(-1, units)[own.block] for own in factors)
        return math.prod(blocks, start=np.float32(coefficient))

    zeros = np.zeros(units, np.float32)
    return jnp.concatenate([sum(itertools.starmap(term, gate.bias), zeros) for gate in gates])


def _with_added_bias(product: Product, bias: Array) -> Product:
    return product._replace(bias=bias if product.bias is None else product.bias + bias)


@dataclasses.dataclass(frozen=True)
class _Biased:
    """The cell's biases stay among the float parameters, so they are added when it runs."""

    layer: Layer
    biases: Sequence[Array]

    def run(self, compute: Callable[[Products], Any], seen: Any) -> Any:
        def biased(products: Products) -> Any:
            pairs = zip(products, self.biases, strict=True)
            return compute(tuple(itertools.starmap(_with_added_bias, pairs)))

        return self.layer.run(biased, seen)


def _new_state(scan: Scan, body: Graph, units: int) -> list[Formula]:
    """Of a step that has one input, and whose outputs are its new state."""
    varying = body.inputs[len(scan.constants) :]
    symbols = [
        formulas.given_vector(value, units) or constant
        for value, constant in zip(body.inputs, scan.constants, strict=False)
    ]
    symbols += [formulas.given_rows(value, symbol(StepInput(value))) for value in varying]
    results = body.run(*symbols, step=functools.partial(formulas.evaluate, units))
    require(all(isinstance(own, formulas.Blocks) for own in results))
    require(all(own == formulas.given_rows(varying[0], own.items[0]) for own in results))
    return [own.items[0] for own in results]


def steers_derivatives(scan: Scan) -> bool:
    """Whether the step says how to differentiate it, which its formula does not show."""
    names = {equation.primitive.name for equation in all_equations(opened(scan.program))}
    return bool(names & {"stop_gradient", "custom_jvp_call", "custom_vjp_call", "remat2", "name"})


def recurrence_in(scan: Scan, values: Values) -> LayerCall:
    """Raises `NoMatch` for any other scan."""
    count, body = len(scan.carry), scan.body
    require(count in (1, 2) and len(scan.xs) == 1 and scan.node.params["length"] != 0)
    *state, x = map(StepInput, body.inputs[len(scan.constants) :])
    shape = state[0].value.shape
    require(shape and isinstance(shape[-1], int) and shape[-1] > 1)
    require(all(own.value.shape == shape for own in state))
    require(x.value.shape and x.value.shape[:-1] == shape[:-1])
    require(all(own.value.dtype == np.float32 for own in (*state, x)))
    results = _new_state(scan, body, shape[-1])
    if count == 1:
        order, gates = [0], _gru(x, state[0], results[0])
    else:
        order = [0, 1] if len(results[0]) == 2 else [1, 0]  # c is the sum of two terms.
        c, h = order
        gates = _lstm(x, state[c], state[h], results[c], results[h])
    require(all(own == results[order[-1]] for own in results[count:]))
    sides = list(zip(*gates, strict=True))
    matrices = tuple(map(_matrix, sides))
    require(len({(*own.weight.indices, *own.blocks[0].shape[:-2]) for own in matrices}) == 1)

    constants = dict(zip(body.inputs, scan.constants, strict=False))
    biases = [_bias(side, lambda value: values(constants[value]), shape[-1]) for side in sides]
    carry, xs = [values(scan.carry[at]) for at in order], values(scan.xs[0])
    kind = GRU if count == 1 else LSTM

    def compute(spec: LayerSpec, own: State) -> list[Array]:
        layer = Layer.frozen(spec, own)
        layer = dataclasses.replace(layer, products=_Biased(layer, biases))
        recurrence = Recurrence(kind.name, True, scan.node.params["reverse"], keep_order=True)
        first = carry[0] if count == 1 else tuple(carry)
        last, ys = recur(layer, recurrence, np.float32, xs, first, None)
        final = [last] if count == 1 else [last[at] for at in order]
        return final + [ys] * (len(scan.node.outputs) - count)

    return LayerCall(kind, matrices, None, compute)
