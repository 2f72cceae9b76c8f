"""Declares what a document may hold, and checks one against that.

A schema is written as the value that it describes:

    {"name": TEXT, "size?": COUNT}   An object. "?" marks an optional key. Others are ignored.
    [COUNT]                          A list of any length.
    (NUMBER, NUMBER)                 A list of just these.

The classes below are its leaves and its other containers.
"""

import dataclasses
import math
import reprlib
import types
import typing
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

Schema = Any


class Malformed(ValueError):
    """A file passes its checksum, but has contents that no writer should give it."""


def require(holds: Any, problem: str) -> None:
    if not holds:
        raise Malformed(problem)


def shown(value: Any) -> str:
    """Returns a short text for a value in an error message, however large or deep it is."""
    is_array = isinstance(value, np.ndarray)
    return f"{value.dtype}{list(value.shape)}" if is_array else reprlib.repr(value)


@dataclasses.dataclass(frozen=True)
class Is:
    """The schema of a value that passes a test, once it fits `given`."""

    wanted: str
    test: Callable[[Any], Any]
    given: Schema = None


@dataclasses.dataclass(frozen=True)
class Nullable:
    """The schema of a value that is None or fits `schema`."""

    schema: Schema


@dataclasses.dataclass(frozen=True)
class ByName:
    """The schema of an object with any keys, whose values all fit `schema`."""

    schema: Schema


@dataclasses.dataclass(frozen=True)
class Tensor:
    """The schema of an array. Sizes with the same name must agree within one item of a list."""

    dtype: Any
    shape: tuple[int | str, ...]
    values: Is | None = None


def one_of(choices: Iterable[str]) -> Is:
    return Is(f"one of {list(choices)}", lambda value: type(value) is str and value in choices)


def whole(least: int, bits: int) -> Is:
    wanted = f"a whole number from {least} to 2^{bits} - 1"
    return Is(wanted, lambda value: type(value) is int and least <= value < 2**bits)


ANYTHING = Is("anything", lambda value: True)
TEXT = Is("a string", lambda value: type(value) is str)
FLAG = Is("true or false", lambda value: type(value) is bool)
COUNT, POSITIVE = whole(0, 127), whole(1, 127)  # Work that is counted from shapes may pass 2^64.
SIZE = whole(1, 62)
NUMBER = Is("a number", lambda x: type(x) is float or (type(x) is int and abs(x) < 2**127))
ERROR = Is("at least 0, or NaN", lambda value: not value < 0, NUMBER)
RANGE = Is(
    "a finite range with low <= high",
    lambda ends: -(2.0**128) < ends[0] <= ends[1] < 2.0**128,
    (NUMBER, NUMBER),
)
SHAPE = Is("an array's shape", lambda sizes: math.prod(filter(None, sizes)) < 2**62, [whole(0, 62)])
FINITE = Is("finite", lambda array: np.isfinite(array).all())
NOT_NAN = Is("free of NaN", lambda array: not np.isnan(array).any())
_ANNOTATED = {str: TEXT, bool: FLAG, int: COUNT, float: NUMBER, Any: ANYTHING}


def _of_annotation(annotation: Any) -> Schema:
    origin, parts = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is types.UnionType:
        (kept,) = set(parts) - {types.NoneType}
        return Nullable(_of_annotation(kept))
    if origin is tuple:
        return [_of_annotation(parts[0])] if ... in parts else tuple(map(_of_annotation, parts))
    return ByName(_of_annotation(parts[1])) if origin is dict else _ANNOTATED[annotation]


def fields_of(cls: Any, **narrower: Schema) -> dict[str, Schema]:
    """Returns a dataclass's schema, from its annotations. A field with a default is optional."""
    return {  # With no default, both are `MISSING`.
        field.name + "?" * (field.default is not field.default_factory): (
            narrower.get(field.name) or _of_annotation(field.type)
        )
        for field in dataclasses.fields(cls)
    }


def _refusal(value: Any, wanted: str, where: str) -> Malformed:
    return Malformed(f"'{where}' must be {wanted}, but is {shown(value)}")


def _check_tensor(value: Any, schema: Tensor, where: str, sizes: dict[str, int]) -> None:
    is_array = isinstance(value, np.ndarray)
    if is_array and value.ndim == len(schema.shape):
        for name, size in zip(schema.shape, value.shape, strict=True):
            if isinstance(name, str):
                sizes.setdefault(name, size)
    shape = [sizes.get(size, size) if isinstance(size, str) else size for size in schema.shape]
    if not (is_array and value.dtype == schema.dtype and list(value.shape) == shape):
        raise _refusal(value, f"{np.dtype(schema.dtype)}{shape}", where)
    if schema.values:
        require(
            schema.values.test(value), f"the values of '{where}' must be {schema.values.wanted}"
        )


def _check_list(value: Any, schema: Schema, where: str, sizes: dict[str, int]) -> None:
    is_fixed = type(schema) is tuple
    if type(value) not in (list, tuple) or (is_fixed and len(value) != len(schema)):
        raise _refusal(value, "a list" + f" of {len(schema)}" * is_fixed, where)
    for at, own in enumerate(value):
        check(own, schema[at * is_fixed], f"{where}/{at}", sizes if is_fixed else None)


def _check_object(value: Any, schema: Schema, where: str, sizes: dict[str, int]) -> None:
    if not isinstance(value, Mapping):
        raise _refusal(value, "an object", where)
    if type(schema) is ByName:
        for key, own in value.items():
            check(key, TEXT, f"{where}/{key}")
            check(own, schema.schema, f"{where}/{key}")
        return
    for marked, inner in schema.items():
        if (key := marked.removesuffix("?")) in value:
            check(value[key], inner, f"{where}/{key}", sizes)
        else:
            require(key != marked, f"'{where}' lacks '{key}'")


def check(value: Any, schema: Schema, where: str, sizes: dict[str, int] | None = None) -> None:
    """Checks a value against a schema, raising `Malformed` at the first place that does not fit."""
    sizes = {} if sizes is None else sizes
    form = type(schema)  # A `match` on classes would take several times as long.
    if form is Is:
        if schema.given is not None:
            check(value, schema.given, where, sizes)
        if not schema.test(value):
            raise _refusal(value, schema.wanted, where)
    elif form is Nullable:
        if value is not None:
            check(value, schema.schema, where, sizes)
    elif form is Tensor:
        _check_tensor(value, schema, where, sizes)
    elif form in (list, tuple):
        _check_list(value, schema, where, sizes)
    else:
        _check_object(value, schema, where, sizes)
