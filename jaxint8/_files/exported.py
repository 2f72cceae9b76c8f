"""Lets `jax.export` serialize a program whose arguments hold our pytrees."""

import json
from typing import Any

import jax
import jax.numpy as jnp

from jaxint8._files.layers import decode_fold, decode_spec, encode_spec
from jaxint8._numerics.filters import Filters
from jaxint8._ops.quantized import Quantized
from jaxint8._ops.weights import Weights
from jaxint8._weights.quantized import Part, QuantizedParam, QuantizedWeight


def _encode_weight(path: Any, shape: Any, dtype: Any, parts: Any, *rest: Any) -> Any:
    return path, shape, dtype.name, [(encode_spec(spec), number) for spec, number in parts], *rest


def _decode_weight(
    path: Any, shape: Any, dtype: str, parts: Any, folds: Any = (), mesh_axes: Any = ()
) -> Any:
    own = tuple(Part(decode_spec(spec), number) for spec, number in parts)
    rest = tuple(map(decode_fold, folds)), tuple(map(tuple, mesh_axes))
    return tuple(path), tuple(shape), jnp.dtype(dtype), own, *rest


def _encode_packed(shape: Any, gates: int, filters: Filters | None) -> Any:
    return shape, gates, filters and (filters.shape, filters.groups)


def _decode_packed(shape: Any, gates: int, filters: Any) -> Any:
    if filters is not None:
        (*taps, channels, features), groups = filters
        filters = Filters(tuple(taps), channels, features, groups)
    return tuple(shape), gates, filters


def _register(cls: type, encode: Any, decode: Any) -> None:
    """Registers `cls`. `encode` turns its static fields into JSON types, and `decode` back."""
    jax.export.register_pytree_node_serialization(
        cls,
        serialized_name=f"jaxint8.{cls.__name__}",
        serialize_auxdata=lambda fields: json.dumps(encode(*fields)).encode(),
        deserialize_auxdata=lambda data: decode(*json.loads(data)),
    )


def register_pytrees() -> None:
    _register(QuantizedWeight, _encode_weight, _decode_weight)
    _register(QuantizedParam, _encode_weight, _decode_weight)
    _register(Weights, _encode_packed, _decode_packed)
    _register(Quantized, tuple, tuple)
