"""Drop-in INT8 replacements for `flax.linen` layers."""

from jaxint8._layers.conv.linen import QuantConv
from jaxint8._layers.dense.linen import QuantDense
from jaxint8._layers.recurrent.linen import QuantGRU, QuantGRUCell, QuantLSTM, QuantLSTMCell

__all__ = ["QuantConv", "QuantDense", "QuantGRU", "QuantGRUCell", "QuantLSTM", "QuantLSTMCell"]
