"""Defines LSTM and GRU layers, which have one matmul on the input and one on the hidden state."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxint8._layers.adapter import require_defaults
from jaxint8._layers.kind import Kind, Matrix, Params
from jaxint8._layers.layer import Layer, Seen
from jaxint8._numerics.arrays import Array, namespace
from jaxint8._ops.dense import as_matrix
from jaxint8._ops.operation import Products
from jaxint8._ops.recurrent import Recurrence, apply_recurrence, reset_states
from jaxint8._ops.sharding import replicated

GATES = {"lstm": "ifgo", "gru": "rzn"}


def _matrices(gates: str, params: Params, _: None) -> tuple[Matrix[Array], ...]:
    """Reads any of Flax's trees: a child for each gate, or NNX's fused `dense_i` and `dense_h`."""
    params = params.get("cell", params)

    def side(name: str) -> Matrix[Array]:
        if f"dense_{name}" in params:
            parts = [params[f"dense_{name}"]]
        else:
            parts = [params.get(name + gate) or params[f"{name}{gate}_"] for gate in gates]
        xp = namespace(*jax.tree.leaves(parts))
        kernel = xp.concatenate([part["kernel"] for part in parts], axis=1)
        if not any("bias" in part for part in parts):
            return Matrix(kernel, None)
        biases = [part.get("bias", xp.zeros_like(part["kernel"][0])) for part in parts]
        return Matrix(kernel, xp.concatenate(biases))

    return side("i"), side("h")


def _kind(name: str) -> Kind:
    gates = GATES[name]
    children = [side + gate for side in "ih" for gate in gates]
    return Kind(
        name,
        ("input", "hidden"),
        len(gates),
        (*children, "if_", "dense_i", "dense_h", "cell"),
        functools.partial(_matrices, gates),
    )


LSTM = _kind("lstm")
GRU = _kind("gru")


def check_cell(cell: Any, *_: Any, **__: Any) -> None:
    require_defaults(
        cell,
        gate_fn=(jax.nn.sigmoid, jax.lax.logistic),
        activation_fn=(jnp.tanh, jax.nn.tanh, jax.lax.tanh),
    )


def check_size(drop_in: Any, size: Any) -> None:
    if not isinstance(size, int | np.integer):
        name = type(drop_in).__name__
        raise TypeError(
            f"{name} takes the arguments of a cell, starting with its size, but got a "
            f"{type(size).__name__}. It stands in for RNN(cell) as a whole."
        )


def recur(
    layer: Layer, recurrence: Recurrence, dtype: Any, x: Array, carry: Any, lengths: Array | None
) -> tuple[Any, jax.Array]:
    """Returns the final carry and the outputs. `lengths` is the mask of a `masked` recurrence."""
    state = jax.tree.leaves(carry)
    # The gates have the cell's dtype, and the state that they update may be wider.
    dtype = jnp.result_type(layer.output_dtype(dtype, x, state[-1]), state[0])
    x = layer.float_input(x)
    time_axis = 0 if recurrence.time_major else x.ndim - 2

    def before_each_step(y: Array) -> Array:
        """Only for a recurrence that has no lengths, and keeps the order of its steps."""
        ends = [jnp.expand_dims(state[-1].astype(np.float32), time_axis), y]
        states = jnp.concatenate(ends[::-1] if recurrence.reverse else ends, time_axis)
        first = int(recurrence.reverse)
        return jax.lax.slice_in_dim(states, first, first + y.shape[time_axis], axis=time_axis)

    def seen(result: tuple[Any, Array]) -> Seen:
        steps, first = x.shape[time_axis], as_matrix(state[-1].astype(np.float32))
        hidden = [first, as_matrix(result[1])]
        if recurrence.resets_first:  # The hidden matmul is fed these too.
            rows = (replicated(as_matrix(own)) for own in (x, before_each_step(result[1])))
            hidden = [*map(replicated, hidden), layer.run(functools.partial(reset_states, *rows))]
        valid = hidden_valid = None
        if lengths is not None:
            valid = replicated(jnp.asarray(lengths))
            if not recurrence.masked:
                times = jax.lax.broadcasted_iota(np.int32, x.shape[:-1], time_axis)
                valid = times < jnp.expand_dims(valid, time_axis)
            has_steps, valid = valid.any(time_axis).ravel(), valid.ravel()
            hidden_valid = jnp.concatenate([has_steps, *[valid] * (len(hidden) - 1)])
        inputs = (as_matrix(x), valid), (jnp.concatenate(hidden), hidden_valid)
        return Seen(inputs, len(first), steps)

    def compute(products: Products) -> tuple[Any, Array]:
        return apply_recurrence(recurrence, x, products, carry, lengths)

    return jax.tree.map(lambda part: part.astype(dtype), layer.run(compute, seen))


def step(kind: Kind, cell: Any, layer: Layer, carry: Any, inputs: Array) -> tuple[Any, jax.Array]:
    """Runs one step as a sequence of one. The carry and the input broadcast, as in Flax."""
    layer.float_input(inputs)  # So that an error shows the caller's shape.
    batch = jnp.broadcast_shapes(*(jnp.shape(a)[:-1] for a in jax.tree.leaves((carry, inputs))))
    carry, inputs = jax.tree.map(
        lambda a: jnp.broadcast_to(a, (*batch, a.shape[-1])), (carry, inputs)
    )
    carry, outputs = recur(
        layer, Recurrence(kind.name), cell.dtype, inputs[..., None, :], carry, None
    )
    return carry, outputs[..., 0, :]


def sequence(
    kind: Kind,
    rnn: Any,
    cell: Any,
    layer: Layer,
    new_carry: Callable[[tuple[int, ...]], Any],
    inputs: Array,
    *,
    initial_carry: Any = None,
    seq_lengths: Array | None = None,
    **overrides: bool | None,
) -> Any:
    """Runs an RNN. `overrides` are the options that the call may set in place of the module's."""
    options = {
        name: getattr(rnn, name) if (value := overrides.pop(name, None)) is None else value
        for name in ("return_carry", "time_major", "reverse", "keep_order")
    }
    if overrides:
        raise TypeError(f"{type(rnn).__name__} got unexpected arguments: {', '.join(overrides)}.")
    if jnp.ndim(inputs) < 2:
        raise ValueError(f"The input needs a time axis and a feature axis: got {inputs.shape}.")
    return_carry = options.pop("return_carry")
    recurrence = Recurrence(kind.name, **{name: bool(value) for name, value in options.items()})
    if initial_carry is None:
        shape = inputs.shape
        initial_carry = new_carry(shape[1:] if recurrence.time_major else (*shape[:-2], shape[-1]))
    lengths = None if seq_lengths is None else jnp.asarray(seq_lengths)
    carry, outputs = recur(layer, recurrence, cell.dtype, inputs, initial_carry, lengths)
    return (carry, outputs) if return_carry else outputs
