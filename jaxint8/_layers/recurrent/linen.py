"""Quantized recurrent layers for linen: drop-in modules, and adapters for the stock ones."""

import functools
from collections.abc import Mapping
from typing import Any

import flax.linen as nn
import jax
from flax.core import FrozenDict
from flax.linen.recurrent import DenseParams

from jaxint8._layers.adapter import Adapter, supported_by
from jaxint8._layers.kind import Kind
from jaxint8._layers.layer import Layer
from jaxint8._layers.recurrent.kind import GATES, GRU, LSTM, check_cell, check_size, sequence, step
from jaxint8._numerics.arrays import Array

_WITH_BIAS = {"lstm": ("hi", "hf", "hg", "ho"), "gru": ("ir", "iz", "in", "hn")}


def _float_layer(kind: Kind, cell: Any, inputs: Array) -> Layer:
    """Declares the stock cell's parameters. It must run inside a compact method."""
    with supported_by(cell):
        check_cell(cell)
    if cell.has_variable("params", "cell"):  # Where an nn.RNN that owns its cell keeps them.
        return Layer.on_the_fly(kind, nn.unbox(cell.get_variable("params", "cell")), None)
    params = {}
    for name in (side + gate for gate in GATES[kind.name] for side in "ih"):
        is_input = name[0] == "i"
        kernel, bias = DenseParams(
            cell.features,
            use_bias=name in _WITH_BIAS[kind.name],
            param_dtype=cell.param_dtype,
            kernel_init=cell.kernel_init if is_input else cell.recurrent_kernel_init,
            bias_init=cell.bias_init,
            name=name,
        )(inputs if is_input else jax.numpy.zeros(cell.features))
        params[name] = {"kernel": kernel} if bias is None else {"kernel": kernel, "bias": bias}
    return Layer.on_the_fly(kind, params, None)


def call_rnn(
    kind: Kind, rnn: Any, layer: Layer, inputs: Array, *, init_key: Any = None, **options: Any
) -> Any:
    cell = rnn.cell

    def new_carry(shape: tuple[int, ...]) -> Any:
        return cell.initialize_carry(jax.random.key(0) if init_key is None else init_key, shape)

    return sequence(kind, rnn, cell, layer, new_carry, inputs, **options)


def fused_cell(module: Any) -> Any:
    """Returns the cell of an `nn.RNN` that does nothing but scan it, or None."""
    if (
        isinstance(module, nn.RNN)
        and type(module).__call__ is nn.RNN.__call__
        and not module.variable_axes
        and isinstance(module.cell, nn.LSTMCell | nn.OptimizedLSTMCell | nn.GRUCell)
    ):
        return module.cell
    return None


class QuantLSTMCell(nn.OptimizedLSTMCell):
    """`nn.OptimizedLSTMCell` or `nn.LSTMCell` in INT8, for streaming and hand-written scans."""

    @nn.compact
    def __call__(self, carry: Any, inputs: Array) -> tuple[Any, jax.Array]:
        return step(LSTM, self, _float_layer(LSTM, self, inputs), carry, inputs)


class QuantGRUCell(nn.GRUCell):
    """`nn.GRUCell` in INT8, for streaming and hand-written scans."""

    @nn.compact
    def __call__(self, carry: Any, inputs: Array) -> tuple[Any, jax.Array]:
        return step(GRU, self, _float_layer(GRU, self, inputs), carry, inputs)


class _Sequence(nn.Module):
    """Makes a cell class behave as `nn.RNN` of that cell."""

    time_major: bool = False
    return_carry: bool = False
    reverse: bool = False
    keep_order: bool = False
    # Accepted as nn.RNN does. The fused loop has no use for them.
    unroll: int = 1
    variable_axes: Mapping[Any, Any] = FrozenDict()
    variable_broadcast: Any = "params"
    variable_carry: Any = False
    split_rngs: Mapping[Any, bool] = FrozenDict({"params": False})

    def __post_init__(self) -> None:
        check_size(self, self.features)
        if "params" in self.variable_axes:
            raise ValueError(
                f"{type(self).__name__} uses the same weights at every step, so variable_axes "
                "cannot hold 'params'. Use nn.RNN with a quantized cell."
            )
        super().__post_init__()

    @property
    def cell(self) -> Any:
        """An object with the cell's fields and `initialize_carry`, in place of `nn.RNN.cell`."""
        return self

    @nn.compact
    def __call__(
        self,
        inputs: Array,
        *,
        initial_carry: Any = None,
        init_key: Array | None = None,
        seq_lengths: Array | None = None,
        return_carry: bool | None = None,
        time_major: bool | None = None,
        reverse: bool | None = None,
        keep_order: bool | None = None,
    ) -> Any:
        """Returns the outputs, or `(carry, outputs)` with `return_carry`, as `nn.RNN` does."""
        kind = GRU if isinstance(self, nn.GRUCell) else LSTM
        return call_rnn(
            kind,
            self,
            _float_layer(kind, self, inputs),
            inputs,
            initial_carry=initial_carry,
            init_key=init_key,
            seq_lengths=seq_lengths,
            return_carry=return_carry,
            time_major=time_major,
            reverse=reverse,
            keep_order=keep_order,
        )


class QuantLSTM(_Sequence, nn.OptimizedLSTMCell):  # type: ignore[misc]
    """`nn.RNN(nn.OptimizedLSTMCell(...))` in INT8, with the whole sequence in one custom call.

    It takes the cell's constructor arguments, and the options and call arguments of `nn.RNN`.
    `QuantLSTM(256, name="lstm0")` reads the parameters of a cell named "lstm0". It quantizes them
    on every call, with a straight-through gradient, until `jaxint8.quantize` freezes it.
    """


class QuantGRU(_Sequence, nn.GRUCell):  # type: ignore[misc]
    """`nn.RNN(nn.GRUCell(...))` in INT8. It is used as `QuantLSTM` is."""


def _adapter(base: type, kind: Kind, call: Any, on_the_fly: bool) -> Adapter:
    methods = {"__call__": functools.partial(call, kind)}
    return Adapter(base, kind, methods, check_cell, on_the_fly=on_the_fly)


ADAPTERS = (
    _adapter(QuantLSTM, LSTM, call_rnn, True),
    _adapter(QuantGRU, GRU, call_rnn, True),
    _adapter(QuantLSTMCell, LSTM, step, True),
    _adapter(QuantGRUCell, GRU, step, True),
    _adapter(nn.LSTMCell, LSTM, step, False),
    _adapter(nn.OptimizedLSTMCell, LSTM, step, False),
    _adapter(nn.GRUCell, GRU, step, False),
)
