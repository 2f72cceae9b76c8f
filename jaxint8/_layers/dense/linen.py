"""Linen's dense layers."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.linen.dtypes import promote_dtype

from jaxint8._layers.adapter import Adapter, Unsupported, require_defaults, supported_by
from jaxint8._layers.dense import kind
from jaxint8._layers.dense.einsum import einsum_contraction
from jaxint8._layers.dense.kind import DENSE, EMBED, Contraction
from jaxint8._layers.kind import Arrangement
from jaxint8._layers.layer import Layer
from jaxint8._numerics.arrays import Array
from jaxint8._numerics.lazy import LazyArray


def _contraction(module: Any, inputs: Array, einsum_str: str | None = None) -> Contraction:
    if isinstance(module, nn.Einsum):
        equation = nn.merge_param("einsum_str", module.einsum_str, einsum_str)
        return einsum_contraction(equation, module.shape, inputs.ndim)
    return kind.general(inputs, getattr(module, "axis", -1), module.features)


def _check_options(module: Any) -> None:
    require_defaults(
        module,
        dot_general=(None, jax.lax.dot_general),
        dot_general_cls=(None,),
        promote_dtype=(promote_dtype,),
        preferred_element_type=(None,),
    )
    if getattr(module, "batch_dims", ()):
        raise Unsupported("it has batch_dims, and so a kernel for each row")


def _describe(module: Any, inputs: Array, einsum_str: Any = None, **_: Any) -> Arrangement:
    _check_options(module)
    return _contraction(module, inputs, einsum_str).arrangement


def _describe_embed(module: nn.Embed, *_: Any, **__: Any) -> Arrangement:
    _check_options(module)
    return kind.table(module.num_embeddings, module.features)


class _LazyTable(LazyArray):
    def __init__(self, layer: Layer, shape: tuple[int, int]) -> None:
        self._layer, self.shape, self.dtype = layer, shape, layer.dtype

    def __jax_array__(self) -> jax.Array:
        return kind.whole_table(self._layer)


def _set_up_embed(module: Any, layer: Layer) -> None:
    """Replaces `nn.Embed.setup`, which would look for the float table."""
    if layer.only_looked_up:
        module.embedding = _LazyTable(layer, (module.num_embeddings, module.features))


def _call(module: Any, layer: Layer, inputs: Array, einsum_str: str | None = None) -> jax.Array:
    return kind.contract(layer, inputs, _contraction(module, inputs, einsum_str), module.dtype)


class QuantDense(nn.Dense):
    """`nn.Dense` in INT8, with the same arguments and parameters.

    It quantizes its float kernel on every call, with a straight-through gradient.
    `jaxint8.quantize` quantizes the kernel once, for fast inference.
    """

    def __call__(self, inputs: Array) -> jax.Array:
        return _call(self, self._layer(inputs), inputs)

    def log_prob(self, inputs: Array, targets: Array) -> jax.Array:
        """Returns the log-softmax of the outputs at `targets`, without storing the outputs."""
        return kind.log_prob(self, self._layer(inputs), inputs, targets)

    def top_k(self, inputs: Array, k: int) -> tuple[jax.Array, jax.Array]:
        """Returns the `k` largest outputs and their indices, without storing the others."""
        return kind.top_k(self, self._layer(inputs), inputs, k)

    @nn.compact
    def _layer(self, inputs: Array) -> Layer:
        with supported_by(self):
            arrangement = _describe(self, inputs)
        shape = (jnp.shape(inputs)[-1], self.features)
        params = {"kernel": self.param("kernel", self.kernel_init, shape, self.param_dtype)}
        if self.use_bias:
            params["bias"] = self.param("bias", self.bias_init, shape[1:], self.param_dtype)
        return Layer.on_the_fly(DENSE, params, arrangement)


ADAPTERS = (
    Adapter(
        QuantDense,
        DENSE,
        {"__call__": _call, "log_prob": kind.log_prob, "top_k": kind.top_k},
        _describe,
        on_the_fly=True,
    ),
    *(
        Adapter(base, DENSE, {"__call__": _call}, _describe)
        for base in (nn.Dense, nn.DenseGeneral, nn.Einsum)
    ),
    Adapter(
        nn.Embed,
        EMBED,
        {"__call__": kind.look_up, "attend": kind.attend, "setup": _set_up_embed},
        _describe_embed,
    ),
)
