"""Drop-in INT8 replacements for `flax.nnx` layers."""

from jaxint8._layers.conv.nnx import QuantConv
from jaxint8._layers.dense.nnx import QuantDense
from jaxint8._layers.recurrent.nnx import QuantGRU, QuantGRUCell, QuantLSTM, QuantLSTMCell

__all__ = ["QuantConv", "QuantDense", "QuantGRU", "QuantGRUCell", "QuantLSTM", "QuantLSTMCell"]
