"""Finds the API that a model is written in, and makes its host."""

from typing import Any

from jaxint8._models.api import Api
from jaxint8._models.function import FunctionApi
from jaxint8._models.host import Host
from jaxint8._models.linen_api import LinenApi
from jaxint8._models.nnx import NnxApi
from jaxint8._models.parts import record_of_parts
from jaxint8._models.record import Record

_APIS: tuple[type[Api], ...] = (LinenApi, NnxApi, FunctionApi)


def api_of(model: Any) -> type[Api]:
    for api in _APIS:
        if api.accepts(model):
            return api
    raise TypeError(
        "model must be a flax.linen or flax.nnx Module, or a function of a pytree of parameters "
        f"such as the apply of a Haiku transform, but is {type(model).__name__}."
    )


def host_of(model: Any, variables: Any) -> Host:
    return Host(api_of(model)(model, variables))


def record_of(model: Any) -> Record:
    api = next((api for api in _APIS if api.accepts(model)), None)
    if api and (record := api.record_of(model)):
        return Record.loads(record)
    if api and api.holds_variables and (whole := host_of(model, None)).frozen:
        return record_of_parts(whole)
    raise TypeError(
        f"This {type(model).__name__} is not a quantized model. Pass the model that "
        "jaxint8.quantize or jaxint8.load returned."
    )
