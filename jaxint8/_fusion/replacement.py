"""What the rules share."""

from typing import Any

import jax

from jaxint8._graph.graph import Node, Value
from jaxint8._numerics.arrays import Array
from jaxint8._ops.dense import Dense
from jaxint8._ops.operation import operation_p
from jaxint8._ops.weights import is_integer


def typed_as(value: Value, array: Array) -> Array:
    array = array.reshape(value.shape).astype(value.dtype)
    missing = value.aval.manual_axis_type.varying - jax.typeof(array).manual_axis_type.varying
    return jax.lax.pcast(array, tuple(missing), to="varying") if missing else array


def dense_operands(node: Node | None) -> Any:
    """Returns the input, residual and product of a quantized `ops.dense` on floats, or None."""
    if not (node and node.name == operation_p.name):
        return None
    use = node.params["use"]
    if not isinstance(use.operation, Dense) or use.backend == "xla":
        return None
    (rows, residual), (product,) = use.unflatten(node.inputs)
    in_int8 = is_integer(product.weights) and product.in_float is None
    if not in_int8 or rows.scale is not None or rows.values.size == 0:
        return None
    return rows.values, residual, product._replace(source=None)
