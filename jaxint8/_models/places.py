"""Where a layer's weights lie: in a module, or in arrays that the traced program multiplies by."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from jaxint8._layers.kind import Fold, LayerSpec, Params, Path, Source
from jaxint8._layers.layer import HOOK, State
from jaxint8._models.api import Api, States
from jaxint8._weights.quantized import Part, is_quantized, with_layers
from jaxint8._weights.recipe import Recipe


class Place(Protocol):
    """Reads and replaces the weights of some layers. An `Api` is the place of its modules."""

    frozen: tuple[LayerSpec, ...]  # Its layers that are already quantized.

    def float_params(self, spec: LayerSpec) -> Params:
        """Returns the layer's parameters, in the form that a stock layer of its kind has them."""

    def frozen_state(self, spec: LayerSpec) -> State: ...

    def installed(self, variables: Any, specs: Sequence[LayerSpec], states: States) -> Any:
        """Returns a copy of the variables, with the states in place of those layers' parameters."""


def _moved(path: Path, weight: Any) -> Any:
    """Updates a quantized weight's paths, as its module may since have become part of another."""
    if not is_quantized(weight) or weight.path == path:
        return weight
    old, new = weight.path, path
    while old and new and old[-1] == new[-1]:
        old, new = old[:-1], new[:-1]

    def move(own: Path) -> Path:
        return (*new, *own[len(old) :])

    def moved_fold(fold: Any) -> Any:
        return fold and fold._replace(paths=tuple(map(move, fold.paths)))

    def moved(spec: LayerSpec) -> LayerSpec:
        sources = (Source(move(at), own, moved_fold(fold)) for at, own, fold in spec.sources)
        return dataclasses.replace(spec, path=move(spec.path), sources=tuple(sources))

    parts = tuple(Part(moved(spec), number) for spec, number in weight.parts)
    folds = tuple(map(moved_fold, weight.folds))
    return dataclasses.replace(weight, path=path, parts=parts, folds=folds)


class Arrays:
    """The place of the layers that tracing found, which their `sources` locate in `leaves`."""

    def __init__(self, api: Api) -> None:
        self._api, self.leaves = api, dict[Path, Any]()
        api.map_arrays(self.leaves.setdefault, api.variables)
        if any(map(is_quantized, self.leaves.values())):
            api.variables = api.map_arrays(_moved, api.variables)
            self.leaves = {path: _moved(path, leaf) for path, leaf in self.leaves.items()}
        weights = filter(is_quantized, self.leaves.values())
        self.frozen = tuple(dict.fromkeys(part.spec for own in weights for part in own.parts))
        self._folded: dict[Fold, np.ndarray] = {}
        self._needed: set[Path] = set()

    def add_folds(self, recipes: Mapping[Fold, Recipe], needed: set[Path]) -> None:
        """Computes the folds of a survey. The model also reads the `needed` arrays elsewhere."""
        self._folded = {fold: recipe.values(self.leaves) for fold, recipe in recipes.items()}
        self._needed = needed

    def float_params(self, spec: LayerSpec) -> Params:
        kernels = []
        for path, blocks, fold in spec.sources:
            array = self._folded[fold] if fold else np.asarray(self.leaves[path])
            parts = [block.of(array) for block in blocks]
            kernels.append(np.concatenate(parts, -1) if len(parts) > 1 else parts[0])
        if spec.arrangement:
            return {"kernel": kernels[0].reshape(*spec.stack, *spec.arrangement.shape)}
        sides = [{"kernel": own, "bias": np.zeros_like(own[..., 0, :])} for own in kernels]
        return dict(zip(("dense_i", "dense_h"), sides, strict=True))

    def frozen_state(self, spec: LayerSpec) -> State:
        state: dict[str, Any] = {}
        for number, source in enumerate(spec.sources):
            if not is_quantized(weight := self.leaves[source.path]):
                raise KeyError(spec.name)
            state |= weight.states[weight.parts.index(Part(spec, number))]
        return state

    def installed(self, variables: Any, specs: Sequence[LayerSpec], states: States) -> Any:
        if not specs:
            return variables
        replaced = {source.fold for spec in specs for source in spec.sources}
        # A fold that is left in float is still computed, and so may any be during calibration.
        is_calibrating = any(HOOK in states[spec.name] for spec in specs)
        computed = (own for own in self._folded if is_calibrating or own not in replaced)
        needed = self._needed.union(*(own.paths for own in computed))
        replace = functools.partial(with_layers, specs=specs, states=states, needed=needed)
        return self._api.map_arrays(replace, variables)
