"""Implements `Api` for linen models."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import flax.linen as nn
import jax
from flax.core import FrozenDict, freeze, unfreeze

from jaxint8._layers.kind import LayerSpec, Params, Path
from jaxint8._layers.layer import State, check_no_float_weights, state_keys
from jaxint8._models.api import Api, States
from jaxint8._models.arrays import key_path, unshared
from jaxint8._models.linen import QuantizedModel, apply_quantized, edited
from jaxint8._models.linen_survey import params_at, survey_call
from jaxint8._models.saved import Mismatch, Saved, check_layers
from jaxint8._models.survey import Survey
from jaxint8._numerics.arrays import Array
from jaxint8._weights.quantized import is_quantized, quantized_in


def _with_states(variables: Any, specs: Sequence[LayerSpec], states: States) -> Any:
    """Returns a copy of the variables, with each state in place of its layer's parameters."""
    for spec in specs:

        def replace(params: Params, spec: LayerSpec = spec) -> Params:
            replaced = (*spec.kind.parameters, *state_keys(spec.kind))
            return {k: v for k, v in params.items() if k not in replaced} | {**states[spec.name]}

        variables = edited(variables, ("params", *spec.path), replace)
    return variables


def _is_parameter(leaf: Any) -> bool:
    return is_quantized(leaf) or isinstance(leaf, nn.Partitioned)


def _array_path(keys: Sequence[Any]) -> Path:
    """Returns an array's path, which begins with its collection unless that is "params"."""
    path = key_path(keys)
    return path[1:] if path[0] == "params" else path


class LinenApi(Api):
    name = "linen"

    def __init__(self, model: nn.Module | QuantizedModel, variables: Any) -> None:
        if not isinstance(variables, Mapping) or "params" not in variables:
            raise TypeError(
                "A linen model needs its variables as the next argument: the whole dictionary "
                "that init returns, with a 'params' entry."
            )
        if isinstance(model, QuantizedModel):
            model, self.frozen, self.record = model._model, model._specs, model._record
        self.model = model
        self.model_name = type(self.model).__name__
        self._is_frozen_dict = isinstance(variables, FrozenDict)
        self.variables = unfreeze(dict(variables))

    @staticmethod
    def accepts(model: Any) -> bool:
        return isinstance(model, nn.Module | QuantizedModel)

    @staticmethod
    def record_of(model: Any) -> str | None:
        return model._record if isinstance(model, QuantizedModel) else None

    @classmethod
    def restore(cls, model: Any, saved: Saved, like: Any) -> Any:
        # A linen model has no structure until it is called.
        if saved.call is not None:
            variables = _with_states(saved.variables, saved.specs, saved.call[2])
            survey = saved.replay(functools.partial(survey_call, model), variables)
            check_layers(saved.specs, survey)
            saved.check_all_read(survey)
        elif type(model).__name__ != saved.model_name:
            raise Mismatch("the classes differ")
        api = cls(model, saved.variables)
        return api.build(api.variables, saved.specs, saved.states, saved.record.dumps(), ())

    def other_variables(self) -> Any:
        return _with_states(self.variables, self.frozen, {spec.name: {} for spec in self.frozen})

    def float_params(self, spec: LayerSpec) -> Params:
        return params_at(self.variables, spec.path, spec.kind.parameters)

    def frozen_state(self, spec: LayerSpec) -> State:
        state = params_at(self.variables, spec.path, state_keys(spec.kind))
        if state:
            check_no_float_weights(spec, self.float_params(spec))
        return state

    def arrays(self) -> dict[Path, Array]:
        leaves = jax.tree.leaves_with_path(nn.unbox(self.variables), is_quantized)
        return {_array_path(keys): leaf for keys, leaf in leaves}

    def map_arrays(self, function: Callable[[Path, Any], Any], variables: Any) -> Any:
        def mapped(keys: Any, box: Any) -> Any:
            leaf = box.unbox(apply_constraint=False) if isinstance(box, nn.Partitioned) else box
            result = function(_array_path(keys), leaf)
            return box if result is leaf else result  # Packed weights have other axes.

        return jax.tree.map_with_path(mapped, variables, is_leaf=_is_parameter)

    def parameters(self) -> set[Path]:
        leaves = jax.tree.leaves_with_path(self.variables["params"], _is_parameter)
        return {key_path(keys) for keys, _ in leaves}

    def state(self) -> set[Path]:
        return self.arrays().keys() - self.parameters()

    def survey(self, method: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Survey:
        return survey_call(self.model, self.variables, method, args, kwargs)

    def call(
        self,
        variables: Any,
        specs: Sequence[LayerSpec],
        states: States,
        method: Any,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
    ) -> Any:
        variables, specs = _with_states(variables, specs, states), (*self.frozen, *specs)
        return apply_quantized(self.model, specs, variables, *args, method=method, **kwargs)

    def installed(self, variables: Any, specs: Sequence[LayerSpec], states: States) -> Any:
        return _with_states(variables, specs, states)

    def build(
        self, variables: Any, specs: Sequence[LayerSpec], states: States, record: str, foreign: Any
    ) -> Any:
        variables = unshared(_with_states(variables, specs, states), foreign)
        model = QuantizedModel(self.model, specs, record, bool(quantized_in(variables)))
        return model, freeze(variables) if self._is_frozen_dict else variables
