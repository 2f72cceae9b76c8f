"""Evaluates a fused program in `jax.numpy`, before or after any of its passes."""

import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxint8._numerics.arrays import Array
from jaxint8._ops.conv import Conv
from jaxint8._ops.conv_reference import filters_of_product
from jaxint8._ops.product import Product, Rows, reference_product, with_float_weights
from jaxint8._ops.weights import float_weights, is_integer, pack_matrix, to_matrix, unpack_matrix
from jaxint8._program.channels import channels_of
from jaxint8._program.ops import OPS, Reach
from jaxint8._program.program import PLACE, Buffer, Epilogue, Head, Program, Stage, Storage
from jaxint8._program.samples import merged


def _with_taps(product: Product, stage: Stage) -> Product:
    assert stage.window
    filters = filters_of_product(product)._replace(taps=stage.window.taps)
    rows = np.ravel(
        np.c_[list(stage.taps)] * filters.group_channels + np.arange(filters.group_channels)
    )
    if not is_integer(product.weights):
        return product._replace(weights=float_weights(to_matrix(product.weights)[rows], 1, filters))
    values, scales = unpack_matrix(product.weights)
    return product._replace(weights=pack_matrix(values[rows], scales, 1, filters))


def _slide(stage: Stage, x: Array, product: Product | None) -> Array:
    """Runs a stage's convolution or pool.

    Padding that was folded into the window is applied first, as it counts in the range check.
    """
    assert stage.window
    margins = stage.margins or ((0, 0),) * len(stage.window.sizes)
    x = x.reshape(len(x), *stage.window.sizes, -1)
    x = jnp.pad(x, [(0, 0), *margins, (0, 0)], constant_values=stage.fill)
    padding = tuple(map(tuple, np.subtract(stage.window.padding, margins).tolist()))
    window = stage.window._replace(sizes=x.shape[1:-1], padding=padding)
    if product:
        product = _with_taps(product, stage) if stage.taps else product
        conv = Conv(window, dtype=jnp.dtype(stage.out.storage.dtype if stage.out else None))
        return conv.reference((x, None), (product,), False)[0]
    start, combine = (-np.inf, jax.lax.max) if stage.head is Head.MAX else (0.0, jax.lax.add)
    taps, strides, dilation, spread = ((1, *own, 1) for own in window[1:5])
    pads = (0, 0), *padding, (0, 0)
    return jax.lax.reduce_window(x, start, combine, taps, strides, pads, spread, dilation)


def _head(stage: Stage, x: Array, product: Product | None) -> Array:
    if stage.window:
        return _slide(stage, x, product)
    if product:
        rows = Rows(x.reshape(-1, x.shape[-1]))
        y = reference_product(rows, product, False)
        if product.in_float is None:
            return y
        in_float = reference_product(rows, with_float_weights(product), False)
        return jnp.where(product.in_float != 0, in_float, y)
    if stage.head is Head.COPY:
        return x
    samples = merged(stage.samples)
    taken = jnp.where((samples.offsets < 0)[..., None], stage.fill, x[:, samples.offsets])
    return (taken * samples.weights[None, ..., None]).sum(2)


def _stored(x: Array, matrix: Array) -> Array:
    return jnp.einsum("ipk,okn->ipon", x, matrix.reshape(-1, x.shape[-1], matrix.shape[-1]))


class _Memory:
    """The arrays of a running program. Every buffer is read as `[items or 1, pixels, width]`."""

    def __init__(self, arrays: Mapping[Storage, Array], items: int) -> None:
        self.arrays, self._items = {s: jnp.asarray(x) for s, x in arrays.items()}, items

    def _whole(self, b: Buffer) -> Any:
        shape = 1 if b.storage.shared else self._items, b.pixels, b.stride
        blank = jnp.full(shape, b.constant or 0, b.storage.dtype)
        return self.arrays.get(b.storage, blank).reshape(shape)

    def read(self, b: Buffer) -> Array:
        return self._whole(b)[..., b.first : b.first + b.width].astype(np.float32)

    def write(self, b: Buffer, values: Array) -> None:
        part = self._whole(b).at[..., b.first : b.first + b.width]
        self.arrays[b.storage] = part.set(values.astype(b.storage.dtype))

    def finish(self, e: Epilogue, y: Array) -> Array:
        for op, vector in e.affine:
            y = OPS[op].reference(y, self.read(vector))
        residual = self.read(e.residual) if e.residual else 0
        y = y if e.residual_last else y + residual
        if e.activation:
            y = OPS[e.activation].reference(y, *[e.slope] * bool(e.slope))
        y = jnp.clip(y, e.low, e.high) if math.isfinite(e.low) or math.isfinite(e.high) else y
        return y + residual if e.residual_last else y


def evaluate(
    program: Program, arrays: Mapping[Storage, Array], products: Mapping[int, Product], items: int
) -> list[Array]:
    """Runs the program on `items` images or rows, and returns each result as `[items, size]`."""
    memory = _Memory(arrays, items)
    for stage in program.stages:
        if stage.input and stage.out:
            product = products[stage.product.number] if stage.product else None
            x = memory.read(stage.input)
            y = _stored(x, memory.read(stage.matrix)) if stage.matrix else _head(stage, x, product)
            y = y.reshape(items, *stage.out.shape)
            memory.write(stage.out, memory.finish(stage.epilogue, y))
        for step in stage.tail:
            op, operands = (
                OPS["copy" if step.op == PLACE else step.op],
                map(memory.read, step.operands),
            )
            is_local = op.reach is Reach.ELEMENT
            wanted = channels_of(step.runs) if step.runs else step.out.width
            arguments = jnp.broadcast_arrays(*operands) if is_local else (*operands, wanted)
            memory.write(step.out, op.reference(*arguments))
    return [memory.arrays[storage].reshape(items, -1) for storage in program.results]
