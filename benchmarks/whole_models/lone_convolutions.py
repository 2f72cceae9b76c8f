"""Single convolutions of unusual shapes, in linen with random weights and inputs."""

from typing import Any

import flax.linen as nn
import jax
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from benchmarks.peers import onnx_runtime
from benchmarks.peers.onnx_graph import Graph
from benchmarks.whole_models.onnx_convnets import channels_first, channels_last, conv
from benchmarks.whole_models.subject import Batch, Subject, Variant

_ROWS, _WIDTH = 8192, 128


def _variables(*kernel: int) -> Any:
    rng = np.random.default_rng(kernel)
    values = rng.normal(0, np.prod(kernel[:-1]) ** -0.5, kernel), rng.normal(0, 0.1, kernel[-1])
    return {"params": {"kernel": np.float32(values[0]), "bias": np.float32(values[1])}}


def _batches(count: int, *shape: int) -> list[Batch]:
    """Returns random batches as after a ReLU, since the peers' kernels prefer unsigned inputs."""
    rng = np.random.default_rng((count, *shape))
    return [(rng.standard_normal(shape, np.float32).clip(0),) for _ in range(count)]


def tiny_images(window: int) -> Subject:
    """Returns a convolution of many tiny images, whose twin is a dense layer over the windows."""

    def rows(batch: Batch) -> Batch:
        padded = np.pad(batch[0], [(0, 0), *[(window // 2,) * 2] * 2, (0, 0)])
        windows = sliding_window_view(padded, (window, window), axis=(1, 2))
        return (np.moveaxis(windows, 3, -1).reshape(*batch[0].shape[:3], -1),)

    variables = _variables(window, window, _WIDTH, _WIDTH)
    params = variables["params"]
    graph, shape = Graph(), ("batch", _WIDTH, "height", "width")
    y = conv(graph, graph.input("x", np.float32, shape), params)
    dense = {"params": params | {"kernel": params["kernel"].reshape(-1, _WIDTH)}}
    return Subject(
        f"tiny-images-{window}x{window}",
        nn.Conv(_WIDTH, (window, window)),
        variables,
        _batches(4, 64, 2, 2, _WIDTH),
        {
            f"{count:,} x {side} x {side}": _batches(1, count, side, side, _WIDTH)
            for count, side in ((_ROWS, 1), (_ROWS // 4, 2))
        },
        graph.model({y: shape}),
        channels_first,
        onnx_runtime.quantize_statically,
        is_transformer=False,
        restore=channels_last,
        variants={"dense": lambda: Variant(nn.Dense(_WIDTH), dense, rows)},
    )


class _SubPixel(nn.Module):
    """An ordinary convolution whose channels are then laid out as 2 x 2 pixels."""

    features: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        y = nn.Conv(4 * self.features, (2, 2), padding=1, name="conv")(x)
        batch, height, width, _ = y.shape
        y = y.reshape(batch, height, width, 2, 2, -1).swapaxes(2, 3)
        return y.reshape(batch, 2 * height, 2 * width, -1)[:, 1:-1, 1:-1]


def transposed() -> Subject:
    """A decoder's upsampling, by 4 x 4 windows at stride 2.

    Its twin is the sub-pixel convolution, which multiplies no zeros. The peers get that form too,
    since ONNX Runtime has no INT8 `ConvTranspose`.
    """
    width, features = 256, 128
    variables = _variables(4, 4, width, features)
    # Of two neighbouring outputs, the first has the odd taps and the second the even ones.
    taps = variables["params"]["kernel"].reshape(2, 2, 2, 2, width, features)[:, ::-1, :, ::-1]
    kernel = taps.transpose(0, 2, 4, 1, 3, 5).reshape(2, 2, width, -1)
    params = {"kernel": kernel, "bias": np.tile(variables["params"]["bias"], 4)}
    graph = Graph()
    y = conv(graph, graph.input("x", np.float32, ("batch", width, 16, 16)), params)
    y = graph.op("Slice", graph.op("DepthToSpace", y, blocksize=2), [1, 1], [-1, -1], [2, 3])
    return Subject(
        "conv-transpose",
        nn.ConvTranspose(features, (4, 4), strides=(2, 2)),
        variables,
        _batches(4, 4, 16, 16, width),
        {f"{count} x 16 x 16": _batches(1, count, 16, 16, width) for count in (1, 8)},
        graph.model({y: ("batch", features, 32, 32)}),
        channels_first,
        onnx_runtime.quantize_statically,
        is_transformer=False,
        restore=channels_last,
        variants={"sub-pixel": lambda: Variant(_SubPixel(features), {"params": {"conv": params}})},
    )
