"""The choice of mode and remedies for each product."""

import flax.linen as nn
import jax
import numpy as np
import pytest

import jaxint8
from jaxint8 import Rule
from jaxint8._rounding.error_feedback import feedback_for, round_with_feedback


@pytest.fixture
def quantize_dense(relative_error):
    """Quantizes one layer on half of the rows, and gives its report and its error on the rest."""

    def run(x, kernel, **options):
        model, variables = nn.Dense(kernel.shape[1], use_bias=False), {"params": {"kernel": kernel}}
        seen, unseen = np.split(x.astype(np.float32), 2)
        qmodel, qvariables = jaxint8.quantize(
            model, variables, data=seen, tolerance=None, **options
        )
        error = relative_error(qmodel.apply(qvariables, unseen), unseen @ kernel)
        return jaxint8.report(qmodel).layers[0], error

    return run


@pytest.fixture
def kernel(rng):
    return rng.standard_normal((64, 32), np.float32)


def test_even_rows_need_no_remedy(rng, kernel, quantize_dense):
    layer, error = quantize_dense(rng.uniform(-1, 1, (2000, 64)), kernel)
    assert (layer.mode, layer.remedies) == ("dynamic", ())
    assert error == pytest.approx(layer.error, rel=0.1)


def test_data_that_says_nothing_gives_no_static_range(rng, kernel, quantize_dense):
    layer, error = quantize_dense(
        np.concatenate([np.zeros((99, 64)), rng.random((99, 64))]), kernel
    )
    assert layer.mode == "dynamic" and error < 0.03


@pytest.mark.parametrize("activations", ["static", "dynamic"])
def test_smoothing_rescues_outlier_channels(rng, kernel, quantize_dense, activations):
    x = rng.standard_normal((2000, 64))
    x[:, :2] *= 200
    kernel[:2] /= 200
    layer, error = quantize_dense(x, kernel, activations=activations)
    assert "smoothing" in layer.remedies
    assert error < 0.1 * quantize_dense(x, kernel, activations=activations, remedies=False)[1]


@pytest.mark.parametrize("activations", ["static", "dynamic"])
def test_the_mean_error_of_the_weights_is_removed(rng, kernel, quantize_dense, activations):
    x = rng.uniform(0, 1, (2000, 64))
    layer, error = quantize_dense(x, kernel, activations=activations)
    assert layer.remedies and error < 0.7 * quantize_dense(x, kernel, remedies=False)[1]


def test_error_feedback_helps_correlated_inputs(rng, kernel, quantize_dense):
    x = rng.uniform(-1, 1, (2000, 6)) @ rng.standard_normal((6, 64))
    layer, error = quantize_dense(x, kernel)
    assert "error feedback" in layer.remedies
    assert error < 0.7 * quantize_dense(x, kernel, remedies=False)[1]


def test_error_feedback_keeps_the_headroom(rng):
    x = rng.standard_normal((500, 3)) @ rng.standard_normal((3, 40))
    values = round_with_feedback(
        rng.uniform(-90, 90, (40, 50)).astype(np.float32), [feedback_for(x.T @ x, 500, 0.02, 2)]
    )
    groups = values.astype(int).reshape(10, 4, 50)
    assert np.maximum(groups, 0).sum(1).max() <= 128 and np.minimum(groups, 0).sum(1).min() >= -128


def test_error_feedback_is_the_plain_recurrence(rng):
    x = rng.standard_normal((500, 5)) @ rng.standard_normal((5, 53))
    exact = rng.uniform(-20, 20, (53, 150)).astype(np.float32)
    block = feedback_for(x.T @ x, 500, 0.02, 2)
    errors = np.zeros(exact.shape)
    for feedback in block.sweeps:
        for k, shares in enumerate(feedback):
            errors[k] = exact[k] - np.rint(exact[k] + shares @ errors)
    same = round_with_feedback(exact, [block]) == np.rint(exact - errors)
    assert same.all(0).mean() > 0.95  # One tie that falls the other way changes its column.


def test_the_first_matching_rule_wins(mlp):
    model, variables, batches = mlp
    rules = [Rule("dense1", activations="dynamic"), Rule("dense*", skip=True)]
    qmodel, qvariables = jaxint8.quantize(
        model, variables, data=batches, rules=rules, tolerance=None
    )
    assert [layer.mode for layer in jaxint8.report(qmodel).layers] == ["float", "dynamic"]
    assert "dense*" in jaxint8.report(qmodel).layers[0].reason
    assert "kernel" in qvariables["params"]["dense0"]


def test_a_rule_can_name_one_product(rng):
    x = rng.standard_normal((4, 9, 16), np.float32)
    model = nn.RNN(nn.GRUCell(16))
    rules = [Rule("cell:hidden", skip=True)]
    variables = jax.jit(model.init)(jax.random.key(0), x)
    qmodel, _ = jaxint8.quantize(
        model, variables, data=x, rules=rules, activations="static", tolerance=None
    )
    modes = {layer.input: layer.mode for layer in jaxint8.report(qmodel).layers}
    assert modes == {"input": "static", "hidden": "float"}


@pytest.mark.filterwarnings("ignore:.*may not be faster")
@pytest.mark.parametrize(("tolerance", "stays_float"), [(0.1, True), (None, False)])
def test_a_single_column_stays_in_float_under_a_tolerance(mlp, tolerance, stays_float):
    model, batches = mlp[0].clone(widths=(64, 1)), mlp[2]
    variables = model.init(jax.random.key(0), batches[0])
    qmodel, _ = jaxint8.quantize(model, variables, data=batches, tolerance=tolerance)
    assert (jaxint8.report(qmodel).layers[1].mode == "float") == stays_float
