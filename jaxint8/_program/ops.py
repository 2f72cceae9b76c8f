"""The one table of the steps that programs hold. xla_ffi/kernels/operations.h has their code."""

import enum
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxint8._numerics.arrays import Array
from jaxint8._runtime import extension


class Reach(enum.Enum):
    """What one value of a result depends on."""

    ELEMENT = enum.auto()
    PIXEL = enum.auto()
    ITEM = enum.auto()


class Op(NamedTuple):
    """One kind of step in a fused program. Booleans are held as 0.0 and 1.0.

    Attributes:
        reference: The step in `jax.numpy`. Unless it is element-wise, it takes
            `[items, pixels, width]` and the width of the result, or the channels that it takes.
        primitives: The JAX primitives that are exactly this step, on floats or booleans.
    """

    name: str
    reference: Callable[..., Any]
    primitives: tuple[str, ...]
    reach: Reach = Reach.ELEMENT


def _primitive(name: str) -> Op:
    return Op(name, getattr(lax, name), (name,))


def _largest(x: Array, axis: int) -> Array:
    """Returns the maximum, keeping a NaN that XLA's own may drop in a large array."""
    return jnp.where(jnp.isnan(x).any(axis), jnp.nan, x.max(axis))


def _in_groups(reduce: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x, width: reduce(x.reshape(*x.shape[:2], width, -1), -1)


_TABLE = (
    Op("copy", lambda x: x, ()),
    *map(_primitive, ("add", "sub", "mul", "div", "rem", "abs", "sign", "floor", "ceil")),
    *map(_primitive, ("sqrt", "rsqrt", "cbrt", "pow", "exp", "exp2", "expm1", "log", "log1p")),
    *map(_primitive, ("erf", "erfc", "sin", "cos", "tan", "asin", "acos", "atan", "atan2")),
    *map(_primitive, ("tanh", "sinh", "cosh", "asinh", "acosh", "atanh")),
    *map(_primitive, ("lt", "le", "gt", "ge", "eq", "is_finite")),
    Op("ne", lax.ne, ("ne", "xor")),
    Op("max", lax.max, ("max", "or")),
    Op("min", lax.min, ("min", "and")),
    Op("not", lambda x: 1 - x, ("not",)),
    Op("select", lambda which, first, second: jnp.where(which, second, first), ("select_n",)),
    Op("round", jnp.round, ()),
    Op("round_away", lax.round, ()),
    Op("as_bfloat16", lambda x: x.astype(jnp.bfloat16), ()),
    Op("as_float16", lambda x: x.astype(jnp.float16), ()),
    Op("relu", jax.nn.relu, ()),
    Op("leaky_relu", jax.nn.leaky_relu, ()),
    Op("gelu", jax.nn.gelu, ()),
    Op("exact_gelu", functools.partial(jax.nn.gelu, approximate=False), ()),
    Op("sigmoid", jax.nn.sigmoid, ("logistic",)),
    Op("silu", jax.nn.silu, ()),
    Op("hard_swish", jax.nn.hard_swish, ()),
    Op("sum_channels", _in_groups(jnp.sum), (), Reach.PIXEL),
    Op("max_channels", _in_groups(_largest), (), Reach.PIXEL),
    Op("repeat_channels", lambda x, width: x.repeat(width // x.shape[2], 2), (), Reach.PIXEL),
    Op("take_channels", lambda x, channels: x[..., channels], (), Reach.PIXEL),
    Op("sum_pixels", lambda x, _: x.sum(1, keepdims=True), (), Reach.ITEM),
    Op("max_pixels", lambda x, _: _largest(x, 1)[:, None], (), Reach.ITEM),
)
OPS = {op.name: op for op in _TABLE}
OP_OF_PRIMITIVE = {primitive: op.name for op in _TABLE for primitive in op.primitives}


class NativeOp(NamedTuple):
    """A step in the extension. `activation` is its number if epilogues build it in, or else 0."""

    code: int
    operands: int
    activation: int


@functools.cache
def native_ops() -> dict[str, NativeOp]:
    native = extension.without_handlers()
    return {name: NativeOp(*own) for name, own in native.operations().items()} if native else {}


def activation_number(name: str | None) -> int:
    return native_ops()[name].activation if name else 0
