"""Inverted-residual blocks, which go through their three layers a band of lines at a time."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxint8
from jaxint8 import fuse, ops
from jaxint8._fusion.rules import rewrite
from jaxint8._program.program import Head, Joins

pytestmark = pytest.mark.skipif(jaxint8.info().backend == "xla", reason="needs the tuned kernels")

CODES = {"input_range": (0, 255)}


def slid(x, kernel, stride):
    x = np.pad(x, [(0, 0), *[(len(kernel) // 2,) * 2] * 2, (0, 0)])
    windows = np.lib.stride_tricks.sliding_window_view(x, kernel.shape[:2], (1, 2))
    return np.einsum("nyxcij,ijc->nyxc", windows[:, ::stride, ::stride], kernel[:, :, 0])


@pytest.mark.parametrize(
    ("shape", "wide", "taps", "stride", "in_codes"),
    [
        ((1, 197, 90, 16), 96, 3, 2, True),
        ((3, 121, 70, 8), 88, 5, 1, True),
        ((1, 75, 40, 8), 72, 3, 1, False),
        ((3, 46, 45, 24), 130, 5, 2, False),
    ],
)
def test_a_block_equals_its_integers(rng, shape, wide, taps, stride, in_codes):
    """Every scale is a power of two, so no float is ever rounded."""
    narrow = shape[-1]
    x = rng.integers(0, 256, shape)
    sizes = (1, 1, narrow, wide), (taps, taps, 1, wide), (1, 1, wide, narrow)
    first, second, third = (rng.integers(-9, 12, size, np.int8) for size in sizes)
    expand = ops.pack(first, np.full(wide, 1 / 32, np.float32))
    depthwise = ops.pack(second, np.full(wide, 1 / 16, np.float32), groups=wide)
    project = ops.pack(third, np.ones(narrow, np.float32))
    options = {"strides": stride, "padding": [(taps // 2,) * 2] * 2} | (CODES if in_codes else {})

    def block(x):
        y = jnp.clip(ops.conv(x, expand, **CODES), 0, 255)
        y = ops.conv(jnp.clip(ops.conv(y, depthwise, **options), 0, 255), project, **CODES)
        return y + x if stride == 1 else y

    y = np.clip(x @ first[0, 0] / 32, 0, 255)
    y = np.clip(slid(np.rint(y) if in_codes else y, second, stride) / 16, 0, 255)
    expected = np.rint(y) @ third[0, 0] + (x if stride == 1 else 0)
    np.testing.assert_array_equal(jax.jit(fuse(block))(np.float32(x)), expected)

    graph = rewrite(jax.make_jaxpr(block)(np.float32(x)), "auto").graph
    (program,) = (node.params["program"] for node in graph.nodes if node.name == "program")
    chained = [stage.head for stage in program.stages if stage.joins is Joins.SEGMENT]
    assert chained == [Head.CONV, Head.DEPTHWISE, Head.CONV]
