"""jaxint8 as a guest in someone else's process."""

import importlib.util
import sys

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc and forks")

PRELUDE = """
import os, numpy as np

def works():
    from jaxint8 import ops
    weights = ops.pack(np.ones((512, 512), np.int8), np.ones(512))
    small, large = (ops.matmul(np.ones((rows, 512), np.uint8), weights) for rows in (1, 200))
    return set(np.concatenate([small, large]).ravel()) == {512}
"""


def test_import_starts_nothing_and_a_forked_child_works(run_python):
    code = """
import flax.linen, flax.nnx, jax
threads = set(os.listdir("/proc/self/task"))
import jaxint8
assert set(os.listdir("/proc/self/task")) == threads
jax.config.update("jax_num_cpu_devices", 3)  # Refused once a backend has started.
if (child := os.fork()) == 0:
    os._exit(not (works() and jax.device_count("cpu") == 3))
print(os.waitpid(child, 0)[1])
"""
    assert run_python(PRELUDE + code).split() == ["0"]


def test_openmp_thread_count_is_restored(native, run_python):
    if not native.onednn_kernel():
        pytest.skip("needs oneDNN")
    code = """
import ctypes, jax, jaxint8
jax.config.update("jax_cpu_enable_async_dispatch", False)  # Calls run on this thread.
openmp = ctypes.CDLL("libgomp.so.1")
openmp.omp_set_num_threads(5)
print(works(), openmp.omp_get_max_threads())
"""
    assert run_python(PRELUDE + code, JAXINT8_BACKEND="onednn").split() == ["True", "5"]


@pytest.mark.parametrize("order", ["jaxint8, torch, onnxruntime", "onnxruntime, torch, jaxint8"])
def test_beside_pytorch_and_onnx_runtime(native, run_python, order):
    if not all(map(importlib.util.find_spec, ["torch", "onnxruntime"])):
        pytest.skip("needs torch and onnxruntime")
    code = f"""
import {order}
from onnxruntime.datasets import get_example
torch.set_num_threads(3)
session = onnxruntime.InferenceSession(get_example("sigmoid.onnx"))
for _ in range(2):
    assert works()
    assert (torch.conv2d(torch.ones(4, 32, 16, 16), torch.ones(32, 32, 3, 3)) == 288).all()
    assert (session.run(None, dict(x=np.zeros((3, 4, 5), np.float32)))[0] == 0.5).all()
print(torch.get_num_threads())
"""
    assert run_python(PRELUDE + code).split() == ["3"]
