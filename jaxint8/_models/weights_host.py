"""Adds to any host the weights that none of its modules claims."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import checkify

from jaxint8._fusion.arguments import flatten
from jaxint8._fusion.trace import first_line
from jaxint8._layers.kind import LayerSpec, Params, Path
from jaxint8._layers.layer import State
from jaxint8._models.host import Host, States
from jaxint8._models.survey import Survey, owner_of
from jaxint8._weights.call import call_with_weights
from jaxint8._weights.quantized import Part, QuantizedWeight, is_quantized, with_layers
from jaxint8._weights.survey import Found, could_be_weights, find_layers


def _parameters(host: Host) -> dict[Path, Any]:
    found: dict[Path, Any] = {}
    host.map_parameters(found.setdefault, host.variables)
    return found


def _moved(path: Path, weight: Any) -> Any:
    """A module may have become part of another since it was quantized."""
    if not is_quantized(weight) or weight.path == path:
        return weight
    old, new = weight.path, path
    while old and new and old[-1] == new[-1]:
        old, new = old[:-1], new[:-1]

    def move(own: Any) -> Path:
        return (*new, *own.path[len(old) :])

    def moved(spec: LayerSpec) -> LayerSpec:
        sources = tuple(source._replace(path=move(source)) for source in spec.sources)
        return dataclasses.replace(spec, path=move(spec), sources=sources)

    parts = tuple(Part(moved(spec), number) for spec, number in weight.parts)
    return dataclasses.replace(weight, path=path, parts=parts)


def _of_modules(specs: Sequence[LayerSpec]) -> list[LayerSpec]:
    return [spec for spec in specs if not spec.sources]


def _with_new_refs(arguments: Any) -> Any:
    """So that every run of a batch starts from the same state, and the user's is left alone."""
    leaves, rebuild = flatten(arguments)
    if not any(isinstance(leaf, jax.Ref) for leaf in leaves):
        return arguments
    return rebuild(jax.new_ref(x[...]) if isinstance(x, jax.Ref) else x for x in leaves)


def _has_checks(call: Callable[[], Any]) -> bool:
    def run() -> None:
        call()

    return any(hasattr(effect, "error_type") for effect in jax.make_jaxpr(run)().effects)


class WeightsHost:
    """Adds traced weights to a host. The inner host still handles module layers."""

    def __init__(self, base: Host) -> None:
        self._base = base
        self._has_checks: bool | None = None  # Known after the first call.
        self._parameters = {at: _moved(at, leaf) for at, leaf in _parameters(base).items()}
        weights: list[QuantizedWeight] = list(filter(is_quantized, self._parameters.values()))
        if weights:
            base.variables = base.map_parameters(_moved, base.variables)
        specs = dict.fromkeys(part.spec for weight in weights for part in weight.parts)
        self.frozen = (*base.frozen, *specs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._base, name)

    def float_params(self, spec: LayerSpec) -> Params:
        """In the form that a stock layer of its kind has them."""
        if not spec.sources:
            return self._base.float_params(spec)
        kernels = []
        for path, blocks in spec.sources:
            parts = [block.of(np.asarray(self._parameters[path])) for block in blocks]
            kernels.append(np.concatenate(parts, -1) if len(parts) > 1 else parts[0])
        if spec.arrangement:
            return {"kernel": kernels[0].reshape(*spec.stack, *spec.arrangement.shape)}
        sides = [{"kernel": own, "bias": np.zeros_like(own[..., 0, :])} for own in kernels]
        return dict(zip(("dense_i", "dense_h"), sides, strict=True))

    def frozen_state(self, spec: LayerSpec) -> State:
        if not spec.sources:
            return self._base.frozen_state(spec)
        state: dict[str, Any] = {}
        for number, (path, _) in enumerate(spec.sources):
            if not is_quantized(weight := self._parameters[path]):
                raise KeyError(spec.name)
            state |= weight.states[weight.parts.index(Part(spec, number))]
        return state

    def _with_layers(self, variables: Any, specs: Sequence[LayerSpec], states: States) -> Any:
        if not (own := [spec for spec in specs if spec.sources]):
            return variables
        replace = functools.partial(with_layers, specs=own, states=states)
        return self._base.map_parameters(replace, variables)

    def _base_with(self, specs: Sequence[LayerSpec], states: States) -> Host:
        base = copy.copy(self._base)
        base.variables = self._with_layers(base.variables, specs, states)
        return base

    def call(
        self,
        variables: Any,
        specs: Sequence[LayerSpec],
        states: States,
        method: Any,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
    ) -> Any:
        def call(variables: Any) -> Any:
            arguments = _with_new_refs((args, kwargs))
            return self._base.call(variables, _of_modules(specs), states, method, *arguments)

        def run() -> Any:
            return call_with_weights(call, self._with_layers(variables, specs, states), (), {})

        if self._has_checks is None:
            self._has_checks = _has_checks(run)
        # `checkify.check` cannot be compiled as it is. Measuring a model leaves its checks out.
        return checkify.checkify(run, frozenset())()[1] if self._has_checks else run()

    def variables_with(self, specs: Sequence[LayerSpec], states: States) -> Any:
        return self._base_with(specs, states).variables_with(_of_modules(specs), states)

    def build(self, specs: Sequence[LayerSpec], states: States, record: str) -> Any:
        return self._base_with(specs, states).build(_of_modules(specs), states, record)


def _find(host: Host, candidates: Mapping[Path, Any], *call: Any) -> Found:
    results = []

    def find(variables: Any) -> None:
        def function(given: Mapping[Path, Any]) -> Any:
            return host.call(host.map_parameters(given.get, variables), (), {}, *call)

        results.append(find_layers(function, candidates, sees_constants=host.api == "function"))

    jax.eval_shape(find, host.variables)
    return results[0]


def find_weights(host: Host, survey: Survey, *call: Any) -> None:
    """Adds the layers that `call`, a method and its arguments, makes of the other parameters."""
    survey.layers = {spec.path: spec for spec in _of_modules(list(survey.layers.values()))}
    taken = {*survey.layers, *survey.off_limits, *(spec.path for spec in _of_modules(host.frozen))}
    candidates = {
        path: leaf
        for path, leaf in _parameters(host).items()
        if isinstance(leaf, jax.Array | np.ndarray) and could_be_weights(leaf)
        if owner_of(path, taken) is None
    }
    if not candidates and host.api != "function":
        return
    try:
        found = _find(host, candidates, *call)
    except Exception as error:
        if host.api == "function":
            raise
        for path in candidates:  # The model's own layers do not depend on these.
            survey.refuse(path, "other", f"its uses could not be followed ({first_line(error)})")
        return

    used = {source.path for spec in found.layers for source in spec.sources}
    for path in used:
        survey.refused.pop(owner_of(path, survey.refused), None)  # type: ignore[arg-type]
    for path in (candidates.keys() & found.readers.keys()) - used:
        reason = f"it is read by {found.readers[path]}, and not multiplied as it is stored"
        survey.refuse(path, "other", reason)
    for spec in found.layers:
        survey.layers[spec.path] = spec
        for path, _ in spec.sources:
            if path in found.readers:
                survey.readers[spec.path] = found.readers[path]
    survey.notes, survey.closed_over = found.notes, found.closed_over
