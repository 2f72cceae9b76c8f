"""Keeps a model's weights side by side in memory.

NumPy asks Linux for huge pages under a large array, but a layer's weights are seldom that large.
Reading them once for each token then misses the TLB every 4 KiB.
"""

from typing import Any

import jax
import numpy as np

from jaxint8._numerics.arrays import Array, round_up
from jaxint8._numerics.formats import integer_format
from jaxint8._runtime.memory import release_freed_memory

_FEWEST_BYTES, _BLOCK_BYTES = 1 << 16, 1 << 25
_HUGE_PAGE, _ALIGNMENT = 1 << 21, 64  # JAX uses an aligned array's memory without a copy.


def belongs_in_arena(array: Array) -> bool:
    return bool(integer_format(array.dtype)) and array.size >= _FEWEST_BYTES


class WeightArena:
    def __init__(self) -> None:
        self._free = np.zeros(0, np.int8)

    def _moved(self, array: Array) -> Array:
        if not belongs_in_arena(array):
            return array
        if array.size > self._free.size:
            release_freed_memory()
            block = np.empty(max(array.size, _BLOCK_BYTES) + _HUGE_PAGE, np.int8)
            self._free = block[-block.ctypes.data % _HUGE_PAGE :]
        place = self._free[: array.size].view(array.dtype).reshape(array.shape)
        place[...], self._free = array, self._free[round_up(array.size, _ALIGNMENT) :]
        return jax.device_put(place)

    def holding(self, tree: Any) -> Any:
        """Returns the tree with its large packed weights copied into the arena.

        A block of the arena is freed when no array in it is left.
        """
        return jax.tree.map(self._moved, tree)

    def taking(self, tree: Any) -> Any:
        """Moves weights as `holding` does, deleting each original so that none is held twice."""
        moved = {}
        for key, array in {id(leaf): leaf for leaf in jax.tree.leaves(tree)}.items():
            moved[key] = self._moved(array)
            if moved[key] is not array:
                array.delete()
        return jax.tree.map(lambda leaf: moved[id(leaf)], tree)
