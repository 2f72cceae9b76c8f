"""What a user does after installing: quantize an LSTM model, jit it, save it and load it.

Usage: python main_job.py BACKEND WARNINGS [MODULE...], the backend and the number of warnings to
expect, and the modules to import first.
"""

# ruff: noqa: E402
import importlib
import sys

for name in sys.argv[3:]:
    importlib.import_module(name)

import os
import tempfile
import warnings
from pathlib import Path

import flax
import flax.linen as nn
import jax
import numpy as np
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import jaxint8


class LinenModel(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(48)(nn.RNN(nn.OptimizedLSTMCell(64))(x))


class NnxModel(nnx.Module):
    def __init__(self, rngs):
        self.lstm = nnx.RNN(nnx.OptimizedLSTMCell(32, 64, rngs=rngs))
        self.gru = nnx.RNN(nnx.GRUCell(64, 64, rngs=rngs))
        self.head = nnx.Linear(64, 48, rngs=rngs)

    def __call__(self, x):
        return self.head(self.gru(self.lstm(x)))


def assert_near(actual, expected):
    error = np.linalg.norm(actual - expected) / np.linalg.norm(expected)
    assert 0 < error < 0.05, error


def run_linen(x, path):
    model = LinenModel()
    variables = model.init(jax.random.key(0), x)
    qmodel, qvariables = jaxint8.quantize(model, variables, data=x)
    assert jaxint8.report(qmodel).int8_share == 1
    apply = jax.jit(qmodel.apply)
    y = apply(qvariables, x)
    assert_near(y, model.apply(variables, x))
    is_native = "jaxint8_lstm" in apply.lower(qvariables, x).as_text()
    assert is_native == (jaxint8.info().backend != "xla")

    jaxint8.save(path, qmodel, qvariables)
    loaded, loaded_variables = jaxint8.load(path, model)
    np.testing.assert_array_equal(jax.jit(loaded.apply)(loaded_variables, x), y)

    rows = NamedSharding(Mesh(np.array(jax.devices()), ("rows",)), PartitionSpec("rows"))
    sharded = apply(qvariables, jax.device_put(x, rows))
    assert sharded.sharding.is_equivalent_to(rows, sharded.ndim)
    np.testing.assert_allclose(sharded, y, atol=0 if is_native else 1e-2)


def run_nnx(x, path):
    model = NnxModel(nnx.Rngs(0))
    qmodel = jaxint8.quantize(model, data=x)
    assert jaxint8.report(qmodel).int8_share == 1
    apply = nnx.jit(lambda module, x: module(x))
    y = apply(qmodel, x)
    assert_near(y, model(x))

    jaxint8.save(path, qmodel)
    np.testing.assert_array_equal(apply(jaxint8.load(path, model), x), y)


def run_large():
    """Large enough for oneDNN, which must start no threads of its own."""
    kernel, x = np.ones((1024, 1024), np.float32), np.ones((512, 1024), np.float32)
    weights = jaxint8.ops.quantize_weights(kernel)
    os.environ["JAXINT8_BACKEND"] = jaxint8.info().available_backends[0]
    dense = jax.jit(lambda *args: jaxint8.ops.dense(*args)).lower(x, weights).compile()
    del os.environ["JAXINT8_BACKEND"]
    threads = set(os.listdir("/proc/self/task"))
    np.testing.assert_allclose(dense(x, weights), 1024, rtol=0.02)
    assert set(os.listdir("/proc/self/task")) <= threads
    if "torch" in sys.modules:
        torch = sys.modules["torch"]
        assert (torch.ones(512, 512) @ torch.ones(512, 512) == 512).all()


def main(backend, warning_count):
    jax.config.update("jax_num_cpu_devices", 2)
    x = np.random.default_rng(0).standard_normal((4, 6, 32), np.float32)
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", jaxint8.QuantizationWarning)
        run_linen(x, Path(folder, "linen.safetensors"))
        run_nnx(x, Path(folder, "nnx.safetensors"))
        run_large()
    for warning in caught:
        print(f"{warning.category.__name__}: {warning.message}")
    info = jaxint8.info()
    assert info.available_backends[0] == backend, info
    assert sum(w.category is jaxint8.QuantizationWarning for w in caught) == int(warning_count)
    print(
        f"ok: Python {sys.version.split()[0]}, jax {jax.__version__}, flax {flax.__version__}, "
        f"backend {info.backend}, isa {info.isa}, oneDNN {info.onednn_version}"
    )


if __name__ == "__main__":
    main(*sys.argv[1:3])
