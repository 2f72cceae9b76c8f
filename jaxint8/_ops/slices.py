"""Lets a handler read one slice of a stacked array in place, without a copy. See `Call::Next`."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxint8._numerics.arrays import Array

_STATIC, _TRACED = range(2)


def as_index(index: Array, highest: int) -> Array:
    """Returns `index` as the int32 scalar that `Call::Start` reads, clipping a wider integer."""
    index = jnp.asarray(index).reshape(())
    if not np.can_cast(index.dtype, np.int32):
        index = jnp.clip(index, 0, highest)
    return index.astype(np.int32)


@dataclasses.dataclass(frozen=True, eq=False)
class Slice:
    """A lazy `stack[indices]`, which has a shape and a dtype like an array.

    A traced index has its entry of `wraps` added if it is negative, and is then clamped.
    """

    stack: Array
    indices: tuple[int | Array, ...]
    wraps: tuple[int, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.stack.shape[len(self.indices) :]

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> Any:
        return self.stack.dtype

    def ravel(self) -> "Slice":
        shape = *self.stack.shape[: len(self.indices)], math.prod(self.shape)
        return dataclasses.replace(self, stack=self.stack.reshape(shape))

    def operands(self) -> list[Array]:
        """Returns the handler's operands: a descriptor, the stack and the traced indices.

        The handler recognises the descriptor by its dtype, uint32, which no other operand has.
        """
        pairs = [
            (_STATIC, index) if isinstance(index, int) else (_TRACED, wrap)
            for index, wrap in zip(self.indices, self.wraps, strict=True)
        ]
        traced = [index for index in self.indices if not isinstance(index, int)]
        return [np.array(pairs, np.uint32).ravel(), self.stack, *traced]


def taken(x: Any) -> Any:
    """Turns a `Slice` into an array, which XLA copies. Anything else is returned unchanged."""
    if not isinstance(x, Slice):
        return x
    array = x.stack
    for index, wrap in zip(x.indices, x.wraps, strict=True):
        index = jnp.where(index < 0, index + wrap, index)
        array = jax.lax.dynamic_index_in_dim(array, index, 0, False, allow_negative_indices=False)
    return array
