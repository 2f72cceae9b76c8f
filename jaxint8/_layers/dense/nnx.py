"""NNX's dense layers."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from flax.nnx.nn.dtypes import promote_dtype

from jaxint8._layers.adapter import Adapter, Unsupported, require_defaults, supported_by
from jaxint8._layers.dense import kind
from jaxint8._layers.dense.einsum import einsum_contraction
from jaxint8._layers.dense.kind import DENSE, EMBED, Contraction, as_tuple
from jaxint8._layers.kind import Arrangement
from jaxint8._layers.layer import Layer
from jaxint8._layers.nnx_layer import layer_of
from jaxint8._numerics.arrays import Array


def describe(module: Any) -> Arrangement:
    require_defaults(
        module,
        dot_general=(None, jax.lax.dot_general),
        dot_general_cls=(None,),
        einsum_op=(jnp.einsum,),
        promote_dtype=(promote_dtype,),
        preferred_element_type=(None,),
    )
    if getattr(module, "batch_axis", None):
        raise Unsupported("it has a batch_axis, and so a kernel for each row")
    if isinstance(module, nnx.Embed):
        return kind.table(module.num_embeddings, module.features)
    if isinstance(module, nnx.Einsum):
        return einsum_contraction(module.einsum_str, module.kernel_shape).arrangement
    return kind.leading_axes(as_tuple(module.in_features), as_tuple(module.out_features))


def _layer(module: nnx.Module) -> Layer:
    with supported_by(module):
        arrangement = describe(module)
    return layer_of(module, EMBED if isinstance(module, nnx.Embed) else DENSE, arrangement)


def placed(y: jax.Array, out_sharding: Any) -> jax.Array:
    return y if out_sharding is None else jax.reshard(y, out_sharding)


def _contract(module: Any, inputs: Array, contraction: Contraction, out_sharding: Any) -> jax.Array:
    return placed(kind.contract(_layer(module), inputs, contraction, module.dtype), out_sharding)


class QuantDense(nnx.Linear):
    """`nnx.Linear` in INT8, with the same arguments and parameters.

    It quantizes its float kernel on every call, with a straight-through gradient.
    `jaxint8.quantize` quantizes the kernel once, for fast inference.
    """

    def __call__(self, inputs: Array, out_sharding: Any = None) -> jax.Array:
        return _contract(self, inputs, kind.general(inputs, -1, self.out_features), out_sharding)

    def log_prob(self, inputs: Array, targets: Array) -> jax.Array:
        """Returns the log-softmax of the outputs at `targets`, without storing the outputs."""
        return kind.log_prob(self, _layer(self), inputs, targets)

    def top_k(self, inputs: Array, k: int) -> tuple[jax.Array, jax.Array]:
        """Returns the `k` largest outputs and their indices, without storing the others."""
        return kind.top_k(self, _layer(self), inputs, k)


class QuantLinearGeneral(nnx.LinearGeneral):
    def __call__(self, inputs: Array, out_sharding: Any = None) -> jax.Array:
        contraction = kind.general(inputs, self.axis, self.out_features)
        return _contract(self, inputs, contraction, out_sharding)


class QuantEinsum(nnx.Einsum):
    def __call__(
        self, inputs: Array, einsum_str: str | None = None, out_sharding: Any = None
    ) -> jax.Array:
        equation = einsum_str or self.einsum_str
        contraction = einsum_contraction(equation, self.kernel_shape, inputs.ndim)
        return _contract(self, inputs, contraction, out_sharding)


class QuantEmbed(nnx.Embed):
    def __call__(self, inputs: Array, out_sharding: Any = None) -> jax.Array:
        return placed(kind.look_up(self, _layer(self), inputs), out_sharding)

    def attend(self, query: Array, out_sharding: Any = None) -> jax.Array:
        return placed(kind.attend(self, _layer(self), query), out_sharding)

    def __getattr__(self, name: str) -> Any:
        spec = vars(self).get("int8_spec")
        if name == "embedding" and spec and spec.only_looked_up:
            return nnx.Param(kind.whole_table(_layer(self)))
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")


ADAPTERS = (
    Adapter.replacing(QuantDense, QuantDense, DENSE, describe),
    Adapter.replacing(nnx.Linear, QuantDense, DENSE, describe),
    Adapter.replacing(nnx.LinearGeneral, QuantLinearGeneral, DENSE, describe),
    Adapter.replacing(nnx.Einsum, QuantEinsum, DENSE, describe),
    Adapter.replacing(nnx.Embed, QuantEmbed, EMBED, describe),
)
