"""Linen's convolutions."""

from typing import Any, NoReturn

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.linen.dtypes import promote_dtype

from jaxint8._layers.adapter import Adapter, Customised, supported_by
from jaxint8._layers.conv.kind import CONV, convolve, unmasked, with_mask
from jaxint8._layers.kind import ConvKernel
from jaxint8._layers.layer import Layer
from jaxint8._numerics.arrays import Array


def _unmasked(module: Any, inputs: Array) -> ConvKernel:
    return unmasked(module, jnp.shape(inputs)[-1], module.features, promote_dtype)


def _describe(module: Any, inputs: Array) -> ConvKernel:
    return with_mask(_unmasked(module, inputs), module.mask)


def _refuse_local(*_: Any, **__: Any) -> NoReturn:
    raise Customised("it has a kernel for each pixel")


class QuantConv(nn.Conv):
    """`nn.Conv` in INT8, with the same arguments and parameters.

    It quantizes its float kernel on every call, with a straight-through gradient.
    `jaxint8.quantize` quantizes the kernel once, for fast inference.
    """

    @nn.compact
    def __call__(self, inputs: Array) -> jax.Array:
        with supported_by(self):
            described = _unmasked(self, inputs)
        kernel = self.param("kernel", self.kernel_init, described.shape, self.param_dtype)
        params = {"kernel": kernel if self.mask is None else kernel * self.mask}
        if self.use_bias:
            params["bias"] = self.param("bias", self.bias_init, (self.features,), self.param_dtype)
        return convolve(self, Layer.on_the_fly(CONV, params, described), inputs)


ADAPTERS = (
    Adapter(QuantConv, CONV, {"__call__": convolve}, _describe, on_the_fly=True),
    Adapter(nn.Conv, CONV, {"__call__": convolve}, _describe),
    Adapter(nn.ConvTranspose, CONV, {"__call__": convolve}, _describe),
    Adapter(nn.ConvLocal, CONV, {"__call__": convolve}, _refuse_local),
)
