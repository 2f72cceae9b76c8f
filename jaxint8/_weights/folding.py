"""Recognises folds in a running program: computed weights that were quantized ahead of time."""

import contextlib
import dataclasses
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax

from jaxint8._graph.bodies import all_equations, bodies
from jaxint8._graph.graph import Node
from jaxint8._graph.identities import has_numbers
from jaxint8._graph.strided import Strided
from jaxint8._graph.views import NoMatch, require
from jaxint8._layers.kind import Fold, Path
from jaxint8._numerics.arrays import Array, is_traced
from jaxint8._weights.deferred import Deferred, Work, is_deferred
from jaxint8._weights.recipe import Recipe
from jaxint8._weights.reference import Rearrangement, Reference, is_reference

PRODUCTS = ("dot_general", "ragged_dot_general", "conv_general_dilated")
_IMPURE = ("random", "threefry", "rng_", "callback", "ffi_call", "jaxint8", "axis_index")


def _is_pure(node: Node) -> bool:
    """Whether the node's results follow from its operands, with no key, effect or foreign code."""
    inner = (own for body, _ in bodies(node.equation) for own in all_equations(body))
    names = [node.name, *(own.primitive.name for own in inner)]
    is_plain = not node.has_effects and all(map(has_numbers, (*node.inputs, *node.outputs)))
    return is_plain and not any(word in name for name in names for word in _IMPURE)


class _Pick(NamedTuple):
    """Stands for the node of a `Rearrangement` that takes one slice of a stack."""

    name: str = "dynamic_slice"

    def run(self, stack: Array, index: Array) -> list[Array]:
        return [jax.lax.dynamic_index_in_dim(stack, index, 0, False, allow_negative_indices=False)]


def _picks_of(operand: Reference) -> tuple[tuple[int, Array], ...]:
    if is_deferred(operand):
        require(not operand.picks)
        return operand.leaf.work.picks
    return tuple((math.prod(size for size, _ in runs), index) for runs, index in operand.picks)


def _leaves_of(operand: Reference) -> Mapping[Path, Any]:
    leaf = operand.leaf
    return leaf.work.leaves if is_deferred(operand) else {leaf.path: leaf}


class Folder:
    """Defers the work that may lead to a fold, and puts the fold in place of its result.

    It serves one run of one program. Each leaf lists the `folds` that it is an ingredient of.
    """

    def __init__(self) -> None:
        self._constants: dict[int, tuple[Array, Reference]] = {}  # Traced, but of no input.
        self._weights: dict[Deferred, Any] = {}

    def _known(self, operand: Any) -> Any:
        if is_traced(operand):
            require(id(operand) in self._constants)
            return self._constants[id(operand)][1]
        return operand

    def deferred(self, node: Node, inputs: Sequence[Any]) -> list[Reference]:
        """Returns the node's outputs as deferred references, or raises `NoMatch`."""
        known, leaves = tuple(map(self._known, inputs)), dict[Path, Any]()
        references = list(filter(is_reference, known))
        for path, leaf in (item for own in references for item in _leaves_of(own).items()):
            require(leaves.setdefault(path, leaf) is leaf)
        require((not leaves or self.admits(node, known, leaves)) and _is_pure(node))
        each = list(map(_picks_of, references))
        picks = max(each, key=len, default=())
        for own in each:  # The slices must belong to the same step of the same loops.
            require(all(a[0] == b[0] and a[1] is b[1] for a, b in zip(own, picks, strict=False)))
        work = Work(node, known, leaves, picks)
        return [Reference.to(Deferred(work, at)) for at in range(len(node.outputs))]

    def admits(self, node: Node, inputs: Sequence[Any], leaves: Mapping[Path, Any]) -> bool:
        """Whether work on these leaves may lead to a fold."""
        # Outside `jit` the model's inputs are concrete, and look like constants.
        if node.name in (*PRODUCTS, "gather") and not all(map(is_reference, inputs)):
            require(all(self.settled(own) is own for own in inputs))
        return any(leaves.keys() <= set(own.paths) for own in next(iter(leaves.values())).folds)

    def note(self, node: Node, inputs: Sequence[Any], outputs: Sequence[Array]) -> None:
        """Remembers how arrays such as a causal mask are made, since a fold may use them."""
        with contextlib.suppress(NoMatch):
            require(is_traced(*outputs) and not any(map(is_reference, inputs)))
            for array, reference in zip(outputs, self.deferred(node, inputs), strict=True):
                self._constants[id(array)] = array, reference

    def matching(self, recipe: Recipe, folds: Sequence[Fold]) -> Iterable[Fold]:
        yield from (own for own in folds if own.digest == recipe.digest)
        yield from filter(recipe.agrees_with, folds)

    def weight_for(self, result: Deferred) -> Any:
        """Returns the leaf that holds the folded result, or None if no fold matches."""
        leaves = result.work.leaves
        folds = [
            own
            for own in next(iter(leaves.values())).folds
            if set(own.paths) == leaves.keys() and math.prod(own.shape) == result.size
        ]
        with contextlib.suppress(NoMatch):
            for fold in self.matching(Recipe(result), folds) if folds else ():
                shape = (*result.work.stack, *result.shape)
                return leaves[fold.paths[0]].folded(fold, shape, result.dtype)
        return None

    def settled(self, operand: Any) -> Any:
        """Returns a reference to the fold that the operand views, or else the operand itself."""
        if not (is_deferred(operand) and operand.leaf.work.leaves):
            return operand
        result = operand.leaf
        if result not in self._weights:
            self._weights[result] = self.weight_for(result)
        if (weight := self._weights[result]) is None:
            return operand
        indices = [index for _, index in result.work.picks]
        picks = tuple(zip(Strided.whole(weight.shape).axes, indices, strict=False))
        steps = tuple(Rearrangement(_Pick(), 0, (index,)) for index in indices)
        return dataclasses.replace(
            operand, leaf=weight, picks=picks + operand.picks, steps=steps + operand.steps
        )
