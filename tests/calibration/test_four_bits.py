"""Rounding to four bits, and the guard's moves from four bits to eight and to float."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxint8
from jaxint8._numerics.formats import INT4
from jaxint8._rounding import error_feedback, forms
from jaxint8._rounding.rounders import ROUNDERS

pytestmark = pytest.mark.filterwarnings("ignore:.*be faster", "ignore:.*stay in float")
native = pytest.mark.skipif(not error_feedback.can_feed_back(), reason="needs the extension")


def dense(kernel, x):
    return x @ kernel


def rounded_by_numpy(exact, feedback, importance):
    """Each group tries the same levels as the extension, then rounds one input at a time."""
    errors, columns = np.zeros(exact.shape), np.arange(exact.shape[1])

    def nearest(x, step, zero_point):
        lowest = np.maximum(-zero_point, -(128 // step))
        return step * np.clip(np.rint(x / step), lowest, np.minimum(15 - zero_point, 127 // step))

    for first in range(0, len(exact), 32):
        rows = range(first, min(first + 32, len(exact)))
        for k in rows:
            errors[k] = -feedback[k] @ errors
        aims = exact[rows] - errors[rows]
        low, high = np.minimum(aims.min(0), 0), np.maximum(aims.max(0), 0)
        tried = np.array([
            (step, np.clip(np.rint(middle - (high + low) / (2 * step)), 0, 15))
            for change in (0, 1, -1, -2)
            for step in [np.clip(np.rint((high - low) / 15) + change, 1, 16)]
            for middle in (7, 8)
        ])  # fmt: skip
        losses = [importance[rows] @ (aims - nearest(aims, *own)) ** 2 for own in tried]
        best = tried[np.argmin(losses, 0), :, columns].T
        for k in rows:
            errors[k] = exact[k] - nearest(exact[k] + feedback[k] @ errors, *best)
    return np.rint(exact - errors)


@native
@pytest.mark.parametrize("depths", [[1], [53], [64, 33]])
def test_rounding_is_the_plain_recurrence(depths, rng):
    inputs = [rng.standard_normal((500, 5)) @ rng.standard_normal((5, own)) for own in depths]
    blocks = [ROUNDERS[INT4].feedback_for(x.T @ x, 500) for x in inputs]
    kernel = rng.standard_normal((sum(depths), 150), np.float32)
    tensors = ROUNDERS[INT4].round(kernel, True, blocks)
    parts = np.split(kernel / tensors["scales"], np.cumsum(depths)[:-1])
    pairs = zip(parts, blocks, strict=True)
    expected = [rounded_by_numpy(own, block.sweeps[0], block.importance) for own, block in pairs]
    assert INT4.flaw(tensors, len(kernel)) is None
    same = INT4.values(tensors, len(kernel)) == np.concatenate(expected)
    assert same.all(0).mean() > 0.95  # One tie that falls the other way changes its column.


@native
@pytest.mark.parametrize("draw", ["standard_normal", "laplace", "gumbel"])
def test_the_search_beats_rounding_to_nearest(draw, rng):
    kernel = getattr(rng, draw)(size=(200, 70)).astype(np.float32)
    searched, plain = (
        np.linalg.norm(INT4.matrix(tensors, 200) - kernel)
        for tensors in (ROUNDERS[INT4].round(kernel, True), INT4.quantize(kernel))
    )
    assert searched < 0.97 * plain


@native
@pytest.mark.parametrize("loudest", [1, 1000])
def test_remedies_help_on_new_rows_and_do_little_harm_on_unlike_ones(loudest, rng, relative_error):
    x = rng.standard_normal((1280, 12)) @ rng.standard_normal((12, 96))
    x = (x + 0.3 * rng.standard_normal(x.shape)).astype(np.float32)
    x[::100, 5] *= loudest
    kernel, (*batches, new) = rng.standard_normal((96, 80), np.float32), np.split(x, 5)
    new, unlike = np.delete(new, [76, 176], 0), rng.standard_normal((254, 96), np.float32)
    qmodel, qkernel = jaxint8.quantize(dense, kernel, data=batches, weights="int4", tolerance=None)
    plain = INT4.matrix(INT4.quantize(kernel), 96)
    on_new, on_unlike = (
        relative_error(qmodel(qkernel, own), own @ kernel)
        / relative_error(own @ plain, own @ kernel)
        for own in (new, unlike)
    )
    (layer,) = jaxint8.report(qmodel).layers
    assert layer.weights == "int4" and "error feedback" in layer.remedies
    assert on_new < 0.6 and on_unlike < 2


def branches(weights, x):
    """Each product reads its own part of the input."""
    return sum(jnp.tanh(x[:, at] @ own) for at, own in enumerate(weights))


@pytest.fixture
def planted(rng):
    """Eight alike products, and batches for them."""
    weights = rng.normal(0, 0.02, (8, 64, 48)).astype(np.float32)
    return weights, rng.standard_normal((5, 64, 8, 64), np.float32)


def formats(qmodel):
    return [layer.weights for layer in jaxint8.report(qmodel).layers]


@pytest.mark.filterwarnings("ignore:.*moved to 8 bits")
def test_the_guard_moves_only_the_harmful_products(planted, relative_error, monkeypatch):
    weights, x = planted
    # Two large weights cancel, and leave their neighbours no levels at four bits.
    weights[2, 0], weights[2, 1], x[..., 2, :2] = 1, -1, 0
    weights[2, 32], weights[2, 33], x[..., 2, 32:34] = 1, -1, 0
    # This input has too wide a range for 8 bits too.
    weights[5, 0], x[..., 5, 0] = 0, 1e4
    built, build = [], forms._build
    monkeypatch.setattr(forms, "_build", lambda *args: built.append(args[0]) or build(*args))
    qmodel, qweights = jaxint8.quantize(
        branches, list(weights), data=list(x[:4]), weights="int4", remedies=False, tolerance=0.13
    )
    assert formats(qmodel) == ["int4", "int4", "int8", "int4", "int4", "float", "int4", "int4"]
    reasons = [layer.reason for layer in jaxint8.report(qmodel).layers]
    assert "in int4 it alone moved" in reasons[2] and "now have 8 bits" in reasons[2]
    assert "in int4" in reasons[5] and "INT8 it alone moved" in reasons[5] and not reasons[0]
    assert relative_error(qmodel(qweights, x[4]), branches(weights, x[4])) < 0.13
    assert len(built) < 8 + 4  # The others never got an INT8 form.


def test_of_two_equally_harmful_products_the_smaller_moves(rng, relative_error):
    def model(weights, x):
        return x[:, :512] @ weights[0] + x[:, 512:] @ weights[1]

    weights = [rng.normal(0, own**-0.5, (own, 32)).astype(np.float32) for own in (512, 64)]
    *batches, new = rng.standard_normal((5, 64, 576), np.float32)

    def metric(predict):
        return -relative_error(predict(new), model(weights, new))

    qmodel, _ = jaxint8.quantize(
        model, weights, data=batches, weights="int4", metric=metric, max_drop=0.07
    )
    assert formats(qmodel) == ["int4", "int8"]


def test_a_stack_moves_whole_and_the_user_is_told(planted, relative_error):
    def model(weights, x):
        return jax.lax.scan(lambda x, own: (jnp.tanh(x @ own), None), x, weights)[0]

    weights, x = 8 * planted[0][:4, :48], planted[1][:, :, 0, :48]
    with pytest.warns(jaxint8.QuantizationWarning, match="100% of the int4 .* raise tolerance"):
        qmodel, qweights = jaxint8.quantize(model, weights, data=list(x[:4]), weights="int4")
    assert formats(qmodel) == ["int8"]
    assert relative_error(qmodel(qweights, x[4]), model(weights, x[4])) < 0.1
