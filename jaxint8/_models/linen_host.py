"""The host of linen models."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import flax.linen as nn
import jax
from flax.core import FrozenDict, freeze, unfreeze

from jaxint8._layers.kind import LayerSpec, Params, Path
from jaxint8._layers.layer import State, check_no_float_weights, state_keys
from jaxint8._models.host import Mismatch, Saved, States, Survey, check_layers, key_path, unshared
from jaxint8._models.linen import QuantizedModel, apply_quantized, edited
from jaxint8._models.linen_survey import params_at, survey_call
from jaxint8._models.settings import Settings
from jaxint8._numerics.arrays import Array
from jaxint8._runtime.warning import warn


def _with_states(variables: Any, specs: Sequence[LayerSpec], states: States) -> Any:
    """A copy in which each state stands in place of its layer's parameters."""
    for spec in specs:

        def replace(params: Params, spec: LayerSpec = spec) -> Params:
            replaced = (*spec.kind.parameters, *state_keys(spec.kind))
            return {k: v for k, v in params.items() if k not in replaced} | {**states[spec.name]}

        variables = edited(variables, ("params", *spec.path), replace)
    return variables


def _is_shape(leaf: Any) -> bool:
    return isinstance(leaf, jax.ShapeDtypeStruct)


def _replay(model: nn.Module, saved: Saved) -> Survey:
    """A linen model has no structure until it is called, so the calibration's call is traced."""
    method, arguments, parameters = saved.call
    surveys = []

    def replay(variables: Any, arrays: list[Any]) -> None:
        filled = iter(arrays)
        args, kwargs = jax.tree.map(lambda x: next(filled) if _is_shape(x) else x, arguments)
        surveys.append(survey_call(model, variables, method, args, kwargs))

    try:
        arrays = [leaf for leaf in jax.tree.leaves(arguments) if _is_shape(leaf)]
        jax.eval_shape(replay, _with_states(saved.variables, saved.specs, parameters), arrays)
    except Exception as error:
        raise Mismatch(f"the model does not run on the file's variables: {error}") from error
    return surveys[0]


def _check_all_read(survey: Survey, saved: Saved) -> None:
    ignored = sorted(set(survey.unread or ()) - set(saved.record.unread or ()))
    if ignored and saved.record.unread is not None:
        raise Mismatch(f"the model does not use the file's '{ignored[0]}'")
    if ignored:  # This file does not say what its own model used.
        warn(
            f"The model's call does not use the file's '{ignored[0]}'. Unless that belongs to "
            "another method, this is not the definition that was quantized."
        )


class LinenHost:
    api: ClassVar[str] = "linen"
    holds_variables: ClassVar[bool] = False

    def __init__(self, model: nn.Module | QuantizedModel, variables: Any) -> None:
        if not isinstance(variables, Mapping) or "params" not in variables:
            raise TypeError(
                "A linen model needs its variables as the next argument: the whole dictionary "
                "that init returns, with a 'params' entry."
            )
        self.frozen: tuple[LayerSpec, ...] = ()
        self.record: str | None = None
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
    def restore(cls, model: Any, saved: Saved) -> Any:
        if saved.call is not None:
            survey = _replay(model, saved)
            check_layers(saved.specs, survey)
            _check_all_read(survey, saved)
        elif type(model).__name__ != saved.model_name:
            raise Mismatch("the classes differ")
        return cls(model, saved.variables).build(saved.specs, saved.states, saved.record.dumps())

    def other_variables(self) -> Any:
        return _with_states(self.variables, self.frozen, {spec.name: {} for spec in self.frozen})

    def settings(self) -> Settings:
        return {}

    def float_params(self, spec: LayerSpec) -> Params:
        return params_at(self.variables, spec.path, spec.kind.parameters)

    def frozen_state(self, spec: LayerSpec) -> State:
        state = params_at(self.variables, spec.path, state_keys(spec.kind))
        if state:
            check_no_float_weights(spec, self.float_params(spec))
        return state

    def arrays(self) -> dict[Path, Array]:
        leaves = jax.tree.leaves_with_path(nn.unbox(self.variables))
        paths = [key_path(keys) for keys, _ in leaves]
        return {
            path[1:] if path[0] == "params" else path: leaf
            for path, (_, leaf) in zip(paths, leaves, strict=True)
        }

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

    def variables_with(self, specs: Sequence[LayerSpec], states: States) -> Any:
        return _with_states(self.variables, specs, states)

    def build(self, specs: Sequence[LayerSpec], states: States, record: str) -> Any:
        variables = unshared(self.variables_with(specs, states), self.variables)
        model = QuantizedModel(self.model, specs, record)
        return model, freeze(variables) if self._is_frozen_dict else variables
