"""Quantized recurrent layers for NNX: drop-in modules, and adapters for the stock ones."""

from collections.abc import Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from flax import nnx

from jaxint8._layers.adapter import Adapter, Unsupported, supported_by
from jaxint8._layers.dense import nnx as dense
from jaxint8._layers.kind import Kind
from jaxint8._layers.layer import Layer
from jaxint8._layers.nnx_layer import layer_of
from jaxint8._layers.recurrent.kind import GRU, LSTM, check_cell, check_size, sequence, step
from jaxint8._numerics.arrays import Array

_STOCK_CELLS = (nnx.LSTMCell, nnx.OptimizedLSTMCell, nnx.GRUCell)


def _kind_of(cell: Any) -> Kind:
    return GRU if isinstance(cell, nnx.GRUCell) else LSTM


def _describe(cell: Any) -> None:
    check_cell(cell)
    for name in _kind_of(cell).parameters:
        if (child := getattr(cell, name, None)) is not None:
            if type(child) is not nnx.Linear:
                raise Unsupported(f"its '{name}' is a {type(child).__name__}, not a Linear")
            dense.describe(child)


def _layer(cell: Any) -> Layer:
    with supported_by(cell):
        _describe(cell)
    return layer_of(cell, _kind_of(cell))


class QuantLSTMCell(nnx.OptimizedLSTMCell):
    """`nnx.OptimizedLSTMCell` in INT8, for streaming and hand-written scans."""

    def __call__(self, carry: Any, inputs: Array) -> tuple[Any, jax.Array]:
        return step(LSTM, self, _layer(self), carry, inputs)


class QuantUnfusedLSTMCell(nnx.LSTMCell):
    def __call__(self, carry: Any, inputs: Array) -> tuple[Any, jax.Array]:
        return step(LSTM, self, _layer(self), carry, inputs)


class QuantGRUCell(nnx.GRUCell):
    """`nnx.GRUCell` in INT8, for streaming and hand-written scans."""

    def __call__(self, carry: Any, inputs: Array) -> tuple[Any, jax.Array]:
        return step(GRU, self, _layer(self), carry, inputs)


class QuantRNN(nnx.RNN):
    """An `nnx.RNN` that runs its quantized cell over the whole sequence in one custom call."""

    def __call__(
        self,
        inputs: Array,
        *,
        initial_carry: Any = None,
        seq_lengths: Array | None = None,
        return_carry: bool | None = None,
        time_major: bool | None = None,
        reverse: bool | None = None,
        keep_order: bool | None = None,
        rngs: Any = None,
    ) -> Any:
        """Returns the outputs, or `(carry, outputs)` with `return_carry`, as `nnx.RNN` does."""
        cell: Any = self.cell
        kind = _kind_of(cell)

        def new_carry(shape: tuple[int, ...]) -> Any:
            stock = [stock_cell.initialize_carry for stock_cell in _STOCK_CELLS]
            if cell.carry_init is None and type(cell).initialize_carry in stock:
                # Drawing no key leaves the module unchanged, so jax.jit can close over it.
                zeros = jnp.zeros((*shape[:-1], cell.hidden_features), cell.param_dtype)
                return (zeros, zeros) if kind is LSTM else zeros
            stream = self.rngs if rngs is None else rngs
            stream = stream.carry.fork() if isinstance(stream, nnx.Rngs) else stream
            return cell.initialize_carry(shape, stream)

        return sequence(
            kind,
            self,
            cell,
            _layer(cell),
            new_carry,
            inputs,
            initial_carry=initial_carry,
            seq_lengths=seq_lengths,
            return_carry=return_carry,
            time_major=time_major,
            reverse=reverse,
            keep_order=keep_order,
        )


class _Sequence(QuantRNN):
    """An RNN that makes its own cell."""

    cell_class: ClassVar[type]

    def __init__(
        self,
        in_features: int,
        hidden_features: int | None = None,
        *,
        time_major: bool = False,
        return_carry: bool = False,
        reverse: bool = False,
        keep_order: bool = False,
        unroll: int = 1,
        state_axes: Mapping[Any, Any] | None = None,
        broadcast_rngs: Any = None,
        **cell_options: Any,
    ) -> None:
        check_size(self, in_features)
        if hidden_features is None:
            raise TypeError(f"{type(self).__name__} needs in_features and hidden_features.")
        if _scans_state(state_axes or {}):
            raise ValueError(
                f"{type(self).__name__} uses the same weights at every step, so state_axes cannot "
                "hold an axis. Use nnx.RNN with a quantized cell."
            )
        super().__init__(
            self.cell_class(in_features, hidden_features, **cell_options),
            time_major=time_major,
            return_carry=return_carry,
            reverse=reverse,
            keep_order=keep_order,
            unroll=unroll,
            state_axes=state_axes,
            broadcast_rngs=broadcast_rngs,
        )


class QuantLSTM(_Sequence):
    """`nnx.RNN(nnx.OptimizedLSTMCell(...))` in INT8, with the whole sequence in one custom call.

    It takes the cell's constructor arguments, `rngs` among them, and the options and call arguments
    of `nnx.RNN`, and has the same state. It quantizes its float parameters on every call, with a
    straight-through gradient, until `jaxint8.quantize` freezes it.
    """

    cell_class = QuantLSTMCell


class QuantGRU(_Sequence):
    """`nnx.RNN(nnx.GRUCell(...))` in INT8. It is used as `QuantLSTM` is."""

    cell_class = QuantGRUCell


def _scans_state(state_axes: Mapping[Any, Any]) -> bool:
    return any(isinstance(axis, int) for axis in state_axes.values())


def is_plain_rnn(module: Any) -> bool:
    """Whether the module is an `nnx.RNN` that does nothing but scan its cell."""
    return (
        isinstance(module, nnx.RNN)
        and type(module).__call__ is nnx.RNN.__call__
        and not _scans_state(module.state_axes)
    )


ADAPTERS = (
    Adapter.replacing(QuantLSTMCell, QuantLSTMCell, LSTM, _describe),
    Adapter.replacing(QuantGRUCell, QuantGRUCell, GRU, _describe),
    Adapter.replacing(nnx.OptimizedLSTMCell, QuantLSTMCell, LSTM, _describe),
    Adapter.replacing(nnx.LSTMCell, QuantUnfusedLSTMCell, LSTM, _describe),
    Adapter.replacing(nnx.GRUCell, QuantGRUCell, GRU, _describe),
)
