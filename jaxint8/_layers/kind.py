"""The types that describe a layer to calibration and reports, whichever API it comes from."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, Generic, NamedTuple

import numpy as np

from jaxint8._graph.strided import Strided
from jaxint8._numerics.arrays import Array, ArrayT
from jaxint8._numerics.filters import Filters, geometry_of

Path = tuple[str, ...]
Params = Mapping[str, Any]


class Matrix(NamedTuple, Generic[ArrayT]):
    kernel: ArrayT  # [K, N]
    bias: ArrayT | None


class Arrangement(NamedTuple):
    """How a kernel with any number of axes becomes a matrix."""

    shape: tuple[int, ...]
    contracted: tuple[int, ...]
    features: tuple[int, ...]  # In the order of the output.


class ConvKernel(NamedTuple):
    """How a convolution's kernel becomes a matrix."""

    filters: Filters
    flipped: bool = False  # Stored with its window reversed, and its last two axes swapped.
    mask: bytes | None = None  # Float32, in the stored shape.

    @property
    def shape(self) -> tuple[int, ...]:
        *taps, channels, features = self.filters.shape
        return (*taps, features, channels) if self.flipped else self.filters.shape

    def __repr__(self) -> str:
        return f"{self.filters}{', flipped' * self.flipped}{', masked' * bool(self.mask)}"


Description = Arrangement | ConvKernel | None


def filters_in(description: Description) -> Filters | None:
    return description.filters if isinstance(description, ConvKernel) else None


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Kind:
    """One kind of layer, whichever Flax API it comes from.

    Attributes:
        inputs: A name for the input of each of its matrix products.
        parameters: The float parameters that quantization replaces, where a layer has them.
        matrices: Reads a matrix for each product out of those parameters.
        looks_up_weights: Whether the weights are also read as values, as an embedding table is.
    """

    name: str
    inputs: tuple[str, ...]
    gates: int
    parameters: tuple[str, ...]
    matrices: Callable[[Params, Any], tuple[Matrix[Array], ...]]
    looks_up_weights: bool = False

    def __post_init__(self) -> None:
        KINDS[self.name] = self

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[Any, ...]:
        return kind_named, (self.name,)  # Pickles and copies refer to the one instance.


KINDS: dict[str, Kind] = {}


def kind_named(name: str) -> Kind:
    return KINDS[name]


def path_name(path: Path) -> str:
    return "/".join(path) or "(model)"


class Fold(NamedTuple):
    """A weight that the model computes from some of its arrays, and `quantize` computed once.

    Attributes:
        paths: The paths of those arrays. The first one's leaf holds the quantized weight.
        shape: The shape of the result, with the leading axes of any scan over layers in front.
        digest, signature: They identify the computation, as `_weights/recipe.py` explains.
    """

    paths: tuple[Path, ...]
    shape: tuple[int, ...]
    digest: str
    signature: tuple[float, ...]


class Source(NamedTuple):
    """Where a traced matrix lies in an array or its `fold`, as `[*stack, K, n]` column blocks."""

    path: Path
    blocks: tuple[Strided, ...]
    fold: Fold | None = None

    @property
    def array(self) -> tuple[Path, Fold | None]:
        """The key of the array, or of the fold, that the blocks are views of."""
        return self.path, self.fold

    @property
    def paths(self) -> tuple[Path, ...]:
        return self.fold.paths if self.fold else (self.path,)


@dataclasses.dataclass(frozen=True)
class LayerSpec:
    """The static description of one layer of a model.

    Attributes:
        shapes: `(K, N)` of each product.
        stack: The leading axes of its parameters, in a scan or a map over layers.
        dtype: The dtype of its float parameters, which decides that of its outputs.
        sources: Where each matrix lies, for a layer that was found by tracing. Empty for a module.
        only_looked_up: Whether it is an embedding table that no matmul used in calibration.
    """

    path: Path
    kind: Kind
    shapes: tuple[tuple[int, int], ...]
    stack: tuple[int, ...]
    dtype: str
    arrangement: Description
    sources: tuple[Source, ...] = ()
    only_looked_up: bool = False

    @property
    def filters(self) -> Filters | None:
        return filters_in(self.arrangement)

    def geometry(self, product: int = 0) -> Filters:
        return geometry_of(self.shapes[product], self.filters)

    @property
    def mask(self) -> np.ndarray | None:
        """Which weights a masked convolution keeps, as `[taps, inputs, outputs]`."""
        described = self.arrangement
        if not (isinstance(described, ConvKernel) and described.mask):
            return None
        return np.frombuffer(described.mask, np.float32).reshape(-1, *described.shape[-2:]) != 0

    @property
    def is_plain(self) -> bool:
        """Whether it is one matrix product, with no gates or windows."""
        return isinstance(self.arrangement, Arrangement)

    @property
    def may_bundle(self) -> bool:
        """Whether its bias, range and so on may be stored inside its packed weights' array."""
        return self.is_plain or self.filters is not None

    @property
    def name(self) -> str:
        return path_name(self.path)

    @property
    def is_module(self) -> bool:
        """Whether it is a module of the model's API. Other layers were found by tracing."""
        return not self.sources

    @property
    def stored_at(self) -> set[Path]:
        """The paths of the module or the arrays whose floats it replaces."""
        return {path for source in self.sources for path in source.paths} or {self.path}

    def paths(self, product: int) -> list[Path]:
        """Returns the paths by which a `Rule` can match this product."""
        return [self.path, *(self.sources[product].paths if self.sources else ())]
