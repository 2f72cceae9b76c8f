"""Runs the float model and collects what each product is fed, inside scans and remat too."""

import dataclasses
import functools
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxint8._graph.bodies import opened
from jaxint8._graph.work import multiply_adds, repeated_equations
from jaxint8._layers import stacks
from jaxint8._layers.kind import LayerSpec
from jaxint8._layers.layer import HOOK, Seen, checked_products, to_state
from jaxint8._models.host import Host, States
from jaxint8._models.survey import Survey, by_name
from jaxint8._models.weights_host import find_weights
from jaxint8._numerics.window import Window
from jaxint8._ops.operation import Products
from jaxint8._running.batches import Batch
from jaxint8._running.misfit import explaining_failure
from jaxint8._running.runner import Candidate, Runner

T = TypeVar("T")
_SENDER = "jaxint8_sender_"


class Call(NamedTuple):
    spec: LayerSpec
    position: int  # In the stack, flattened.
    rows: int
    steps: int
    inputs: tuple[np.ndarray, ...]  # For each product, the rows that count. A look-up has none.
    window: Window | None


class Probed(NamedTuple):
    calls: list[Call]  # In the model's order.
    other_multiply_adds: int  # Outside those layers.
    outputs: Any


class _Log:
    def __init__(self, pure: bool = False) -> None:
        self.pure = pure
        self.calls: list[Call] = []
        self.order: dict[LayerSpec, int] = {}  # Callbacks may arrive in any order.
        self.senders: list[Call] = []  # As they were traced, without values.

    def _kept(self, x: np.ndarray) -> np.ndarray:
        """A copy, as XLA reuses its buffers. Layers with one input share it."""
        recent = (own for call in self.calls[-4:] for own in call.inputs if own.shape == x.shape)
        same = (own for own in recent if np.array_equal(own[:1], x[:1]) and np.array_equal(own, x))
        found = next(same, None)
        return np.array(x) if found is None else found

    def receive(self, call: Call, position: Any, inputs: Any) -> Any:
        kept = [
            self._kept(np.asarray(x)) if m is None else np.asarray(x)[np.asarray(m)]
            for x, m in inputs
        ]
        self.calls.append(call._replace(position=int(np.asarray(position)), inputs=tuple(kept)))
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
            inputs, rows, steps, window = seen(result)
            self.log.order.setdefault(self.spec, len(self.log.order))
            operands = jax.lax.stop_gradient((self.position, inputs))
            empty = tuple(np.zeros((0, x.shape[1]), np.float32) for x, _ in inputs)
            done = self._sender(Call(self.spec, 0, rows, steps, empty, window))(*operands)
            if self.log.pure:  # It runs only if something depends on it.
                return jax.tree.map(lambda y: jnp.where(done, y, 0), result)
        return result

    def _sender(self, call: Call) -> Callable[[Any, Any], Any]:
        """Under `vmap`, the mapped rows go as one call, as they do through the operation."""
        receive = functools.partial(self.log.receive, call)
        scope = f"{_SENDER}{len(self.log.senders)}"
        self.log.senders.append(call)

        @jax.custom_batching.custom_vmap
        def send(position: Any, inputs: Any) -> Any:
            with jax.named_scope(scope):
                if self.log.pure:
                    return jax.pure_callback(receive, np.True_, position, inputs)
                jax.debug.callback(receive, position, inputs)
            return jnp.array(True)

        @send.def_vmap
        def _(size: int, mapped: Any, position: Any, inputs: Any) -> tuple[Any, bool]:
            inputs = jax.tree.map(
                lambda x, is_mapped: x if is_mapped else jnp.broadcast_to(x, (size, *x.shape)),
                inputs,
                mapped[1],
            )
            if mapped[0]:
                return jax.lax.map(lambda own: send(*own), (position, inputs)).all(), False
            folded = jax.tree.map(lambda x: x.reshape(size * x.shape[1], *x.shape[2:]), inputs)
            return self._sender(call._replace(rows=size * call.rows))(position, folded), False

        return send


def fitting(host: Host, method: Any) -> Callable[[Batch], bool]:
    """Says whether the model's call takes a batch."""
    return lambda batch: Runner(host, (), method).fits({}, batch)


def _traced(host: Host, method: Any, function: Callable[..., T], batch: Batch) -> T:
    """`function(method, args, kwargs)`, on arrays that have only shapes."""
    results = []
    with explaining_failure(host, method, 0, batch):
        jax.eval_shape(
            lambda own: results.append(function(method, *batch.with_arrays(own))), batch.arrays()
        )
    return results[0]


def survey_model(host: Host, method: Any, batch: Batch) -> Survey:
    """Of its modules."""
    survey = _traced(host, method, host.survey, batch)
    by_name(survey.layers | {spec.path: spec for spec in host.frozen})
    return survey


def survey_weights(host: Host, method: Any, batch: Batch, survey: Survey) -> None:
    """Adds the layers that are no modules, once it is known which modules are refused."""
    _traced(host, method, functools.partial(find_weights, host, survey), batch)
    by_name(survey.layers)


class Probing:
    """A float model with a probe in each supported layer."""

    def __init__(self, host: Host, method: Any, survey: Survey, first: Batch) -> None:
        self._host, self._method, self._log = host, method, _Log()
        self.survey = survey
        modules = list(survey.layers.values())
        survey_weights(host, method, first, survey)
        self._attach(list(survey.layers.values()))
        try:
            (self._runner.program if first.has_values else self._runner.trace)(self._states, first)
        except Exception:
            # Newer versions of Flax refuse a side effect inside nn.scan.
            self._log = _Log(pure=True)
            self._attach(modules)
            self._refuse_layers_that_fail(modules, first)
            survey_weights(host, method, first, survey)
            self._attach(list(survey.layers.values()))

    def _attach(self, specs: Sequence[LayerSpec]) -> None:
        def probe(spec: LayerSpec) -> _Probe:
            positions = np.arange(np.prod(spec.stack, dtype=int), dtype=np.int32)
            if spec in self._host.frozen:
                products = checked_products(spec, self._host.frozen_state(spec))
            else:
                products = stacks.borrowed_products(spec, self._host.float_params(spec))
            return _Probe(products, positions.reshape(spec.stack), spec, self._log)

        specs = [*specs, *self._host.frozen]
        self._states: States = {spec.name: {HOOK: probe(spec)} for spec in specs}
        self._runner = Runner(self._host, specs, self._method)

    def _refuse_layers_that_fail(self, specs: Sequence[LayerSpec], batch: Batch) -> None:
        """Finds the layers that the model cannot do without the float parameters of."""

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
        """From a trace alone. Every branch counts, and a `while_loop` counts once."""
        with explaining_failure(self._host, self._method, index, batch):
            jaxpr = opened(self._runner.trace(self._states, batch).jaxpr)
        calls = []
        for equation, repeats in repeated_equations(jaxpr):
            found = re.search(rf"{_SENDER}(\d+)", str(equation.source_info.name_stack))
            if found and equation.primitive.name.endswith("callback"):
                calls += [self._log.senders[int(found[1])]] * repeats
        return Probed(calls, multiply_adds(jaxpr), None)

    def run(self, index: int, batch: Batch) -> Probed:
        with explaining_failure(self._host, self._method, index, batch):
            program, call = self._runner.program(self._states, batch)
        outputs = jax.block_until_ready(call())
        jax.effects_barrier()
        calls, self._log.calls = self._log.calls, []
        calls.sort(key=lambda call: self._log.order[call.spec])
        return Probed(calls, program.other_multiply_adds, outputs)


def float_reference(host: Host, survey: Survey, method: Any) -> Candidate:
    """The model as it is, except that our own modules compute in float too."""
    specs = [spec for path, spec in survey.layers.items() if path in survey.on_the_fly]
    states = {
        spec.name: to_state(spec.kind, stacks.float_products(spec, host.float_params(spec)))
        for spec in specs
    }
    return Candidate(Runner(host, specs, method), states)
