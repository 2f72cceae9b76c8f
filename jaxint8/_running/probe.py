"""Runs the float model and collects what each product is fed, inside scans and remat too."""

import collections
import dataclasses
import functools
import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxint8._graph.bodies import opened
from jaxint8._graph.work import multiply_adds, optional_equations, repeated_equations
from jaxint8._layers import stacks
from jaxint8._layers.kind import LayerSpec
from jaxint8._layers.layer import HOOK, checked_products, to_state
from jaxint8._models.api import States
from jaxint8._models.arrays import abstract, float_leaves
from jaxint8._models.host import Host
from jaxint8._models.survey import Survey, by_name, owner_of
from jaxint8._models.traced_survey import find_weights
from jaxint8._ops import product
from jaxint8._ops.operation import Products
from jaxint8._ops.typed import mesh_axes_of
from jaxint8._running.batches import Batch
from jaxint8._running.listening import Call, Log, Probe, Returned
from jaxint8._running.misfit import explaining_failure
from jaxint8._running.runner import Candidate, Runner

T = TypeVar("T")


class Probed(NamedTuple):
    calls: list[Call]  # They are in the model's order.
    other_multiply_adds: int  # The work outside the probed layers.
    outputs: Any  # None unless they may show a NaN among the model's arrays.
    output_shapes: Sequence[tuple[int, ...]]
    ran: dict[tuple[str, int], bool]  # Whether each layer's nth call in a branch or a loop ran.


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Shapes:
    of_leaves: tuple[tuple[int, ...], ...]


def _results(
    log: Log, wanted: bool, model: Callable[[], Any]
) -> tuple[Any, _Shapes, Returned, int]:
    """Runs the model, and returns its outputs, their shapes, the probes' arrays and a dummy.

    Unless the outputs are `wanted` they are None, and XLA leaves out the last matmul. The dummy is
    a result to wait for.
    """
    with log.returning() as returned:
        outputs = model()
    shapes = _Shapes(tuple(jax.typeof(y).shape for y in jax.tree.leaves(outputs)))
    return outputs if wanted else None, shapes, returned, 0


def own_products(host: Host, spec: LayerSpec) -> Products:
    """Returns the products that the layer has in this model, for a hook to compute with."""
    if spec in host.frozen:
        return checked_products(spec, host.frozen_state(spec))
    return stacks.borrowed_products(spec, host.float_params(spec))


def fitting(host: Host, method: Any) -> Callable[[Batch], bool]:
    """Returns a function that says whether the model's call accepts a batch."""
    return lambda batch: Runner(host, (), method).fits({}, batch)


def _traced(host: Host, method: Any, function: Callable[..., T], batch: Batch) -> T:
    """Returns `function(method, args, kwargs)`, called on tracers of the batch's arrays."""
    results = []
    with explaining_failure(host, method, 0, batch):
        jax.eval_shape(
            lambda own: results.append(function(method, *batch.with_arrays(own))), batch.arrays()
        )
    return results[0]


def survey_model(host: Host, method: Any, batch: Batch) -> Survey:
    """Finds the model's layers that are modules, by tracing it on the batch."""
    survey = _traced(host, method, host.api.survey, batch)
    for spec in list(survey.layers.values()):
        params = jax.tree.leaves(abstract(host.float_params(spec)))
        # A replaced module's results would lose this sharding. A traced weight keeps it.
        if any(map(mesh_axes_of, params)) and spec.path not in survey.on_the_fly:
            survey.refuse(spec.path, spec.kind.name, "its parameters lie on explicit mesh axes")
    by_name(survey.layers | {spec.path: spec for spec in host.frozen})
    return survey


def survey_weights(host: Host, method: Any, batch: Batch, survey: Survey) -> None:
    """Adds the layers that are not modules, once it is known which modules are refused."""
    _traced(host, method, functools.partial(find_weights, host, survey), batch)
    by_name(survey.layers)


class Probing:
    """A float model with a probe in each supported layer."""

    def __init__(self, host: Host, method: Any, survey: Survey, first: Batch) -> None:
        self._host, self._method, self._log = host, method, Log()
        self.survey = survey
        modules = list(survey.layers.values())
        survey_weights(host, method, first, survey)
        self._attach(list(survey.layers.values()))
        try:
            (self._runner.program if first.has_values else self._runner.trace)(self._states, first)
        except Exception:
            # Newer versions of Flax refuse a side effect inside nn.scan.
            self._log = Log(pure=True)
            self._attach(modules)
            self._refuse_layers_that_fail(modules, first)
            survey_weights(host, method, first, survey)
            self._attach(list(survey.layers.values()))

    def _attach(self, specs: Sequence[LayerSpec]) -> None:
        specs = [*specs, *self._host.frozen]
        self._states: States = {
            spec.name: {HOOK: Probe.of(spec, own_products(self._host, spec), self._log)}
            for spec in specs
        }
        self._sites = weakref.WeakKeyDictionary[Any, list[Call]]()
        # Their arrays are checked for NaN anyway.
        layers = {path for spec in specs for path in spec.stored_at}
        others = [x for path, x in self._host.arrays().items() if owner_of(path, layers) is None]
        # A pure callback runs only if the outputs are computed.
        wanted = self._log.pure or any(np.isnan(x).any() for x in float_leaves(others))
        self._runner = Runner(
            self._host, specs, self._method, functools.partial(_results, self._log, wanted)
        )

    def _refuse_layers_that_fail(self, specs: Sequence[LayerSpec], batch: Batch) -> None:
        """Refuses each layer whose replacement makes the model's call fail."""

        def trace(specs: Sequence[LayerSpec]) -> None:
            states = {spec.name: self._states[spec.name] for spec in specs}
            Runner(self._host, specs, self._method).trace(states, batch)

        with explaining_failure(self._host, self._method, 0, batch):
            trace([])
        for spec in specs:
            try:
                trace([spec])
            except Exception as error:
                detail = f"{type(error).__name__}: {error}".splitlines()[0][:120]
                reason = f"the call fails when it is replaced ({detail})"
                self.survey.refuse(spec.path, spec.kind.name, reason)

    def fits(self, batch: Batch) -> bool:
        return self._runner.fits(self._states, batch)

    def outline(self, index: int, batch: Batch) -> Probed:
        """Returns the layers' calls from a trace alone, without values.

        Every branch counts, and a `while_loop` counts once.
        """
        with explaining_failure(self._host, self._method, index, batch):
            jaxpr = opened(self._runner.trace(self._states, batch).jaxpr)
        sites = ((self._log.site_of(own), repeats) for own, repeats in repeated_equations(jaxpr))
        calls = [call for call, repeats in sites if call for _ in range(repeats)]
        return Probed(calls, multiply_adds(jaxpr), None, (), {})

    def run(self, index: int, batch: Batch) -> Probed:
        with explaining_failure(self._host, self._method, index, batch):
            program, call = self._runner.program(self._states, batch)
        outputs, shapes, returned, done = call()
        calls = self._log.take((outputs, done), returned)
        if program.call not in self._sites:
            traced = map(self._log.site_of, optional_equations(opened(program.jaxpr)))
            self._sites[program.call] = [own for own in traced if own and own.inputs]
        heard, counts, ran = {own.site for own in calls}, collections.Counter[str](), {}
        for own in self._sites[program.call]:
            ran[own.spec.name, counts[own.spec.name]] = own.site in heard
            counts[own.spec.name] += 1
        return Probed(calls, program.other_multiply_adds, outputs, shapes.of_leaves, ran)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Borrowing:
    """A `Hook` that only computes with the float model's own weights."""

    products: Products

    def run(self, compute: Callable[[Products], T], seen: Any) -> T:
        return compute(self.products)


def float_reference(host: Host, survey: Survey, method: Any) -> Candidate:
    """Returns the float model to compare with, in which our drop-in modules use float too.

    A large half-precision matrix is multiplied in pieces, since XLA would widen it whole.
    """
    specs = [spec for path, spec in survey.layers.items() if path in survey.on_the_fly]
    states = {
        spec.name: to_state(spec.kind, stacks.float_products(spec, host.float_params(spec)))
        for spec in specs
    }
    for spec in survey.layers.values():
        is_large = spec.is_plain and math.prod(spec.shapes[0]) > product.MOST_WEIGHTS_WIDENED
        if is_large and jnp.dtype(spec.dtype).itemsize < 4 and spec.is_module and spec not in specs:
            specs.append(spec)
            states[spec.name] = {HOOK: _Borrowing(own_products(host, spec))}
    return Candidate(Runner(host, specs, method), states)
