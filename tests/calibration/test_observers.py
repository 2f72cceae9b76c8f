import pickle

import numpy as np
import pytest

import jaxint8
from jaxint8.observers import MSE, Entropy, MinMax, Percentile

every_observer = pytest.mark.parametrize("make", [MinMax, Percentile, Entropy, MSE])


def observed(observer, *batches):
    for batch in batches:
        observer.update(np.asarray(batch, np.float32))
    return observer.range()


def squared_error(x, low, high):
    low, high = min(low, 0), max(high, 0)
    step = (high - low) / 255
    return np.mean((np.clip(np.round(x / step) * step, low, high) - x) ** 2)


def test_min_max_is_exact(rng):
    x = rng.standard_normal((3, 100, 8), np.float32)
    assert observed(MinMax(), *x) == (x.min(), x.max())


@pytest.mark.parametrize("percentile", [90, 99.9, 100])
def test_percentile_matches_numpy(rng, percentile):
    x = rng.lognormal(0, 2, (4, 5000, 8)) - 1
    expected = np.percentile(x, [100 - percentile, percentile])
    np.testing.assert_allclose(observed(Percentile(percentile), *x), expected, rtol=0.01)


@pytest.mark.parametrize("percentile", [0, 50, 101, float("nan")])
def test_percentile_rejects_nonsense(percentile):
    with pytest.raises(ValueError, match="percentile"):
        Percentile(percentile)


def test_mse_is_near_the_best_range(rng):
    x = rng.laplace(size=(50_000, 8))
    best = min(squared_error(x, -t, t) for t in np.linspace(4, 15, 23))
    assert squared_error(x, *observed(MSE(), x)) < 1.02 * best < squared_error(x, x.min(), x.max())


def test_entropy_clips_an_outlier_and_keeps_the_bulk(rng):
    x = rng.standard_normal((20_000, 8))
    x[0, 0] = 300
    low, high = observed(Entropy(), x)
    assert low < -3 and 3 < high < 60


@every_observer
def test_batch_order_does_not_matter(rng, make):
    batches = [rng.standard_normal((200, 8)) * scale for scale in (1e-3, 1, 50)]
    assert observed(make(), *batches) == observed(make(), *batches[::-1])


@every_observer
@pytest.mark.parametrize("value", [0.0, 3.5, -2.0])
def test_constant_data(make, value):
    assert observed(make(), np.full((10, 4), value)) == (value, value)


@every_observer
def test_lopsided_data_gets_a_lopsided_range(rng, make):
    low, high = observed(make(), np.maximum(rng.standard_normal((5000, 8)) * 10, -0.2))
    assert -0.21 < low <= 0 and high > 25


@every_observer
def test_nearly_all_zeros_keeps_a_range(make):
    x = np.zeros((50_000, 8))
    x[0, 0] = 2
    assert observed(make(), x)[1] > 1


@every_observer
def test_state_levels_off(rng, make):
    observer, sizes = make(), []
    for _ in range(2):
        observed(observer, *rng.uniform(1, 100, (30, 500, 8)))
        sizes.append(len(pickle.dumps(observer)))
    assert sizes[1] < 1.01 * sizes[0]


def test_a_users_own_observer_is_copied_for_each_input(mlp):
    class CountRows:
        rows = 0

        def update(self, values):
            self.rows += len(values)

        def range(self):
            return -1, self.rows

    model, variables, batches = mlp
    observer = CountRows()
    calibration = jaxint8.calibrate(model, variables, data=batches, observer=observer)
    assert dict(calibration) == {"dense0:input": (-1, 192), "dense1:input": (-1, 192)}
    assert observer.rows == 0


def test_an_observers_bad_range_names_the_input(mlp):
    class Backwards(MinMax):
        def range(self):
            return 1, -1

    with pytest.raises(ValueError, match="dense0:input"):
        jaxint8.calibrate(*mlp[:2], data=mlp[2], observer=Backwards())
