"""ONNX Runtime, set up as its guide to quantization says for each kind of model."""

import copy
import logging
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import chdir, contextmanager
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from benchmarks.cases import Workload
from benchmarks.peers import Entry, Feed, UnavailableError, products_saturate, require, usable_cores
from benchmarks.peers.onnx_layers import export

# What attention, GELU and a norm leave behind when they are not fused.
_UNFUSED = {"Softmax", "Erf", "ReduceMean"}
_FUSED_DOMAIN = "com.microsoft"
_FLOAT_PRODUCTS = {"MatMul", "LSTM", "Attention"}


def layer_entry(workload: Workload) -> Entry:
    if workload.case.kind == "gru":
        raise UnavailableError("it has no INT8 GRU")
    require("onnx", "onnxruntime")
    exported = export(workload)
    runner = session(quantize(exported.model).SerializeToString())
    outputs = [output.name for output in runner.get_outputs()]
    call = partial(runner.run, outputs, exported.feed(*workload.inputs))
    return Entry(call, exported.restore(call()))


def session(model: bytes | Path) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = usable_cores()
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def run_in_float(model: Any, feed: Feed) -> np.ndarray:
    """Runs the float model, and returns its first output."""
    return session(model.SerializeToString()).run(None, feed)[0]


def fuse_transformer(model: Any, multi_head: bool = False) -> Any:
    """Run the transformer optimizer.

    `multi_head` asks for MultiHeadAttention, which leaves the projections outside, in place of
    Attention. Only the former has a flash kernel, and only when there is no mask.
    """
    from onnxruntime.transformers.fusion_options import FusionOptions
    from onnxruntime.transformers.optimizer import optimize_by_fusion

    options = FusionOptions("bert")
    options.use_multi_head_attention = multi_head
    # `optimize_model` needs PyTorch, and adds only the basic passes that every session runs.
    with _quiet():
        fused = optimize_by_fusion(copy.deepcopy(model), "bert", optimization_options=options).model
    # The optimizer skips what it does not recognise, and we would race a weakened peer.
    if left := _UNFUSED & set(operators(fused)):
        raise RuntimeError(f"ONNX Runtime's optimizer left {sorted(left)} unfused")
    if all(opset.domain != _FUSED_DOMAIN for opset in fused.opset_import):
        fused.opset_import.add(domain=_FUSED_DOMAIN, version=1)
    return fused


def quantize(model: Any, kinds: list[str] | None = None) -> Any:
    import onnx
    from onnxruntime.quantization import QuantType, quantize_dynamic

    with tempfile.TemporaryDirectory() as directory, _quiet():
        path = Path(directory, "int8.onnx")
        quantize_dynamic(
            model,
            path,
            op_types_to_quantize=kinds,
            per_channel=True,
            reduce_range=products_saturate(),
            weight_type=QuantType.QInt8,
            # ONNX cannot infer types through the fused operators.
            extra_options={"DefaultTensorType": onnx.TensorProto.FLOAT},
        )
        quantized = onnx.load(path)
    # The quantizer skips what it cannot handle, and float would then be timed as INT8.
    if left := _FLOAT_PRODUCTS & set(operators(quantized)):
        raise RuntimeError(f"ONNX Runtime left {sorted(left)} in float")
    return quantized


def quantize_statically(model: Any, feeds: list[Feed], kinds: list[str] | None = None) -> Any:
    """For convolutions. `kinds` limits it to those operators."""
    import onnx
    from onnxruntime.quantization import QuantType, quant_pre_process, quantize_static

    with tempfile.TemporaryDirectory() as directory, _quiet():
        prepared, path = Path(directory, "prepared.onnx"), Path(directory, "int8.onnx")
        onnx.save(model, prepared)
        with chdir(directory):  # Where it fails, it leaves the model there.
            # Merging tells it that a resize by 1.0 keeps the batch.
            quant_pre_process(prepared, prepared, auto_merge=True)
        quantize_static(
            prepared,
            path,
            SimpleNamespace(get_next=partial(next, iter(feeds), None)),
            op_types_to_quantize=kinds,
            per_channel=True,
            reduce_range=products_saturate(),
            activation_type=QuantType.QUInt8,
        )
        return onnx.load(path)


def operators(model: Any) -> Counter[str]:
    return Counter(node.op_type for node in model.graph.node)


@contextmanager
def _quiet() -> Iterator[None]:
    """Silences its tools' advice on pre-processing, which is needless or already done here."""
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)
