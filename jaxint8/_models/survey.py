"""Lists the layers that a model has, and which of them must stay in float."""

import dataclasses
import functools
from collections.abc import Container, Mapping
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxint8._layers.adapter import Adapter, Customised, Unsupported
from jaxint8._layers.kind import Description, Kind, LayerSpec, Params, Path, path_name
from jaxint8._numerics.layout import MOST_DEPTH

T = TypeVar("T")
RESHAPED = "its parameters are reshaped, or stacked along an inner axis"


class Transformed(Customised):
    """A module around a layer, such as `WeightNorm`, changes its parameters on the way."""

    def __init__(self) -> None:
        super().__init__(
            "a module around it transforms its parameters, in a way that was not folded"
        )


@dataclasses.dataclass
class Survey:
    """The layers of a model.

    Attributes:
        refused: Maps the layers that must stay in float to (kind, reason).
        on_the_fly: The drop-in modules, which compute in INT8 even on float parameters.
        unread: The parameters that the call does not use, where the host can tell.
        training: The modules that ran in training mode.
        off_limits: The refused layers whose weights are not looked for in the traced program.
        transformed: The off-limits layers whose parameters a module around them transforms. They
            can be folded.
        notes: What the report says of a layer in INT8.
        readers: For the layers whose weights are also read as values, what reads them.
        closed_over: The types of the constants that a function multiplies by.
        experts: The layers in which each row chooses a slice of the stack.
    """

    layers: dict[Path, LayerSpec] = dataclasses.field(default_factory=dict)
    refused: dict[Path, tuple[str, str]] = dataclasses.field(default_factory=dict)
    on_the_fly: set[Path] = dataclasses.field(default_factory=set)
    unread: tuple[str, ...] | None = None
    training: list[str] = dataclasses.field(default_factory=list)
    off_limits: set[Path] = dataclasses.field(default_factory=set)
    transformed: set[Path] = dataclasses.field(default_factory=set)
    notes: dict[Path, str] = dataclasses.field(default_factory=dict)
    readers: dict[Path, str] = dataclasses.field(default_factory=dict)
    closed_over: list[str] = dataclasses.field(default_factory=list)
    experts: set[Path] = dataclasses.field(default_factory=set)

    def accept(self, spec: LayerSpec, adapter: Adapter) -> None:
        self.layers[spec.path] = spec
        self.refused.pop(spec.path, None)
        if adapter.on_the_fly:
            self.on_the_fly.add(spec.path)

    def refuse(self, path: Path, kind: str, reason: str | Exception) -> None:
        self.layers.pop(path, None)
        self.refused[path] = (kind, str(reason))
        if isinstance(reason, Customised):
            self.off_limits.add(path)
        if isinstance(reason, Transformed):
            self.transformed.add(path)

    def outermost(self) -> "Survey":
        """Returns the survey without layers inside other layers, such as a cell's `Dense` ones."""
        paths = {*self.layers, *self.refused}
        outer = {p for p in paths if not any(p[:depth] in paths for depth in range(len(p)))}
        return dataclasses.replace(
            self,
            layers={path: spec for path, spec in self.layers.items() if path in outer},
            refused={path: why for path, why in self.refused.items() if path in outer},
            on_the_fly=self.on_the_fly & outer,
        )


def owner_of(path: Path, owners: Container[Path]) -> Path | None:
    """Returns the outermost of `owners` that is the path or a prefix of it, or None."""
    return next((path[:n] for n in range(len(path) + 1) if path[:n] in owners), None)


def by_name(items: Mapping[Path, T]) -> dict[str, T]:
    """Returns the items keyed by their paths' names, and raises if two share one.

    Reports, rules and files know a path only by its name.
    """
    paths: dict[str, Path] = {}
    for path in items:
        if (other := paths.setdefault(path_name(path), path)) != path:
            raise ValueError(
                f"The paths {other} and {path} are both written '{path_name(path)}'. Rename the "
                "one with a slash in it."
            )
    return {name: items[path] for name, path in paths.items()}


@functools.lru_cache(maxsize=256)  # A model repeats a few layers many times.
def _product_shapes(kind: Kind, arrangement: Description, structure: Any, sizes: Any) -> Any:
    params = structure.unflatten(jax.ShapeDtypeStruct(size, np.float32) for size in sizes)
    matrices = jax.eval_shape(lambda params: kind.matrices(params, arrangement), params)
    return tuple(matrix.kernel.shape for matrix in matrices)


def layer_spec(
    path: Path, adapter: Adapter, arrangement: Description, inner: Params, outer: Params
) -> LayerSpec:
    """Builds a layer's spec from its parameters.

    `inner` are the parameters as the layer sees them, and `outer` as the model stores them.
    """
    leaves = list(zip(jax.tree.leaves(inner), jax.tree.leaves(outer), strict=True))
    stack = leaves[0][1].shape[: leaves[0][1].ndim - leaves[0][0].ndim]
    if any(stored.shape != (*stack, *seen.shape) for seen, stored in leaves):
        raise Unsupported(RESHAPED)
    dtype = jnp.result_type(*(seen.dtype for seen, _ in leaves))
    if not jnp.issubdtype(dtype, jnp.floating) or any(0 in seen.shape for seen, _ in leaves):
        raise Unsupported("its parameters are empty, or are not real floats")
    structure, sizes = jax.tree.structure(inner), tuple(seen.shape for seen, _ in leaves)
    shapes = _product_shapes(adapter.kind, arrangement, structure, sizes)
    if any(depth > MOST_DEPTH for depth, _ in shapes):
        raise Unsupported(f"more than {MOST_DEPTH} inputs could overflow int32")
    return LayerSpec(path, adapter.kind, shapes, stack, dtype.name, arrangement)
