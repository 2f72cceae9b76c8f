"""What calibration, reports and files need from a model, whichever API it is written in."""

import dataclasses
import functools
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Protocol, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxint8._layers.kind import (
    Adapter,
    Customised,
    Description,
    Kind,
    LayerSpec,
    Params,
    Path,
    Unsupported,
    path_name,
)
from jaxint8._layers.layer import State
from jaxint8._models.record import Record
from jaxint8._models.settings import Settings
from jaxint8._numerics.arrays import Array
from jaxint8._numerics.layout import MOST_DEPTH
from jaxint8._runtime.warning import warn
from jaxint8._weights.quantized import is_quantized, map_quantized

T = TypeVar("T")
RESHAPED = "its parameters are reshaped, or stacked along an inner axis"
TRANSFORMED = "a module around it transforms its parameters"
# The states of some layers, by name, and a pytree. Their specs travel beside them.
States = Mapping[str, State]


@dataclasses.dataclass
class Survey:
    """The layers of a model.

    Attributes:
        refused: Maps those that must stay in float to (kind, reason).
        on_the_fly: The drop-ins, which compute in INT8 even on float parameters.
        unread: The parameters that the call does not use, where the host can tell.
        training: The modules that ran in training mode.
        off_limits: The refused layers whose weights are not looked for in the traced program.
        notes: What the report says of a layer in INT8.
        readers: For the layers whose weights are also read as values, what reads them.
        closed_over: The types of the constants that a function multiplies by.
    """

    layers: dict[Path, LayerSpec] = dataclasses.field(default_factory=dict)
    refused: dict[Path, tuple[str, str]] = dataclasses.field(default_factory=dict)
    on_the_fly: set[Path] = dataclasses.field(default_factory=set)
    unread: tuple[str, ...] | None = None
    training: list[str] = dataclasses.field(default_factory=list)
    off_limits: set[Path] = dataclasses.field(default_factory=set)
    notes: dict[Path, str] = dataclasses.field(default_factory=dict)
    readers: dict[Path, str] = dataclasses.field(default_factory=dict)
    closed_over: list[str] = dataclasses.field(default_factory=list)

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

    def outermost(self) -> "Survey":
        """Without the layers inside other layers, such as the `Dense` children of a cell."""
        paths = {*self.layers, *self.refused}
        outer = {p for p in paths if not any(p[:depth] in paths for depth in range(len(p)))}
        return dataclasses.replace(
            self,
            layers={path: spec for path, spec in self.layers.items() if path in outer},
            refused={path: why for path, why in self.refused.items() if path in outer},
            on_the_fly=self.on_the_fly & outer,
        )


def owner_of(path: Path, owners: Container[Path]) -> Path | None:
    """The outermost that is the path or leads to it."""
    return next((path[:n] for n in range(len(path) + 1) if path[:n] in owners), None)


def by_name(items: Mapping[Path, T]) -> dict[str, T]:
    """Reports, rules and files know a path by its name, so two must not share one."""
    paths: dict[str, Path] = {}
    for path in items:
        if (other := paths.setdefault(path_name(path), path)) != path:
            raise ValueError(
                f"The paths {other} and {path} are both written '{path_name(path)}'. Rename the "
                "one with a slash in it."
            )
    return {name: items[path] for name, path in paths.items()}


class Saved(NamedTuple):
    """What a file holds, packed for this CPU."""

    model_name: str
    specs: Sequence[LayerSpec]  # Of modules. The other layers are in the variables.
    states: States
    variables: Any  # From `Host.other_variables`.
    settings: Settings
    record: Record
    call: Any  # The record's, decoded.

    def replay(self, function: Callable[..., T], variables: Any) -> T:
        """Traces `function(variables, method, args, kwargs)` on the calibration's shapes."""
        (method, arguments, _), results = self.call, []

        def replay(variables: Any, arrays: list[Any]) -> None:
            filled = iter(arrays)
            args, kwargs = jax.tree.map(lambda x: next(filled) if _is_shape(x) else x, arguments)
            results.append(function(variables, method, args, kwargs))

        try:
            arrays = list(filter(_is_shape, jax.tree.leaves(arguments)))
            jax.eval_shape(replay, map_quantized(abstract, variables), arrays)
        except Exception as error:
            raise Mismatch(f"the model does not run on the file's variables: {error}") from error
        return results[0]

    def check_all_read(self, survey: Survey) -> None:
        ignored = sorted(set(survey.unread or ()) - set(self.record.unread or ()))
        if ignored and self.record.unread is not None:
            raise Mismatch(f"the model does not use the file's '{ignored[0]}'")
        if ignored:  # This file does not say what its own model used.
            warn(
                f"The model's call does not use the file's '{ignored[0]}'. Unless that belongs to "
                "another method, this is not the definition that was quantized."
            )


def _is_shape(leaf: Any) -> bool:
    return isinstance(leaf, jax.ShapeDtypeStruct)


class Mismatch(Exception):
    """How a model differs from a file's."""


def check_shapes(held: Mapping[str, Any], defined: Mapping[str, Any]) -> None:
    for name in sorted(held.keys() | defined.keys()):
        theirs, ours = (np.shape(t[name]) if name in t else "absent" for t in (held, defined))
        if theirs != ours:
            raise Mismatch(f"'{name}' is {theirs} in the file and {ours} in the model")


def check_layers(specs: Sequence[LayerSpec], survey: Survey) -> None:
    for spec in specs:
        found = survey.layers.get(spec.path)
        if found is None:
            raise Mismatch(f"the model has no supported layer '{spec.name}'")
        if dataclasses.replace(found, dtype=spec.dtype, only_looked_up=spec.only_looked_up) != spec:
            theirs, ours = (
                own.arrangement if own.filters else list(own.shapes) for own in (spec, found)
            )
            raise Mismatch(
                f"'{spec.name}' is {spec.kind} {theirs} in the file and {found.kind} {ours} in the "
                "model"
            )


class Host(Protocol):
    """A model with its variables, which may be float or already quantized."""

    api: ClassVar[str]
    holds_variables: ClassVar[bool]  # Whether the model comes without separate variables.
    model_name: str
    variables: Any  # A pytree, passed back to `call`.
    frozen: tuple[LayerSpec, ...]  # The layers that are already quantized.
    record: str | None  # The report of a quantized model, as JSON.

    def __init__(self, model: Any, variables: Any) -> None: ...

    @staticmethod
    def accepts(model: Any) -> bool: ...

    @staticmethod
    def record_of(model: Any) -> str | None:
        """Needs no variables."""

    @classmethod
    def restore(cls, model: Any, saved: Saved, like: Any) -> Any:
        """What `load` returns, given the float definition. It may raise `Mismatch`."""

    def other_variables(self) -> Any:
        """Those outside the quantized layers, as a file holds them."""

    def settings(self) -> Settings:
        """What the model holds that is neither a variable nor part of its definition."""

    def survey(self, method: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Survey: ...

    def call(
        self,
        variables: Any,
        specs: Sequence[LayerSpec],
        states: States,
        method: Any,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
    ) -> Any:
        """Runs the model, under a trace, with `states` in place of those layers' parameters."""

    def float_params(self, spec: LayerSpec) -> Params: ...

    def frozen_state(self, spec: LayerSpec) -> State: ...

    def arrays(self) -> dict[Path, Array]:
        """Every array of the model, by the path of its module and then its own name."""

    def map_parameters(self, function: Callable[[Path, Any], Any], variables: Any) -> Any:
        """Over the arrays that may be weights, each with its path. A quantized one is a leaf."""

    def variables_with(self, specs: Sequence[LayerSpec], states: States) -> Any:
        """The variables that `build` would give."""

    def build(self, specs: Sequence[LayerSpec], states: States, record: str) -> Any:
        """What `quantize` returns."""


@functools.lru_cache(maxsize=256)  # A model repeats a few layers many times.
def _product_shapes(kind: Kind, arrangement: Description, structure: Any, sizes: Any) -> Any:
    params = structure.unflatten(jax.ShapeDtypeStruct(size, np.float32) for size in sizes)
    matrices = jax.eval_shape(lambda params: kind.matrices(params, arrangement), params)
    return tuple(matrix.kernel.shape for matrix in matrices)


def layer_spec(
    path: Path, adapter: Adapter, arrangement: Description, inner: Params, outer: Params
) -> LayerSpec:
    """`inner` are the parameters as the layer sees them, and `outer` as the model stores them."""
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


def _distinct(tree: Any) -> dict[int, Any]:
    return {id(leaf): leaf for leaf in jax.tree.leaves(tree)}


def size_of(tree: Any) -> int:
    """In bytes. An array that is shared counts once."""
    return sum(getattr(leaf, "nbytes", 0) for leaf in _distinct(tree).values())


def unshared(variables: Any, original: Any) -> Any:
    """On the device, and with no buffer of `original`, which its owner may donate or overwrite."""
    theirs = _distinct(original)

    def own(leaf: Any) -> Any:
        if not isinstance(leaf, jax.Array | np.ndarray | np.generic):
            return leaf
        return jnp.array(leaf) if id(leaf) in theirs else jnp.asarray(leaf)

    copies = {key: own(leaf) for key, leaf in _distinct(variables).items()}
    return jax.tree.map(lambda leaf: copies[id(leaf)], variables)


def abstract(tree: Any) -> Any:
    return jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), tree, is_leaf=is_quantized
    )


def key_path(keys: Sequence[Any]) -> Path:
    return tuple(jax.tree_util.keystr((key,), simple=True) for key in keys)
