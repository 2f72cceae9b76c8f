"""The same weights in ONNX Runtime and PyTorch, each quantized by its own `quantize_dynamic`.

Both get sequences time-major, as their kernels prefer. Layouts change outside the timed call.
"""

import importlib
import logging
import os
import platform
import tempfile
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.cases import Workload


class UnavailableError(Exception):
    """A contestant cannot run this case here. The message says why."""


@dataclass(frozen=True)
class Entry:
    """A contestant that is ready to run one case."""

    call: Callable[[], object]
    output: Any  # One call's result in the Flax model's structure and layout.


def usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def cpu_field(name: str) -> str:
    """A field of Linux's /proc/cpuinfo, or "" where there is none."""
    path = Path("/proc/cpuinfo")
    for line in path.read_text().splitlines() if path.exists() else []:
        key, _, value = line.partition(":")
        if key.strip() == name:
            return value.strip()
    return ""


def onnxruntime_int8(workload: Workload) -> Entry:
    kind = workload.case.kind
    if kind == "gru":
        raise UnavailableError("it has no INT8 GRU")
    _require("onnx", "onnxruntime")
    if kind == "dense":
        return _onnx_dense(workload)
    return _onnx_lstm_step(workload) if kind == "lstm_step" else _onnx_lstm(workload)


def pytorch_int8(workload: Workload) -> Entry:
    _require("torch")
    import torch

    torch.set_num_threads(usable_cores())
    kind = workload.case.kind
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # PyTorch has deprecated its eager quantization.
        layers = list(
            torch.ao.quantization.quantize_dynamic(
                torch.nn.Sequential(*_torch_layers(workload)), dtype=torch.qint8
            )
        )
    if kind == "dense":
        project = partial(layers[0], torch.tensor(workload.inputs[0]))
        return Entry(project, project().numpy())
    if kind == "lstm_step":
        (c, h), x = workload.inputs
        step = partial(layers[0], torch.tensor(x), (torch.tensor(h), torch.tensor(c)))
        h, c = (value.numpy() for value in step())
        return Entry(step, ((c, h), h))
    sequence = torch.tensor(_swap_time_and_batch(workload.inputs[0]))

    def call() -> Any:
        y = sequence
        for layer in layers:
            y = layer(y)[0]
        return y

    return Entry(call, _swap_time_and_batch(call().numpy()))


def _require(*modules: str) -> None:
    for module in modules:
        try:
            importlib.import_module(module)
        except ImportError as error:
            raise UnavailableError(f"cannot import {module} ({error})") from error


def _swap_time_and_batch(sequence: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(sequence.swapaxes(0, 1))


def _cells(workload: Workload) -> list[Any]:
    params = workload.variables["params"]
    if workload.case.kind == "lstm_step":
        return [params]
    return [params[f"layer{index}"] for index in range(len(params))]


def _join_gates(cell: Any, side: str, order: str) -> tuple[np.ndarray, np.ndarray]:
    """A linen cell's "i" or "h" side as a [gates x hidden, inputs] matrix and its bias."""
    gates = [cell[side + gate] for gate in order]
    zeros = np.zeros(gates[0]["kernel"].shape[1], np.float32)
    return (
        np.concatenate([gate["kernel"].T for gate in gates]),
        np.concatenate([gate.get("bias", zeros) for gate in gates]),
    )


def _torch_layers(workload: Workload) -> list[Any]:
    import torch

    def load(layer: Any, **arrays: np.ndarray) -> Any:
        layer.load_state_dict({name: torch.tensor(array) for name, array in arrays.items()})
        return layer

    case = workload.case
    if case.kind == "dense":
        params = workload.variables["params"]
        linear = torch.nn.Linear(case.sizes[0], case.sizes[1])
        return [load(linear, weight=params["kernel"].T, bias=params["bias"])]
    layer_type, order, suffix = {
        "lstm": (torch.nn.LSTM, "ifgo", "_l0"),
        "lstm_step": (torch.nn.LSTMCell, "ifgo", ""),
        "gru": (torch.nn.GRU, "rzn", "_l0"),
    }[case.kind]
    layers = []
    for index, cell in enumerate(_cells(workload)):
        arrays: dict[str, np.ndarray] = {}
        for side in "ih":
            weight, bias = _join_gates(cell, side, order)
            arrays |= {f"weight_{side}h{suffix}": weight, f"bias_{side}h{suffix}": bias}
        layers.append(load(layer_type(*case.sizes[index : index + 2]), **arrays))
    return layers


def _onnx_dense(workload: Workload) -> Entry:
    from onnx.helper import make_node

    nodes = [
        make_node("MatMul", ["x", "kernel"], ["product"]),
        make_node("Add", ["product", "bias"], ["y"]),
    ]
    call = _onnx_call(nodes, workload.variables["params"], {"x": workload.inputs[0]}, ["y"])
    return Entry(call, call()[0])


def _onnx_lstm(workload: Workload) -> Entry:
    from onnx.helper import make_node

    nodes, constants, source = [], {"direction_axis": np.array([1], np.int64)}, "x"
    for index, cell in enumerate(_cells(workload)):
        name, width = f"layer{index}", workload.case.sizes[index + 1]
        weights = _onnx_lstm_weights(cell, name)
        constants |= weights
        nodes += [
            make_node("LSTM", [source, *weights], [f"{name}_y"], hidden_size=width),
            make_node("Squeeze", [f"{name}_y", "direction_axis"], [name]),
        ]
        source = name
    call = _onnx_call(nodes, constants, {"x": _swap_time_and_batch(workload.inputs[0])}, [source])
    return Entry(call, _swap_time_and_batch(call()[0]))


def _onnx_lstm_step(workload: Workload) -> Entry:
    from onnx.helper import make_node

    (c, h), x = workload.inputs
    weights = _onnx_lstm_weights(_cells(workload)[0], "cell")
    # The empty names omit the sequence lengths and the output sequence, which would repeat h.
    node = make_node(
        "LSTM", ["x", *weights, "", "h", "c"], ["", "new_h", "new_c"], hidden_size=h.shape[1]
    )
    feed = {"x": x[None], "h": h[None], "c": c[None]}
    call = _onnx_call([node], weights, feed, ["new_h", "new_c"])
    h, c = (value[0] for value in call())
    return Entry(call, ((c, h), h))


def _onnx_lstm_weights(cell: Any, name: str) -> dict[str, np.ndarray]:
    """The W, R and B inputs of ONNX's LSTM, which has its own gate order."""
    (w, w_bias), (r, r_bias) = (_join_gates(cell, side, "iofg") for side in "ih")
    bias = np.concatenate([w_bias, r_bias])
    return {f"{name}_w": w[None], f"{name}_r": r[None], f"{name}_b": bias[None]}


def _onnx_call(
    nodes: list[Any],
    constants: dict[str, np.ndarray],
    feed: dict[str, np.ndarray],
    outputs: list[str],
) -> Callable[[], Any]:
    """Quantize a float graph and bind a session of it to `feed`."""
    import onnxruntime
    from onnx import TensorProto, helper, numpy_helper

    rank = feed["x"].ndim
    graph = helper.make_graph(
        nodes,
        "case",
        [helper.make_tensor_value_info(k, TensorProto.FLOAT, v.shape) for k, v in feed.items()],
        [helper.make_tensor_value_info(k, TensorProto.FLOAT, [None] * rank) for k in outputs],
        [numpy_helper.from_array(array, name) for name, array in constants.items()],
    )
    # Pinned, because onnx's newest versions are often ahead of what ONNX Runtime reads.
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = usable_cores()
    session = onnxruntime.InferenceSession(
        _onnx_quantize(model), options, providers=["CPUExecutionProvider"]
    )
    return partial(session.run, outputs, feed)


def _onnx_quantize(model: Any) -> bytes:
    import onnx
    from onnxruntime.quantization import QuantType, quantize_dynamic

    # Without VNNI, x86 adds products in saturating int16, and full-range weights overflow it.
    is_x86 = platform.machine().lower() in ("x86_64", "amd64")
    has_vnni = bool({"avx_vnni", "avx512_vnni"} & set(cpu_field("flags").split()))
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "int8.onnx")
        logging.disable(logging.WARNING)  # It advises pre-processing, idle on graphs this plain.
        try:
            quantize_dynamic(
                model,
                path,
                per_channel=True,
                reduce_range=is_x86 and not has_vnni,
                weight_type=QuantType.QInt8,
            )
        finally:
            logging.disable(logging.NOTSET)
        quantized = onnx.load(path)
    # The quantizer skips what it cannot handle, and float would then be timed as INT8.
    if left := {"MatMul", "LSTM"} & {node.op_type for node in quantized.graph.node}:
        raise RuntimeError(f"ONNX Runtime left {sorted(left)} in float")
    return quantized.SerializeToString()
