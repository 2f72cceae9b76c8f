"""INT8 operations on arrays, for use under any JAX transformation."""

from jaxint8._fusion.attention_operation import attention
from jaxint8._ops.conv import conv
from jaxint8._ops.custom_call import export_checks
from jaxint8._ops.dense import dense, matmul
from jaxint8._ops.heads import dense_log_prob, dense_top_k
from jaxint8._ops.quantized import Quantized, dequantize, quantize
from jaxint8._ops.recurrent import gru, lstm
from jaxint8._ops.weights import Weights, pack, quantize_weights, unpack

__all__ = [
    "Quantized",
    "Weights",
    "attention",
    "conv",
    "dense",
    "dense_log_prob",
    "dense_top_k",
    "dequantize",
    "export_checks",
    "gru",
    "lstm",
    "matmul",
    "pack",
    "quantize",
    "quantize_weights",
    "unpack",
]
