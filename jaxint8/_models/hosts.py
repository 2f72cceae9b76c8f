"""Finds the host for a model."""

from typing import Any

from jaxint8._models.host import Host
from jaxint8._models.linen_host import LinenHost
from jaxint8._models.nnx import NnxHost
from jaxint8._models.parts import record_of_parts
from jaxint8._models.record import Record

_HOSTS: tuple[type[Host], ...] = (LinenHost, NnxHost)


def host_class(model: Any) -> type[Host]:
    for host in _HOSTS:
        if host.accepts(model):
            return host
    raise TypeError(
        f"model must be a flax.linen or flax.nnx Module, but is {type(model).__name__}."
    )


def host_of(model: Any, variables: Any) -> Host:
    return host_class(model)(model, variables)


def record_of(model: Any) -> Record:
    host = next((host for host in _HOSTS if host.accepts(model)), None)
    if host and (record := host.record_of(model)):
        return Record.loads(record)
    if host and host.holds_variables and (whole := host(model, None)).frozen:
        return record_of_parts(whole)
    raise TypeError(
        f"This {type(model).__name__} is not a quantized model. Pass the model that "
        "jaxint8.quantize or jaxint8.load returned."
    )
