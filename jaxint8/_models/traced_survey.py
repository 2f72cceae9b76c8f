"""Adds to a model's survey the layers that its traced program makes of other parameters."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxint8._fusion.trace import first_line
from jaxint8._layers.kind import Path
from jaxint8._models.host import Host
from jaxint8._models.survey import Survey, owner_of
from jaxint8._weights.survey import Found, could_be_weights, find_layers


def _find(host: Host, candidates: Mapping[Path, Any], *call: Any) -> Found:
    results = []

    def find(variables: Any) -> None:
        def function(given: Mapping[Path, Any]) -> Any:
            return host.call(host.api.map_parameters(given.get, variables), (), {}, *call)

        results.append(
            find_layers(function, candidates, sees_constants=host.api.name == "function")
        )

    jax.eval_shape(find, host.variables)
    return results[0]


def find_weights(host: Host, survey: Survey, *call: Any) -> None:
    """Adds the layers that `call`, a method and its arguments, makes of the other parameters."""
    survey.layers = {path: spec for path, spec in survey.layers.items() if spec.is_module}
    taken = {*survey.layers, *survey.off_limits, *(spec.path for spec in host.api.frozen)}
    candidates = {
        path: leaf
        for path, leaf in host.traced.leaves.items()
        if isinstance(leaf, jax.Array | np.ndarray) and could_be_weights(leaf)
        if owner_of(path, taken) is None
    }
    if not candidates and host.api.name != "function":
        return
    try:
        found = _find(host, candidates, *call)
    except Exception as error:
        if host.api.name == "function":
            raise
        for path in candidates:  # The model's own layers do not depend on these.
            survey.refuse(path, "other", f"its uses could not be followed ({first_line(error)})")
        return

    used = {source.path for spec in found.layers for source in spec.sources}
    for path in used:
        survey.refused.pop(owner_of(path, survey.refused), None)  # type: ignore[arg-type]
    for path in (candidates.keys() & found.readers.keys()) - used:
        reason = f"it is read by {found.readers[path]}, and not multiplied as it is stored"
        survey.refuse(path, "other", reason)
    for spec in found.layers:
        survey.layers[spec.path] = spec
        for path, _ in spec.sources:
            if path in found.readers:
                survey.readers[spec.path] = found.readers[path]
    survey.notes, survey.closed_over = found.notes, found.closed_over
