"""Products in 8 and 4 bits and an LSTM on each backend, short enough for an emulated CPU.

Usage: python small_job.py BACKEND..., the backends to expect.
"""

import os
import sys

import numpy as np

import jaxint8
from jaxint8 import ops


def main(*backends):
    info = jaxint8.info()
    assert info.available_backends == backends, info
    rng = np.random.default_rng(0)
    codes = rng.integers(0, 256, (7, 70), np.uint8)
    wide = rng.normal(size=(70, 36))
    values = rng.integers(-128, 128, (70, 36), np.int8)
    x, kernels = rng.normal(size=(2, 3, 9)), rng.normal(size=(2, 9, 36)) / 3
    outputs = []
    for backend in backends:
        os.environ["JAXINT8_BACKEND"] = backend
        product = ops.matmul(codes, ops.pack(values, np.ones(36, np.float32)))
        np.testing.assert_array_equal(product, codes.astype(np.int32) @ values)
        nibbles = ops.quantize_weights(wide, weights="int4")
        exact = codes.astype(np.int32) @ np.asarray(ops.unpack(nibbles)[0])
        for rows in (1, 7):
            np.testing.assert_array_equal(ops.matmul(codes[:rows], nibbles), exact[:rows])
        outputs.append(ops.lstm(x, *(ops.quantize_weights(k, gates=4) for k in kernels))[1])
        np.testing.assert_allclose(outputs[-1], outputs[0], atol=0.01, equal_nan=False)
    print(f"ok: {', '.join(backends)} (oneDNN kernel: {info.onednn_kernel})")


if __name__ == "__main__":
    main(*sys.argv[1:])
