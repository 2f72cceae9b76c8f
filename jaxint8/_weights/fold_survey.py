"""Finds folds: weights that a call computes from parameters and constants alone."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxint8._graph.graph import Node
from jaxint8._graph.strided import Strided
from jaxint8._graph.views import NoMatch, require
from jaxint8._layers.dense.kind import EMBED
from jaxint8._layers.kind import Fold, Path
from jaxint8._numerics.arrays import Array, is_float
from jaxint8._weights.calls import LayerCall
from jaxint8._weights.deferred import Deferred, is_deferred
from jaxint8._weights.folding import PRODUCTS, Folder
from jaxint8._weights.quantized import uncovered
from jaxint8._weights.recipe import Recipe
from jaxint8._weights.reference import is_reference, is_wide
from jaxint8._weights.survey import Found, Leaf, Surveyor, Traced


class Ingredients(NamedTuple):
    """The arrays that a fold may be made of.

    Attributes:
        parameters: The paths of the trained arrays. A fold needs at least one such matrix.
        state: The paths of the arrays that a call may change.
        may_be_returned: The paths whose new values would be among the call's results.
    """

    arrays: Mapping[Path, Any]
    parameters: Container[Path]
    state: Container[Path]
    may_be_returned: Container[Path]


@jax.tree_util.register_static
@dataclasses.dataclass(eq=False)
class _PossibleFold:
    result: Deferred
    shape: tuple[int, ...]
    has_values = True

    @functools.cached_property
    def recipe(self) -> Recipe:
        return Recipe(self.result)

    @property
    def key(self) -> Any:
        """A key that is equal for every repetition of the same computation in the program."""
        return self.recipe.digest, *self.recipe.paths

    def unpacked(self) -> Array:
        return Leaf(None, self.shape, self.result.dtype).unpacked()


class _Explorer(Folder):
    """Defers all work on the ingredients, and treats each result as a possible fold."""

    def __init__(self, state: Container[Path]) -> None:
        super().__init__()
        self._state = state

    def admits(self, node: Node, inputs: Sequence[Any], leaves: Mapping[Path, Any]) -> bool:
        """Admits mutable state only as a vector that multiplies a weight, as in a spectral norm."""
        references = list(filter(is_reference, inputs))
        state = [x for x in references if not is_deferred(x) and x.leaf.path in self._state]
        if not state:
            return True
        shape = state[0].view.shape
        is_vector = math.prod(shape) == max(shape, default=0)
        return node.name == "dot_general" and is_vector and (len(state), len(references)) == (1, 2)

    def weight_for(self, result: Deferred) -> Any:
        return _PossibleFold(result, (*result.work.stack, *result.shape))


def _is_an_activation(recipe: Recipe, node: Node) -> bool:
    """Returns whether a constant result is an activation, such as projected learned queries.

    Such a result has been through a layer. Unlike a weight, it is smaller than that layer's
    weights, or is multiplied head by head.
    """
    largest = max(own.view.distinct for own in recipe.ingredients)
    is_batched = node.name == "dot_general" and node.params["dimension_numbers"][1][0]
    has_layer = recipe.primitives & {*PRODUCTS, "gather"}
    return bool(has_layer and (is_batched or math.prod(recipe.shape) < largest))


class _CandidateSurveyor(Surveyor):
    def __init__(self, state: Container[Path]) -> None:
        super().__init__(_Explorer(state))
        self.multiplied: dict[Any, tuple[Recipe, list[Strided]]] = {}

    def note_read(self, weight: Any, reader: str) -> None:
        pass

    def note_gathered(self, matrices: Any, reader: str) -> None:
        pass

    def apply(self, use: LayerCall, node: Node) -> Sequence[Array]:
        for weight, blocks in use.matrices if use.kind is not EMBED else ():
            with contextlib.suppress(NoMatch):
                own = weight.leaf
                require(isinstance(own, _PossibleFold) and is_wide(own.result))
                require(not _is_an_activation(own.recipe, node))
                self.multiplied.setdefault(own.key, (own.recipe, []))[1].extend(blocks)
        return [Leaf(None, out.shape, out.dtype).unpacked() for out in node.outputs]


def _home(recipe: Recipe, given: Ingredients) -> Path | None:
    """Returns the path at which the fold is stored and named: that of its largest matrix."""
    if not any(is_float(given.arrays[path]) for path in recipe.paths):
        return None
    ranks = {
        own.path: (own.view.distinct, is_float(array), "mask" not in "".join(own.path[-1:]))
        for own in recipe.ingredients
        if own.path in given.parameters and (array := given.arrays[own.path]).ndim > 1
    }
    return max(ranks, key=ranks.__getitem__, default=None)


def _leaves_as_it_is(written: Any, key: Any, home: Path, arrays: Mapping[Path, Any]) -> bool:
    """Whether a write to `home` only stores the fold's value, which folding again would keep.

    NNX's `WeightNorm` and `SpectralNorm` make such writes.
    """
    own = written.leaf if is_reference(written) and written.is_in_order else None
    if not (isinstance(own, _PossibleFold) and own.key == key):
        return False
    once = own.recipe.values(arrays)
    twice = own.recipe.values({**arrays, home: once}).astype(np.float32)
    limit = 1e-4 if once.itemsize > 2 else 2e-2
    return bool(np.linalg.norm(twice - once) <= limit * np.linalg.norm(twice))


def find_folds(traced: Traced, given: Ingredients) -> dict[Fold, Recipe]:
    if () in traced.written:  # Such a call cannot be traced as a whole, so it needs arrays.
        return {}
    surveyor, arrays, folds = _CandidateSurveyor(given.state), given.arrays, {}
    changes = traced.run(surveyor, {path: traced.leaf(path) for path in arrays})

    def may_be_new(path: Path) -> bool:
        """Whether the call may return a new value for it, beside its output."""
        own = traced.leaf(path)
        is_returned = (own.shape, own.dtype) in traced.results and len(traced.results) > 1
        return is_returned and path in given.may_be_returned

    for key, (recipe, blocks) in surveyor.multiplied.items():
        home = _home(recipe, given)
        if home is None or uncovered(math.prod(recipe.shape), tuple(blocks)).size:
            continue
        others = [path for path in recipe.paths if path != home]
        if any(map(may_be_new, recipe.paths)) or changes.keys() & others:
            continue
        if home not in changes or _leaves_as_it_is(changes[home], key, home, arrays):
            folds[Fold((home, *others), recipe.shape, recipe.digest, recipe.signature())] = recipe
    return folds


class ExactFolder(Folder):
    """Matches folds by digest alone, so that any change to the computation is noticed."""

    def matching(self, recipe: Recipe, folds: Sequence[Fold]) -> Iterable[Fold]:
        return (own for own in folds if own.digest == recipe.digest)


def folds_in(found: Found) -> list[Fold]:
    folds = (source.fold for spec in found.layers for source in spec.sources)
    return list(dict.fromkeys(filter(None, folds)))
