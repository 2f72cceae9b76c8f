"""Checks that a file's traced layers and the weights that they were cut from agree."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxint8._files.schema import require, shown
from jaxint8._graph.strided import Strided
from jaxint8._layers.kind import Fold, LayerSpec, Path, path_name
from jaxint8._models.api import Api
from jaxint8._models.arrays import key_path
from jaxint8._models.saved import Mismatch, on_shapes
from jaxint8._numerics.arrays import is_float
from jaxint8._weights.quantized import QuantizedWeight, is_quantized
from jaxint8._weights.survey import Found, Traced


def _check_block(block: Strided, weight: QuantizedWeight) -> None:
    name, reach = path_name(weight.path), 0
    for size, stride in sorted(block.runs, key=lambda run: abs(run[1])):
        require(abs(stride) > reach, f"a block of '{name}' overlaps itself")
        reach += (size - 1) * abs(stride)
    first = block.offset + sum((size - 1) * min(stride, 0) for size, stride in block.runs)
    require(
        0 <= first < weight.size - reach, f"a block of '{name}' leaves its {weight.shape} array"
    )


def _check_cover(weight: QuantizedWeight, blocks: Sequence[Strided]) -> None:
    """Checks that each element of the weight is either in a block or in its float `rest`."""
    name, rest = path_name(weight.path), weight.rest
    is_vector = isinstance(rest, np.ndarray) and rest.ndim == 1
    require(
        rest is None or (is_vector and jnp.issubdtype(rest.dtype, jnp.floating)),
        f"the rest of '{name}' must be a vector of floats, but is {shown(rest)}",
    )
    wanted = weight.size - (0 if rest is None else rest.size)
    held = max(block.distinct for block in blocks)
    # The sum is bounded by the file's size, and so then is this allocation.
    if held < weight.size and wanted <= sum(block.distinct for block in blocks):
        covered = np.zeros(weight.size, bool)
        for block in blocks:
            sizes, strides = zip((1, 0), *block.runs, strict=True)
            np.lib.stride_tricks.as_strided(covered[block.offset :], sizes, strides)[...] = True
        held = int(np.count_nonzero(covered))
    require(held == wanted, f"the blocks and the rest of '{name}' do not add up to {weight.shape}")


def check_sources(specs: Sequence[LayerSpec], variables: Any, depth: int) -> None:
    """Checks the traced layers against their weights, `depth` levels into `variables`."""
    leaves = jax.tree.leaves_with_path(variables, is_quantized)
    places = {path_name(key_path(keys)[depth:]): x for keys, x in leaves if is_quantized(x)}
    weights = {weight.path: weight for weight in places.values()}
    require(len(weights) == len(places), "two quantized weights have one path")
    blocks: dict[tuple[Path, Fold | None], list[Strided]] = {}
    for spec in specs:
        for source in spec.sources:
            for path in source.paths:
                require(
                    path in weights, f"the source {list(path)} of '{spec.name}' names no weight"
                )
            blocks.setdefault(source.array, []).extend(source.blocks)
        if not any(source.fold for source in spec.sources):
            check_dtype(spec, [weights[source.path] for source in spec.sources])
    for (path, fold), own in blocks.items():
        weight = weights[path].folded(fold, fold.shape, np.dtype("f")) if fold else weights[path]
        require(
            is_float(weight), f"the weight '{path_name(path)}' must have a floating-point dtype"
        )
        for block in own:
            _check_block(block, weight)
        if not fold:
            _check_cover(weight, own)
    folded = {path for _, fold in blocks if fold for path in fold.paths}
    for path, weight in weights.items():
        name, rest = path_name(path), weight.rest
        require(places.get(name, weight) is weight, f"the weight '{name}' is in another's place")
        if (path, None) not in blocks:
            require(path in folded, f"no layer holds the quantized weight '{name}'")
            is_whole = isinstance(rest, np.ndarray) and rest.shape == (weight.size,)
            require(rest is None or is_whole, f"the rest of '{name}' must be all of it, or null")


def check_dtype(spec: LayerSpec, parameters: Sequence[Any]) -> None:
    """Checks the layer's dtype against that of its parameters, unless they differ in theirs.

    float64 counts as float32, since JAX may have narrowed it.
    """
    own, *names = (
        str(dtype).replace("float64", "float32")
        for dtype in (spec.dtype, *(parameter.dtype for parameter in parameters))
    )
    require(
        len(set(names)) != 1 or own in names,
        f"'{spec.name}' has the dtype {spec.dtype}, but its parameters have {names[:1]}",
    )


def check_views(api: Api, call: Any) -> None:
    """Checks that a loaded model's call slices its weights as the file's traced layers do.

    Nothing else in a file tells a square matrix from its transpose, or one gate from another.
    """
    weights: dict[Path, Any] = {}
    api.map_arrays(weights.setdefault, api.variables)
    weights = {path: weight for path, weight in weights.items() if is_quantized(weight)}

    held = list(dict.fromkeys(spec for weight in weights.values() for spec, _ in weight.parts))
    folds = list(dict.fromkeys(fold for weight in weights.values() for fold in weight.folds))

    def survey(_: Any, *call: Any) -> Found:
        def function(given: Mapping[Path, Any]) -> Any:
            return api.call_and_writes(api.map_arrays(given.get, api.variables), *call)

        matrices = [path for path, weight in weights.items() if weight.layers]
        return Traced(function, weights).survey(matrices, folds)

    def outline(spec: LayerSpec) -> Any:
        sizes = [math.prod((*spec.stack, *shape)) for shape in spec.shapes]
        return spec.kind.gates, sizes, {source.path for source in spec.sources}

    def without(specs: Sequence[LayerSpec], others: Sequence[LayerSpec]) -> list[LayerSpec]:
        known = {(spec.sources, spec.arrangement) for spec in others}
        return [spec for spec in specs if (spec.sources, spec.arrangement) not in known]

    try:
        found = on_shapes(survey, None, call)
    except Exception:  # The definition need not run as it is: it may be in another mode, say.
        return
    if gone := sorted(path for path in found.needed if not weights[path].has_values):
        raise Mismatch(
            f"the model computes with '{path_name(gone[0])}' in another way than the file"
        )
    # A use that is not recognised any more, or was left in float, contradicts nothing.
    rivals = list(map(outline, without(found.layers, held)))
    for spec in without(held, found.layers):
        # A table still serves the gather that is now read as a choice of experts.
        if outline(spec) in rivals and not (spec.only_looked_up and found.experts):
            raise Mismatch(f"the model multiplies by another view of '{spec.name}' than the file")
