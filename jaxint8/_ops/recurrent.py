"""Runs an LSTM or a GRU over a whole sequence, with Flax's lengths or with Keras's masks."""

import dataclasses
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxint8._numerics.arrays import Array
from jaxint8._ops import checks
from jaxint8._ops.custom_call import Result, custom_call
from jaxint8._ops.operation import Products, run
from jaxint8._ops.product import Rows, check_depth, checked_product, reference_product
from jaxint8._ops.weights import Weights

# (c, h) for an LSTM and (h,) for a GRU.
Carry = tuple[Array, ...]


def _with_time_outermost(handler: Any, x: Array, *rest: Array) -> tuple[Array, ...]:
    """A time-major handler wants `[B, T, K]` arrays with time outermost in memory.

    These swaps cancel the caller's. Asking XLA for that layout would cost two copies of the result.
    """
    y, *final = handler(x.swapaxes(0, 1).reshape(x.shape), *rest)
    return y.reshape(y.shape[1], y.shape[0], y.shape[2]).swapaxes(0, 1), *final


@dataclasses.dataclass(frozen=True)
class Recurrence:
    """The operation. Its rows are `x [B, T, K]`, the lengths, the mask or None, and the state.

    Attributes:
        masked: Whether it takes a `[B, T]` mask in place of lengths. A step whose mask is zero
            keeps the state, and outputs the h that it kept.
        resets_first: Whether a GRU's reset gate scales h before the matmul, rather than after.
        update_writes: Whether a GRU's update gate weighs the candidate, rather than h.
    """

    cell: str
    time_major: bool = False
    reverse: bool = False
    keep_order: bool = False
    masked: bool = False
    resets_first: bool = False
    update_writes: bool = False

    def _advance(self, state: Carry, from_input: Array, project: Callable[[Array], Array]) -> Carry:
        h = state[-1]
        if self.cell == "lstm":
            i, f, g, o = jnp.split(from_input + project(h), 4, axis=-1)
            c = jax.nn.sigmoid(f) * state[0] + jax.nn.sigmoid(i) * jnp.tanh(g)
            return c, jax.nn.sigmoid(o) * jnp.tanh(c)
        (xr, xz, xn), (hr, hz, hn) = (jnp.split(y, 3, axis=-1) for y in (from_input, project(h)))
        reset = jax.nn.sigmoid(xr + hr)
        kept = jax.nn.sigmoid(-(xz + hz) if self.update_writes else xz + hz)
        hn = jnp.split(project(reset * h), 3, axis=-1)[2] if self.resets_first else reset * hn
        return ((1 - kept) * jnp.tanh(xn + hn) + kept * h,)

    def results(self, rows: tuple[Array, Array | None, Carry], shared: Products) -> list[Result]:
        """Describes the outputs, and then each part of the final state."""
        x, _, state = rows
        units = shared[1].weights.shape[0]
        return [Result((x.shape[-2], units)), *[Result((units,))] * len(state)]

    def native(
        self, rows: tuple[Array, Array | None, Carry], shared: Products, backend: str
    ) -> Sequence[Array]:
        x, lengths, state = rows
        optional = ("masked", "resets_first", "update_writes")
        return custom_call(
            self.cell,
            [x, lengths, *shared, *state],
            self.results(rows, shared),
            backend,
            row_axes=2,
            around=_with_time_outermost if self.time_major else operator.call,
            time_major=self.time_major,
            reverse=self.reverse,
            keep_order=self.keep_order,
            **{name: True for name in optional if getattr(self, name)},
        )

    def reference(
        self, rows: tuple[Array, Array | None, Carry], shared: Products, differentiable: bool
    ) -> Sequence[Array]:
        x, lengths, initial = rows
        batch, steps, depth = x.shape
        if steps == 0:
            return jnp.zeros_like(initial[-1][:, None][:, :0]), *initial
        times = jnp.arange(steps, dtype=np.int32)
        mask = None
        if self.masked and lengths is not None:
            mask, lengths = lengths != 0, None
            x = jnp.where(mask[:, :, None], x, 0)  # A NaN there would reach the gradient.
            mask = (mask[:, ::-1] if self.reverse else mask).T[:, :, None]
        lengths = jnp.full(batch, steps, np.int32) if lengths is None else lengths
        # Flax flips the valid steps and the padding separately.
        flipped = ((lengths[:, None] - 1 - times[None]) % steps)[:, :, None]
        # Flax indexes the carries with length - 1, which wraps once and then clamps.
        last = jnp.clip(jnp.where(lengths < 1, lengths - 1 + steps, lengths - 1), 0, steps - 1)
        if self.reverse:
            x = jnp.take_along_axis(x, flipped, 1)
        # With the batch outermost, its sharding survives the reshape.
        every_step = Rows(x.reshape(batch * steps, depth))
        projected = reference_product(every_step, shared[0], differentiable)

        def project(h: Array) -> Array:
            return reference_product(Rows(h), shared[1], differentiable)

        def step(carry: tuple[Carry, Carry], inputs: Any) -> Any:
            (before, kept), (time, from_input, runs) = carry, inputs
            state = self._advance(before, from_input, project)
            if runs is not None:
                state = jax.tree.map(lambda a, b: jnp.where(runs, a, b), state, before)
            kept = jax.tree.map(lambda a, b: jnp.where((last == time)[:, None], a, b), state, kept)
            return (state, kept), state[-1]

        projected = projected.reshape(batch, steps, projected.shape[-1]).swapaxes(0, 1)
        (_, final), y = jax.lax.scan(step, (initial, initial), (times, projected, mask))
        y = y.swapaxes(0, 1)
        if self.reverse and self.keep_order:
            y = jnp.take_along_axis(y, flipped, 1)
        return y, *final


@dataclasses.dataclass(frozen=True)
class _Reset:
    """Only calibration runs this. As an operation, it is not counted as the model's float work."""

    def results(self, rows: Carry, shared: Products) -> list[Result]:
        return [Result(rows[1].shape[-1:])]

    def native(self, rows: Carry, shared: Products, backend: str) -> Sequence[Array]:
        return self.reference(rows, shared, False)

    def reference(self, rows: Carry, shared: Products, differentiable: bool) -> list[Array]:
        pairs = zip(rows, shared, strict=True)
        gates = sum(reference_product(Rows(own), product, False) for own, product in pairs)
        return [jax.nn.sigmoid(jnp.split(gates, 3, axis=-1)[0]) * rows[1]]


def reset_states(x: Array, h: Array, products: Products) -> Array:
    """Returns the rows of h, each scaled by the reset gate that a GRU gives it with a row of x."""
    return run(_Reset(), (x, h), products, 1)[0]


def apply_recurrence(
    recurrence: Recurrence, x: Any, products: Products, carry: Any, seq_lengths: Any
) -> tuple[Any, jax.Array]:
    """Returns the final carry, structured as the cell's is, and the outputs, both in float32.

    A `masked` recurrence takes its mask as `seq_lengths`, in the shape of `x` less its features.
    """
    x = jnp.asarray(checks.float_array("x", x), np.float32)
    if x.ndim < 2:
        raise ValueError(f"x needs a time axis and a feature axis, but has shape {x.shape}.")
    check_depth(x, products[0].weights)
    if recurrence.time_major:
        steps, *batch = x.shape[:-1]
        x = x.reshape(steps, math.prod(batch), x.shape[-1]).swapaxes(0, 1)
    else:
        *batch, steps = x.shape[:-1]
        x = x.reshape(math.prod(batch), steps, x.shape[-1])

    is_lstm = recurrence.cell == "lstm"
    rows, units = x.shape[0], products[1].weights.shape[0]
    if carry is None:
        state = [jnp.zeros((rows, units), np.float32)] * (2 if is_lstm else 1)
    elif is_lstm != (isinstance(carry, tuple | list) and len(carry) == 2):
        raise TypeError(f"The carry must be {'a (c, h) pair' if is_lstm else 'the array h'}.")
    else:
        parts = [
            checks.float_array("The carry", part, (*batch, units))
            for part in (carry if is_lstm else [carry])
        ]
        state = [jnp.asarray(part, np.float32).reshape(rows, units) for part in parts]
    if recurrence.masked:
        mask = jnp.moveaxis(seq_lengths, 0, -1) if recurrence.time_major else seq_lengths
        seq_lengths = mask.astype(np.int32).reshape(rows, steps)
    elif seq_lengths is not None:
        seq_lengths = checks.int32("seq_lengths", seq_lengths, tuple(batch)).reshape(rows)

    y, *state = run(recurrence, (x, seq_lengths, tuple(state)), products, 1)
    final = tuple(part.reshape(*batch, units) for part in state)
    if recurrence.time_major:
        y = y.swapaxes(0, 1).reshape(steps, *batch, units)
    else:
        y = y.reshape(*batch, steps, units)
    return final if is_lstm else final[0], y


def _checked_products(gates: int, weights: Any, biases: Any, ranges: Any) -> Products:
    products = tuple(
        checked_product(own, bias, bounds, gates, prefix)
        for own, bias, bounds, prefix in zip(
            weights, biases, ranges, ("input_", "hidden_"), strict=True
        )
    )
    (_, columns), (units, hidden_columns) = (product.weights.shape for product in products)
    if not columns == hidden_columns == gates * units:
        raise ValueError(
            f"The weights must be [K, {gates}H] and [H, {gates}H], but are "
            f"{list(weights[0].shape)} and {list(weights[1].shape)}."
        )
    return products


def _in_dtype_of(x: Any, result: Any) -> Any:
    return jax.tree.map(lambda part: part.astype(checks.result_dtype(x)), result)


def lstm(
    x: Any,
    input_weights: Weights,
    hidden_weights: Weights,
    bias: Any = None,
    *,
    initial_carry: Any = None,
    seq_lengths: Any = None,
    input_range: Any = None,
    hidden_range: Any = None,
    time_major: bool = False,
    reverse: bool = False,
    keep_order: bool = False,
) -> tuple[tuple[jax.Array, jax.Array], jax.Array]:
    """Runs an LSTM over a whole sequence in one call. The gates are in the order i, f, g, o.

    Args:
        x: Floats `[*batch, T, K]`, or `[T, *batch, K]` with `time_major`.
        input_weights: `quantize_weights(kernel, gates=4)` of a `[K, 4H]` kernel.
        hidden_weights: The same of an `[H, 4H]` kernel.
        bias: `[4H]`.
        initial_carry: `(c, h)`, each `[*batch, H]`. Zeros by default.
        seq_lengths: `[*batch]`. As in Flax it masks nothing: it sets the step whose carry is
            returned, and the part that `reverse` flips.
        input_range: `(low, high)` of `x`. None quantizes each token with its own dynamic range.
        hidden_range: The same for `h`.
        time_major, reverse, keep_order: As in `flax.linen.RNN`.

    Returns:
        `((c, h), outputs)`.
    """
    weights, ranges = (input_weights, hidden_weights), (input_range, hidden_range)
    products = _checked_products(4, weights, (bias, None), ranges)
    recurrence = Recurrence("lstm", bool(time_major), bool(reverse), bool(keep_order))
    return _in_dtype_of(x, apply_recurrence(recurrence, x, products, initial_carry, seq_lengths))


def gru(
    x: Any,
    input_weights: Weights,
    hidden_weights: Weights,
    bias: Any = None,
    hidden_bias: Any = None,
    *,
    initial_carry: Any = None,
    seq_lengths: Any = None,
    input_range: Any = None,
    hidden_range: Any = None,
    time_major: bool = False,
    reverse: bool = False,
    keep_order: bool = False,
) -> tuple[jax.Array, jax.Array]:
    """Runs Flax's GRU over a whole sequence in one call, and returns `(h, outputs)`.

    The gates are in the order r, z, n, and the weights are packed with `gates=3`. `hidden_bias`, of
    shape `[3H]`, is added to the hidden matmul before the reset gate scales it. The other arguments
    are those of `lstm`.
    """
    weights, ranges = (input_weights, hidden_weights), (input_range, hidden_range)
    products = _checked_products(3, weights, (bias, hidden_bias), ranges)
    recurrence = Recurrence("gru", bool(time_major), bool(reverse), bool(keep_order))
    return _in_dtype_of(x, apply_recurrence(recurrence, x, products, initial_carry, seq_lengths))
