"""An unusual part of an input harms only the outputs of a convolution that read it."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.ndimage import gaussian_filter

import jaxint8

pytestmark = pytest.mark.filterwarnings("ignore:.*(be faster|stay in float)")


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def quantized(model, data, **options):
    """The jitted INT8 model, the float one, and the report."""
    variables = model.init(jax.random.key(0), data[:1])
    qmodel, qvariables = jaxint8.quantize(model, variables, data=data, **options)
    runs = (qmodel, qvariables), (model, variables)
    calls = [jax.tree_util.Partial(jax.jit(own.apply), its) for own, its in runs]
    return *calls, jaxint8.report(qmodel)


def stack(window, **options):
    middle = nn.Conv(16, window, feature_group_count=16, **options)
    first, last = (nn.Conv(16, window, **options) for _ in range(2))
    return nn.Sequential([first, nn.relu, middle, nn.relu, last])


@pytest.fixture(scope="module", params=[(40,), (20, 20)])
def net(request):
    """Each output reads the 7 inputs from its own place on, along each axis."""
    model = stack((3,) * len(request.param), padding="VALID")
    data = normal(32, *request.param, 6)
    return *quantized(model, data)[:2], normal(2, *request.param, 6, seed=1)


@pytest.mark.parametrize("unusual", [1e3, -100, 1e-3, 0, np.nan, np.inf])
def test_an_unusual_region_harms_no_other_output(net, relative_error, unusual):
    run, exact, x = net
    changed = x.copy()
    changed[:, -2:] *= unusual
    assert relative_error(run(changed)[:, :-2], exact(x)[:, :-2]) < 0.03


@pytest.mark.parametrize("faint", [np.s_[:], np.s_[:, :10], np.s_[..., :10, :]])
def test_faint_parts_are_accurate_beside_ordinary_ones(net, relative_error, faint):
    run, exact, x = net
    changed = x.copy()
    changed[faint] *= 0.02
    changed[:, -1, -1] = x[:, -1, -1]
    inside = (slice(None), *[slice(4)] * (x.ndim - 2))
    assert relative_error(run(changed)[inside], exact(changed)[inside]) < 0.03


@pytest.mark.parametrize("change", ["faint", "blurred"])
def test_a_faint_or_blurred_picture_is_as_accurate_as_under_dynamic(relative_error, change):
    def edges(key, shape, dtype):
        kernel = nn.initializers.lecun_normal()(key, shape, dtype)
        return kernel - kernel.mean((0, 1))

    model, data = nn.Conv(16, (3, 3), padding="VALID", kernel_init=edges), normal(32, 16, 16, 3)
    x = 0.5 * data[:4] if change == "faint" else 2 * gaussian_filter(data[:4], (0, 1, 1, 0))
    (auto, exact, _), (dynamic, _, _) = (
        quantized(model, data, activations=own) for own in ("auto", "dynamic")
    )
    assert relative_error(auto(x), exact(x)) < 1.1 * relative_error(dynamic(x), exact(x))
    assert relative_error(auto(data), dynamic(data)) > 1e-3  # Ordinary ones take the usual range.


def test_the_xla_backend_finds_the_same_images_unusual(monkeypatch):
    model, data = nn.Conv(16, (3, 3)), normal(32, 16, 16, 8)
    qmodel, qvariables = jaxint8.quantize(model, model.init(jax.random.key(0), data), data=data)
    x = data[:24] * np.geomspace(0.5, 1.5, 24, dtype=np.float32)[:, None, None, None]
    for at in range(8):
        x[12 + at, :1, : 2 * at] *= 0.01
    expected = qmodel.apply(qvariables, x)
    monkeypatch.setenv("JAXINT8_BACKEND", "xla")
    differences = np.abs(qmodel.apply(qvariables, x) - expected)
    assert np.median(differences, (1, 2, 3)).max() < 1e-5


def padded_in_front(x):
    return jnp.pad(x, [(0, 0), (2, 0), (1, 1), (0, 0)], "edge")


def masked(*window):
    mask = np.ones((*window, 16, 16), np.float32)
    mask[-1] = 0
    return nn.Conv(16, window, mask=mask)


CAUSAL = {
    "sequence": (stack((3,), padding="CAUSAL", kernel_dilation=2), (32,)),
    "masked sequence": (masked(3), (32,)),
    "column": (stack((3, 1), padding=[(2, 0), (0, 0)]), (32, 1)),
    "spectrogram": (stack((3, 3), padding=[(2, 0), (1, 1)]), (32, 8)),
    "padded first": (nn.Sequential([padded_in_front, nn.Conv(16, (3, 3), padding=0)]), (32, 8)),
    "masked image": (nn.Sequential([nn.Conv(16, (1, 1)), masked(3, 3)]), (32, 8)),
}


@pytest.mark.parametrize("name", CAUSAL)
def test_causal_outputs_never_depend_on_later_inputs(name):
    model, sizes = CAUSAL[name]
    (run, _, report), x = quantized(model, normal(16, *sizes, 16)), normal(1, *sizes, 16, seed=1)
    assert report.int8_share == 1
    # A mask multiplies by zero, so NaN behind it spreads in float too.
    for later in (100, 0.01, 0, *[np.nan] * ("masked" not in name)):
        changed = np.concatenate([x[:, :20], later * x[:, 20:]], 1)
        np.testing.assert_array_equal(run(changed)[:, :20], run(x)[:, :20])


def test_uneven_padding_for_a_stride_is_not_taken_for_causal():
    model = nn.Conv(16, (3, 3), 2, padding=[(1, 0), (1, 0)])
    assert quantized(model, normal(16, 12, 12, 8))[2].layers[0].range


def test_a_mask_that_orders_the_channels_stays_in_float():
    mask = np.ones((3, 16, 16), np.float32)
    mask[2], mask[1] = 0, np.triu(mask[1])
    run, _, report = quantized(nn.Conv(16, 3, mask=mask), x := normal(16, 32, 16))
    changed = x * np.where(np.arange(16) < 8, 1, 100).astype(np.float32)
    np.testing.assert_array_equal(run(changed)[:, 0, :8], run(x)[:, 0, :8])
    assert "mask hides" in report.layers[0].reason
