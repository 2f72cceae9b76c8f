"""Finds the API that a model is written in, and makes its host."""

import sys
from typing import Any

from jaxint8._models.api import Api
from jaxint8._models.function import FunctionApi
from jaxint8._models.host import Host
from jaxint8._models.linen_api import LinenApi
from jaxint8._models.nnx import NnxApi
from jaxint8._models.parts import record_of_parts
from jaxint8._models.pytree import PytreeApi
from jaxint8._models.record import Record

_APIS: tuple[type[Api], ...] = (LinenApi, NnxApi, PytreeApi, FunctionApi)


def _find_api(model: Any) -> type[Api] | None:
    keras: Any = sys.modules.get("keras")
    if isinstance(model, getattr(keras, "Layer", ())):
        if tuple(map(int, keras.__version__.split(".")[:2])) < (3, 12):
            raise ValueError(
                f"jaxint8 needs Keras 3.12 or newer, but this is {keras.__version__}. Upgrade it."
            )
        from jaxint8._models.keras.api import KerasApi  # It imports Keras, which is optional.

        return KerasApi
    return next((api for api in _APIS if api.accepts(model)), None)


def api_of(model: Any, variables: Any = None) -> type[Api]:
    if api := _find_api(model):
        # A callable pytree that is given parameters is a function of those.
        return FunctionApi if api is PytreeApi and variables is not None else api
    raise TypeError(
        "model must be a flax.linen or flax.nnx Module, a Keras model, a callable pytree such as "
        "an Equinox model, or a function of a pytree of parameters such as the apply of a Haiku "
        f"transform, but is {type(model).__name__}."
    )


def holds_variables(model: Any) -> bool:
    api = _find_api(model)
    return api is not None and api.holds_variables


def host_of(model: Any, variables: Any) -> Host:
    return Host(api_of(model, variables)(model, variables))


def record_of(model: Any) -> Record:
    api = _find_api(model)
    if api and (record := api.record_of(model)):
        return Record.loads(record)
    if holds_variables(model) and (whole := host_of(model, None)).frozen:
        return record_of_parts(whole)
    raise TypeError(
        f"This {type(model).__name__} is not a quantized model. Pass the model that "
        "jaxint8.quantize or jaxint8.load returned."
    )
