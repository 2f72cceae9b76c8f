"""State is never dropped or ignored without a word."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx, serialization

import jaxint8
from jaxint8 import QuantizationWarning

KEY = jax.random.key(0)


class Net(nnx.Module):
    def __init__(self, seed=0, epsilon=1e-5):
        rngs = nnx.Rngs(seed)
        self.up, self.drop = nnx.Linear(16, 16, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)
        self.norm = nnx.BatchNorm(16, epsilon=epsilon, rngs=rngs)

    def __call__(self, x, **modes):
        x = self.drop(self.up(x), deterministic=modes.get("deterministic"))
        return self.norm(x, use_running_average=modes.get("use_running_average"))


def evaluating(**options):
    model = Net(**options)
    model.eval()
    return model


def quantize(model, *variables, data, **options):
    return jaxint8.quantize(model, *variables, data=data, tolerance=None, **options)


@pytest.mark.parametrize(
    ("modes", "name"), [({"deterministic": True}, "norm"), ({"use_running_average": True}, "drop")]
)
def test_training_mode_is_named(x, modes, name):
    with pytest.warns(QuantizationWarning, match=rf"'{name}' ran in training mode.*eval\(\)"):
        quantize(Net(), data={"x": x} | modes)


def test_a_call_that_switches_training_off_is_not_warned_about(x):
    modes = {"deterministic": True, "use_running_average": True}
    assert jaxint8.report(quantize(Net(), data={"x": x} | modes)).output_error < 0.05


def test_evaluation_mode_is_saved_and_other_differences_are_named(x, tmp_path):
    qmodel = quantize(evaluating(), data=x)
    jaxint8.save(tmp_path / "model", qmodel)
    np.testing.assert_array_equal(
        jaxint8.load(tmp_path / "model", nnx.eval_shape(Net))(x), qmodel(x)
    )
    with pytest.warns(QuantizationWarning, match="norm.epsilon was 1e-05 and is now 0.1"):
        jaxint8.load(tmp_path / "model", Net(epsilon=0.1))


def test_new_float_weights_are_refused(x, tmp_path):
    qmodel = quantize(evaluating(), data=x)
    nnx.update(qmodel, nnx.state(Net(1), nnx.Param))
    for use in (lambda: qmodel(x), lambda: jaxint8.save(tmp_path / "model", qmodel)):
        with pytest.raises(ValueError, match=r"'up' is quantized.*quantize that again"):
            use()


def test_the_float_models_buffers_are_its_own(x, build, api):
    module = nn.Sequential([nn.Dense(16), nn.LayerNorm()]) if api == "linen" else evaluating()
    model = build(module, x)
    quantized = model.quantize(x)
    before = quantized(x)
    for leaf in jax.tree.leaves(model.state):
        leaf.delete()
    np.testing.assert_array_equal(quantized(x), before)


def test_variables_restored_into_another_template(rng, backend):
    x = (rng.standard_normal((256, 16)) * np.geomspace(0.1, 100, 16)).astype(np.float32)
    model = nn.Dense(16)
    variables = model.init(KEY, x)
    qmodel, template = quantize(model, variables, data=x, remedies=False)

    def restore(**options):
        other, saved = quantize(model, variables, data=x, **options)
        return serialization.from_bytes(template, serialization.to_bytes(saved)), other.apply(
            saved, x
        )

    # A smoothing is bundled with its weights, and so cannot be dropped.
    restored, expected = restore(remedies=True)
    np.testing.assert_array_equal(qmodel.apply(restored, x), expected)
    restored, _ = restore(remedies=False, activations="static")
    with pytest.raises(ValueError, match="made for other arrays"):
        qmodel.apply(restored, x)
    if backend == "xla":
        assert np.isnan(jax.jit(qmodel.apply)(restored, x)).all()
    else:
        with pytest.raises(Exception, match="made for other arrays"):
            jax.jit(qmodel.apply)(restored, x).block_until_ready()


def test_a_stale_array_left_by_an_update_is_refused(x):
    qmodel = quantize(evaluating(), data=x, activations="static")
    nnx.update(qmodel, nnx.state(quantize(evaluating(), data=x)))
    with pytest.raises(ValueError, match="made for other arrays"):
        qmodel(x)


def test_a_file_with_weights_that_the_model_ignores_is_refused(x, tmp_path):
    class Gained(nn.Module):
        gains: bool

        @nn.compact
        def __call__(self, x):
            x = nn.remat(nn.Dense)(16)(x)
            return x * self.param("gain", nn.initializers.ones, 16) if self.gains else x

    variables = Gained(True).init(KEY, x)
    jaxint8.save(tmp_path / "used", *quantize(Gained(True), variables, data=x))
    with pytest.raises(ValueError, match=r"another model.*does not use the file's 'gain'"):
        jaxint8.load(tmp_path / "used", Gained(False))
    jaxint8.save(tmp_path / "unused", *quantize(Gained(False), variables, data=x))
    assert "gain" in jaxint8.load(tmp_path / "unused", Gained(False))[1]["params"]


def test_compare_does_not_measure_another_method(x):
    class Two(Net):
        def __call__(self, x):
            return x

    model = Two()
    qmodel = quantize(model, data=x, method=lambda m, x: m.up(x))
    with pytest.raises(ValueError, match="runs no quantized layer"):
        jaxint8.compare(model, qmodel, data=x)


@pytest.mark.parametrize(("value", "refused"), [(-jnp.inf, False), (jnp.nan, True)])
def test_variables_that_are_not_finite(x, value, refused):
    class Masked(Net):
        def __call__(self, x):
            return jax.nn.softmax(self.up(x) + self.mask[...])

    model = Masked()
    model.mask = nnx.Variable(jnp.zeros(16).at[0].set(value))
    if refused:
        with pytest.raises(ValueError, match="'mask' hold NaN"):
            quantize(model, data=x)
    else:
        np.testing.assert_allclose(quantize(model, data=x)(x), model(x), atol=0.02)
