"""What every drop-in shares with its original: parameters, arguments, gradients and freezing."""

import inspect

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxint8

NAMES = ["Dense", "LSTM", "GRU", "LSTMCell", "GRUCell"]


def inputs_of(name, x):
    h = np.tanh(np.tile(x[:, 1, :8], 2))
    return {"LSTMCell": ((2 * h, h), x[:, 0]), "GRUCell": (h, x[:, 0])}.get(name, (x,))


def operation_of(name):
    return "dense" if name == "Dense" else "recurrence"


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.slow
def test_the_initial_parameters_are_the_originals(api, modules, x, name):
    normal = nn.initializers.normal
    options = {"kernel_init": normal(1.0), "bias_init": normal(2.0)}
    if name != "Dense":
        options["recurrent_kernel_init"] = normal(3.0)
    ours, original = modules(name, **options)
    if api == "nnx":
        got, expected = nnx.state(ours), nnx.state(original)
    else:
        if isinstance(original, nn.RNN):  # In a compact method, the cell is the RNN's sibling.
            original, stock_inputs = original.cell, inputs_of(f"{name}Cell", x)
        else:
            stock_inputs = inputs_of(name, x)
        got = jax.jit(ours.init)(jax.random.key(0), *inputs_of(name, x))
        expected = jax.jit(original.init)(jax.random.key(0), *stock_inputs)
    assert jax.tree.all(jax.tree.map(lambda a, b: bool((a == b).all()), got, expected))


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.slow
def test_outputs_and_straight_through_gradients(modules, on_one_checkpoint, assert_close, x, name):
    inputs = inputs_of(name, x)
    ours, original = on_one_checkpoint(*modules(name), *inputs)
    assert ours.calls(*inputs) == [operation_of(name)]

    def outputs_and_gradients(layer):
        def loss(params, inputs):
            outputs = layer.apply(params, *inputs)
            return sum((y**2).sum() for y in jax.tree.leaves(outputs)), outputs

        return jax.jit(jax.grad(loss, (0, 1), has_aux=True))(layer.params, inputs)

    assert_close(outputs_and_gradients(ours), outputs_and_gradients(original), 0.06)


@pytest.mark.parametrize("name", NAMES)
def test_quantize_freezes_it(modules, on_one_checkpoint, assert_close, x, name):
    inputs = inputs_of(name, x)
    ours, original = on_one_checkpoint(*modules(name), *inputs)
    frozen = ours.quantize(*inputs)
    assert frozen.calls(*inputs) == [operation_of(name)]
    assert all(leaf.dtype == np.int8 for leaf in jax.tree.leaves(frozen.params) if leaf.size > 64)
    assert_close(frozen(*inputs), original(*inputs))
    assert jaxint8.report(frozen.module).output_error > 1e-3  # Against float, not against itself.


class LinenHeaded(nn.Module):
    body: nn.Module

    @nn.compact
    def __call__(self, x):
        y = self.body(x)
        return y, nn.Dense(16)(y)


class NnxHeaded(nnx.Module):
    def __init__(self, body):
        self.body, self.head = body, nnx.Linear(16, 16, rngs=nnx.Rngs(0))

    def __call__(self, x):
        y = self.body(x)
        return y, self.head(y)


@pytest.mark.parametrize("name", ["Dense", "LSTM"])
def test_a_rule_that_skips_it_makes_it_float(
    api, modules, on_one_checkpoint, assert_close, x, name
):
    headed = LinenHeaded if api == "linen" else NnxHeaded
    ours, original = on_one_checkpoint(*map(headed, modules(name)), x)
    frozen = ours.quantize(x, rules=[jaxint8.Rule("body", skip=True)])
    assert frozen.calls(x) == ["dense"]
    assert_close(frozen(x)[0], original(x)[0], 1e-5)


@pytest.mark.parametrize("name", ["Dense", "LSTM", "GRUCell"])
@pytest.mark.parametrize("option", ["dtype", "param_dtype"])
def test_the_dtypes_are_the_originals(modules, on_one_checkpoint, x, name, option):
    options = {option: jnp.bfloat16}
    if name != "Dense":
        options["recurrent_kernel_init"] = nn.initializers.zeros
    inputs = jax.tree.map(lambda a: a.astype(jnp.bfloat16), inputs_of(name, x))
    ours, original = on_one_checkpoint(*modules(name, **options), *inputs)
    assert jax.eval_shape(ours.__call__, *inputs) == jax.eval_shape(original.__call__, *inputs)


@pytest.mark.parametrize("name", NAMES)
def test_the_signatures_name_the_originals_arguments(modules, name):
    def arguments(function):
        return [(p.name, p.kind) for p in inspect.signature(function).parameters.values()]

    ours, original = modules(name)
    assert arguments(ours.__call__) == arguments(original.__call__)
    if isinstance(original, nn.RNN | nnx.RNN):
        options = {name for name, _ in arguments(type(original).__init__)} - {"cell", "rngs"}
        assert options <= {name for name, _ in arguments(type(ours).__init__)}


@pytest.mark.parametrize(
    ("name", "options"),
    [("Dense", {"dot_general": print}), ("GRU", {"gate_fn": nn.hard_sigmoid})],
)
def test_an_option_that_int8_cannot_honour_is_an_error(
    modules, on_one_checkpoint, x, name, options
):
    ours, _ = on_one_checkpoint(modules(name, **options)[0], modules(name)[1], x)
    with pytest.raises(ValueError, match=f"Quant{name}.* cannot run in INT8: it has a custom"):
        ours(x)


def test_a_checkpoint_of_a_compact_model_loads_by_name(on_one_checkpoint, assert_close, x):
    class Model(nn.Module):
        int8: bool

        @nn.compact
        def __call__(self, x):
            if self.int8:
                x = jaxint8.linen.QuantLSTM(16, name="LSTMCell_0")(x)
                return jaxint8.linen.QuantDense(8, name="Dense_0")(x)
            return nn.Dense(8)(nn.RNN(nn.LSTMCell(16))(x))

    ours, original = on_one_checkpoint(Model(True), Model(False), x)
    assert ours.calls(x) == ["recurrence", "dense"]
    assert_close(ours(x), original(x))
