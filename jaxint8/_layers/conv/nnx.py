"""NNX's convolutions."""

from typing import Any

import jax
from flax import nnx
from flax.nnx.nn.dtypes import promote_dtype

from jaxint8._layers.adapter import Adapter, Unsupported, supported_by
from jaxint8._layers.conv.kind import CONV, convolve, unmasked, with_mask
from jaxint8._layers.dense.nnx import placed
from jaxint8._layers.kind import ConvKernel
from jaxint8._layers.layer import Layer
from jaxint8._layers.nnx_layer import float_params, frozen_spec, layer_of
from jaxint8._numerics.arrays import Array


def _unmasked(module: Any) -> ConvKernel:
    return unmasked(module, module.in_features, module.out_features, promote_dtype)


def _describe(module: Any) -> ConvKernel:
    if isinstance(module.mask, nnx.Variable | jax.ShapeDtypeStruct):
        raise Unsupported("its mask is a variable, or has no values")
    return with_mask(_unmasked(module), module.mask)


def _layer(module: Any) -> Layer:
    if frozen_spec(module):
        return layer_of(module, CONV)
    with supported_by(module):
        described = _unmasked(module)
    params = dict(float_params(module, CONV))
    if module.mask is not None:
        params["kernel"] = params["kernel"] * module.mask
    return Layer.on_the_fly(CONV, params, described)


class QuantConv(nnx.Conv):
    """`nnx.Conv` in INT8, with the same arguments and parameters.

    It quantizes its float kernel on every call, with a straight-through gradient.
    `jaxint8.quantize` quantizes the kernel once, for fast inference.
    """

    def __call__(self, inputs: Array, out_sharding: Any = None) -> jax.Array:
        return placed(convolve(self, _layer(self), inputs), out_sharding)


class QuantConvTranspose(nnx.ConvTranspose):
    def __call__(self, inputs: Array) -> jax.Array:
        return convolve(self, _layer(self), inputs)


ADAPTERS = (
    Adapter.replacing(QuantConv, QuantConv, CONV, _describe),
    Adapter.replacing(nnx.Conv, QuantConv, CONV, _describe),
    Adapter.replacing(nnx.ConvTranspose, QuantConvTranspose, CONV, _describe),
)
