"""NNX's recurrent layers."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jaxint8._layers.dense import nnx as dense
from jaxint8._layers.kind import Adapter, Kind, Unsupported
from jaxint8._layers.layer import Layer
from jaxint8._layers.nnx_layer import layer_of
from jaxint8._layers.recurrent.kind import GRU, LSTM, check_cell, sequence, step
from jaxint8._numerics.arrays import Array

_STOCK_CELLS = (nnx.LSTMCell, nnx.OptimizedLSTMCell, nnx.GRUCell)
_RNN_OPTIONS = ("time_major", "return_carry", "reverse", "keep_order", "unroll")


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
    _describe(cell)
    return layer_of(cell, _kind_of(cell))


class QuantLSTMCell(nnx.OptimizedLSTMCell):
    """`nnx.OptimizedLSTMCell` in INT8, for streaming and hand-written scans."""

    def __call__(self, carry: Any, inputs: Array) -> tuple[Any, jax.Array]:  # type: ignore[override]
        return step(LSTM, self, _layer(self), carry, inputs)


class QuantUnfusedLSTMCell(nnx.LSTMCell):
    def __call__(self, carry: Any, inputs: Array) -> tuple[Any, jax.Array]:  # type: ignore[override]
        return step(LSTM, self, _layer(self), carry, inputs)


class QuantGRUCell(nnx.GRUCell):
    """`nnx.GRUCell` in INT8, for streaming and hand-written scans."""

    def __call__(self, carry: Any, inputs: Array) -> tuple[Any, jax.Array]:  # type: ignore[override]
        return step(GRU, self, _layer(self), carry, inputs)


class QuantRNN(nnx.RNN):
    """An `nnx.RNN` that runs its quantized cell over the whole sequence in one custom call."""

    def __call__(self, inputs: Array, *, rngs: Any = None, **options: Any) -> Any:  # type: ignore[override]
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

        return sequence(kind, self, cell, _layer(cell), new_carry, inputs, **options)


def _rnn_options(options: dict[str, Any]) -> dict[str, Any]:
    return {name: options.pop(name) for name in _RNN_OPTIONS if name in options}


class QuantLSTM(QuantRNN):
    """`nnx.RNN(nnx.OptimizedLSTMCell(...))` in INT8, with the whole sequence in one custom call.

    It takes the cell's constructor arguments, and the options and call arguments of `nnx.RNN`, and
    has the same state. It quantizes its float parameters on every call, with a straight-through
    gradient, until `jaxint8.quantize` freezes it.
    """

    def __init__(self, in_features: int, hidden_features: int, **options: Any) -> None:
        own = _rnn_options(options)
        super().__init__(QuantLSTMCell(in_features, hidden_features, **options), **own)


class QuantGRU(QuantRNN):
    """`nnx.RNN(nnx.GRUCell(...))` in INT8. It is used as `QuantLSTM` is."""

    def __init__(self, in_features: int, hidden_features: int, **options: Any) -> None:
        own = _rnn_options(options)
        super().__init__(QuantGRUCell(in_features, hidden_features, **options), **own)


def is_plain_rnn(module: Any) -> bool:
    """Whether the module is an `nnx.RNN` that does nothing but scan its cell."""
    return (
        isinstance(module, nnx.RNN)
        and type(module).__call__ is nnx.RNN.__call__
        and not any(isinstance(axis, int) for axis in module.state_axes.values())
    )


ADAPTERS = (
    Adapter.replacing(QuantLSTMCell, QuantLSTMCell, LSTM, _describe),
    Adapter.replacing(QuantGRUCell, QuantGRUCell, GRU, _describe),
    Adapter.replacing(nnx.OptimizedLSTMCell, QuantLSTMCell, LSTM, _describe),
    Adapter.replacing(nnx.LSTMCell, QuantUnfusedLSTMCell, LSTM, _describe),
    Adapter.replacing(nnx.GRUCell, QuantGRUCell, GRU, _describe),
)
