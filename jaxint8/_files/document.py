"""Checks a model file's JSON document against its schema, and decodes it into a `Saved`."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxint8._files import products, trees
from jaxint8._files.classes import UnknownClass
from jaxint8._files.container import Tensors
from jaxint8._files.layers import LAYER, decode_spec
from jaxint8._files.schema import (
    ANYTHING,
    COUNT,
    ERROR,
    NUMBER,
    POSITIVE,
    RANGE,
    SIZE,
    TEXT,
    ByName,
    Is,
    Nullable,
    check,
    fields_of,
    one_of,
    require,
    whole,
)
from jaxint8._files.sources import check_dtype, check_sources
from jaxint8._fusion.ends import FusionEnd
from jaxint8._layers.kind import LayerSpec
from jaxint8._layers.layer import State, state_keys
from jaxint8._models.record import Record, Row, decode_record
from jaxint8._models.saved import Saved
from jaxint8._numerics.arena import WeightArena
from jaxint8._numerics.formats import FORMATS
from jaxint8._weights.quantized import is_quantized, map_quantized

_PLAIN = (bool, int, float, str)
_ROW = fields_of(
    Row,
    mode=one_of(("static", "dynamic", "float")),
    weights=one_of(FORMATS),
    range=Nullable(RANGE),
    error=Nullable(ERROR),
    product_shape=Nullable((COUNT, whole(0, 31), SIZE)),
)
# A new field of `Record` or `Row` is checked by its annotation, and needs no entry here.
_RECORD = fields_of(
    Record,
    layers=[_ROW],
    int8_share=Is("from 0 to 1", lambda share: 0 <= share < 1.000001, NUMBER),
    float_bytes=POSITIVE,
    output_error=ERROR,
    tolerance=Nullable(ERROR),
    bfloat16_attention_from=Nullable(whole(1, 31)),
    fusion_ends=[fields_of(FusionEnd)],
    left_to_xla=[fields_of(FusionEnd)],
)
_DOCUMENT = {
    "api": one_of(("linen", "nnx", "keras", "function", "pytree")),
    "model": TEXT,
    "layers": [LAYER],
    "weights": {"dict": [(TEXT, ANYTHING)]},
    "bundled?": [products.BUNDLE],
    "variables": ANYTHING,
    "settings?": ByName(ByName(Is("a plain value", lambda value: isinstance(value, _PLAIN)))),
    "record": Is(
        "a record with both scores or neither",
        lambda record: (record.get("score") is None) == (record.get("float_score") is None),
        _RECORD | {"call": ANYTHING},
    ),
    "notes?": {key: schema for key, schema in _RECORD.items() if key.endswith("?")},
}
# The schemas below describe trees after they are decoded.
_LEAF = Is(
    "an array, a number or a string",
    lambda leaf: is_quantized(leaf) or isinstance(leaf, (jax.Array, np.ndarray, *_PLAIN)),
)
_ARRAY = Is("an array", lambda leaf: is_quantized(leaf) or isinstance(leaf, np.ndarray))
_VARIABLES = {
    "linen": Is("collections with 'params'", lambda own: "params" in own, ByName(ANYTHING)),
    "nnx": ByName(_LEAF),
    "keras": Is(
        "weights, and each of their names once in 'order'",
        lambda own: sorted(own["order"]) == sorted(own["weights"]),
        {"weights": ByName(_ARRAY), "order": [TEXT]},
    ),
    "function": Is(
        "either 'params' or 'leaves'",
        lambda own: list(own) in (["params"], ["leaves"]) and own.get("params", 0) is not None,
        {"leaves?": ByName(_LEAF)},
    ),
    "pytree": {"leaves": ByName(_LEAF)},
}
_SHAPES = Is(
    "shapes of arrays",
    lambda tree: all(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in jax.tree.leaves(tree)),
    ByName(ANYTHING),
)
_METHOD = Is("a method's name", lambda method: isinstance(method, str) or callable(method))
_CALL = Nullable((Nullable(_METHOD), ([ANYTHING], ByName(ANYTHING)), ByName(_SHAPES)))


def _decode_call(node: Any) -> Any:
    try:
        call = trees.decode(node, {}, "record/call")
    except UnknownClass:  # The model itself needs no batch.
        return None
    check(call, _CALL, "record/call")
    return call


def _check_places(specs: Sequence[LayerSpec], params: Any, call: Any) -> None:
    """Checks that each linen layer has a place in the parameters, free of its own weights."""
    for spec in specs:
        place = params
        for key in spec.path:
            place = place.get(key) if isinstance(place, Mapping) else None
        taken = {*spec.kind.parameters, *state_keys(spec.kind)}
        is_free = isinstance(place, Mapping) and taken.isdisjoint(place)
        require(is_free, f"the variables have no free place for the layer '{spec.name}'")
        require(call is None or spec.name in call[2], f"'record/call' lacks '{spec.name}'")


def _states(
    specs: Sequence[LayerSpec], document: Any, tensors: Tensors, parameters: Mapping[str, Any]
) -> dict[str, State]:
    weights, bundles = document["weights"]["dict"], document.get("bundled", [()] * len(specs))
    nodes, names = dict(weights), {spec.name for spec in specs}
    lone = sorted(names ^ nodes.keys())
    require(not lone, f"{lone[:3]} must be in both 'layers' and 'weights'")
    require(len(names) == len(specs) == len(weights), "two layers have one name")
    require(len(bundles) == len(specs), "'bundled' must have an entry for each layer")
    states, arena = {}, WeightArena()
    # The largest layer goes first, as packing takes several times its size for a moment.
    pairs = sorted(zip(specs, bundles, strict=True), key=lambda own: -math.prod(own[0].shapes[0]))
    for spec, bundled in pairs:
        stored = trees.decode(nodes[spec.name], tensors, f"layers/{spec.name}")
        states[spec.name] = arena.holding(products.packed(spec, stored, bundled))
        for name in (f"layers/{spec.name}/{own}/{key}" for own in stored for key in stored[own]):
            require(name in tensors, f"the tensor of '{name}' has another name")
        replaced = parameters.get(spec.name, {})
        check_dtype(spec, jax.tree.leaves(replaced))
        require(
            "bias" not in replaced or "bias" in stored["input"], f"'{spec.name}' lacks its bias"
        )
    return states


def decode_model(model: Any, document: Any, tensors: Tensors, version: int) -> Saved:
    """Decodes a model file's document and tensors.

    Raises `Malformed` unless every field fits its schema, the other fields and the tensors.
    """
    check(document, _DOCUMENT, "document")
    api, record = document["api"], decode_record(document)
    most_weights = 8 * tensors.nbytes // min(own.bits for own in FORMATS.values())
    specs = [decode_spec(fields, most_weights) for fields in document["layers"]]
    modules, call = [spec for spec in specs if spec.is_module], _decode_call(record.call)
    variables = trees.decode(document["variables"], tensors, "variables")
    check(variables, _VARIABLES[api], "variables")
    check(jax.tree.leaves(variables, is_quantized), [_LEAF], "the leaves of variables")
    if api == "linen":
        _check_places(modules, variables["params"], call)
    require(api in ("linen", "nnx") or not modules, f"a layer of a {api} file lacks its 'sources'")
    states = _states(specs, document, tensors, call[2] if call else {})
    check_sources(specs, variables, depth=int(api != "nnx"))
    tensors.check_all_read("layers", "variables")
    variables = map_quantized(lambda weight: weight.with_layers(specs, states), variables)
    settings = document.get("settings", {} if version > 1 else None)
    return Saved(model, document["model"], modules, states, variables, settings, record, call)
