import dataclasses

import jax
import numpy as np
import pytest

from jaxint8 import ops
from jaxint8._numerics.window import Window

X, SEQUENCE, CODES = np.ones((2, 8)), np.ones((2, 3, 8)), np.ones((2, 8), np.uint8)
VALUES = np.ones((8, 4), np.int8)


def weights(depth=8, columns=4, gates=1):
    return ops.quantize_weights(np.ones((depth, columns)), gates=gates)


def lstm(x=SEQUENCE, **options):
    return ops.lstm(x, weights(8, 16, 4), weights(4, 16, 4), **options)


def gru(**options):
    return ops.gru(SEQUENCE, weights(8, 12, 3), weights(4, 12, 3), **options)


def conv(**options):
    return ops.conv(np.ones((4, 4, 2)), ops.quantize_weights(np.ones((3, 3, 2, 4))), **options)


def cast(packed):
    return dataclasses.replace(packed, packed=packed.packed.astype(np.float32))


TYPE_ERRORS = {
    "kernel must be floating point": lambda: ops.quantize_weights(VALUES),
    "kernel must be an array": lambda: ops.quantize_weights("kernel"),
    "values must be int8": lambda: ops.pack(X, np.ones(8)),
    "a must be uint8 or int8": lambda: ops.matmul(X, weights()),
    "x must be floating point": lambda: ops.dense(CODES, weights()),
    "x must be an array": lambda: ops.dense(None, weights()),
    "weights must come from ops.quantize_weights": lambda: ops.dense(X, X.T),
    "input_range must be a": lambda: ops.dense(X, weights(), input_range="auto"),
    "targets must be integers": lambda: ops.dense_log_prob(X, weights(), np.ones(2)),
    "k must be a Python int": lambda: jax.jit(ops.dense_top_k)(X, weights(), 2),
    r"must be a \(c, h\) pair": lambda: lstm(initial_carry=np.ones((2, 4))),
    "must be the array h": lambda: gru(initial_carry=(np.ones((2, 4)),) * 2),
    "seq_lengths must be integers": lambda: lstm(seq_lengths=np.ones(2)),
    "must come from ops.quantize,": lambda: ops.dequantize(CODES),
    "values must be uint8 or int8": lambda: ops.dequantize(ops.Quantized(X, 1.0, 0)),
    "zero_point must be integers": lambda: ops.dequantize(ops.Quantized(CODES, 1.0, 0.5)),
}
VALUE_ERRORS = {
    "non-empty": lambda: weights(0),
    r"\[K, N\] matrix": lambda: ops.quantize_weights(X[0]),
    "kernel holds NaN": lambda: ops.quantize_weights(X * np.nan),
    "scales holds NaN": lambda: ops.pack(VALUES, np.full(4, np.inf)),
    "scales must have shape": lambda: ops.pack(VALUES, np.ones(3)),
    "divide N = 4": lambda: weights(gates=3),
    "but is 4.0": lambda: weights(gates=4.0),
    "could overflow int32": lambda: weights(65537, 1),
    "need 9 features": lambda: ops.dense(X, weights(9)),
    r"a has shape \(\)": lambda: ops.matmul(np.array(1, np.uint8), weights()),
    "bias must have shape": lambda: ops.dense(X, weights(), np.ones(5)),
    "hidden_bias must have shape": lambda: gru(hidden_bias=np.ones(4)),
    "residual must have shape": lambda: ops.dense(X, weights(), residual=np.ones(4)),
    "activation must be one of": lambda: ops.dense(X, weights(), activation=jax.nn.relu),
    "low <= high": lambda: ops.dense(X, weights(), input_range=(1, 0)),
    "hidden_range must be finite": lambda: lstm(hidden_range=(0, np.inf)),
    "pair, but has shape": lambda: ops.quantize(X, 3.0),
    "already quantized": lambda: ops.dense(ops.quantize(X), weights(), input_range=(0, 1)),
    "must not be cast": lambda: ops.dense(X, cast(weights())),
    "packed with gates=4": lambda: ops.dense(X, weights(gates=4)),
    "gates=4": lambda: ops.lstm(SEQUENCE, weights(), weights()),
    r"\[H, 4H\]": lambda: ops.lstm(SEQUENCE, weights(8, 16, 4), weights(8, 16, 4)),
    "needs a time axis": lambda: lstm(np.ones(8)),
    "carry must have shape": lambda: gru(initial_carry=np.ones((3, 4))),
    "seq_lengths must have the batch's shape": lambda: lstm(seq_lengths=[1, 2, 3]),
    "targets must have the batch's shape": lambda: ops.dense_log_prob(X, weights(), [[1], [1]]),
    "between 1 and N = 4": lambda: ops.dense_top_k(X, weights(), 5),
    "dtype must be": lambda: ops.quantize(X, dtype="int4"),
    "K > 0": lambda: ops.quantize(np.ones((2, 0))),
    "one for each row": lambda: ops.dequantize(ops.Quantized(CODES, np.ones(8), 0)),
    r"strides must be a positive int below 2\^31": lambda: conv(strides=2**31),
    r"kernel_dilation must be .* below 2\^31": lambda: conv(kernel_dilation=2**63),
    r"too large: with a padding of \(\(1073741823,": lambda: conv(padding=2**30 - 1),
    r"too large.*into \(2, 2\)": lambda: conv(padding=[(2**40, -(2**40)), (0, 0)]),
    r"too large.*Check its padding and dilations": lambda: conv(input_dilation=2**20, padding=0),
    "seq_lengths holds a number that is too large": lambda: lstm(seq_lengths=[1, 2**40]),
    "too large for float32": lambda: ops.dense(X, weights(), input_range=(0, 10**400)),
}


@pytest.mark.parametrize("message", TYPE_ERRORS)
def test_wrong_type(message):
    with pytest.raises(TypeError, match=message):
        TYPE_ERRORS[message]()


@pytest.mark.parametrize("message", VALUE_ERRORS)
def test_wrong_value(message):
    with pytest.raises(ValueError, match=message):
        VALUE_ERRORS[message]()


@pytest.mark.parametrize(
    ("edge", "spread"), [("constant", 1), ("constant", 3), ("wrap", 1), ("reflect", 1)]
)
@pytest.mark.parametrize("size", [1, 2, 5])
def test_the_pixels_under_a_window_are_those_of_a_padded_line(edge, spread, size):
    line = np.full((size - 1) * spread + 1, -1)
    line[::spread] = np.arange(size)
    line = np.pad(line, (9, 7), edge, **({"constant_values": -1} if edge == "constant" else {}))
    window = Window((size,), (3,), (2,), (4,), (spread,), ((9, 7),), edge)
    expected = np.lib.stride_tricks.sliding_window_view(line, 9)[::2, ::4]
    np.testing.assert_array_equal(window.pixels_under(np.arange(len(expected))), expected)
