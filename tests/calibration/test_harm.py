"""The guard on a model that is too large for a trial of each product."""

import math

import jax.numpy as jnp
import numpy as np
import pytest

import jaxint8
from jaxint8._guard import search
from jaxint8._guard.harm import apportion
from jaxint8._guard.judge import Judge


@pytest.mark.parametrize("seed", range(5))
def test_a_few_culprits_are_found_exactly_within_the_trials(seed):
    rng = np.random.default_rng(seed)
    errors, culprits, groups = rng.uniform(0, 0.01, 200), rng.choice(200, 2, replace=False), []
    errors[culprits] = 0.5, 0.3

    def error_of(group):
        groups.append(group)
        return math.hypot(*errors[group])

    harms = apportion(error_of, [0.01] * 200, 32, False)
    assert len(groups) == 32
    assert [harms[at] for at in culprits] == [(pytest.approx(e), True) for e in (0.5, 0.3)]
    assert math.hypot(*(harm.error for harm in harms)) == pytest.approx(math.hypot(*errors))
    assert any("estimated" in str(harm) for harm in harms)


@pytest.mark.parametrize("seed", range(5))
def test_repeated_blocks_are_measured_by_block_and_by_role(seed):
    rng, groups = np.random.default_rng(seed), []
    names = [f"blocks/{at}/dense{role}" for at in range(30) for role in range(7)] + ["head"]
    errors = np.append(np.outer(rng.uniform(1, 4, 30), rng.uniform(1, 4, 7)) / 1000, 0.05)
    errors[culprits := rng.choice(210, 2, replace=False)] = 0.5, 0.3

    def error_of(group):
        groups.append(group)
        return math.hypot(*errors[group])

    harms = apportion(error_of, [0.01] * 211, 150, False, names)
    assert len(groups) == 30 + 8 + 12
    assert [harms[at] for at in (*culprits, 210)] == [
        (pytest.approx(own), True) for own in (0.5, 0.3, 0.05)
    ]
    assert np.median(np.abs([harm.error for harm in harms] / errors - 1)) < 0.1


@pytest.mark.filterwarnings("ignore:.*may not be faster", "ignore:.*in float")
@pytest.mark.parametrize("tolerance", [0.1, 0.01])
def test_a_deep_model_meets_its_tolerance_in_few_trials(tolerance, rng, monkeypatch):
    def model(weights, x):
        for number, w in enumerate(weights):
            # One layer gets an outlier that its weights ignore.
            x += jnp.tanh((x.at[:, 0].set(1e4) if number == 29 else x) @ w) / 4
        return x

    weights = rng.normal(0, 0.2, (48, 32, 32)).astype(np.float32)
    weights[29, 0], weights[29, 1:] = 0, 10 * weights[29, 1:]
    *batches, unseen = rng.standard_normal((5, 64, 32), np.float32)
    monkeypatch.setattr(search, "_MULTIPLY_ADDS_FOR_TRIALS", 0)
    monkeypatch.setattr(search, "_FEWEST_TRIALS", 14)
    trials, error = [], Judge.error
    monkeypatch.setattr(Judge, "error", lambda *args: trials.append(1) or error(*args))
    qmodel, qweights = jaxint8.quantize(
        model, list(weights), data=batches, remedies=False, tolerance=tolerance
    )
    report = jaxint8.report(qmodel)
    in_float = [row.name for row in report.layers if row.mode == "float"]
    assert len(trials) < len(weights) and report.output_error <= tolerance
    assert in_float == ["29"] if tolerance == 0.1 else 1 < len(in_float) < len(weights)
    expected = model(weights, jnp.asarray(unseen))
    actual = qmodel(qweights, jnp.asarray(unseen))
    assert np.linalg.norm(actual - expected) < 1.5 * tolerance * np.linalg.norm(expected)
