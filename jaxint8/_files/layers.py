"""Encodes a quantized layer's `LayerSpec` for a file's JSON document, and decodes it."""

import base64
import math
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxint8._files.schema import (
    ANYTHING,
    COUNT,
    FINITE,
    FLAG,
    NUMBER,
    SHAPE,
    SIZE,
    TEXT,
    Is,
    Malformed,
    Nullable,
    check,
    require,
    whole,
)
from jaxint8._files.trees import FLOAT_DTYPE
from jaxint8._graph.strided import Strided
from jaxint8._layers.conv.kind import CONV
from jaxint8._layers.kind import (
    KINDS,
    Arrangement,
    ConvKernel,
    Description,
    Fold,
    Kind,
    LayerSpec,
    Source,
    kind_named,
    path_name,
)
from jaxint8._numerics.filters import Filters
from jaxint8._numerics.layout import MOST_DEPTH
from jaxint8._numerics.window import MOST_AXES

_AXES = Is("a list of at most 32", lambda sizes: len(sizes) <= 32, [SIZE])
_RUN = (whole(2, 62), whole(-(2**62), 62))
_SIGNATURE = Is(
    "10 finite numbers", lambda own: len(own) == 10 and all(map(math.isfinite, own)), [NUMBER]
)
LAYER = {
    "path": [TEXT],
    "kind": Is("a kind of layer", lambda name: name in KINDS, TEXT),
    "shapes": [(SIZE, SIZE)],
    "stack": _AXES,
    "dtype": FLOAT_DTYPE,
    "arrangement": ANYTHING,  # By its kind, this is one of the next two schemas or null.
    "sources?": [([TEXT], [(COUNT, [[_RUN]])])],
    "folds?": [Nullable(([[TEXT]], SHAPE, TEXT, _SIGNATURE))],
    "only_looked_up?": FLAG,
}
_ARRANGEMENT = (_AXES, [COUNT], [COUNT])
_CONV_KERNEL = {
    "shape": Is("a kernel's shape", lambda shape: 1 <= len(shape) - 2 <= MOST_AXES, [SIZE]),
    "groups": SIZE,
    "flipped": FLAG,
    "mask": Nullable(TEXT),
}


def _encode_description(at: Description) -> Any:
    if not isinstance(at, ConvKernel):
        return at and [at.shape, at.contracted, at.features]
    mask = at.mask and base64.b64encode(zlib.compress(at.mask)).decode()
    return {
        "shape": at.filters.shape,
        "groups": at.filters.groups,
        "flipped": at.flipped,
        "mask": mask,
    }


def _decode_mask(text: str, size: int, where: str) -> bytes:
    inflater = zlib.decompressobj()
    try:
        mask = inflater.decompress(base64.b64decode(text, validate=True), 4 * size + 1)
    except (ValueError, zlib.error) as error:
        raise Malformed(f"the mask of '{where}' cannot be read: {error}") from error
    require(inflater.eof and len(mask) == 4 * size, f"the mask of '{where}' has the wrong size")
    check(np.frombuffer(mask, np.float32), FINITE, f"{where}/mask")
    return mask


def _decode_description(fields: Any, kind: Kind, shapes: Any, where: str) -> Description:
    (depth, columns), unfit = shapes[0], f"the arrangement of '{where}' does not fit {shapes}"
    if kind.gates > 1:
        units = shapes[1][0]
        require(fields is None and columns == shapes[1][1] == kind.gates * units, unfit)
        return None
    if kind is CONV:
        check(fields, _CONV_KERNEL, f"{where}/arrangement")
        *taps, channels, features = fields["shape"]
        filters = Filters(tuple(taps), channels, features, fields["groups"])
        is_matrix = (math.prod(taps) * channels, features) == (depth, columns)
        require(is_matrix and features % filters.groups == 0, unfit)
        mask = (
            None if (text := fields["mask"]) is None else _decode_mask(text, depth * columns, where)
        )
        return ConvKernel(filters, fields["flipped"], mask)
    check(fields, _ARRANGEMENT, f"{where}/arrangement")
    shape, *sides = fields
    require(sorted(sides[0] + sides[1]) == list(range(len(shape))), unfit)
    require([math.prod(shape[axis] for axis in side) for side in sides] == [depth, columns], unfit)
    return Arrangement(*map(tuple, fields))


def encode_spec(spec: LayerSpec) -> dict[str, Any]:
    folds = [source.fold for source in spec.sources]
    optional = {
        "sources": [(source.path, source.blocks) for source in spec.sources],
        "folds": any(folds) and folds,
        "only_looked_up": spec.only_looked_up,
    }
    return {
        "path": spec.path,
        "kind": spec.kind.name,
        "shapes": spec.shapes,
        "stack": spec.stack,
        "dtype": spec.dtype,
        "arrangement": _encode_description(spec.arrangement),
    } | {key: value for key, value in optional.items() if value}


def decode_fold(fields: Any) -> Fold:
    paths, shape, digest, signature = fields
    return Fold(tuple(map(tuple, paths)), tuple(shape), digest, tuple(signature))


def _decode_source(fields: Any, fold: Any) -> Source:
    path, blocks = fields
    require(not fold or fold[0][:1] == [path], f"a fold of {path} must begin with that path")
    views = (Strided(at, tuple(tuple(map(tuple, runs)) for runs in axes)) for at, axes in blocks)
    return Source(tuple(path), tuple(views), fold and decode_fold(fold))


def decode_spec(fields: Mapping[str, Any], most_weights: float = math.inf) -> LayerSpec:
    """Builds a spec from `fields`, which must fit `LAYER`, checking them against each other."""
    kind, name, stack = kind_named(fields["kind"]), path_name(fields["path"]), fields["stack"]
    shapes = tuple(map(tuple, fields["shapes"]))
    given = fields.get("sources", ())
    folds = fields.get("folds", [None] * len(given))
    require(len(folds) == len(given), f"'{name}' must have as many 'folds' as 'sources'")
    sources = tuple(map(_decode_source, given, folds))
    require(
        len(shapes) == len(kind.inputs) and len(sources) in (0, len(shapes)),
        f"'{name}' must have the {len(kind.inputs)} products of a layer of the kind {kind}",
    )
    for depth, columns in shapes:
        is_held = math.prod(stack) * depth * columns <= most_weights
        require(
            is_held and depth <= MOST_DEPTH, f"'{name}' is too large, at {[*stack, depth, columns]}"
        )
    arrangement = _decode_description(fields["arrangement"], kind, shapes, name)
    for (_, blocks, _), (depth, columns) in zip(sources, shapes, strict=False):
        require(
            [block.shape for block in blocks]
            == [(*stack, depth, columns // kind.gates)] * kind.gates,
            f"the blocks of '{name}' do not make its matrix of {[*stack, depth, columns]}",
        )
    looked_up = fields.get("only_looked_up", False)
    require(kind.looks_up_weights or not looked_up, f"'{name}' is only looked up, but is no table")
    return LayerSpec(
        tuple(fields["path"]),
        kind,
        shapes,
        tuple(stack),
        fields["dtype"],
        arrangement,
        sources,
        looked_up,
    )
