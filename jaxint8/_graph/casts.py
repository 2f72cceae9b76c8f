"""Sees past the casts of a half-precision model, since a fused call computes in float32."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxint8._graph.graph import Node, Value
from jaxint8._graph.views import View

FLOATS = (np.dtype(np.float32), np.dtype(jnp.bfloat16), np.dtype(np.float16))


def _has_one_reader(value: Value) -> bool:
    passed = value.node.passes if value.node else None
    return len(value.users) == 1 and (not passed or _has_one_reader(passed))


def is_idle_cast(node: Node) -> bool:
    """Whether a cast is between floats and may be skipped.

    A rounding cast may not be if the unrounded array is read too, as in `x - round(x)`.
    """
    if node.name != "convert_element_type":
        return False
    (x,), (out,) = node.inputs, node.outputs
    is_float = x.dtype in FLOATS and out.dtype in FLOATS
    return is_float and (out.dtype in (np.float32, x.dtype) or _has_one_reader(x))


def uncast(value: Value) -> Value:
    """Returns the value's `source`, also looking through the casts that may be skipped."""
    node = value.source.node
    return uncast(node.inputs[0]) if node and is_idle_cast(node) else value.source


def plain(view: View) -> View:
    """Returns the view's origin, looking through broadcasts and casts that may be skipped."""
    view = view.unrepeated()
    value = uncast(view.value)
    return view if value is view.value else plain(View(value, view.layout))


def origin_through_casts(view: View, **options: Any) -> View:
    """Returns `view.origin(**options)`, also looking through the casts that may be skipped."""
    view = view.origin(**options)
    value = uncast(view.value)
    return (
        view if value is view.value else origin_through_casts(View(value, view.layout), **options)
    )
