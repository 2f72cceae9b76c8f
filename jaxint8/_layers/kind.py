"""The contract through which calibration and reports know a kind of layer."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax

from jaxint8._graph.strided import Strided
from jaxint8._numerics.arrays import Array
from jaxint8._numerics.filters import Filters

Path = tuple[str, ...]
Params = Mapping[str, Any]


class Matrix(NamedTuple):
    kernel: Array  # [K, N]
    bias: Array | None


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
        inputs: The names of its products.
        parameters: The float parameters that quantization replaces, where a layer has them.
        matrices: Reads a matrix for each product out of those parameters.
        looks_up_weights: Whether the weights are also read as values, as a tied table is.
    """

    name: str
    inputs: tuple[str, ...]
    gates: int
    parameters: tuple[str, ...]
    matrices: Callable[[Params, Any], tuple[Matrix, ...]]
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


class Source(NamedTuple):
    """Where a product's matrix lies in an array: `[*stack, K, n]` blocks of columns."""

    path: Path
    blocks: tuple[Strided, ...]


@dataclasses.dataclass(frozen=True)
class LayerSpec:
    """What is static about one layer of a model.

    Attributes:
        shapes: `(K, N)` of each product.
        stack: The leading axes of its parameters, in a scan or a map over layers.
        dtype: Of its float parameters, which decides the dtype of its outputs.
        sources: For each product, if the layer was found in the traced program and is no module.
        only_looked_up: Of a table that the calibrated call never multiplied by.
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

    @property
    def is_plain(self) -> bool:
        """Whether it is one matrix product, with no gates or windows."""
        return isinstance(self.arrangement, Arrangement)

    @property
    def name(self) -> str:
        return path_name(self.path)

    def paths(self, product: int) -> list[Path]:
        """Those that a rule may know the product by."""
        return [self.path, *(source.path for source in self.sources[product : product + 1])]


class Unsupported(ValueError):
    """A layer does something that its INT8 form would not reproduce."""


class Customised(Unsupported):
    """Its arithmetic is its own, so its weights are not looked for in the traced program either."""


class NeedsConstants(Unsupported):
    """It would be supported if one of its options were not traced."""


@dataclasses.dataclass(frozen=True)
class Adapter:
    """Connects a Flax class to a kind.

    Attributes:
        methods: For each method that is reproduced, `function(module, layer, *args, **kwargs)`.
        describe: Gives the arrangement, if the kind has one, or raises `Unsupported`. Linen passes
            it the arguments of the call after the module.
        replacement: NNX only: the class that the module is turned into.
        on_the_fly: Whether the class computes in INT8 even on float parameters.
    """

    base: type
    kind: Kind
    methods: Mapping[str, Callable[..., Any]]
    describe: Callable[..., Description]
    replacement: type | None = None
    on_the_fly: bool = False

    @classmethod
    def replacing(
        cls, base: type, replacement: type, kind: Kind, describe: Callable[..., Any]
    ) -> "Adapter":
        """For NNX, where the methods are the replacement's."""
        names = ("__call__", "attend", "log_prob", "top_k")
        methods = {name: getattr(replacement, name) for name in names if hasattr(base, name)}
        return cls(base, kind, methods, describe, replacement, on_the_fly=base is replacement)

    def check_not_overridden(self, module: Any) -> None:
        for name in self.methods:
            if getattr(type(module), name) is not getattr(self.base, name):
                raise Unsupported(f"{type(module).__name__} overrides {self.base.__name__}.{name}")


@contextlib.contextmanager
def supported_by(drop_in: Any) -> Iterator[None]:
    """Words a refusal for someone who chose an INT8 module, and so has no float to fall back on."""
    try:
        yield
    except Unsupported as reason:
        raise Unsupported(
            f"{type(drop_in).__name__} cannot run in INT8: {reason}. Use Flax's own layer here."
        ) from None


def _is_same(value: Any, default: Any) -> bool:
    """A deep copy of a jitted function is another object, which pickles as the same function."""
    if isinstance(default, jax.stages.Wrapped) and type(value) is type(default):
        states: Any = value.__getstate__(), default.__getstate__()
        return states[0]["fun"] is states[1]["fun"]
    return value is default


def require_defaults(module: Any, **defaults: tuple[Any, ...]) -> None:
    """Raises `Unsupported` if the module has one of these options set to something else."""
    for name, accepted in defaults.items():
        if hasattr(module, name) and not any(_is_same(getattr(module, name), a) for a in accepted):
            raise Customised(f"it has a custom {name}")
