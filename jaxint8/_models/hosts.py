"""Finds the host for a model."""

from typing import Any

from jaxint8._models.host import Host
from jaxint8._models.linen import LinenHost
from jaxint8._models.nnx import NnxHost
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
    record = next((host.record_of(model) for host in _HOSTS if host.accepts(model)), None)
    if record is None:
        raise TypeError(
            f"This {type(model).__name__} is not a quantized model. Pass the model that "
            "jaxint8.quantize or jaxint8.load returned."
        )
    return Record.loads(record)
