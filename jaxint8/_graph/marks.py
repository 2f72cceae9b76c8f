"""A primitive that labels an array in a traced program, and otherwise leaves it alone."""

from collections.abc import Hashable
from typing import Any, TypeVar

import jax
from jax.extend.core import JaxprEqn, Primitive
from jax.interpreters import ad, batching, mlir

T = TypeVar("T")
mark_p = Primitive("jaxint8_mark")


def marked(arrays: Any, label: Hashable) -> Any:
    return jax.tree.map(lambda array: mark_p.bind(array, label=label), arrays)


def label_of(equation: JaxprEqn, kind: type[T]) -> T | None:
    """Returns the equation's label, if it is a mark whose label is of the class `kind`."""
    label = equation.params["label"] if equation and equation.primitive is mark_p else None
    return label if isinstance(label, kind) else None


mark_p.def_impl(lambda array, **_: array)
mark_p.def_abstract_eval(lambda array, **_: array)
mlir.register_lowering(mark_p, lambda _, array, **__: [array])
ad.deflinear2(mark_p, lambda cotangent, _, **__: [cotangent])
batching.defvectorized(mark_p)
