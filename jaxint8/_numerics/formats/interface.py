"""The interface that every weight format implements."""

import abc
import math
from collections.abc import Mapping
from typing import NamedTuple, TypeAlias

import numpy as np

from jaxint8._numerics.arrays import Array
from jaxint8._numerics.filters import Filters
from jaxint8._numerics.layout import Layout

# A matrix as files hold it, the same on every CPU. Each tensor's last axis is the columns, so
# blocks of columns can be rounded apart and then joined.
Tensors: TypeAlias = Mapping[str, Array]


class TensorType(NamedTuple):
    dtype: type
    shape: tuple[int, ...]


class WeightFormat(abc.ABC):
    """A way to store a `[K, N]` matrix: as named tensors, and as one packed array for a CPU.

    The methods take NumPy's arrays or traced ones, and return the same kind.

    Attributes:
        name: The format's name in options and reports.
        bits: The fewest bits that a weight takes, without its share of any scales.
        dtype: The packed array's dtype. No two formats share one.
        main_tensor: The tensor that tells this format from the others in a file.
    """

    name: str
    bits: int
    dtype: np.dtype
    main_tensor: str

    @abc.abstractmethod
    def tensor_types(self, depth: int, columns: int) -> dict[str, TensorType]: ...

    @abc.abstractmethod
    def quantize(self, kernel: Array, headroom: bool = True) -> Tensors:
        """Rounds a float32 matrix to nearest. Tables and depthwise kernels need no `headroom`."""

    @abc.abstractmethod
    def matrix(self, tensors: Tensors, depth: int) -> Array:
        """Returns the float32 matrix that the tensors stand for."""

    @abc.abstractmethod
    def packed_shape(self, layout: Layout) -> tuple[int, ...]: ...

    @abc.abstractmethod
    def pack(self, tensors: Tensors, layout: Layout) -> Array: ...

    @abc.abstractmethod
    def unpack(self, packed: Array, layout: Layout) -> Tensors: ...

    def serves(self, gates: int, filters: Filters | None) -> bool:
        """Whether it can hold the weights of a layer with these gates, or this convolution's."""
        return True

    def packed_bytes(self, layout: Layout) -> int:
        return math.prod(self.packed_shape(layout)) * self.dtype.itemsize

    def flaw(self, tensors: Tensors, depth: int) -> str | None:
        """Returns what is illegal in the bits of NumPy tensors of the right types, or None."""
        return None

    def profile_key(self, packed: np.ndarray, layout: Layout) -> bytes:
        """Returns the weights' key in a profile, as `ProfileKey` in xla_ffi/gemm/weights.h does."""
        return packed.ravel()[:16].tobytes()
