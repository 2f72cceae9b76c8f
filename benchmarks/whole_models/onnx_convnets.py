"""Convolutional nets in ONNX, from Flax variables. As in an export, channels come first and each
batch norm is folded into its convolution.
"""

from typing import Any

import numpy as np

from benchmarks.peers import Feed
from benchmarks.peers.onnx_graph import Graph
from benchmarks.whole_models.mobile import blocks

_EPSILON = 1e-5
_PICTURES = ("batch", 3, 224, 224)


def channels_first(x: np.ndarray) -> Feed:
    return {"x": np.ascontiguousarray(np.moveaxis(x, -1, 1))}


def channels_last(y: np.ndarray) -> np.ndarray:
    return np.moveaxis(y, 1, -1)


def conv(graph: Graph, x: str, params: Any, stride: int = 1, depthwise: bool = False) -> str:
    kernel = np.asarray(params["kernel"])
    window = list(kernel.shape[:-2])
    return graph.op(
        "Conv",
        x,
        kernel.transpose(-1, -2, *range(len(window))),
        params["bias"],
        kernel_shape=window,
        strides=[stride] * len(window),
        pads=[size // 2 for size in window] * 2,
        group=kernel.shape[-1] if depthwise else 1,
    )


def _folded(params: Any, statistics: Any) -> Any:
    if "norm" not in params:
        return {
            name: _folded(own, statistics[name]) if name in statistics else own
            for name, own in params.items()
        }
    factors = params["norm"]["scale"] / np.sqrt(statistics["norm"]["var"] + _EPSILON)
    bias = params["norm"]["bias"] - statistics["norm"]["mean"] * factors
    return {"kernel": params["conv"]["kernel"] * factors, "bias": bias}


def _classify(graph: Graph, x: str, params: Any) -> Any:
    x = graph.op("Flatten", graph.op("GlobalAveragePool", x))
    logits = graph.op("Gemm", x, params["kernel"].T, params["bias"], transB=1)
    return graph.model({logits: ("batch", params["bias"].size)})


def resnet(variables: Any) -> Any:
    graph, params = Graph(), _folded(variables["params"], variables["batch_stats"])
    x = graph.op("Relu", conv(graph, graph.input("x", np.float32, _PICTURES), params["stem"], 2))
    x = graph.op("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for name in sorted(name for name in params if name.startswith("layer")):
        block, y = params[name], x
        stride = 2 if name.endswith("_0") and name != "layer1_0" else 1
        for unit in sorted(block.keys() - {"shortcut"}):
            strided = unit == ("unit2" if "unit3" in block else "unit1")
            y = conv(
                graph, y if y is x else graph.op("Relu", y), block[unit], stride if strided else 1
            )
        if "shortcut" in block:
            x = conv(graph, x, block["shortcut"], stride)
        x = graph.op("Relu", graph.op("Add", y, x))
    return _classify(graph, x, params["classifier"])


def mobile(variables: Any, efficient: bool) -> Any:
    graph, params = Graph(), _folded(variables["params"], variables["batch_stats"])

    def activated(x: str, name: str, stride: int = 1) -> str:
        y = conv(graph, x, params[name], stride, name.startswith("depthwise"))
        return (
            graph.op("Mul", y, graph.op("Sigmoid", y))
            if efficient
            else graph.op("Clip", y, 0.0, 6.0)
        )

    x, width = activated(graph.input("x", np.float32, _PICTURES), "stem", 2), 32
    for i, (expansion, features, stride, _) in enumerate(blocks(efficient)):
        y = activated(activated(x, f"expand{i}") if expansion > 1 else x, f"depthwise{i}", stride)
        if efficient:
            summary = activated(graph.op("GlobalAveragePool", y), f"squeeze{i}")
            y = graph.op("Mul", y, graph.op("Sigmoid", conv(graph, summary, params[f"excite{i}"])))
        y = conv(graph, y, params[f"project{i}"])
        x, width = graph.op("Add", y, x) if (stride, features) == (1, width) else y, features
    return _classify(graph, activated(x, "head"), params["classifier"])
