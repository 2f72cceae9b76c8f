"""Translates a Keras functional model of images into ONNX, with channels first.

Keras's own exporter keeps channels last, and OpenVINO then takes twice as long. The rules cover
the options that the benchmark's nets use, and `measure` checks each translation against Keras.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks.peers.onnx_graph import Graph

# Takes the graph, a Keras layer or operation, and its operands. Returns the result or results.
Rule = Callable[..., str | list[str]]


def translate(net: Any, side: int) -> Any:
    """Returns the net in ONNX, with an input "x" that holds any number of square pictures."""
    graph = Graph()
    y = _apply(graph, net, graph.input("x", np.float32, ("batch", 3, side, side)))
    *pixels, channels = net.output_shape[1:]
    return graph.model({y: ("batch", channels, *pixels)})


def _functional(graph: Graph, model: Any, x: str) -> str:
    from keras import Model, tree

    net = Model(model.inputs, model.outputs)  # A subclass has a configuration of its own.
    names = {id(net.inputs[0]): x}
    calls = {entry["name"]: entry["inbound_nodes"] for entry in net.get_config()["layers"]}
    for step in net.operations:
        for call in calls[step.name]:  # The input has none, and no layer is called twice.
            operands = [names[id(tensor)] for tensor in tree.flatten(step.input)]
            numbers = [value for value in call["args"] if isinstance(value, float)]
            results = tree.flatten(_apply(graph, step, *operands, *numbers))
            names.update(zip(map(id, tree.flatten(step.output)), results, strict=True))
    return names[id(net.outputs[0])]


def _block(graph: Graph, layer: Any, x: str) -> str:
    """Translates a layer whose `call` only applies other layers and operations."""
    from keras import Input, Model

    image = Input(layer.input.shape[1:])
    return _functional(graph, Model(image, layer.call(image)), x)


def _apply(graph: Graph, step: Any, *operands: Any) -> Any:
    kind = type(step).__name__
    if kind not in _RULES:
        raise NotImplementedError(f"Keras's {kind} has no ONNX form. Add a rule to {__name__}.")
    return _RULES[kind](graph, step, *operands)


def _sequence(graph: Graph, step: Any, x: str) -> str:
    for layer in filter(lambda layer: type(layer).__name__ != "InputLayer", step.layers):
        x = _apply(graph, layer, x)
    return x


def _activate(graph: Graph, layer: Any, x: str) -> str:
    match layer.activation.__name__:
        case "linear":
            return x
        case "silu":
            return graph.op("Mul", x, graph.op("Sigmoid", x))
        case "hard_sigmoid":
            return graph.op("HardSigmoid", x, alpha=1 / 6)
        case "gelu":
            doubled = graph.op("Add", graph.op("Erf", graph.op("Div", x, 2**0.5)), 1.0)
            return graph.op("Mul", graph.op("Mul", x, doubled), 0.5)
        case name:
            return graph.op({"relu": "Relu", "hard_silu": "HardSwish"}[name], x)


def _relu(graph: Graph, layer: Any, x: str) -> str:
    if layer.max_value is None:
        return graph.op("Relu", x)
    return graph.op("Clip", x, 0.0, float(layer.max_value))


def _window(layer: Any, shape: tuple[int, ...]) -> dict[str, Any]:
    """Returns ONNX's window attributes. Keras's "same" puts an odd pixel of padding at the end."""
    totals = [
        max((after - 1) * stride + size - before, 0) if layer.padding == "same" else 0
        for before, after, stride, size in zip(
            layer.input.shape[1:3], layer.output.shape[1:3], layer.strides, shape, strict=True
        )
    ]
    pads = [total // 2 for total in totals] + [total - total // 2 for total in totals]
    return {"kernel_shape": list(shape), "strides": list(layer.strides), "pads": pads}


def _conv(graph: Graph, layer: Any, x: str) -> str:
    kernel, *bias = layer.get_weights()
    # This also puts a depthwise kernel's channels where a grouped one has them.
    kernel = kernel.reshape(*layer.kernel_size, -1, layer.output.shape[-1]).transpose(3, 2, 0, 1)
    groups = layer.input.shape[-1] // kernel.shape[1]
    y = graph.op("Conv", x, kernel, *bias, group=groups, **_window(layer, layer.kernel_size))
    return _activate(graph, layer, y)


def _dense(graph: Graph, layer: Any, x: str) -> str:
    kernel, *bias = layer.get_weights()
    if layer.input.ndim == 2:
        return _activate(graph, layer, graph.op("Gemm", x, kernel.T, *bias, transB=1))
    # On images a convolution needs no transposes, and is OpenVINO's faster INT8 product.
    y = graph.op("Conv", x, kernel.T[..., None, None], *bias, kernel_shape=[1, 1])
    return _activate(graph, layer, y)


def _pool(kind: str) -> Rule:
    return lambda graph, layer, x: graph.op(kind, x, **_window(layer, layer.pool_size))


def _global_pool(graph: Graph, layer: Any, x: str) -> str:
    y = graph.op("GlobalAveragePool", x)
    return y if layer.keepdims else graph.op("Flatten", y)


def _by_channel(values: Any) -> np.ndarray:
    return np.asarray(values, np.float32).reshape(1, -1, 1, 1)


def _affine(graph: Graph, x: str, scale: Any, offset: Any) -> str:
    y = graph.op("Mul", x, _by_channel(scale))
    return graph.op("Add", y, _by_channel(offset)) if np.any(offset) else y


def _standardize(graph: Graph, layer: Any, x: str) -> str:
    scale = np.asarray(layer.variance) ** -0.5
    return _affine(graph, x, scale, -np.asarray(layer.mean) * scale)


def _batch_norm(graph: Graph, layer: Any, x: str) -> str:
    """Translates to a scale and shift, which the peers fold into a convolution or run in INT8."""
    gamma, beta, mean, variance = layer.get_weights()
    scale = gamma / np.sqrt(variance + layer.epsilon)
    return _affine(graph, x, scale, beta - mean * scale)


def _group_norm(graph: Graph, layer: Any, x: str) -> str:
    """Translates GroupNorm, reshaping only its statistics. The image would cost two reorders."""

    def group_means(image: str) -> str:
        means = graph.op("Reshape", graph.op("GlobalAveragePool", image), [0, layer.groups, -1])
        return graph.op("ReduceMean", means, axes=[2])

    gamma, beta = (weights.reshape(1, layer.groups, -1) for weights in layer.get_weights())
    mean = group_means(x)
    variance = graph.op("Sub", group_means(graph.op("Mul", x, x)), graph.op("Mul", mean, mean))
    scale = graph.op("Div", gamma, graph.op("Sqrt", graph.op("Add", variance, layer.epsilon)))
    offset = graph.op("Sub", beta, graph.op("Mul", mean, scale))
    scale, offset = (graph.op("Reshape", value, [0, -1, 1, 1]) for value in (scale, offset))
    return graph.op("Add", graph.op("Mul", x, scale), offset)


def _layer_norm(graph: Graph, layer: Any, x: str) -> str:
    def normalize(x: str) -> str:
        return graph.op("LayerNormalization", x, *layer.get_weights(), epsilon=layer.epsilon)

    if layer.input.ndim == 2:
        return normalize(x)
    y = normalize(graph.op("Transpose", x, perm=[0, 2, 3, 1]))
    return graph.op("Transpose", y, perm=[0, 3, 1, 2])


def _pad(graph: Graph, layer: Any, x: str) -> str:
    (top, bottom), (left, right) = layer.padding
    return graph.op("Pad", x, [0, 0, top, left, 0, 0, bottom, right])


def _upsample(graph: Graph, layer: Any, x: str) -> str:
    options = {
        "bilinear": {"mode": "linear"},
        "nearest": {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"},
    }
    scales = np.array([1, 1, *layer.size], np.float32)
    return graph.op("Resize", x, "", scales, **options[layer.interpolation])


def _split(graph: Graph, step: Any, x: str) -> list[str]:
    parts = [f"{step.name}_{index}" for index in range(len(step.output))]
    graph.op("Split", x, [part.shape[-1] for part in step.output], outputs=parts, axis=1)
    return parts


def _plain(kind: str, **attributes: Any) -> Rule:
    return lambda graph, _, *operands: graph.op(kind, *operands, **attributes)


# By class name. A layer and an operation of one name, such as Add, share a rule.
_RULES: dict[str, Rule] = {
    "Activation": _activate,
    "Add": _plain("Add"),
    "AveragePooling2D": _pool("AveragePool"),
    "BatchNormalization": _batch_norm,
    "Concatenate": _plain("Concat", axis=1),
    "Conv2D": _conv,
    "ConvBnActBlock": _block,
    "Dense": _dense,
    "DepthwiseConv2D": _conv,
    "DepthwiseConvBlock": _block,
    "Dropout": lambda graph, layer, x: x,
    "Flatten": _plain("Flatten"),
    "Functional": _functional,
    "GlobalAveragePooling2D": _global_pool,
    "GroupNormalization": _group_norm,
    "InvertedResidualBlock": _block,
    "LayerNormalization": _layer_norm,
    "LayerScale": lambda graph, layer, x: _affine(graph, x, layer.gamma, 0),
    "LeakyReLU": lambda graph, layer, x: graph.op("LeakyRelu", x, alpha=layer.negative_slope),
    "MaxPooling2D": _pool("MaxPool"),
    "Mean": _global_pool,
    "MobileNetBackbone": _functional,
    "MobileNetImageClassifier": _sequence,
    "Multiply": _plain("Mul"),
    "Normalization": _standardize,
    "ReLU": _relu,
    "Rescaling": lambda graph, layer, x: _affine(graph, x, layer.scale, layer.offset),
    "Sequential": _sequence,
    "Split": _split,
    "SqueezeAndExcite2D": _block,
    "UpSampling2D": _upsample,
    "ZeroPadding2D": _pad,
}
