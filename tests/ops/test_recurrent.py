import flax.linen as nn
import jax
import numpy as np
import pytest

from jaxint8 import ops
from jaxint8._ops.product import Product
from jaxint8._ops.recurrent import Recurrence, apply_recurrence

from .. import oracle
from .operations import OPERATIONS, assert_close, assert_equal, take

each_cell = pytest.mark.parametrize("cell", ["lstm", "gru"])


class Layer:
    def __init__(self, rng, cell, depth, units):
        self.cell, self.units = cell, units
        self.weights = OPERATIONS[cell].weights(rng, depth=depth, units=units)
        self.kernels = [oracle.matrix(*ops.unpack(w)) for w in self.weights]
        shape = (1, 4 * units) if cell == "lstm" else (2, 3 * units)
        self.biases = rng.standard_normal(shape, np.float32) / 2

    def __call__(self, x, **options):
        return getattr(ops, self.cell)(x, *self.weights, *self.biases, **options)

    def carry(self, rng, *batch):
        c, h = rng.uniform(-1, 1, (2, *batch, self.units)).astype(np.float32)
        return (c, h) if self.cell == "lstm" else h

    def check(self, x, time_major=False, **options):
        """A rounding of `h` that falls the other way moves some outputs a little."""
        carry, y = self(x.swapaxes(0, 1) if time_major else x, time_major=time_major, **options)
        actual = jax.tree.leaves((carry, np.swapaxes(y, 0, 1) if time_major else y))
        expected = jax.tree.leaves(oracle.recurrence(x, *self.kernels, *self.biases, **options))
        assert_close(actual, expected, 1e-2)
        errors = np.abs(np.asarray(actual[-1]) - expected[-1])
        assert errors.mean() < 5e-4 and np.median(errors[:, [0, -1]].min(1)) < 1e-5


@pytest.mark.parametrize(
    ("cell", "flags"),
    [
        ("lstm", ""),
        ("lstm", "reverse keep_order time_major"),
        ("gru", "reverse"),
        ("gru", "keep_order time_major"),
    ],
)
def test_options(backend, rng, cell, flags):
    layer = Layer(rng, cell, 11, 19)
    layer.check(
        oracle.clear_of_ties(rng, (3, 5, 11)),
        initial_carry=layer.carry(rng, 3),
        seq_lengths=np.array([5, 3, 1]),
        **dict.fromkeys(flags.split(), True),
    )


@each_cell
def test_static_ranges(backend, rng, cell):
    x = oracle.clear_of_ties(rng, (3, 5, 11), (-1, 2))
    Layer(rng, cell, 11, 19).check(x, input_range=(-1, 2), hidden_range=(-0.2, 0.3), reverse=True)


# The ways in which xla_ffi/gemm/select.cc shares a sequence among threads.
THREADINGS = {
    "one thread": (1, 3, 1, 1),
    "rows": (9, 12, 64, 100),
    "several blocks of rows": (203, 3, 20, 33),
    "every product": (1, 6, 40, 530),
    "every product, several rows": (5, 12, 40, 700),
    "projection": (1, 210, 900, 30),
}


@each_cell
@pytest.mark.parametrize("shape", THREADINGS.values(), ids=THREADINGS)
def test_threadings(tuned, rng, cell, shape):
    batch, steps, depth, units = shape
    x, layer = oracle.clear_of_ties(rng, shape[:3]), Layer(rng, cell, depth, units)
    lengths, carry = rng.integers(1, steps + 1, batch), layer.carry(rng, batch)
    layer.check(x, initial_carry=carry, seq_lengths=lengths, reverse=True, time_major=batch > 5)


def check_variant(rng, cell, flags, shape):
    """Only traced models reach these options. The masked steps hold NaN."""
    batch, steps, depth, units = shape
    x, layer = oracle.clear_of_ties(rng, shape[:3]), Layer(rng, cell, depth, units)
    flags, carry = dict.fromkeys(flags.split(), True), layer.carry(rng, batch)
    recurrence = Recurrence(cell, masked=True, **flags)
    mask = rng.random((batch, steps)) < 0.7
    mask[:, steps // 2], mask[-1, -1] = False, True
    given = np.where(mask[..., None], x, np.nan), mask
    if flags.pop("time_major", False):
        given = [own.swapaxes(0, 1) for own in given]
    products = tuple(map(Product, layer.weights, [*layer.biases, None]))
    last, y = apply_recurrence(recurrence, given[0], products, carry, given[1])
    y = np.swapaxes(y, 0, 1) if recurrence.time_major else np.asarray(y)
    expected = oracle.recurrence(
        x, *layer.kernels, *layer.biases, initial_carry=carry, mask=mask, **flags
    )
    assert_close((last, y), expected, 1e-2)
    assert np.abs(y - expected[1]).mean() < 5e-4


@pytest.mark.parametrize(
    ("cell", "flags"),
    [
        ("lstm", "reverse keep_order time_major"),
        ("gru", "update_writes reverse"),
        ("gru", "resets_first"),
    ],
)
def test_masks_and_other_grus(backend, rng, cell, flags):
    check_variant(rng, cell, flags, (3, 5, 11, 19))


@pytest.mark.parametrize("shape", THREADINGS.values(), ids=THREADINGS)
def test_threadings_of_a_gru_that_resets_first(tuned, rng, shape):
    check_variant(rng, "gru", "resets_first update_writes", shape)


@pytest.mark.parametrize(("cell", "keep_order"), [("lstm", False), ("gru", True)])
def test_equals_flax_with_any_lengths_and_batch_axes(route, rng, cell, keep_order):
    layer = Layer(rng, cell, 11, 19)
    gates = "ifgo" if cell == "lstm" else "rzn"
    params = {
        side + gate: {"kernel": part.astype(np.float32)}
        for side, kernel in zip("ih", layer.kernels, strict=True)
        for gate, part in zip(gates, np.split(kernel, len(gates), 1), strict=True)
    }
    for gate, bias in zip(gates, np.split(layer.biases[0], len(gates)), strict=True):
        params[("h" if cell == "lstm" else "i") + gate]["bias"] = bias
    if cell == "gru":
        layer.biases[1, :38] = 0
        params["hn"]["bias"] = layer.biases[1, 38:]
    rnn = nn.RNN((nn.LSTMCell if cell == "lstm" else nn.GRUCell)(19), return_carry=True)

    x = rng.standard_normal((2, 4, 5, 11), np.float32)
    lengths = np.array([[5, 3, 1, 0], [6, 12, -2, -9]])
    options = {"reverse": True, "keep_order": keep_order}
    expected = jax.jit(
        lambda x, n: rnn.apply({"params": {"cell": params}}, x, seq_lengths=n, **options)
    )(x.reshape(8, 5, 11), lengths.ravel())
    expected = jax.tree.map(lambda y: np.reshape(y, (2, 4, *y.shape[1:])), expected)
    assert_close(layer(x, seq_lengths=lengths, **options), expected, 0.02)


@each_cell
def test_chunks_equal_the_whole(backend, rng, cell):
    layer, x = Layer(rng, cell, 11, 19), rng.standard_normal((60, 11))
    carry, pieces = layer.carry(rng), []
    whole = layer(x, initial_carry=carry)
    for chunk in np.split(x, [1, 1, 2]):
        carry, y = layer(chunk, initial_carry=carry)
        pieces.append(y)
    (assert_close if backend == "xla" else assert_equal)((carry, np.concatenate(pieces)), whole)


@each_cell
def test_padding_never_reaches_valid_steps(route, rng, cell):
    layer, x = Layer(rng, cell, 11, 19), rng.standard_normal((3, 5, 11))
    options = {"reverse": True, "keep_order": True}
    x[1, 3:], x[2, 3:] = 1e6, np.nan
    carry, y = layer(x, seq_lengths=np.array([5, 3, 3]), **options)
    assert_close(take((carry, y[:, :3]), slice(1, 3)), layer(x[1:, :3], **options))


def test_input_and_hidden_scales_are_separate(route, rng):
    lstm = OPERATIONS["lstm"]
    x, (w, u) = lstm.input(rng, 4), lstm.kernels(rng)
    assert_close(lstm(x * 128, lstm.pack([w / 128, u])), lstm(x, lstm.pack([w, u])))


@pytest.mark.parametrize("seed", range(4))
def test_random_shapes_and_options(backend, seed):
    rng = np.random.default_rng(seed)
    batch, steps, depth, units = (int(most ** rng.uniform(0.3, 1)) for most in (40, 30, 200, 150))
    layer = Layer(rng, ["lstm", "gru"][seed % 2], depth, units)
    options = {
        "initial_carry": layer.carry(rng, batch),
        "seq_lengths": rng.integers(1, steps + 1, batch),
        "input_range": (-2.0, 3.0),
        "hidden_range": (-0.9, 1.0),
        **dict.fromkeys(["time_major", "reverse", "keep_order"], True),
    }
    options = {name: value for name, value in options.items() if rng.integers(2)}
    x = oracle.clear_of_ties(rng, (batch, steps, depth), options.get("input_range"))
    layer.check(x, **options)
