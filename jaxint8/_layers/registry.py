"""Every adapter. The first whose class fits a module wins, so subclasses come first."""

from typing import Any

from jaxint8._layers.adapter import Adapter
from jaxint8._layers.conv import linen as conv_linen
from jaxint8._layers.conv import nnx as conv_nnx
from jaxint8._layers.dense import linen as dense_linen
from jaxint8._layers.dense import nnx as dense_nnx
from jaxint8._layers.recurrent import linen as recurrent_linen
from jaxint8._layers.recurrent import nnx as recurrent_nnx

_ADAPTERS = (
    *conv_linen.ADAPTERS,
    *conv_nnx.ADAPTERS,
    *dense_linen.ADAPTERS,
    *dense_nnx.ADAPTERS,
    *recurrent_linen.ADAPTERS,
    *recurrent_nnx.ADAPTERS,
)


def adapter_for(module: Any) -> Adapter | None:
    return next((adapter for adapter in _ADAPTERS if isinstance(module, adapter.base)), None)
