"""OpenVINO, quantized by NNCF and compiled for latency at fixed shapes."""

import io
import logging
import math
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from functools import partial
from typing import Any

import jax
import numpy as np

from benchmarks.cases import Workload
from benchmarks.peers import Entry, Feed, UnavailableError, require, usable_cores
from benchmarks.peers.onnx_layers import export

_WEIGHTED = ("FullyConnected", "Convolution", "RNNCell", "RNNSeq", "TensorIterator")
_INT8 = ("i8", "u8")
# The other runtimes lose about 2%. A time for a far coarser result is not comparable.
_MAX_LSTM_ERROR = 0.1


def layer_entry(workload: Workload) -> Entry:
    require("openvino", "nncf")
    exported = export(workload)
    # The graph has a fixed batch, and the calibration batches may be larger.
    size = workload.case.batch
    feeds = [exported.feed(*piece) for batch in workload.batches for piece in _split(batch, size)]
    feed = exported.feed(*workload.inputs)
    compiled = compile_for(quantize(exported.model, feeds), feed)
    if left := float_layers(compiled):
        raise UnavailableError(f"it runs {', '.join(left)} in float after NNCF")
    call = partial(runner(compiled), feed)
    if workload.case.kind == "lstm":
        expected = np.asarray(workload.model.apply(workload.variables, *workload.inputs))
        error = exported.restore(call().to_tuple()) - expected
        if np.linalg.norm(error) > _MAX_LSTM_ERROR * np.linalg.norm(expected):
            raise UnavailableError(f"its INT8 LSTM is over {_MAX_LSTM_ERROR:.0%} away from FP32")
    return Entry(call, exported.restore([np.array(value) for value in call().to_tuple()]))


def _convert(onnx_model: Any) -> Any:
    import openvino

    return openvino.convert_model(io.BytesIO(onnx_model.SerializeToString()))


def run_in_float(onnx_model: Any, feed: Feed) -> np.ndarray:
    """Returns the first output in float32. By default OpenVINO uses 16 bits where it can."""
    return compile_for(_convert(onnx_model), feed, INFERENCE_PRECISION_HINT="f32")(feed)[0]


def quantize(onnx_model: Any, feeds: Sequence[Feed], transformer: bool = False) -> Any:
    import nncf

    nncf.set_log_level(logging.ERROR)
    # The overflow fix keeps its default: on AVX2, seven-bit weights lost more than they saved.
    with redirect_stdout(io.StringIO()):  # Its progress bars would land among the tables.
        return nncf.quantize(
            _convert(onnx_model),
            nncf.Dataset(feeds),
            subset_size=len(feeds),
            model_type=nncf.ModelType.TRANSFORMER if transformer else None,
        )


def compile_for(model: Any, feed: Feed, **options: str) -> Any:
    """Compile for the shapes of `feed` alone, as JAX does. Fixed shapes are its fastest."""
    import openvino

    model = model.clone()
    model.reshape({name: list(value.shape) for name, value in feed.items()})
    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": usable_cores(),
        "ENABLE_HYPER_THREADING": True,  # The hint alone takes one thread of each core.
    }
    compiled = openvino.Core().compile_model(model, "CPU", settings | options)
    if (threads := compiled.get_property("INFERENCE_NUM_THREADS")) != usable_cores():
        raise UnavailableError(f"it took {threads} of {usable_cores()} threads")
    return compiled


def runner(compiled: Any) -> Callable[[Feed], Any]:
    """Runs a feed without copying. The next call overwrites the outputs."""
    return partial(compiled.create_infer_request().infer, share_inputs=True, share_outputs=True)


def operators(compiled: Any) -> Counter[tuple[str, str]]:
    """Counts the layers of each type and precision that really run."""
    return Counter(map(_describe, compiled.get_runtime_model().get_ops()))


def float_layers(compiled: Any) -> list[str]:
    """The types of layer with weights that do not run in INT8.

    A convolution of one pixel is excused, as NNCF leaves squeeze-and-excitation in float.
    """
    found = set()
    for node in compiled.get_runtime_model().get_ops():
        kind, dtype = _describe(node)
        if kind in _WEIGHTED and dtype not in _INT8:
            _, _, *pixels = node.get_output_shape(0)
            if kind != "Convolution" or math.prod(pixels) > 1:
                found.add(kind)
    return sorted(found)


def _describe(node: Any) -> tuple[str, str]:
    info = node.get_rt_info()
    return info["layerType"].astype(str), info["runtimePrecision"].astype(str)


def _split(batch: Any, size: int) -> list[Any]:
    starts = range(0, len(jax.tree.leaves(batch)[0]) - size + 1, size)
    return [jax.tree.map(lambda x, at=start: x[at : at + size], batch) for start in starts]
