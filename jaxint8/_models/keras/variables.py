"""Quantized weights as Keras variables, and the scope in which a trace reads and writes variables.

Keras passes `model.variables` through `jax.jit`, and takes only arrays for their values. So each
array of a quantized weight is a variable of its own there, while `model.weights` and attributes
such as `layer.kernel` hold a `QuantizedVariable` of the original shape.
"""

import contextlib
import contextvars
import types
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import keras
import numpy as np
from keras.src.backend.common.stateless_scope import get_stateless_scope
from keras.src.backend.common.symbolic_scope import in_symbolic_scope

from jaxint8._numerics.arrays import Array, is_traced
from jaxint8._weights.quantized import QuantizedWeight

# Not in a Keras scope, which hides the scopes around it, as keras-hub's sampling loop does.
_stand_ins: contextvars.ContextVar[Mapping[int, Array]] = contextvars.ContextVar(
    "stand_ins", default=types.MappingProxyType({})
)


def copied(variable: Any, value: Any, cls: type | None = None, **attributes: Any) -> Any:
    """Returns a variable like this one with another value, which is neither copied nor checked."""
    new: Any = object.__new__(cls or type(variable))
    # An initializer may hold the float values, as `Constant` does.
    vars(new).update(vars(variable), _value=value, _initializer=None)
    vars(new).pop("packed", None)
    vars(new).update(attributes)
    return new


class QuantizedVariable(keras.Variable):
    """A weight that was quantized. Outside a quantized call, reading it unpacks it.

    Attributes:
        packed: The variables that hold the arrays of its `QuantizedWeight`.
    """

    packed: list[Any]
    _structure: Any

    @classmethod
    def replacing(
        cls, variable: Any, weight: QuantizedWeight, holders: dict[int, Any]
    ) -> "QuantizedVariable":
        """`holders` has a variable for each array so far, as Keras cannot donate one twice."""
        arrays, structure = jax.tree.flatten(weight)
        for number, array in enumerate(arrays):
            if id(array) not in holders:
                holders[id(array)] = copied(
                    variable,
                    array,
                    keras.Variable,
                    _name=f"{variable.name}_packed_{number}",
                    _path=f"{variable.path}_packed_{number}",
                    _shape=array.shape,
                    _ndim=array.ndim,
                    _dtype=array.dtype.name,
                    _trainable=False,
                    _autocast=False,
                    _layout=None,
                    _regularizer=None,
                    _constraint=None,
                )
        packed = [holders[id(array)] for array in arrays]
        return copied(variable, None, cls, packed=packed, _structure=structure)

    @property
    def quantized(self) -> QuantizedWeight:
        return self._structure.unflatten(own.value for own in self.packed)

    @property
    def has_stand_in(self) -> bool:
        """Whether a call is being traced with a float array in its place."""
        return id(self) in _stand_ins.get()

    @property
    def value(self) -> Array:
        scope = get_stateless_scope()
        value = scope.get_current_value(self) if scope else None
        if value is None:
            value = _stand_ins.get().get(id(self))
        if value is None and in_symbolic_scope():  # Keras only wants shapes there.
            value = jnp.zeros(self.shape, self._dtype)
        return self._maybe_autocast(self.quantized.__jax_array__() if value is None else value)

    def numpy(self) -> np.ndarray:
        return np.asarray(self.quantized.unpacked())

    def assign(self, value: Any) -> Any:
        # Callbacks put back what `get_weights` gave them, when they train a model around this one.
        if is_traced(value) or not np.array_equal(value, self.numpy()):
            raise ValueError(
                f"'{self.path}' is quantized, and cannot be assigned. Change it in the float "
                "model, and quantize that again."
            )
        return value


def is_quantized_variable(variable: Any) -> bool:
    return isinstance(variable, QuantizedVariable)


class Recording(keras.StatelessScope):
    """Keeps writes and losses inside a trace, and reads through to the scope around it.

    Attributes:
        writes: Each variable that was assigned, with its last value, by the variable's `id`.
    """

    def __init__(self, values: Mapping[int, Array]) -> None:
        super().__init__(collect_losses=True, initialize_variables=False)
        self.state_mapping.update(values)
        self.writes: dict[int, tuple[Any, Array]] = {}

    def add_update(self, update: tuple[Any, Array]) -> None:
        super().add_update(update)
        self.writes[id(update[0])] = update

    def get_current_value(self, variable: Any) -> Array | None:
        value = super().get_current_value(variable)
        if value is None and self.original_scope:
            return self.original_scope.get_current_value(variable)
        return value


@contextlib.contextmanager
def standing_in(arrays: Mapping[int, Array]) -> Iterator[None]:
    """Gives quantized variables, which are named by their `id`, these float arrays as values."""
    token = _stand_ins.set({**_stand_ins.get(), **arrays})
    try:
        yield
    finally:
        _stand_ins.reset(token)
