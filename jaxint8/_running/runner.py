"""Runs a model with some layers replaced, compiling once for each shape of batch."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import jaxprs_in_params

from jaxint8._layers.kind import LayerSpec
from jaxint8._models.host import Host, States
from jaxint8._running.batches import Batch

_MOST_PROGRAMS = 64  # Ragged data must not keep a program for every shape.


class Program(NamedTuple):
    call: Any
    other_multiply_adds: int  # Outside our operations: convolutions, attention scores and so on.


def _count_multiply_adds(jaxpr: Any) -> int:
    """A `while_loop` counts once, as its length is unknown."""
    total = 0
    for equation in jaxpr.eqns:
        name, params = equation.primitive.name, equation.params
        if "jaxint8." in str(equation.source_info.name_stack):
            continue
        if name == "dot_general":
            left = equation.invars[0].aval.shape
            depth = math.prod(left[axis] for axis in params["dimension_numbers"][0][0])
            total += equation.outvars[0].aval.size * depth
        elif name == "conv_general_dilated":
            kernel = equation.invars[1].aval
            features = kernel.shape[params["dimension_numbers"].rhs_spec[0]]
            total += equation.outvars[0].aval.size * kernel.size // max(features, 1)
        else:
            inner = max(map(_count_multiply_adds, jaxprs_in_params(params)), default=0)
            total += inner * (params["length"] if name == "scan" else 1)
    return total


class Runner:
    def __init__(self, host: Host, specs: Sequence[LayerSpec], method: Any) -> None:
        self._host, self._specs, self._method = host, tuple(specs), method
        self._variables = jax.tree.map(jax.numpy.asarray, host.variables)
        self._programs: dict[Any, Program] = {}

    def trace(self, states: States, batch: Batch) -> Any:
        def call(variables: Any, states: States, arrays: list[Any]) -> Any:
            args, kwargs = batch.with_arrays(arrays)
            return self._host.call(variables, self._specs, states, self._method, args, kwargs)

        return jax.jit(call).trace(self._variables, states, batch.arrays())

    def program(self, states: States, batch: Batch) -> Program:
        """`states` must have the same structure in every call."""
        key = batch.signature()
        if key not in self._programs:
            if len(self._programs) == _MOST_PROGRAMS:
                self._programs.clear()
                jax.clear_caches()  # JAX also keeps traces of every shape, for thousands of them.
            traced = self.trace(states, batch)
            call = traced.lower().compile()
            self._programs[key] = Program(call, _count_multiply_adds(traced.jaxpr.jaxpr))
        return self._programs[key]

    def prepared(self, states: States, batch: Batch) -> Callable[[], Any]:
        call = self.program(states, batch).call
        return functools.partial(call, self._variables, states, batch.arrays())


class Candidate(NamedTuple):
    """One version of a model, as a function of a batch."""

    runner: Runner
    states: States

    def prepared(self, batch: Batch) -> Callable[[], Any]:
        return self.runner.prepared(self.states, batch)

    def __call__(self, batch: Batch) -> Any:
        return self.prepared(batch)()
