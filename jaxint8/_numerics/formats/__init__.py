"""The formats that weights are stored in. The dtype of a packed array names its format."""

from typing import Any

from jaxint8._numerics.formats.floats import Float
from jaxint8._numerics.formats.int4 import Int4
from jaxint8._numerics.formats.int8 import Int8
from jaxint8._numerics.formats.integer import IntegerFormat
from jaxint8._numerics.formats.interface import WeightFormat

FLOAT, INT8, INT4 = Float(), Int8(), Int4()
INTEGER_FORMATS: dict[str, IntegerFormat] = {own.name: own for own in (INT8, INT4)}
FORMATS: dict[str, WeightFormat] = {**INTEGER_FORMATS, FLOAT.name: FLOAT}
_BY_DTYPE = {own.dtype: own for own in INTEGER_FORMATS.values()}


def integer_format(dtype: Any) -> IntegerFormat | None:
    """Returns the format of packed arrays of this dtype, or None if it is no integer format."""
    return _BY_DTYPE.get(dtype)


def format_named(name: Any) -> IntegerFormat:
    """Returns the integer format that a user's `weights` option names, or raises."""
    if not isinstance(name, str) or name not in INTEGER_FORMATS:
        hint = " To keep a layer in float, use Rule(pattern, skip=True)." * (str(name) == "float")
        raise ValueError(f"weights must be one of {tuple(INTEGER_FORMATS)}, but is {name!r}.{hint}")
    return INTEGER_FORMATS[name]
