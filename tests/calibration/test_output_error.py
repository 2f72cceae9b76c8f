import numpy as np
import pytest

from jaxint8._guard.output_error import summarise, worst_error


def error(expected, actual):
    return worst_error([summarise(expected)], [summarise(actual)]).value


@pytest.fixture
def pair(rng):
    """Values, and noise of a fifth of their size."""
    return rng.standard_normal((200, 50)), 0.2 * rng.standard_normal((200, 50))


@pytest.mark.parametrize("shape", [(), (200, 1), (50,)])
def test_an_offset_hides_nothing(rng, pair, shape):
    values, noise = pair
    values = values + 1000 * (1 + rng.random(shape))
    assert error(values, values + noise) == pytest.approx(0.2, rel=0.1)


def test_a_large_output_does_not_hide_a_small_one(pair):
    values, noise = pair
    assert error((1e6 * values, values), (1e6 * values, values + noise)) > 0.18


@pytest.mark.parametrize("large", [np.s_[:, 0], np.s_[0]])
def test_a_large_column_or_row_does_not_hide_the_others(pair, large):
    values, noise = pair
    values[large] *= 1e4
    assert error(values, values + noise) > 0.18


@pytest.mark.parametrize("mask", [-1e9, -np.inf])
def test_masked_logits_hide_nothing(rng, pair, mask):
    values, noise = pair
    masked = rng.random(values.shape) < 0.3
    assert (
        0.18 < error(np.where(masked, mask, values), np.where(masked, mask, values + noise)) < 0.3
    )


def test_a_new_nan_is_infinitely_wrong(pair):
    assert error(pair[0], np.where(pair[1] > 0.5, np.nan, pair[0])) == np.inf


def test_constant_outputs_are_judged_by_their_size():
    assert error(np.full((20, 4), 5.0), np.full((20, 4), 5.05)) == pytest.approx(0.01, rel=0.01)


def test_a_decoder_that_differs_in_a_few_sequences_is_not_ruined(rng):
    tokens, logits = rng.integers(1000, size=(100, 10)), rng.standard_normal((100, 10, 20))
    other_tokens, other_logits = tokens.copy(), logits.copy()
    other_tokens[:4, 5:] += 500
    other_logits[:4, 5:] *= -1
    assert error((tokens, logits), (other_tokens, other_logits)) == pytest.approx(0.02, 0.01)
    assert error(tokens, tokens + 1) == 1
