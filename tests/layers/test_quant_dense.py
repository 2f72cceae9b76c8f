"""`QuantDense`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest


@pytest.mark.parametrize("use_bias", [True, False])
def test_any_batch_shape_and_integer_inputs(modules, on_one_checkpoint, assert_close, x, use_bias):
    ours, original = on_one_checkpoint(*modules("Dense", use_bias=use_bias), x)
    inputs = x[0, 0], x[:0], (3 * x).astype(np.int32)
    assert ours.calls(x[0, 0]) == ["dense"]
    got, expected = (
        jax.jit(lambda params, m=m: [m.apply(params, one) for one in inputs])(m.params)
        for m in (ours, original)
    )
    assert_close(got, expected)
    with pytest.raises(TypeError, match="complex"):
        ours(x * 1j)


@pytest.mark.parametrize("frozen", [False, True])
def test_log_prob_and_top_k(modules, on_one_checkpoint, assert_close, rng, x, frozen):
    layer, _ = on_one_checkpoint(*modules("Dense"), x)
    targets = rng.integers(0, 16, x.shape[:-1], np.int32)
    if frozen:
        layer = layer.quantize(x, targets, method="log_prob")
    logits = layer(x)
    assert layer.calls(x, targets, method="log_prob") == ["logprob"]
    expected = jnp.take_along_axis(jax.nn.log_softmax(logits), targets[..., None], -1)[..., 0]
    assert_close(layer(x, targets, method="log_prob"), expected, 1e-5)
    assert layer.calls(x, k=3, method="top_k") == ["topk"]
    assert_close(layer(x, k=3, method="top_k"), tuple(jax.lax.top_k(logits, 3)), 1e-5)


def test_fine_tuning_recovers_accuracy(modules, on_one_checkpoint, rng):
    # One large weight in each column makes the others round coarsely, and inputs far from zero
    # turn that into a shift. The float model is exact, so only the INT8 error drives the training.
    x = rng.normal(4, 0.3, (64, 12)).astype(np.float32)
    x[:, 0] = 0
    ours, original = on_one_checkpoint(*modules("Dense"), x)
    params = jax.tree.map(lambda p: p.at[0].set(20) if p.ndim == 2 else p, ours.params)
    expected = original.apply(params, x)
    assert ours.calls(x) == ["dense"]

    @jax.jit
    def step(params):
        def loss(params):
            return jnp.mean((ours.apply(params, x) - expected) ** 2)

        value, gradients = jax.value_and_grad(loss)(params)
        rates = jax.tree.map(lambda p: 1e-3 if p.ndim == 2 else 2.0, params)
        return jax.tree.map(lambda p, g, rate: p - rate * g, params, gradients, rates), value

    losses = []
    for _ in range(40):
        params, loss = step(params)
        losses.append(float(loss))
    assert np.mean(losses[-10:]) < 0.1 * losses[0], losses
