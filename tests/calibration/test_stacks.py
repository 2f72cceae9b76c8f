"""A scan over layers with one sensitive slice."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors

import jaxint8

pytestmark = pytest.mark.filterwarnings("ignore:.*(be faster|stay in float)")


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, spike):
        # The kernel ignores channel 0, but a spike there takes the whole 8-bit range.
        spiked = x.at[:, 0].set(spike * jnp.exp(2 * jnp.tanh(x[:, 1])))
        return x + nn.Dense(32, name="mix")(spiked), None


class Stack(nn.Module):
    @nn.compact
    def __call__(self, x):
        scan = nn.scan(Block, variable_axes={"params": 0}, split_rngs={"params": True})
        return scan(name="blocks")(jnp.asarray(x), jnp.array([0, 0, 1e12, 0]))[0]


@pytest.fixture
def x(rng):
    return rng.standard_normal((2, 256, 32), np.float32)


@pytest.fixture
def variables(x):
    variables = Stack().init(jax.random.key(0), x[0])
    mix = variables["params"]["blocks"]["mix"]
    mix["kernel"] = mix["kernel"].at[:, 0].set(0)
    return variables


@pytest.mark.slow
def test_only_that_slice_leaves_int8(x, variables, backend, relative_error, tmp_path):
    qmodel, qvariables = jaxint8.quantize(Stack(), variables, data=x[0])
    report, y = jaxint8.report(qmodel), jax.jit(qmodel.apply)(qvariables, x[1])
    assert report.int8_share == 0.75 and "slice [2]" in report.layers[0].reason
    assert relative_error(y, Stack().apply(variables, x[1])) < 0.03

    jaxint8.save(tmp_path / "model", qmodel, qvariables)
    with safetensors.safe_open(tmp_path / "model", "numpy") as file:
        assert file.metadata()["format_version"] == "3"
    loaded, loaded_variables = jaxint8.load(tmp_path / "model", Stack())
    np.testing.assert_array_equal(jax.jit(loaded.apply)(loaded_variables, x[1]), y)


def test_the_report_says_when_all_slices_must_go(x, variables):
    qmodel, _ = jaxint8.quantize(Stack(), variables, data=x[0], tolerance=1e-3)
    (row,) = jaxint8.report(qmodel).layers
    assert row.mode == "float" and "slice [2] is the worst" in row.reason and "all 4" in row.reason
