"""Lets quantized weights stand where code expects their array."""

import math
import operator
from collections.abc import Callable
from typing import Any

import jax
import numpy as np


def _on_the_array(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda lazy, *args: function(lazy.__jax_array__(), *args)


class LazyArray:
    """A base for objects with a `shape` and a `dtype` that compute their values only when used."""

    def __jax_array__(self) -> jax.Array:
        raise NotImplementedError

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    __getitem__ = _on_the_array(operator.getitem)
    __matmul__ = _on_the_array(operator.matmul)
    __rmatmul__ = _on_the_array(lambda array, other: other @ array)
    __mul__ = __rmul__ = _on_the_array(operator.mul)
    __array_priority__ = 100

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.asarray(self.__jax_array__(), dtype)

    def __getattr__(self, name: str) -> Any:
        if name not in ("T", "mT", "astype", "reshape", "transpose", "swapaxes"):
            raise AttributeError(f"A quantized weight has no {name!r}. Try jnp.asarray(weight).")
        return getattr(self.__jax_array__(), name)
