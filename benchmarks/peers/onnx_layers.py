"""A single-layer case as a float ONNX model, from which ONNX Runtime and OpenVINO both start."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from benchmarks.cases import Workload
from benchmarks.peers import Feed, UnavailableError, require
from benchmarks.peers.layouts import cells, join_gates, swap_time_and_batch
from benchmarks.peers.onnx_graph import Graph


@dataclass(frozen=True)
class Exported:
    model: Any
    feed: Callable[..., Feed]  # Makes a feed from the Flax model's arguments.
    restore: Callable[[Sequence[np.ndarray]], Any]  # Makes the Flax model's result.


def export(workload: Workload) -> Exported:
    if workload.case.kind == "gru":
        raise UnavailableError("the suite has no ONNX graph for a GRU")
    require("onnx")
    return {"dense": _dense, "lstm": _lstm, "lstm_step": _lstm_step}[workload.case.kind](workload)


def _dense(workload: Workload) -> Exported:
    graph, params = Graph(), workload.variables["params"]
    x = graph.input("x", np.float32, workload.inputs[0].shape)
    y = graph.op("Add", graph.op("MatMul", x, params["kernel"]), params["bias"])
    return Exported(graph.model({y: [None] * 2}), lambda x: {"x": x}, lambda outputs: outputs[0])


def _lstm(workload: Workload) -> Exported:
    graph, case = Graph(), workload.case
    x = graph.input("x", np.float32, (case.steps, case.batch, case.sizes[0]))
    for cell, width in zip(cells(workload), case.sizes[1:], strict=True):
        x = graph.op("Squeeze", graph.op("LSTM", x, *_lstm_weights(cell), hidden_size=width), [1])
    return Exported(
        graph.model({x: [None] * 3}),
        lambda x: {"x": swap_time_and_batch(x)},
        lambda outputs: swap_time_and_batch(outputs[0]),
    )


def _lstm_step(workload: Workload) -> Exported:
    def feed(carry: tuple[np.ndarray, np.ndarray], x: np.ndarray) -> Feed:
        return {"x": x[None], "h": carry[1][None], "c": carry[0][None]}

    def restore(outputs: Sequence[np.ndarray]) -> Any:
        h, c = (value[0] for value in outputs)
        return (c, h), h

    graph = Graph()
    x, h, c = (graph.input(k, np.float32, v.shape) for k, v in feed(*workload.inputs).items())
    weights, width = _lstm_weights(cells(workload)[0]), workload.case.sizes[1]
    # The empty names omit the sequence lengths and the output sequence, which would repeat h.
    graph.op("LSTM", x, *weights, "", h, c, outputs=["", "new_h", "new_c"], hidden_size=width)
    return Exported(graph.model({"new_h": [None] * 3, "new_c": [None] * 3}), feed, restore)


def _lstm_weights(cell: Any) -> tuple[np.ndarray, ...]:
    """The W, R and B inputs of ONNX's LSTM, which has its own gate order."""
    (w, w_bias), (r, r_bias) = (join_gates(cell, side, "iofg") for side in "ih")
    return w[None], r[None], np.concatenate([w_bias, r_bias])[None]
