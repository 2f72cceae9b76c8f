"""Where a layer's weights lie: in a module, or in arrays that the traced program multiplies by."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from jaxint8._layers.kind import LayerSpec, Params, Path
from jaxint8._layers.layer import State
from jaxint8._models.api import Api, States
from jaxint8._weights.quantized import Part, is_quantized, with_layers


class Place(Protocol):
    """Reads and replaces the weights of some layers. An `Api` is the place of its modules."""

    frozen: tuple[LayerSpec, ...]  # Its layers that are already quantized.

    def float_params(self, spec: LayerSpec) -> Params:
        """The layer's parameters, in the form that a stock layer of its kind has them."""

    def frozen_state(self, spec: LayerSpec) -> State: ...

    def installed(self, variables: Any, specs: Sequence[LayerSpec], states: States) -> Any:
        """A copy of the variables, with the states in place of those layers' parameters."""


def _moved(path: Path, weight: Any) -> Any:
    """A module may have become part of another since it was quantized."""
    if not is_quantized(weight) or weight.path == path:
        return weight
    old, new = weight.path, path
    while old and new and old[-1] == new[-1]:
        old, new = old[:-1], new[:-1]

    def move(own: Any) -> Path:
        return (*new, *own.path[len(old) :])

    def moved(spec: LayerSpec) -> LayerSpec:
        sources = tuple(source._replace(path=move(source)) for source in spec.sources)
        return dataclasses.replace(spec, path=move(spec), sources=sources)

    parts = tuple(Part(moved(spec), number) for spec, number in weight.parts)
    return dataclasses.replace(weight, path=path, parts=parts)


class Arrays:
    """The place of the layers that tracing found, which their `sources` locate in `leaves`."""

    def __init__(self, api: Api) -> None:
        self._api, self.leaves = api, dict[Path, Any]()
        moved = api.map_parameters(
            lambda path, leaf: self.leaves.setdefault(path, _moved(path, leaf)), api.variables
        )
        weights = filter(is_quantized, self.leaves.values())
        self.frozen = tuple(dict.fromkeys(part.spec for own in weights for part in own.parts))
        if self.frozen:
            api.variables = moved

    def float_params(self, spec: LayerSpec) -> Params:
        kernels = []
        for path, blocks in spec.sources:
            parts = [block.of(np.asarray(self.leaves[path])) for block in blocks]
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
        replace = functools.partial(with_layers, specs=specs, states=states)
        return self._api.map_parameters(replace, variables) if specs else variables
