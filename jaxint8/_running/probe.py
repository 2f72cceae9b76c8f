"""Runs the float model and collects what each product is fed, inside scans and remat too."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxint8._layers import stacks
from jaxint8._layers.kind import LayerSpec, Matrix
from jaxint8._layers.layer import HOOK, Seen, to_state
from jaxint8._models.host import Host, States, Survey
from jaxint8._ops.operation import Products
from jaxint8._ops.product import Product
from jaxint8._ops.weights import float_weights
from jaxint8._running.batches import Batch, misfit
from jaxint8._running.runner import Candidate, Runner


class Call(NamedTuple):
    spec: LayerSpec
    position: int  # In the stack, flattened.
    rows: int
    steps: int
    inputs: tuple[np.ndarray, ...]  # For each product, the rows that count.


def float_product(spec: LayerSpec, matrices: Sequence[Matrix]) -> Product:
    gates = spec.kind.gates
    return stacks.stacked([Product(float_weights(k, gates), b) for k, b in matrices], spec.stack)


def float_products(host: Host, spec: LayerSpec) -> Products:
    matrices = stacks.float_matrices(spec, host.float_params(spec))
    return tuple(float_product(spec, by_slice) for by_slice in matrices)


class _Log:
    def __init__(self, pure: bool = False) -> None:
        self.pure = pure
        self.calls: list[Call] = []
        self.order: dict[LayerSpec, int] = {}  # Callbacks may arrive in any order.

    def receive(self, spec: LayerSpec, rows: int, steps: int, position: Any, inputs: Any) -> Any:
        # Copies, as XLA reuses these buffers.
        kept = [np.array(x) if m is None else np.asarray(x)[np.asarray(m)] for x, m in inputs]
        self.calls.append(Call(spec, int(np.asarray(position)), rows, steps, tuple(kept)))
        return np.True_


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=["products", "position"],
    meta_fields=["spec", "log"],
)
@dataclasses.dataclass(frozen=True)
class _Probe:
    products: Products
    position: Any
    spec: LayerSpec
    log: _Log

    def run(self, compute: Callable[[Products], Any], seen: Callable[[Any], Seen] | None) -> Any:
        result = compute(self.products)
        if seen:
            inputs, rows, steps = seen(result)
            self.log.order.setdefault(self.spec, len(self.log.order))
            receive = functools.partial(self.log.receive, self.spec, rows, steps)
            if self.log.pure:  # It runs only if something depends on it.
                operands = jax.lax.stop_gradient((self.position, inputs))
                done = jax.pure_callback(receive, np.True_, *operands, vmap_method="sequential")
                return jax.tree.map(lambda y: jax.numpy.where(done, y, 0), result)
            jax.debug.callback(receive, self.position, inputs)
        return result


def survey_model(host: Host, method: Any, batch: Batch) -> Survey:
    surveys = []

    def survey(arrays: list[Any]) -> None:
        surveys.append(host.survey(method, *batch.with_arrays(arrays)))

    try:
        jax.eval_shape(survey, batch.arrays())
    except Exception as error:
        raise misfit(0, batch, error) from error
    return surveys[0]


class Probing:
    """A float model with a probe in each supported layer."""

    def __init__(self, host: Host, method: Any, first: Batch) -> None:
        self._host, self._method, self._log = host, method, _Log()
        self.survey = survey_model(host, method, first)
        self._attach(list(self.survey.layers.values()))
        try:
            self._runner.program(self._states, first)
        except Exception:
            # Newer versions of Flax refuse a side effect inside nn.scan.
            self._log = _Log(pure=True)
            self._attach(list(self.survey.layers.values()))
            self._refuse_layers_that_fail(first)
            self._attach(list(self.survey.layers.values()))

    def _attach(self, specs: Sequence[LayerSpec]) -> None:
        def probe(spec: LayerSpec) -> _Probe:
            positions = np.arange(np.prod(spec.stack, dtype=int), dtype=np.int32)
            products = float_products(self._host, spec)
            return _Probe(products, positions.reshape(spec.stack), spec, self._log)

        self._states: States = {spec.name: {HOOK: probe(spec)} for spec in specs}
        self._runner = Runner(self._host, specs, self._method)

    def _refuse_layers_that_fail(self, batch: Batch) -> None:
        """Finds the layers that the model cannot do without the float parameters of."""

        def trace(specs: Sequence[LayerSpec]) -> None:
            states = {spec.name: self._states[spec.name] for spec in specs}
            Runner(self._host, specs, self._method).trace(states, batch)

        try:
            trace([])
        except Exception as error:
            raise misfit(0, batch, error) from error
        for spec in list(self.survey.layers.values()):
            try:
                trace([spec])
            except Exception as error:
                detail = f"{type(error).__name__}: {error}".splitlines()[0][:120]
                reason = f"the model uses its float parameters in another way ({detail})"
                self.survey.refuse(spec.path, spec.kind.name, reason)

    def run(self, index: int, batch: Batch) -> tuple[list[Call], int]:
        """The layers' calls in the model's order, and the multiply-adds outside those layers."""
        try:
            program = self._runner.program(self._states, batch)
        except Exception as error:
            raise misfit(index, batch, error) from error
        jax.block_until_ready(self._runner.prepared(self._states, batch)())
        jax.effects_barrier()
        calls, self._log.calls = self._log.calls, []
        return sorted(calls, key=lambda c: self._log.order[c.spec]), program.other_multiply_adds


def float_reference(host: Host, survey: Survey, method: Any) -> Candidate:
    """The model as it is, except that our own modules compute in float too."""
    specs = [spec for path, spec in survey.layers.items() if path in survey.on_the_fly]
    states = {spec.name: to_state(spec.kind, float_products(host, spec)) for spec in specs}
    return Candidate(Runner(host, specs, method), states)
