"""The guard sees every batch, and the layers behind whatever a model does last."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxint8

pytestmark = pytest.mark.filterwarnings("ignore:.*(be faster|stay in float)")


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


# Noise along these directions leaves the float product alone, and ruins the INT8 one.
IGNORED = np.linalg.qr(normal(48, 24, seed=1))[0].T
FRAGILE = (np.eye(48, dtype=np.float32) - IGNORED.T @ IGNORED) @ normal(48, 32, seed=2) / 5
PARAMS = {"fragile": FRAGILE, "robust": normal(32, 32, seed=3) / 6}


def noisy(*shape, loudness=50):
    return normal(*shape, 48, seed=4) + loudness * normal(*shape, 24, seed=5) @ IGNORED


def head(p, x):
    return x @ p["fragile"]


HIDING = {
    "mean": lambda p, x: jax.nn.logsumexp(head(p, x), -1).mean(),
    "mean of a later layer": lambda p, x: jnp.square(head(p, x) @ p["robust"] + 9).mean(),
    "argmax": lambda p, x: (head(p, x) + 9 * (np.arange(32) == 0)).argmax(-1),
    "concatenation": lambda p, x: jnp.concatenate([x, head(p, x)], -1).reshape(len(x), 1, -1).mT,
    "skip connection": lambda p, x: x[..., :32] + head(p, x),
    "scan": lambda p, x: jax.lax.scan(lambda c, x: (c + head(p, x).max(), None), 99.0, x)[0],
}


@pytest.mark.parametrize("name", HIDING)
def test_a_ruined_head_is_seen(name, relative_error):
    def model(p, x, hides=True):
        return HIDING[name](p, x) if hides else head(p, x)

    x = noisy(32, 8)
    qmodel, qparams = jaxint8.quantize(model, PARAMS, data=x)
    assert relative_error(qmodel(qparams, x, False), head(PARAMS, x)) < 0.1


def test_unguarded_damage_to_a_hidden_head_is_reported():
    x, model = noisy(32, 8), HIDING["mean"]
    quantized = jaxint8.quantize(model, PARAMS, data=x, tolerance=None, remedies=False)
    for result in jaxint8.report(quantized[0]), jaxint8.compare(model, PARAMS, *quantized, data=x):
        assert result.output_error > 0.3 and result.worst_output == "layer 'fragile'"


@pytest.mark.parametrize("name", HIDING)
def test_a_sound_head_stays_in_int8(name):
    qmodel, _ = jaxint8.quantize(HIDING[name], PARAMS, data=noisy(32, 8, loudness=0))
    assert jaxint8.report(qmodel).int8_share == 1


@pytest.mark.parametrize("hard", [0, 19])
def test_the_one_hard_batch_of_many_shapes(hard, relative_error):
    data = [noisy(16, 1 + at, loudness=50 * (at == hard)) for at in range(20)]
    qhead, qparams = jaxint8.quantize(head, PARAMS, data=data)
    assert relative_error(qhead(qparams, data[hard]), head(PARAMS, data[hard])) < 0.1


def test_the_one_hard_batch_of_more_than_the_sample_holds(relative_error):
    data = [normal(256, 48, seed=seed) for seed in range(200)] + [noisy(256, loudness=15)]
    qhead, qparams = jaxint8.quantize(head, PARAMS, data=data)
    assert relative_error(qhead(qparams, data[-1]), head(PARAMS, data[-1])) < 0.1


@pytest.mark.parametrize("flags", [[False], [False, True]])
def test_a_branch_is_in_int8_only_if_it_ran(flags, relative_error, tmp_path):
    def model(p, x, other):
        return jax.lax.cond(other, lambda: head(p, 2 * x), lambda: head(p, x))

    data = [(normal(256, 48), np.array(flag)) for flag in flags]
    jaxint8.calibrate(model, PARAMS, data=data).save(tmp_path / "calibration")
    calibration = jaxint8.Calibration.load(tmp_path / "calibration")
    qmodel, qparams = jaxint8.quantize(model, PARAMS, calibration=calibration)
    assert jaxint8.report(qmodel).int8_share == (True in flags)
    if True not in flags:
        x = noisy(64)
        assert relative_error(qmodel(qparams, x, True), model(PARAMS, x, True)) < 1e-4
        assert "never took" in jaxint8.report(qmodel).layers[0].reason
