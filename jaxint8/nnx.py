"""INT8 drop-ins for `flax.nnx` layers."""

from jaxint8._layers.dense.nnx import QuantDense
from jaxint8._layers.recurrent.nnx import QuantGRU, QuantGRUCell, QuantLSTM, QuantLSTMCell

__all__ = ["QuantDense", "QuantGRU", "QuantGRUCell", "QuantLSTM", "QuantLSTMCell"]
