"""`quantize` on stock cells and RNNs."""

import flax.linen as nn
import jax
import numpy as np
import pytest
from flax import nnx

import jaxint8

CELLS = ["LSTMCell", "OptimizedLSTMCell", "GRUCell"]
LENGTHS = np.array([5, 3, 1], np.int32)


@pytest.fixture
def cell(api, rngs):
    def cell(name="OptimizedLSTMCell"):
        return getattr(nn, name)(16) if api == "linen" else getattr(nnx, name)(16, 16, rngs=rngs)

    return cell


@pytest.fixture
def flax(api):
    return nn if api == "linen" else nnx


@pytest.mark.parametrize("name", CELLS)
def test_an_rnn_is_one_fused_call(flax, build, cell, x, name):
    model = build(flax.RNN(cell(name)), x)
    quantized = model.check(x, int8=["cell"], calls=["recurrence"])
    options = {"seq_lengths": LENGTHS, "reverse": True, "return_carry": True, "time_major": True}
    assert quantized.error(model, x.swapaxes(0, 1), **options) < 0.05
    with pytest.raises(TypeError, match="backwards"):
        quantized(x, backwards=True)


@pytest.mark.parametrize("name", ["LSTMCell", "GRUCell"])
def test_a_cell_at_top_level(build, cell, x, name):
    carry = np.tanh(x[:, 1]) if name == "GRUCell" else (x[:, 1], np.tanh(x[:, 2]))
    model = build(cell(name), carry, x[:, 0])
    model.check(carry, x[:, 0], int8=["(model)"], calls=["recurrence"])


def test_bidirectional(flax, build, cell, x, check_guarded):
    model = build(flax.Bidirectional(flax.RNN(cell()), flax.RNN(cell("GRUCell"))), x)
    names = ["forward_rnn/cell", "backward_rnn/cell"]
    quantized = model.check(x, int8=names, calls=["recurrence"] * 2)
    assert quantized.error(model, x, seq_lengths=LENGTHS, return_carry=True) < 0.05
    assert check_guarded(model, quantized, x).int8


def test_linen_rnns_in_setup_and_in_a_compact_method(build, x):
    class Compact(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.RNN(nn.GRUCell(16), reverse=True, keep_order=True)(x)

    class Model(nn.Module):
        def setup(self):
            self.first, self.second = nn.RNN(nn.LSTMCell(16)), Compact()

        def __call__(self, x):
            return self.second(self.first(x))

    build(Model(), x).check(x, int8=["first/cell", "second/GRUCell_0"], calls=["recurrence"] * 2)


def test_an_rnn_subclass_that_wraps_the_call_still_runs_its_cell_in_int8(flax, build, cell, x):
    class Residual(flax.RNN):
        def __call__(self, x):
            return x + super().__call__(x)

    build(Residual(cell()), x).check(x, int8=["cell"], calls=["recurrence in a loop"])


def test_the_scales_of_x_and_h_are_separate(build, x):
    model = build(nn.RNN(nn.OptimizedLSTMCell(16)), x)
    plain = model.quantize(x, activations="static").error(model, x)
    for gate in "ifgo":
        model.variables["params"]["cell"][f"i{gate}"]["kernel"] /= 100
    scaled = model.check(100 * x, int8=["cell"], calls=["recurrence"], activations="static")
    assert scaled.error(model, 100 * x) < 1.1 * plain


@pytest.mark.parametrize("reverse", [False, True])
def test_padding_reaches_neither_the_ranges_nor_the_valid_steps(flax, build, cell, x, reverse):
    valid = np.arange(5) < LENGTHS[:, None]
    padded = np.where(valid[..., None], x, np.float32(1e6))
    model = build(flax.RNN(cell(), reverse=reverse, return_carry=True), x)
    batch = {"inputs": padded, "seq_lengths": LENGTHS}
    quantized = model.quantize(data=[batch], activations="static")
    assert quantized.rows[0].range == pytest.approx((x[valid].min(), x[valid].max()))

    (c, h), y = quantized(padded, seq_lengths=LENGTHS)
    for row, length in enumerate(LENGTHS):
        alone = jax.tree.leaves(quantized(x[row, :length]))
        for got, expected in zip((c[row], h[row], y[row, :length]), alone, strict=True):
            np.testing.assert_allclose(got, expected, atol=1e-6)


def test_one_product_of_a_cell_can_stay_in_float(flax, build, cell, x):
    model = build(flax.RNN(cell("GRUCell")), x)
    rules = [jaxint8.Rule("cell:hidden", skip=True)]
    quantized = model.check(x, int8=["cell"], calls=["recurrence"], rules=rules)
    assert [row.mode == "float" for row in quantized.rows] == [False, True]
