"""Finds the host for a model."""

from typing import Any, cast

from jaxint8._models.function import FunctionHost
from jaxint8._models.host import Host
from jaxint8._models.linen_host import LinenHost
from jaxint8._models.nnx import NnxHost
from jaxint8._models.parts import record_of_parts
from jaxint8._models.record import Record
from jaxint8._models.weights_host import WeightsHost

_HOSTS: tuple[type[Host], ...] = (LinenHost, NnxHost, FunctionHost)


def host_class(model: Any) -> type[Host]:
    for host in _HOSTS:
        if host.accepts(model):
            return host
    raise TypeError(
        "model must be a flax.linen or flax.nnx Module, or a function of a pytree of parameters "
        f"such as the apply of a Haiku transform, but is {type(model).__name__}."
    )


def host_of(model: Any, variables: Any) -> Host:
    return cast(Host, WeightsHost(host_class(model)(model, variables)))


def record_of(model: Any) -> Record:
    host = next((host for host in _HOSTS if host.accepts(model)), None)
    if host and (record := host.record_of(model)):
        return Record.loads(record)
    if host and host.holds_variables and (whole := host_of(model, None)).frozen:
        return record_of_parts(whole)
    raise TypeError(
        f"This {type(model).__name__} is not a quantized model. Pass the model that "
        "jaxint8.quantize or jaxint8.load returned."
    )
