"""Treats a callable pytree that holds its own arrays, such as an Equinox module, as a model."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any

import jax

from jaxint8._layers.kind import LayerSpec
from jaxint8._models.api import States
from jaxint8._models.arrays import unshared
from jaxint8._models.flat import flattened, is_flat, unflattened
from jaxint8._models.function import FunctionApi, as_array
from jaxint8._models.saved import Saved
from jaxint8._models.survey import Survey
from jaxint8._weights.quantized import quantized_in


class PytreeApi(FunctionApi):
    """A model that is its own parameters."""

    name, holds_variables = "pytree", True

    def __init__(self, model: Any, variables: None = None) -> None:
        record = self.record_of(model)
        if record is not None:
            self.method, model = model._flat_outline.method, unflattened(model)
        super().__init__(operator.call, model)
        self.model_name, self.record = type(model).__name__, record

    @staticmethod
    def accepts(model: Any) -> bool:
        leaves = jax.tree.leaves(model) if FunctionApi.accepts(model) else ()
        return any(leaf is not model and as_array(leaf) is not None for leaf in leaves)

    @staticmethod
    def record_of(model: Any) -> str | None:
        is_whole = is_flat(model) and model._flat_outline.is_whole
        return model._flat_outline.record if is_whole else None

    @classmethod
    def restore(cls, model: Any, saved: Saved, like: Any) -> Any:
        return cls(cls(model)._filled(saved.variables["leaves"]))._restored(saved)

    def survey(self, method: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Survey:
        self.method = method
        return super().survey(method, args, kwargs)

    def call(
        self,
        variables: Any,
        specs: Sequence[LayerSpec],
        states: States,
        method: Any,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
    ) -> Any:
        model = self._params(variables)
        if quantized_in(variables):
            model = flattened(model, self.record, True)
        if callable(method):
            return method(model, *args, **kwargs)
        return getattr(model, method or "__call__")(*args, **kwargs)

    def build(
        self, variables: Any, specs: Sequence[LayerSpec], states: States, record: str, foreign: Any
    ) -> Any:
        return flattened(self._params(unshared(variables, foreign)), record, True, self.method)
