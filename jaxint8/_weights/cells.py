"""Reads a scan as an LSTM or a GRU over the whole sequence."""

import contextlib
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxint8._graph.bodies import all_equations, opened
from jaxint8._graph.graph import Node, Value
from jaxint8._graph.views import NoMatch, require
from jaxint8._layers.kind import LayerSpec
from jaxint8._layers.layer import Layer, State
from jaxint8._layers.recurrent.kind import GRU, LSTM, recur
from jaxint8._numerics.arrays import Array
from jaxint8._ops.operation import Products
from jaxint8._ops.product import Product
from jaxint8._ops.recurrent import Recurrence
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
from jaxint8._weights.steps import Inputs, Step


class _GateInput(NamedTuple):
    """The projection and the bias that one gate gets from one of the two matmuls."""

    projection: Projection
    bias: Formula


class _Cell(NamedTuple):
    """What a step was recognised as.

    Attributes:
        gates: For each gate, what it gets from the input and what from the hidden state.
        order: The places of c and h, or of h alone, among the scan's carries.
    """

    recurrence: Recurrence
    gates: list[list[_GateInput]]
    order: list[int]


def _projections(terms: Formula) -> list[Projection]:
    return [own for factors, _ in terms for own in factors if isinstance(own, Projection)]


def _affine(terms: Formula, *inputs: Formula) -> list[_GateInput]:
    """Reads the sum of a projection of each input and a bias, which goes with the first."""
    bias = polynomial(*(term for term in terms if all(isinstance(f, BiasBlock) for f in term[0])))
    found = {own.given: own for own in _projections(terms)}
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


def _lstm(x: Formula, state: Sequence[Value], new: Sequence[Formula]) -> _Cell:
    order = [0, 1] if len(new[0]) == 2 else [1, 0]  # c is the sum of two terms.
    (c, h), (new_c, new_h) = (StepInput(state[at]) for at in order), (new[at] for at in order)
    squashed = Gate("tanh", new_c)
    o = _the(o for o in _gates(new_h, "logistic") if new_h == polynomial(([o, squashed], 1)))
    i, f, g = _the(
        (i, f, g)
        for i, f in itertools.permutations(_gates(new_c, "logistic"), 2)
        for g in _gates(new_c, "tanh")
        if new_c == polynomial(([f, c], 1), ([i, g], 1))
    )
    gates = [_affine(gate.argument, x, symbol(h)) for gate in (i, f, g, o)]
    return _Cell(Recurrence("lstm"), gates, order)


def _gru(x: Formula, state: Sequence[Value], new: Sequence[Formula]) -> _Cell:
    h = StepInput(state[0])
    z, n, update_writes = _the(
        (z, n, weighed is n)
        for z, n in itertools.product(_gates(new[0], "logistic"), _gates(new[0], "tanh"))
        for weighed, other in itertools.permutations((h, n))
        if new[0] == polynomial(([other], 1), ([z, other], -1), ([z, weighed], 1))
    )
    if resets := _gates(n.argument, "logistic"):
        r = resets[0]
        plain = polynomial(*(term for term in n.argument if r not in term[0]))
        reset = polynomial(*((term - {r}, number) for term, number in n.argument if r in term))
        candidate = _affine(plain, x) + _affine(reset, symbol(h))
    else:
        r = _the(r for own in _projections(n.argument) for r in _gates(own.given, "logistic"))
        candidate = _affine(n.argument, x, polynomial(([r, h], 1)))
    gates = [*(_affine(gate.argument, x, symbol(h)) for gate in (r, z)), candidate]
    return _Cell(
        Recurrence("gru", resets_first=not resets, update_writes=update_writes), gates, [0]
    )


def _cell(step: Step, new: Sequence[Formula]) -> tuple[_Cell, Inputs]:
    """Reads the formulas of a step whose outputs are all its new hidden state."""
    for inputs in step.inputs:
        with contextlib.suppress(NoMatch):
            cell = (_gru if len(step.state) == 1 else _lstm)(inputs.symbol, step.state, new)
            require(all(own == new[cell.order[-1]] for own in new[len(step.state) :]))
            return cell, inputs
    raise NoMatch


def _matrix(gates: Sequence[_GateInput]) -> Operand:
    weight = gates[0].projection.weight
    for other in (gate.projection.weight for gate in gates):
        require(other.seeing(weight.view).is_same(weight))
    return Operand.of(weight, *(gate.projection.block for gate in gates), least_depth=1)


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
    """A `Hook` that adds the cell's biases, which stay among the float parameters."""

    layer: Layer
    biases: Sequence[Array]

    def run(self, compute: Callable[[Products], Any], seen: Any) -> Any:
        def biased(products: Products) -> Any:
            pairs = zip(products, self.biases, strict=True)
            return compute(tuple(itertools.starmap(_with_added_bias, pairs)))

        return self.layer.run(biased, seen)


def steers_derivatives(node: Node) -> bool:
    """Whether a scan's step says how to differentiate it, which its formula does not show."""
    equations = all_equations(opened(node.equation.params["jaxpr"]))
    names = {equation.primitive.name for equation in equations}
    return bool(names & {"stop_gradient", "custom_jvp_call", "custom_vjp_call", "remat2", "name"})


def recurrence_in(node: Node, operands: Sequence[Any], values: Values) -> LayerCall:
    """Reads a scan or a `ProjectedScan` as a recurrent layer. Any other raises `NoMatch`.

    The step may have a mask. Where that leaves it out, it must keep its state, and each output must
    be that hidden state or zero.
    """
    step = Step(node, operands)
    count, scan = len(step.state), step.scan
    kept = [symbol(StepInput(value)) for value in step.state]
    new, condition = step.results(True)
    runs_if, idle = True, []
    if condition:
        idle = step.results(False)[0]
        if new[:count] == kept:
            runs_if, new, idle = False, idle, new
    cell, inputs = _cell(step, new)
    if condition:
        require(idle[:count] == kept and set(idle[count:]) <= {kept[cell.order[-1]], polynomial()})
    flags = step.for_all_steps(condition) if condition else None
    zeroed = [at for at, own in enumerate(idle) if not own]
    sides = list(zip(*cell.gates, strict=True))
    matrices = tuple(map(_matrix, sides))
    require(len({(*own.weight.indices, *own.blocks[0].shape[:-2]) for own in matrices}) == 1)

    vector = functools.cache(lambda value: step.constant(value, values))
    biases = [_bias(side, vector, step.shape[-1]) for side in sides]
    carry, x = [values(scan.carry[at]) for at in cell.order], values(inputs.operand)
    recurrence = dataclasses.replace(
        cell.recurrence,
        time_major=not inputs.is_batch_major,
        reverse=scan.node.params["reverse"],
        keep_order=True,
        masked=bool(condition),
    )

    def swapped(array: Any) -> Any:
        """Undoes the model's own transposes, so that XLA drops both."""
        return array.swapaxes(0, 1) if inputs.is_batch_major and array is not None else array

    def compute(spec: LayerSpec, own: State) -> list[Array]:
        layer = Layer.frozen(spec, own)
        layer = dataclasses.replace(layer, products=_Biased(layer, biases))
        first = carry[0] if count == 1 else tuple(carry)
        xs, mask = jnp.transpose(x, inputs.order), flags() == runs_if if flags else None
        last, ys = recur(layer, recurrence, np.float32, swapped(xs), first, swapped(mask))
        results = [last] if count == 1 else [last[at] for at in cell.order]
        results += [swapped(ys)] * (len(node.outputs) - count)
        places = [at for at, is_wanted in enumerate(scan.wanted) if is_wanted]
        for at in (places[at] for at in zeroed):
            results[at] = swapped(jnp.where(swapped(mask)[..., None], ys, 0))
        return [y.astype(out.dtype) for y, out in zip(results, node.outputs, strict=True)]

    return LayerCall(GRU if count == 1 else LSTM, matrices, None, compute)
