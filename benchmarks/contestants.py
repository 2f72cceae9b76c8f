"""Who is timed. Each takes float input and gives float output in one call from Python."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.cases import Workload
from benchmarks.peers import Entry, UnavailableError, onnx_runtime, open_vino, pytorch

BACKENDS = ("auto", "onednn", "native", "xla")
INT8_PEERS = ("xla-dot", "onnxruntime", "openvino", "pytorch")


def flax_fp32(workload: Workload) -> Entry:
    return _jitted(workload.model.apply, workload.variables, workload)


def xla_int8_dot(workload: Workload) -> Entry:
    """Runs INT8 as JAX offers it unaided: symmetric operands and a calibrated input scale."""
    if workload.case.kind != "dense":
        raise UnavailableError("it covers dense layers only")
    params = workload.variables["params"]
    kernel_scale = np.abs(params["kernel"]).max(axis=0) / 127
    input_scale = max(np.abs(x).max() for (x,) in workload.batches) / 127
    kernel = np.rint(params["kernel"] / kernel_scale).astype(np.int8)

    def apply(weights: tuple[jax.Array, ...], x: jax.Array) -> jax.Array:
        values, scale, bias = weights
        codes = jnp.clip(jnp.rint(x / input_scale), -127, 127).astype(jnp.int8)
        return jnp.dot(codes, values, preferred_element_type=jnp.int32) * scale + bias

    return _jitted(apply, (kernel, kernel_scale * input_scale, params["bias"]), workload)


def jaxint8_backend(backend: str, workload: Workload) -> Entry:
    """Runs `jaxint8.quantize` at its defaults, on one backend."""
    import jaxint8  # Late, so that the peers can be timed without building the extension.

    # Asked beforehand: catching the ValueError would also swallow real faults in `quantize`.
    if backend != "auto" and backend not in jaxint8.info().available_backends:
        raise UnavailableError("this build or CPU does not have that backend")
    # The backend is read when quantizing and when tracing, which the first call does.
    with mock.patch.dict(os.environ, JAXINT8_BACKEND=backend):
        variables = jax.device_put(workload.variables)
        qmodel, qvariables = jaxint8.quantize(workload.model, variables, data=workload.batches)
        return _jitted(qmodel.apply, qvariables, workload)


CONTESTANTS: dict[str, Callable[[Workload], Entry]] = {
    "fp32": flax_fp32,
    "xla-dot": xla_int8_dot,
    "pytorch": pytorch.layer_entry,
    "onnxruntime": onnx_runtime.layer_entry,
    "openvino": open_vino.layer_entry,
    **{backend: partial(jaxint8_backend, backend) for backend in BACKENDS},
}


def relative_error(output: Any, reference: Any) -> float:
    """The L2 norm of the difference over that of the reference, across all leaves."""
    actual, expected = (
        np.concatenate([np.asarray(leaf, np.float64).ravel() for leaf in jax.tree.leaves(tree)])
        for tree in (output, reference)
    )
    return float(np.sqrt(np.square(actual - expected).sum() / np.square(expected).sum()))


def _jitted(apply: Callable[..., Any], variables: Any, workload: Workload) -> Entry:
    arguments = jax.device_put((variables, *workload.inputs), jax.devices("cpu")[0])
    run = partial(jax.jit(apply), *arguments)
    output = jax.block_until_ready(run())
    # `jax.block_until_ready` walks a tree in Python, which would show in the smallest cases.
    # One executable's outputs become ready together, so waiting for one is enough.
    if workload.case.kind == "lstm_step":
        return Entry(lambda: run()[1].block_until_ready(), output)
    return Entry(lambda: run().block_until_ready(), output)
