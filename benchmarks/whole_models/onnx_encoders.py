"""Transformer encoders in ONNX, from Flax parameters.

The nodes are spelled as PyTorch exports Hugging Face's BERT, since the peers' fusions look for
that spelling.
"""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from benchmarks.peers import Feed
from benchmarks.peers.onnx_graph import Graph
from benchmarks.whole_models.onnx_convnets import conv

_ROWS = ("batch", "length")
_TOKEN_INPUTS = ("input_ids", "attention_mask", "token_type_ids")


def token_feed(ids: np.ndarray, mask: np.ndarray) -> Feed:
    arrays = (ids, mask, np.zeros_like(ids))
    return {name: x.astype(np.int64) for name, x in zip(_TOKEN_INPUTS, arrays, strict=True)}


def bert(params: Any, epsilon: float) -> Any:
    """Embeddings and post-norm layers, with the inputs of `token_feed`."""
    graph = Graph()
    ids, mask, segments = (graph.input(name, np.int64, _ROWS) for name in _TOKEN_INPUTS)
    x = _norm(graph, _embed(graph, ids, segments, params), params["embedding_norm"], epsilon)
    mask = graph.op("Unsqueeze", graph.op("Unsqueeze", mask, [1]), [2])
    bias = graph.op("Mul", graph.op("Sub", 1.0, graph.op("Cast", mask, to=1)), -10000.0)
    for layer in _layers(params):
        y = _attention(graph, x, layer["attention"], bias)
        x = _norm(graph, graph.op("Add", y, x), layer["attention_norm"], epsilon)
        y = _feed_forward(graph, x, layer)
        x = _norm(graph, graph.op("Add", y, x), layer["output_norm"], epsilon)
    return graph.model({x: (*_ROWS, params["embedding_norm"]["scale"].size)})


def whisper(params: Any, epsilon: float) -> Any:
    """Returns Whisper's encoder: two convolutions, pre-norm layers and a final norm."""
    stem = params["stem"]
    graph, positions = Graph(), stem["positions"]["embedding"]
    x = graph.input(
        "x", np.float32, ("batch", stem["conv1"]["kernel"].shape[1], 2 * len(positions))
    )
    for stride in (1, 2):
        x = _gelu(graph, conv(graph, x, stem[f"conv{stride}"], stride))
    x = graph.op("Add", graph.op("Transpose", x, perm=[0, 2, 1]), positions)
    shape = ("batch", *positions.shape)
    for layer in _layers(params):
        y = _norm(graph, x, layer["attention_norm"], epsilon)
        x = graph.op("Add", _attention(graph, y, layer["attention"], None), x)
        y = _norm(graph, x, layer["feed_forward_norm"], epsilon)
        x = graph.op("Add", _feed_forward(graph, y, layer), x)
    return graph.model({_norm(graph, x, params["final_norm"], epsilon): shape})


def add_pooling(model: Any) -> None:
    """Make a BERT of opset 11 return the unit mean of its real tokens, as MiniLM does."""
    from onnx import TensorProto, helper

    (states,) = model.graph.output
    width = states.type.tensor_type.shape.dim[-1].dim_value
    graph = Graph()
    mask = graph.op("Cast", graph.op("Unsqueeze", "attention_mask", axes=[2]), to=TensorProto.FLOAT)
    total = graph.op("ReduceSum", graph.op("Mul", states.name, mask), axes=[1], keepdims=0)
    graph.op("Div", total, graph.op("ReduceL2", total, axes=[1]), outputs=["pooled"])
    for node in graph.nodes:
        node.name = f"pooling/{node.name}"
    model.graph.node.extend(graph.nodes)
    states.CopyFrom(helper.make_tensor_value_info("pooled", TensorProto.FLOAT, [None, width]))


def _layers(params: Any) -> Iterator[Any]:
    return itertools.takewhile(bool, (params.get(f"layer{i}") for i in itertools.count()))


def _embed(graph: Graph, ids: str, segments: str, params: Any) -> str:
    words, positions = (params[name]["embedding"] for name in ("words", "positions"))
    length = graph.op("Unsqueeze", graph.op("Gather", graph.op("Shape", ids), 1), [0])
    places = graph.op("Slice", np.arange(len(positions))[None], [0], length, [1], [1])
    # Segment 0 is folded into the positions, but the fusion wants to see all three tables.
    no_segments = np.zeros((2, words.shape[1]), np.float32)
    x = graph.op("Add", graph.op("Gather", words, ids), graph.op("Gather", no_segments, segments))
    return graph.op("Add", x, graph.op("Gather", positions, places))


def _attention(graph: Graph, x: str, params: Any, bias: str | None) -> str:
    width, heads, depth = params["query"]["kernel"].shape

    def project(name: str, order: list[int]) -> str:
        y = graph.op("Reshape", _dense(graph, x, params[name]), [0, 0, heads, depth])
        return graph.op("Transpose", y, perm=order)

    queries, values = (project(name, [0, 2, 1, 3]) for name in ("query", "value"))
    scores = graph.op("Div", graph.op("MatMul", queries, project("key", [0, 2, 3, 1])), depth**0.5)
    if bias:
        scores = graph.op("Add", scores, bias)
    y = graph.op("MatMul", graph.op("Softmax", scores, axis=-1), values)
    y = graph.op("Reshape", graph.op("Transpose", y, perm=[0, 2, 1, 3]), [0, 0, width])
    return _dense(graph, y, params["out"])


def _gelu(graph: Graph, x: str) -> str:
    gate = graph.op("Add", graph.op("Erf", graph.op("Div", x, 2**0.5)), 1.0)
    return graph.op("Mul", graph.op("Mul", x, gate), 0.5)


def _feed_forward(graph: Graph, x: str, layer: Any) -> str:
    return _dense(graph, _gelu(graph, _dense(graph, x, layer["up"])), layer["down"])


def _dense(graph: Graph, x: str, params: Any) -> str:
    bias = np.ravel(params["bias"])
    kernel = np.asarray(params["kernel"]).reshape(-1, bias.size)
    return graph.op("Add", bias, graph.op("MatMul", x, kernel))


def _norm(graph: Graph, x: str, params: Any, epsilon: float) -> str:
    return graph.op(
        "LayerNormalization", x, params["scale"], params["bias"], axis=-1, epsilon=epsilon
    )
