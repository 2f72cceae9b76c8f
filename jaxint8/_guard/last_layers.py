"""Watches the last layers of a model, whose errors a mean, an `argmax` or a sum would hide."""

import math
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxint8._graph.dependence import Last
from jaxint8._guard.float_error import float_error
from jaxint8._guard.output_error import Error, Outputs, summarise, worst_error
from jaxint8._layers.kind import LayerSpec
from jaxint8._layers.layer import HOOK, from_state
from jaxint8._models.host import Host
from jaxint8._running.batches import Batch
from jaxint8._running.listening import Log, Probe, result_stride
from jaxint8._running.probe import own_products
from jaxint8._running.runner import Candidate, Runner

# A residual branch carries the errors of all the layers before it, and only a part of the result.
_BRANCH_ALLOWANCE = 2


class Observed(NamedTuple):
    """The outputs and the last layers' results of one version of a model on one batch."""

    outputs: Outputs
    layers: dict[str, list[np.ndarray]]  # Some rows of the results of each call.


@np.errstate(invalid="ignore")  # Masked rows may be infinite.
def _typical_row_error(expected: np.ndarray, actual: np.ndarray) -> float:
    values, errors = (own.astype(np.float64) for own in (expected, actual - expected))
    spreads = values.std(1) if values.shape[1] > 1 else np.abs(values[:, 0])
    ratios = np.sqrt(np.square(errors).mean(1))[spreads > 0] / spreads[spreads > 0]
    return float(np.median(np.nan_to_num(ratios, nan=math.inf))) if len(ratios) else 0.0


class Watcher:
    """Runs versions of one model, and compares what they did."""

    def __init__(self, host: Host, specs: Sequence[LayerSpec], hidden: Sequence[Last]) -> None:
        by_name = {spec.name: spec for spec in (*specs, *host.frozen)}
        self._hidden = {by_name[last.label]: last for last in hidden if last.label in by_name}
        self._own = {spec: own_products(host, spec) for spec in self._hidden}
        self._log = Log(pure=True, of_results=True)
        self._runners = weakref.WeakKeyDictionary[Runner, Runner]()

    def _watched(self, model: Candidate) -> Candidate:
        if model.runner not in self._runners:
            self._runners[model.runner] = model.runner.also_replacing(list(self._hidden))
        states = dict(model.states)
        for spec, own in self._own.items():
            if state := states.get(spec.name):
                own = state[HOOK] if HOOK in state else from_state(spec, state)
            states[spec.name] = {HOOK: Probe.of(spec, own, self._log)}
        return Candidate(self._runners[model.runner], states)

    def observe(self, model: Candidate, batch: Batch) -> Observed:
        if not self._hidden:
            return Observed(summarise(model(batch)), {})
        outputs = self._watched(model)(batch)
        calls, layers = self._log.take(outputs), {}
        for spec, last in self._hidden.items():
            own = [call.inputs[0] for call in calls if call.spec == spec and call.inputs]
            # In a scan over layers, only the last one is a head.
            layers[spec.name] = own[-1:] if last.repeats and spec.stack else own
        return Observed(summarise(outputs), layers)

    def _layer_errors(
        self, expected: Sequence[Observed], actual: Sequence[Observed]
    ) -> Iterator[Error]:
        for spec, last in self._hidden.items():
            pairs = []
            for batch in zip(expected, actual, strict=True):
                # The two may have taken other branches, or another number of steps.
                calls = zip(*(own.layers[spec.name] for own in batch), strict=False)
                if both := [(a, b) for a, b in calls if a.shape == b.shape and a.size]:
                    pairs.append(_thinned(both))
            for width in {a.shape[1] for a, _ in pairs}:
                own = [pair for pair in pairs if pair[0].shape[1] == width]
                if last.follows_choice:  # The rows after a changed token have other values.
                    value = _typical_row_error(*map(np.concatenate, zip(*own, strict=True)))
                else:
                    value = float_error(own)
                allowance = _BRANCH_ALLOWANCE if last.is_bypassed else 1
                yield Error(value / allowance, f"layer '{spec.name}'")

    def error(self, expected: Sequence[Observed], actual: Sequence[Observed]) -> Error:
        """Returns the worst error among the model's outputs and its last layers' results."""
        outputs = worst_error(*([own.outputs for own in side] for side in (expected, actual)))
        return max([outputs, *self._layer_errors(expected, actual)], key=lambda own: own.value)


def _thinned(calls: Sequence[tuple[np.ndarray, np.ndarray]]) -> Any:
    """Samples one batch's expected and actual rows, from the calls as wide as the first."""
    same = [pair for pair in calls if pair[0].shape[1] == calls[0][0].shape[1]]
    sides = [np.concatenate(side) for side in zip(*same, strict=True)]
    return tuple(side[:: result_stride(*side.shape)] for side in sides)
