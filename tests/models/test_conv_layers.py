import pickle

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxint8

pytestmark = pytest.mark.filterwarnings("ignore:.*(be faster|stay in float)")
CAUSAL = np.float32(np.broadcast_to(np.array([1, 1, 0])[:, None, None], (3, 12, 24)))
OPTIONS = [
    ("Conv", {"kernel_size": (3, 3)}),
    ("Conv", {"kernel_size": 4, "strides": 2, "use_bias": False}),
    ("Conv", {"kernel_size": 3, "padding": "CAUSAL", "kernel_dilation": 2}),
    ("Conv", {"kernel_size": (2, 3), "padding": "REFLECT", "feature_group_count": 3}),
    ("Conv", {"kernel_size": (3, 3), "padding": "CIRCULAR", "feature_group_count": 12}),
    ("Conv", {"kernel_size": (2, 1, 2), "padding": 1, "input_dilation": 2}),
    ("Conv", {"kernel_size": 3, "mask": CAUSAL}),
    ("ConvTranspose", {"kernel_size": (3, 4), "strides": (2, 2)}),
    ("ConvTranspose", {"kernel_size": (2, 3), "strides": (3, 2), "padding": "VALID"}),
    ("ConvTranspose", {"kernel_size": 3, "strides": 2, "padding": 1, "transpose_kernel": True}),
]


@pytest.fixture
def normal(rng):
    return lambda *shape: rng.standard_normal(shape, np.float32)


class Net(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.relu(nn.BatchNorm(True)(nn.Conv(16, (3, 3), use_bias=False, name="stem")(x)))
        y = nn.relu(nn.Conv(16, (3, 3), feature_group_count=16, name="depthwise")(x))
        x = nn.max_pool(nn.relu(x + nn.Conv(16, (1, 1), name="mix")(y)), (2, 2), (2, 2))
        return nn.Conv(24, (3, 3), name="head")(x)


@pytest.fixture(scope="module")
def net():
    data = list(np.random.default_rng(1).standard_normal((4, 8, 12, 12, 3), np.float32))
    variables = jax.jit(Net().init)(jax.random.key(0), data[0])
    return Net(), variables, data, *jaxint8.quantize(Net(), variables, data=data)


@pytest.mark.parametrize("api", ["linen", "nnx"])
@pytest.mark.parametrize(("name", "options"), OPTIONS)
@pytest.mark.slow
def test_options_survive_quantize_and_a_file(api, name, options, normal, relative_error, tmp_path):
    x = normal(16, *[6] * np.size(options["kernel_size"]), 12)
    options = options | {"bias_init": nn.initializers.normal(0.5)}
    if api == "linen":
        model = getattr(nn, name)(24, **options)
        variables = model.init(jax.random.key(0), x)
        quantized = jaxint8.quantize(model, variables, data=x)
        jaxint8.save(tmp_path / "model", *quantized)
        qmodel, qvariables = jaxint8.load(tmp_path / "model", model)
        assert "kernel" not in qvariables["params"]
        x = normal(2, *x.shape)
        pairs = (model, variables), quantized, (qmodel, qvariables)
        expected, found, loaded = (own.apply(its, x) for own, its in pairs)
    else:
        model = getattr(nnx, name)(12, 24, **options, rngs=nnx.Rngs(0))
        quantized = jaxint8.quantize(model, data=x)
        jaxint8.save(tmp_path / "model", quantized)
        qmodel = jaxint8.load(tmp_path / "model", model)
        x = normal(*x.shape[1:])
        expected, found, loaded = model(x), nnx.jit(lambda own: own(x))(quantized), qmodel(x)
    assert jaxint8.report(qmodel).int8_share == 1
    assert found.shape == expected.shape and 0 < relative_error(found, expected) < 0.03
    np.testing.assert_array_equal(loaded, found)


@pytest.mark.parametrize("api", ["linen", "nnx"])
def test_the_drop_in_trains_and_freezes(api, normal, relative_error):
    x, options = normal(16, 9, 12), {"kernel_size": 3, "strides": 2, "mask": CAUSAL}
    if api == "linen":
        models = jaxint8.linen.QuantConv(24, **options), nn.Conv(24, **options)
        params, calls = models[1].init(jax.random.key(0), x), [model.apply for model in models]
        qmodel, qvariables = jaxint8.quantize(models[0], params, data=x)
        frozen = qmodel.apply(qvariables, x)
    else:
        models = [
            cls(12, 24, **options, rngs=nnx.Rngs(0)) for cls in (jaxint8.nnx.QuantConv, nnx.Conv)
        ]
        splits = [nnx.split(model, nnx.Param, ...) for model in models]
        calls = [lambda p, x, own=own: nnx.merge(own[0], p, own[2])(x) for own in splits]
        params, frozen = splits[0][1], jaxint8.quantize(models[0], data=x)(x)
    expected = calls[1](params, x)
    assert 0 < relative_error(calls[0](params, x), expected) < 0.03
    assert relative_error(frozen, expected) < 0.03
    gradients = (
        jax.grad(lambda *a, f=f: jnp.square(f(*a)).sum(), (0, 1))(params, x) for f in calls
    )
    assert max(map(relative_error, *map(jax.tree.leaves, gradients))) < 0.03


def test_a_network_is_one_call_and_is_reported(net):
    model, variables, data, qmodel, qvariables = net
    report = jaxint8.report(qmodel)
    assert [(row.kind, row.mode) for row in report.layers] == [("conv", "dynamic")] * 4
    assert report.layers[0].multiply_adds == 8 * 12 * 12 * 27 * 16
    assert "1 network (4 convolutions, 1 batch norm" in str(report)
    assert jax.jit(qmodel.apply).lower(qvariables, data[0]).as_text().count("@jaxint8_") == 1
    compared = jaxint8.compare(model, variables, qmodel, qvariables, data=data)
    assert [row.name for row in compared.layers if row.calls and row.seconds > 0] == [
        *("stem", "depthwise", "mix", "head")
    ]


@pytest.mark.parametrize("run", [jax.jit, lambda f: f])
def test_louder_quieter_and_larger_images_lose_nothing(net, normal, relative_error, run):
    model, variables, _, qmodel, qvariables = net
    x = normal(5, 17, 20, 3) * np.float32([1, 3, 1e3, 0.1, 1e-4])[:, None, None, None]
    found, expected = run(qmodel.apply)(qvariables, x), model.apply(variables, x)
    assert max(map(relative_error, found, expected)) < 0.04
    np.testing.assert_array_equal(run(qmodel.apply)(qvariables, x[1:2]), found[1:2])


def test_the_xla_backend_and_a_pickle_agree(net, monkeypatch, relative_error):
    _, _, data, qmodel, qvariables = net
    x = data[0] * np.float32([1, 1, 1, 1, 5, 5, 0.1, 0.1])[:, None, None, None]
    expected = jax.jit(qmodel.apply)(qvariables, x)
    monkeypatch.setenv("JAXINT8_BACKEND", "xla")
    copy, variables = pickle.loads(pickle.dumps((qmodel, qvariables)))
    assert relative_error(jax.jit(copy.apply)(variables, x), expected) < 0.002


def test_static_ranges_clip_and_compare_says_so(net):
    model, variables, data, _, _ = net
    quantized = jaxint8.quantize(model, variables, data=data, activations="static")
    assert {row.mode for row in jaxint8.report(quantized[0]).layers} == {"static"}
    clipped = jaxint8.compare(model, variables, *quantized, data=[4 * data[0]]).clipped
    assert clipped["stem:input"] > 0.2


def test_the_guard_moves_layers_to_our_float_form(net, relative_error, tmp_path):
    model, variables, data, _, _ = net
    jaxint8.calibrate(model, variables, data=data).save(tmp_path / "calibration")
    calibration, rules = (
        jaxint8.Calibration.load(tmp_path / "calibration"),
        [jaxint8.Rule("mix", skip=True)],
    )
    quantized = jaxint8.quantize(
        model, variables, calibration=calibration, tolerance=1e-4, rules=rules
    )
    jaxint8.save(tmp_path / "model", *quantized)
    qmodel, qvariables = jaxint8.load(tmp_path / "model", model)
    assert {row.mode for row in jaxint8.report(qmodel).layers} == {"float"}
    lowered = jax.jit(qmodel.apply).lower(qvariables, data[0])
    assert lowered.as_text().count("stablehlo.convolution") == 1  # The one that was skipped.
    assert (
        relative_error(lowered.compile()(qvariables, data[0]), model.apply(variables, data[0]))
        < 1e-5
    )


def test_channels_of_very_different_sizes(normal, relative_error):
    sizes = np.float32(10 ** np.linspace(-0.5, 2, 16))
    model, x = nn.Conv(16, (3, 3), feature_group_count=16), normal(40, 8, 8, 16) * sizes
    variables = model.init(jax.random.key(0), x)
    qmodel, qvariables = jaxint8.quantize(model, variables, data=x[:32])
    found, expected = qmodel.apply(qvariables, x[32:]), model.apply(variables, x[32:])
    assert jaxint8.report(qmodel).int8_share == 1
    assert relative_error(found / sizes, expected / sizes) < 0.03


class Masked(nn.Module):
    last: int = 2

    @nn.compact
    def __call__(self, x):
        return nn.Conv(24, 3, mask=jnp.ones((3, 12, 24)).at[self.last].set(0))(x)


def test_a_mask_that_is_built_in_the_call(normal, tmp_path):
    x = np.cumsum(normal(32, 20, 12), 1)  # Correlated, which invites error feedback.
    qmodel, qvariables = jaxint8.quantize(
        Masked(), Masked().init(jax.random.key(0), x), data=x, activations="static"
    )
    changed = x.copy()
    changed[:, 10:] = 0
    before, after = (qmodel.apply(qvariables, own)[:, :10] for own in (x, changed))
    assert jaxint8.report(qmodel).int8_share == 1
    np.testing.assert_array_equal(before, after)
    jaxint8.save(tmp_path / "model", qmodel, qvariables)
    with pytest.raises(ValueError, match="for another model"):
        jaxint8.load(tmp_path / "model", Masked(last=0))


def test_a_scanned_stack(normal, relative_error):
    class Block(nn.Module):
        @nn.compact
        def __call__(self, x, _):
            return x + nn.relu(nn.Conv(16, 3)(x)), None

    model = nn.scan(Block, variable_axes={"params": 0}, split_rngs={"params": True}, length=3)()
    x = normal(32, 20, 16)
    variables = model.init(jax.random.key(0), x, None)
    qmodel, qvariables = jaxint8.quantize(model, variables, data=[(x, None)])
    found, expected = jax.jit(qmodel.apply)(qvariables, x, None), model.apply(variables, x, None)
    assert jaxint8.report(qmodel).int8_share == 1 and relative_error(found[0], expected[0]) < 0.03


@pytest.mark.parametrize(
    ("layer", "reason"),
    [
        (nn.ConvLocal(16, 3), "a kernel for each pixel"),
        (nn.Conv(16, 3, conv_general_dilated_cls=lambda: jax.lax.conv_general_dilated), "custom"),
    ],
)
def test_what_stays_in_float_says_why(layer, reason, normal):
    model, x = nn.Sequential([layer, nn.Dense(64)]), normal(32, 6, 8)
    qmodel, _ = jaxint8.quantize(model, model.init(jax.random.key(0), x), data=x)
    (row,) = (row for row in jaxint8.report(qmodel).layers if row.kind == "conv")
    assert row.mode == "float" and reason in row.reason
