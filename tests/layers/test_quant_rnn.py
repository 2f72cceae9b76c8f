"""`QuantLSTM`, `QuantGRU` and their cells, with every option of Flax's `RNN`."""

import flax.linen as nn
import jax
import numpy as np
import pytest
from flax import nnx

import jaxint8

# Flax wraps a length of 0 round to the last step, and clamps one above T.
LENGTHS = np.array([3, 0, 7, 5], np.int32)


@pytest.fixture(params=["LSTM", "GRU"])
def name(request):
    return request.param


def carry_of(name, rng, *batch):
    c, h = rng.uniform(-1, 1, (2, *batch, 16)).astype(np.float32)
    return (c, h) if name == "LSTM" else h


@pytest.mark.slow
def test_call_options(modules, on_one_checkpoint, assert_close, rng, x, name):
    ours, original = on_one_checkpoint(*modules(name, return_carry=True, reverse=True), x)
    ours = ours.quantize(x, activations="dynamic")  # Cheaper to compile, and the same call.
    for inputs, options in [
        (x, {"seq_lengths": LENGTHS}),
        (x, {"seq_lengths": LENGTHS, "reverse": False, "initial_carry": carry_of(name, rng, 4)}),
        (x.swapaxes(0, 1), {"seq_lengths": LENGTHS, "keep_order": True, "time_major": True}),
        (x[0], {"return_carry": False}),
        (x.reshape(5, 2, 2, 12), {"time_major": True, "initial_carry": carry_of(name, rng, 2, 2)}),
    ]:
        assert ours.calls(inputs, **options) == ["recurrence"]
        assert_close(ours(inputs, **options), original(inputs, **options))


def test_constructor_options(modules, on_one_checkpoint, assert_close, x):
    options = dict.fromkeys(["time_major", "return_carry", "reverse", "keep_order"], True)
    ours, original = on_one_checkpoint(*modules("GRU", unroll=2, **options), x)
    assert ours.calls(x) == ["recurrence"]
    assert_close(ours(x), original(x))
    overrides = dict.fromkeys(options, False)
    assert_close(ours(x, **overrides), original(x, **overrides))


def test_lengths_with_two_batch_dimensions(modules, on_one_checkpoint, assert_close, x):
    """Flax returns a carry of the wrong shape here, so the reference is a flat batch."""
    ours, original = on_one_checkpoint(*modules("LSTM", return_carry=True), x)
    flat = original(x, seq_lengths=LENGTHS)
    expected = jax.tree.map(lambda a: a.reshape(2, 2, *a.shape[1:]), flat)
    assert_close(ours(x.reshape(2, 2, 5, 12), seq_lengths=LENGTHS.reshape(2, 2)), expected)


@pytest.mark.filterwarnings("ignore:carry_init is provided")
def test_carry_init_draws_the_same_numbers(api, modules, on_one_checkpoint, assert_close, x):
    ours, original = on_one_checkpoint(*modules("LSTM", carry_init=nn.initializers.normal(1)), x)
    keyed = {"init_key": jax.random.key(3)} if api == "linen" else {"rngs": nnx.Rngs(3)}
    by_default, with_key = original(x), original(x, **keyed)
    assert abs(by_default - with_key).max() > 0.1
    assert_close((ours(x), ours(x, **keyed)), (by_default, with_key))


def test_chunks_and_single_steps_equal_the_whole(
    api, modules, on_one_checkpoint, assert_close, x, name
):
    rnn, _ = on_one_checkpoint(*modules(name, return_carry=True), x)
    cell = type(rnn)(modules(f"{name}Cell")[0], rnn.params["cell"])
    whole = rnn(x)

    carry, first = rnn(x[:, :2])
    carry, second = rnn(x[:, 2:], initial_carry=carry)
    assert_close((carry, np.concatenate([first, second], 1)), whole, 1e-6)

    if api == "linen":
        carry = rnn.module.cell.initialize_carry(jax.random.key(0), (4, 12))
    else:
        carry = rnn.module.cell.initialize_carry((4, 12), nnx.Rngs(0))
    assert cell.calls(carry, x[:, 0]) == ["recurrence"]
    carry, steps = jax.lax.scan(cell, carry, x.swapaxes(0, 1))
    assert_close((carry, steps.swapaxes(0, 1)), whole, 1e-6)


def test_stacked_and_bidirectional(api, flax, modules, on_one_checkpoint, assert_close, x):
    def stack(forward, backward, last):
        layers = (
            flax.Bidirectional(forward, backward, merge_fn=lambda a, b: (a - b)[..., :12]),
            last,
        )
        return nn.Sequential(layers) if api == "linen" else nnx.Sequential(*layers)

    both = zip(modules("LSTM"), modules("GRU"), modules("GRU"), strict=True)
    ours, original = on_one_checkpoint(*(stack(*layers) for layers in both), x)
    assert ours.calls(x, seq_lengths=LENGTHS) == ["recurrence"] * 3
    assert_close(ours(x, seq_lengths=LENGTHS), original(x, seq_lengths=LENGTHS))


def test_a_quantized_cell_in_a_stock_rnn(flax, modules, on_one_checkpoint, assert_close, x):
    ours, original = on_one_checkpoint(*map(flax.RNN, modules("LSTMCell")), x)
    assert_close(ours(x), original(x))
    frozen = ours.quantize(x)
    assert frozen.calls(x) == ["recurrence"]
    assert_close(frozen(x), original(x))


def test_mistakes_are_clear_errors(api, modules, on_one_checkpoint, rng, x):
    ours, original = on_one_checkpoint(*modules("LSTM"), x)
    for error, message, inputs, options in [
        (ValueError, "time axis", x[0, 0], {}),
        (ValueError, "takes 12 features", x[..., :8], {}),
        (ValueError, "seq_lengths", x, {"seq_lengths": LENGTHS[:2]}),
        (ValueError, "carry", x, {"initial_carry": carry_of("LSTM", rng, 3)}),
        (TypeError, r"\(c, h\)", x, {"initial_carry": carry_of("GRU", rng, 4)}),
        (TypeError, "lengths", x, {"lengths": LENGTHS}),
    ]:
        with pytest.raises(error, match=message):
            ours(inputs, **options)
    drop_in = getattr(jaxint8, api).QuantLSTM
    with pytest.raises(TypeError, match="arguments of a cell"):
        drop_in(original.module.cell)
    per_step = {"variable_axes": {"params": 0}} if api == "linen" else {"state_axes": {...: 0}}
    with pytest.raises(ValueError, match="same weights at every step"):
        modules("LSTM", **per_step)
