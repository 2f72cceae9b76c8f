"""How a fold is computed from parameters, and the two ways to tell one computation from another.

The parameters are gone once they are folded, so a later call can only be compared with the one that
was calibrated. A digest of the program is quick and exact. It changes when a library spells the
same arithmetic anew, and the signature, which is taken from results on fixed inputs, does not.
"""

import dataclasses
import functools
import hashlib
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr

from jaxint8._graph.bodies import all_equations, called_program, opened
from jaxint8._graph.graph import Graph, Node
from jaxint8._graph.strided import Strided
from jaxint8._graph.views import require
from jaxint8._layers.kind import Fold, Path
from jaxint8._numerics.arrays import Array, is_float, is_traced
from jaxint8._weights.deferred import Deferred, carry_out
from jaxint8._weights.reference import Reference, is_reference

_PROJECTIONS = 4
_LEAST_SLACK = 1e-4  # As a share of the result's size. Far above float32's noise, and below INT8's.


def _hashed(*parts: Any) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def _described(value: Any) -> Any:
    """Describes a node's parameter or operand in terms that are the same in every process."""
    if isinstance(value, tuple | list):
        return list(map(_described, value))
    if isinstance(opened(value), Jaxpr):
        graph = Graph(value)
        return _described(graph.run(*map(str, range(len(graph.inputs))), step=_digests))
    if isinstance(value, type | str) or not hasattr(value, "__array__"):
        return getattr(value, "__name__", None) or repr(value)
    require(not is_traced(value))
    array = np.asarray(value)
    return array.dtype.name, array.shape, hashlib.sha256(array.tobytes()).hexdigest()


def _digests(node: Node, inputs: Sequence[Any]) -> list[str]:
    params = called_program(node.equation) or sorted(node.params.items())
    own = _hashed(node.name, _described(params), _described(inputs))
    return [_hashed(own, at, out.shape, out.dtype.name) for at, out in enumerate(node.outputs)]


@dataclasses.dataclass(frozen=True)
class _Digested:
    """A program that equals any other with its digest, so repeated layers compile it once."""

    digest: str
    program: Any = dataclasses.field(compare=False)


@functools.partial(jax.jit, static_argnums=0)
def _computed(function: _Digested, arrays: Sequence[Array]) -> Array:
    return jax.core.eval_jaxpr(opened(function.program), function.program.consts, *arrays)[0]


class _Ingredient(NamedTuple):
    """A view of a parameter, with its stacked axes in front."""

    path: Path
    view: Strided
    stacked_axes: int
    dtype: np.dtype

    def at(self, index: Sequence[int]) -> Strided:
        view = self.view
        for axis in range(self.stacked_axes):
            view = view.sliced(axis, index[axis], 1)
        return view.regrouped(*([axis] for axis in range(self.stacked_axes, len(view.axes))))


def _uniform(indices: Array, seed: int) -> np.ndarray:
    """Numbers in [0, 1) from a hash of the indices. Files depend on it, so it must never change."""
    bits = np.atleast_1d(indices).astype(np.uint32) + np.uint32((seed + 1) * 0x9E3779B9 % 2**32)
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        bits = (bits ^ (bits >> shift)) * np.uint32(factor)
    return (bits >> 8).reshape(np.shape(indices)).astype(np.float32) / 2**24


_signatures: dict[str, tuple[float, ...]] = {}


class Recipe:
    """The program that computes a deferred value. Raises `NoMatch` if it closes over a tracer."""

    def __init__(self, result: Deferred) -> None:
        self.paths, self._stack = sorted(result.work.leaves), result.work.stack
        self.shape = (*self._stack, *result.shape)
        places: dict[_Ingredient, int] = {}

        def compute(arrays: Sequence[Array] | None) -> Any:
            def operand(own: Any, dtype: np.dtype) -> Any:
                if not is_reference(own):
                    return own
                key = _Ingredient(own.leaf.path, own.stacked(own.view), len(own.picks), dtype)
                at = places.setdefault(key, len(places))
                return jnp.zeros(own.view.shape, dtype) if arrays is None else arrays[at]

            def execute(node: Node, inputs: Sequence[Any]) -> Sequence[Array]:
                return node.run(*map(operand, inputs, (value.dtype for value in node.inputs)))

            return carry_out(Reference.to(result), execute)

        jax.make_jaxpr(lambda: compute(None))()  # This finds the ingredients.
        self.ingredients = list(places)
        types = [
            jax.ShapeDtypeStruct(own.view.shape[own.stacked_axes :], own.dtype) for own in places
        ]
        program = jax.make_jaxpr(compute)(types)
        self._function = _Digested(_hashed(_described(program)), program)
        views = [(self.paths.index(own.path), *own[1:]) for own in places]
        self.digest = _hashed(self._function.digest, views)

    @property
    def primitives(self) -> set[str]:
        return {own.primitive.name for own in all_equations(opened(self._function.program))}

    def _slice(self, arrays: Sequence[np.ndarray]) -> np.ndarray:
        typed = [x.astype(own.dtype) for x, own in zip(arrays, self.ingredients, strict=True)]
        with jax.core.eval_context():
            return np.asarray(_computed(self._function, typed))

    def values(self, parameters: Mapping[Path, Array]) -> np.ndarray:
        flat = {path: np.ravel(np.asarray(parameters[path])) for path in self.paths}
        slices = [
            self._slice([flat[own.path][own.at(index).indices(np)] for own in self.ingredients])
            for index in np.ndindex(self._stack)
        ]
        return np.stack(slices).reshape(self.shape)

    def _probed(self, low: float, high: float) -> np.ndarray:
        """Returns the last slice of the result, for fixed parameters between these bounds."""
        last, arrays = [size - 1 for size in self._stack], []
        for own in self.ingredients:
            spread = _uniform(own.at(last).indices(np), self.paths.index(own.path))
            arrays.append(low + (high - low) * spread if is_float(own) else np.floor(2 * spread))
        return np.nan_to_num(self._slice(arrays).astype(np.float64).ravel(), posinf=0, neginf=0)

    def signature(self) -> tuple[float, ...]:
        """Returns random projections of the result and their tolerance, for each of two probes."""
        if self.digest not in _signatures:
            equations = all_equations(opened(self._function.program))
            types: list[Any] = [out.aval for own in equations for out in own.outvars]
            floats = filter(is_float, types)
            slack = max([_LEAST_SLACK, *(3 * float(jnp.finfo(own.dtype).eps) for own in floats)])
            numbers = []
            # Small weights of both signs, and positive ones, whose roots and logarithms exist.
            for y in (self._probed(-0.1, 0.1), self._probed(0.5, 1.5)):
                for seed in range(_PROJECTIONS):
                    signs = np.where(_uniform(np.arange(y.size), -2 - seed) < 0.5, -1.0, 1.0)
                    numbers.append(y @ signs / math.sqrt(y.size))
                numbers.append(min(slack, 0.03) * np.sqrt(np.square(y).mean()))
            _signatures[self.digest] = tuple(map(float, numbers))
        return _signatures[self.digest]

    def agrees_with(self, fold: Fold) -> bool:
        ours, theirs = (np.reshape(own, (2, -1)) for own in (self.signature(), fold.signature))
        return bool((abs(ours - theirs)[:, :-1] <= np.maximum(ours, theirs)[:, -1:]).all())
