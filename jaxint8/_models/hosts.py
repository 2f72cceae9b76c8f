"""Tells the two Flax APIs apart."""

from typing import Any

import flax.linen as nn
from flax import nnx

from jaxint8._models.host import Host
from jaxint8._models.linen import LinenHost, QuantizedModel
from jaxint8._models.nnx import NnxHost
from jaxint8._models.record import Record


def host_of(model: Any, variables: Any) -> Host:
    if isinstance(model, nn.Module | QuantizedModel):
        return LinenHost(model, variables)
    if not isinstance(model, nnx.Module):
        raise TypeError(
            f"model must be a flax.linen or flax.nnx Module, but is {type(model).__name__}."
        )
    if variables is not None:
        raise TypeError("An NNX model holds its own variables. Pass the batches as data=...")
    return NnxHost(model)


def record_of(model: Any) -> Record:
    record = (
        model._record if isinstance(model, QuantizedModel) else getattr(model, "int8_report", None)
    )
    if not isinstance(record, str):
        raise TypeError(
            f"This {type(model).__name__} is not a quantized model. Pass the model that "
            "jaxint8.quantize or jaxint8.load returned."
        )
    return Record.loads(record)
