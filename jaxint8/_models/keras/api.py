"""The API of Keras 3 models on the JAX backend. Their layers are all found by tracing."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import keras
import numpy as np

from jaxint8._graph.bodies import opened
from jaxint8._graph.flow import read_variables
from jaxint8._layers.kind import LayerSpec, Path
from jaxint8._models.api import Api, Arguments, States
from jaxint8._models.arrays import abstract, unshared
from jaxint8._models.keras.batches import readings
from jaxint8._models.keras.classes import convert
from jaxint8._models.keras.copies import copy_model
from jaxint8._models.keras.names import matched, names_of
from jaxint8._models.keras.variables import (
    QuantizedVariable,
    Recording,
    copied,
    is_quantized_variable,
    standing_in,
)
from jaxint8._models.mismatch import Mismatch
from jaxint8._models.saved import Saved, check_shapes
from jaxint8._models.survey import Survey
from jaxint8._numerics.arrays import Array
from jaxint8._weights.quantized import is_quantized

_BUILD_IT = "Call it on a batch first, so that all its weights exist."


def _check_supported(model: Any) -> None:
    if (backend := keras.backend.backend()) != "jax":
        raise ValueError(
            f"Keras is using its {backend} backend, and jaxint8 needs the JAX one. Set the "
            "environment variable KERAS_BACKEND=jax before Keras is imported."
        )
    if keras.config.is_nnx_enabled():
        raise ValueError(
            "Keras is in its NNX mode, which jaxint8 does not support. Set the environment "
            "variable KERAS_NNX_ENABLED=false before Keras is imported."
        )
    if not model.built:
        raise ValueError(f"The Keras model '{model.name}' is not built. {_BUILD_IT}")
    for layer in model._flatten_layers():
        if layer.quantization_mode:
            raise ValueError(
                f"'{layer.name}' was already quantized to {layer.quantization_mode} by Keras. "
                "Pass the float model."
            )


def _value_of(variable: Any) -> Any:
    if is_quantized_variable(variable):
        return variable.quantized
    if variable._value is None:
        raise ValueError(
            f"'{variable.path}' has no value, as happens in Keras after a fit, evaluate or predict "
            "that failed. Build or load the model again."
        )
    return variable._value


def _with_values(model: Any, names: Sequence[str], values: Mapping[str, Any]) -> Any:
    """Returns a copy of the model whose weights have these names and values."""
    variables: dict[int, Any] = {}
    holders: dict[int, Any] = {}
    for name, old in zip(names, model.weights, strict=True):
        value = values[name]
        new = copied(old, value, keras.Variable, _path=name, _dtype=value.dtype.name)
        is_packed = is_quantized(value)
        variables[id(old)] = QuantizedVariable.replacing(new, value, holders) if is_packed else new
    return copy_model(model, variables)


class _ConstantPenalty(keras.Regularizer):
    def __init__(self, penalty: float) -> None:
        self.penalty = penalty

    def __call__(self, weight: Any) -> Array:
        return jnp.asarray(self.penalty)


def _refresh(model: Any) -> None:
    """Lets layers recompute what they derive from loaded weights, as `Normalization` does."""
    for layer in model._flatten_layers():
        own = layer._trainable_variables + layer._non_trainable_variables
        has_hook = type(layer).load_own_variables is not keras.Layer.load_own_variables
        if own and has_hook and not any(map(is_quantized_variable, own)):
            store: dict[str, Any] = {}
            layer.save_own_variables(store)
            layer.load_own_variables({key: np.asarray(value) for key, value in store.items()})


def _finished(copy: Any, record: str) -> Any:
    convert(copy, record)
    # The loss of `evaluate` includes the weights' penalties, which can no longer change.
    for own in filter(is_quantized_variable, copy.weights):
        if own.regularizer and record and own.quantized.has_values:
            own.regularizer = _ConstantPenalty(float(own.regularizer(own.quantized.unpacked())))
        else:
            own.regularizer = None
    return copy


class _OnlyTheCopy(Recording):
    """Refuses reads of the original's weights, which the quantized model could not follow."""

    def __init__(self, values: Mapping[int, Array], originals: Sequence[Any]) -> None:
        super().__init__(values)
        self._originals = set(map(id, originals))

    def get_current_value(self, variable: Any) -> Array | None:
        if id(variable) in self._originals:
            raise ValueError(
                f"The model reaches '{variable.path}' through a global name or an object that is "
                "not Keras's, so a copy of the model would still read the original. Use it from a "
                "keras.Layer that holds its layer as an attribute."
            )
        return super().get_current_value(variable)


class KerasApi(Api):
    """Its `variables` map the name of each of `model.weights` to an array or a quantized weight."""

    name, holds_variables = "keras", True

    def __init__(self, model: Any, variables: Any = None) -> None:
        if variables is not None:
            raise TypeError("A Keras model holds its own variables. Pass the batches as data=...")
        _check_supported(model)
        self._model, self.model_name, self.record = (
            model,
            type(model).__name__,
            self.record_of(model),
        )
        self._name_weights(names_of(model))

    def _name_weights(self, names: list[str]) -> None:
        self._names = names
        self.variables = dict(zip(names, map(_value_of, self._model.weights), strict=True))

    def take_names_of(self, other: Api) -> None:
        try:
            if isinstance(other, KerasApi):
                self._name_weights(matched(self._names, other._names))
        except Mismatch as mismatch:
            raise ValueError(f"The quantized model is another model: {mismatch}.") from None

    @staticmethod
    def accepts(model: Any) -> bool:
        return isinstance(model, keras.Layer)

    @staticmethod
    def record_of(model: Any) -> str | None:
        return vars(model).get("int8_report")

    def other_variables(self) -> Any:
        return {"weights": self.variables, "order": self._names}

    @classmethod
    def restore(cls, model: Any, saved: Saved, like: Any) -> Any:
        _check_supported(model)
        held, names = saved.variables["weights"], matched(names_of(model), saved.variables["order"])
        shapes = (jax.ShapeDtypeStruct(own.shape, own.dtype) for own in model.weights)
        check_shapes(held, dict(zip(names, shapes, strict=True)))
        loaded = _with_values(model, names, jax.tree.map(jnp.asarray, held))
        _refresh(loaded)
        _finished(loaded, saved.record.dumps())
        if saved.call is not None:
            api = cls(loaded)
            saved.check_all_read(saved.replay(api._survey, api.variables))
        return loaded

    def arrays(self) -> dict[Path, Array]:
        return {tuple(name.split("/")): self.variables[name] for name in self._names}

    def map_arrays(self, function: Callable[[Path, Any], Any], variables: Any) -> Any:
        return {name: function(tuple(name.split("/")), variables[name]) for name in self._names}

    def parameters(self) -> set[Path]:
        return self.arrays().keys() - self.state()

    def state(self) -> set[Path]:
        """Returns the weights that were made untrainable. A frozen layer's are not among them."""
        layers = self._model._flatten_layers()
        state = {id(own) for layer in layers for own in layer._non_trainable_variables}
        pairs = zip(self.arrays(), self._model.weights, strict=True)
        return {path for path, own in pairs if id(own) in state}

    def readings(self, method: Any, batch: Any) -> Sequence[Arguments]:
        return readings(self._model, method, batch)

    @functools.cached_property
    def _copy(self) -> Any:
        """The model that traces run on, as a layer may keep what it is given."""
        return _with_values(self._model, self._names, self.variables)

    def _survey(self, variables: Any, *call: Any) -> Survey:
        def run(arrays: list[Array]) -> Any:
            return self.call(dict(zip(self._names, arrays, strict=True)), (), {}, *call)

        program = opened(jax.make_jaxpr(run)(abstract([variables[own] for own in self._names])))
        read, inputs = read_variables(program), zip(self._names, program.invars, strict=True)
        return Survey(unread=tuple(name for name, own in inputs if own not in read))

    def survey(self, method: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Survey:
        survey = self._survey(self.variables, method, args, kwargs)
        survey.training = [self._model.name] * (kwargs.get("training") is True)
        return survey

    def call_and_writes(self, variables: Any, *call: Any) -> tuple[Any, dict[Path, Array]]:
        (method, args, kwargs), model = call, self._copy
        weights, values = model.weights, dict[int, Array]()
        for name, own in zip(self._names, weights, strict=True):
            if is_quantized(value := variables[name]):
                values.update(zip(map(id, own.packed), jax.tree.leaves(value), strict=True))
            else:
                values[id(own)] = value
        with standing_in(values), _OnlyTheCopy(values, self._model.weights) as scope:
            if method is None or isinstance(method, str):
                result = getattr(model, method or "__call__")(*args, **kwargs)
            else:
                result = getattr(method, "__func__", method)(model, *args, **kwargs)
        if len(model.weights) != len(weights):
            del self._copy
            raise ValueError(f"Some layers of '{model.name}' are not built. {_BUILD_IT}")
        pairs = zip(self.arrays(), map(id, weights), strict=True)
        return result, {path: scope.writes[own][1] for path, own in pairs if own in scope.writes}

    def call(
        self,
        variables: Any,
        specs: Sequence[LayerSpec],
        states: States,
        method: Any,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
    ) -> Any:
        return self.call_and_writes(variables, method, args, kwargs)[0]

    def build(
        self, variables: Any, specs: Sequence[LayerSpec], states: States, record: str, foreign: Any
    ) -> Any:
        values = unshared(variables, foreign)
        return _finished(_with_values(self._model, self._names, values), record)
