"""Adds to a model's survey the layers that its traced program makes of other parameters."""

import contextlib
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxint8._fusion.trace import first_line
from jaxint8._layers.kind import Path, path_name
from jaxint8._models.function import FunctionApi
from jaxint8._models.host import Host
from jaxint8._models.survey import Survey, owner_of
from jaxint8._models.variations import variations
from jaxint8._weights.fold_survey import ExactFolder, Ingredients, find_folds, folds_in
from jaxint8._weights.survey import Found, Traced, could_be_weights


class _Finder:
    """Surveys calls of the model, under a trace of its `variables`."""

    def __init__(self, host: Host, variables: Any, arrays: Mapping[Path, Any]) -> None:
        self._host, self._variables, self._arrays = host, variables, arrays

    def _traced(self, *call: Any) -> Traced:
        def function(given: Mapping[Path, Any]) -> Any:
            variables = self._host.api.map_arrays(given.get, self._variables)
            return self._host.call_and_writes(variables, *call)

        return Traced(function, self._arrays)

    def _other_calls(self, method: Any, *arguments: Any) -> Iterator[Traced]:
        """Yields a trace for each size and number in the arguments, with its first valid change."""
        for choices in variations(arguments):
            for own in choices:
                try:
                    with warnings.catch_warnings(action="ignore"):
                        traced = self._traced(method, *own)
                except Exception:
                    continue
                yield traced
                break

    def find(self, matrices: Sequence[Path], transformed: set[Path], *call: Any) -> Found:
        api, traced = self._host.api, self._traced(*call)
        plain = traced.survey(matrices, sees_constants=isinstance(api, FunctionApi))
        if not plain.readers:
            return plain
        # The products that a weight norm makes with its kernel are not layers.
        weights = [
            at for at in matrices if at not in transformed or (at, None) not in plain.readers
        ]
        plain = plain if weights == matrices else traced.survey(weights)
        state = api.state() & self._arrays.keys()
        returned = self._arrays if isinstance(api, FunctionApi) else state
        recipes = {}
        with contextlib.suppress(Exception):  # The weights then stay in float, as the report says.
            given = Ingredients(self._arrays, api.parameters(), state, returned)
            recipes = find_folds(traced, given)
        if not recipes:
            return plain
        found = traced.survey(weights, list(recipes), ExactFolder)
        folds, needed = folds_in(found), set[Path]()
        # A size or a Python number is a constant in the program, though it comes from the inputs.
        for other in self._other_calls(*call):
            needed |= other.survey(weights, folds, ExactFolder).needed - found.needed
        folds = [fold for fold in folds if fold.paths[0] not in needed]
        if len(folds) < len(recipes):
            found = traced.survey(weights, folds, ExactFolder)
        needed |= {own.path for spec in found.layers for own in spec.sources if not own.fold}
        self._host.traced.add_folds({own: recipes[own] for own in folds}, needed | found.needed)
        return found._replace(closed_over=plain.closed_over)


def _under_a_trace(function: Callable[[Any], Found], variables: Any) -> Found:
    results = []
    jax.eval_shape(lambda own: results.append(function(own)), variables)
    return results[0]


def _add(survey: Survey, found: Found, matrices: Sequence[Path]) -> None:
    used = {path for spec in found.layers for path in spec.stored_at}
    for path in used:
        survey.refused.pop(owner_of(path, survey.refused), None)  # type: ignore[arg-type]
    for path in matrices:
        if path not in used and (reader := found.readers.get((path, None))):
            reason = f"it is read by {reader}, and no matmul uses it as it is stored or folded"
            survey.refuse(path, "other", reason)
    survey.notes, survey.closed_over = dict(found.notes), found.closed_over
    survey.experts = found.experts
    for spec in found.layers:
        survey.layers[spec.path] = spec
        for source in spec.sources:
            if source.array in found.readers:
                survey.readers[spec.path] = found.readers[source.array]
        if folded := [path for own in spec.sources if own.fold for path in own.paths]:
            note = f"folded once from {', '.join(map(path_name, dict.fromkeys(folded)))}"
            survey.notes[spec.path] = "; ".join(filter(None, (found.notes.get(spec.path), note)))


def find_weights(host: Host, survey: Survey, *call: Any) -> None:
    """Adds the layers that `call`, a method and its arguments, makes of the other parameters."""
    survey.layers = {path: spec for path, spec in survey.layers.items() if spec.is_module}
    taken = {*survey.layers, *survey.off_limits, *(spec.path for spec in host.api.frozen)}
    arrays = {
        path: leaf
        for path, leaf in host.traced.leaves.items()
        if isinstance(leaf, jax.Array | np.ndarray | np.generic)
        and isinstance(leaf.dtype, np.dtype)
        if owner_of(path, taken - survey.transformed) is None
    }
    parameters = host.api.parameters()
    matrices = [path for path in arrays if path in parameters and could_be_weights(arrays[path])]
    transformed = {path for path in matrices if owner_of(path, survey.transformed) is not None}
    if not matrices and not isinstance(host.api, FunctionApi):
        return

    def find(variables: Any) -> Found:
        return _Finder(host, variables, arrays).find(matrices, transformed, *call)

    try:
        found = _under_a_trace(find, host.variables)
    except Exception as error:
        if isinstance(host.api, FunctionApi):
            raise
        for path in matrices:  # The model's own layers do not depend on these.
            survey.refuse(path, "other", f"its uses could not be followed ({first_line(error)})")
        return
    _add(survey, found, matrices)
