"""The default call must hold on data that calibration did not see."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file

import jaxint8

pytestmark = pytest.mark.filterwarnings("ignore:.*(be faster|stay in float)")
MLP = nn.Sequential([nn.Dense(96), nn.relu, nn.Dense(24)])


@pytest.fixture
def normal(rng):
    return lambda *shape: rng.standard_normal(shape, np.float32)


@pytest.fixture
def errors(relative_error):
    """Quantizes at the defaults, and gives the report and the error on each test."""

    def run(model, data, *tests, variables=None, **options):
        variables = variables or model.init(jax.random.key(0), tests[0])
        qmodel, qvariables = jaxint8.quantize(model, variables, data=data, **options)
        pairs = [(qmodel.apply(qvariables, x), model.apply(variables, x)) for x in tests]
        return jaxint8.report(qmodel), *(relative_error(*pair) for pair in pairs)

    return run


@pytest.mark.parametrize("offset", [0, 2])
def test_louder_and_quieter_inputs(normal, errors, offset):
    test = offset + normal(300, 48)
    report, *found = errors(
        MLP, offset + normal(1024, 48), *(s * test for s in (1e-3, 0.1, 5, 1e3))
    )
    assert report.int8_share == 1 and max(found) < 0.03


@pytest.mark.parametrize("hot", [1, 3])
def test_sparse_inputs_with_channels_that_were_never_seen(rng, errors, hot):
    rows = np.eye(800, dtype=np.float32)[rng.integers(0, 800, (hot, 1400))].sum(0)
    report, found = errors(MLP, rows[:400], rows[400:])
    assert report.int8_share == 1 and found < 0.03 and found < 1.2 * report.output_error


@pytest.mark.parametrize(("before", "after"), [(30, 10), (0, 4), (5, -5)])
def test_a_constant_channel_changes(normal, errors, before, after):
    data, test = normal(1024, 48), normal(300, 48)
    data[:, :2], test[:, :2] = before, after
    report, found = errors(MLP, data, test)
    assert report.int8_share == 1 and found < 0.04


def test_a_quiet_channel_wakes_up(normal, errors):
    mixing = normal(6, 48)
    data = normal(1024, 6) @ mixing
    data[:, :8] *= 1e-3
    report, found = errors(MLP, data, normal(300, 6) @ mixing)
    assert "error feedback" in report.layers[0].remedies and found < 0.04


@pytest.mark.parametrize("loudness", [10, 1000])
@pytest.mark.parametrize(
    "layer", [nn.Dense(24), nn.Conv(24, 3), nn.Conv(48, (3, 3), feature_group_count=48)]
)
def test_loud_channels_go_quiet(normal, errors, layer, loudness):
    data, test = normal(32, 6, 6, 48), normal(8, 6, 6, 48)
    data[..., :4] *= loudness
    (_, plain), (_, found) = (errors(layer, data, test, remedies=own) for own in (False, True))
    assert found < max(2.5 * plain, 0.04)


@pytest.mark.parametrize("scaled", [lambda x: x / 255, lambda x: jnp.log1p(x / 8) / 3])
def test_dark_pixels_that_come_as_integers(rng, errors, scaled):
    data, dark = (rng.integers(0, most, (512, 48), np.uint8) for most in (256, 4))
    report, found = errors(nn.Sequential([scaled, nn.Dense(24)]), data, dark)
    assert report.int8_share == 1 and found < 0.02


@pytest.mark.parametrize("norm", [nn.LayerNorm(), nn.RMSNorm(), None])
def test_an_offset_is_removed_unasked_only_behind_a_norm_of_tokens(rng, norm, tmp_path):
    table = nn.Embed(512, 48, embedding_init=lambda *args: 3 + jax.random.normal(*args) / 2)
    layers = [table, nn.Dense(24)] if norm is None else [table, norm, lambda x: x + 3, nn.Dense(24)]
    model, ids = nn.Sequential(layers), rng.integers(0, 512, (64, 8))
    variables = model.init(jax.random.key(0), ids)
    jaxint8.save(tmp_path / "model", *jaxint8.quantize(model, variables, data=ids))
    centres = [own[0] for name, own in load_file(tmp_path / "model").items() if "smoothing" in name]
    assert np.any(centres) == (norm is not None)


def test_the_guard_centres_a_large_offset_before_it_gives_up(normal, errors):
    report, found = errors(nn.Dense(24), 300 + normal(1024, 48), 300 + normal(99, 48))
    assert (
        report.int8_share == 1
        and found < 1e-3
        and "like the calibration data" in report.layers[0].reason
    )


@pytest.mark.parametrize("form", ["one batch", "rows", "repeats"])
def test_the_reported_error_is_from_rows_that_nothing_was_fitted_to(normal, errors, form):
    # With fewer rows than channels, error feedback can make the fitted rows almost exact.
    mixing = normal(200, 400) * np.geomspace(1, 0.05, 200, dtype=np.float32)[:, None]
    x = normal(128, 200) @ mixing
    data = {"one batch": x, "rows": list(x[:, None]), "repeats": [x] * 6}[form]
    report, found = errors(nn.Dense(64), data, normal(500, 200) @ mixing)
    assert report.held_out_rows == 32 and 0.9 * found < report.output_error < 1.5 * found


def test_many_small_batches_are_all_judged(normal):
    class Labels(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.Dense(40)(x).argmax(-1)

    x = normal(400, 48)
    variables = Labels().init(jax.random.key(0), x)
    qmodel, qvariables = jaxint8.quantize(
        Labels(), variables, data=list(x[:, None]), tolerance=0.004
    )
    assert (qmodel.apply(qvariables, x) != Labels().apply(variables, x)).mean() <= 0.004


def test_one_ruined_column_is_seen(normal, relative_error):
    x, kernel = normal(1024, 48) * np.repeat(np.float32([1, 1e-4]), 24), normal(48, 64)
    kernel[:24, 5] = 0
    model, variables = nn.Dense(64, use_bias=False), {"params": {"kernel": kernel}}
    qmodel, qvariables = jaxint8.quantize(model, variables, data=x)
    assert relative_error(qmodel.apply(qvariables, x)[:, 5], x @ kernel[:, 5]) < 0.25


def test_a_few_ruined_rows_are_seen(normal, errors):
    x = normal(1024, 48)
    x[::30] *= 1e-3
    report, found = errors(nn.Dense(32), x, x[::30], activations="static")
    assert report.layers[0].mode == "dynamic" and found < 0.03


class Experts(nn.Module):
    """The sign of the first feature routes a row. Each expert sees zeros for the other's."""

    @nn.compact
    def __call__(self, x):
        routes = jnp.stack([x[:, :1] < 0, x[:, :1] >= 0])
        stack = nn.vmap(nn.Dense, variable_axes={"params": 0}, split_rngs={"params": True})
        return stack(24, use_bias=False)(routes * x).sum(0)


@pytest.mark.parametrize("activations", ["auto", "static"])
@pytest.mark.parametrize("routed", [0, 3])
def test_an_expert_that_was_hardly_used(normal, errors, activations, routed):
    data, test = normal(1024, 48), 3 * normal(200, 48)
    data[:, 0], test[:, 0] = -abs(data[:, 0]), abs(test[:, 0])
    data[:routed, 0] *= -1
    report, found = errors(Experts(), data, test, activations=activations)
    assert report.int8_share == 1 and found < 0.03


def test_an_expert_that_never_ran_takes_inputs_in_any_units(normal, errors):
    data, test = normal(1024, 48), normal(200, 48)
    data[:, 0], test[:, 0], test[:, 1:3] = -abs(data[:, 0]), abs(test[:, 0]), 1e4 * test[:, 1:3]
    variables = Experts().init(jax.random.key(0), test)
    units = np.ones((48, 1), np.float32)
    units[1:3, 0] = 0, 1e-4
    variables = jax.tree.map(lambda kernel: kernel.at[1].multiply(units), variables)
    report, found = errors(Experts(), data, test, variables=variables)
    assert report.int8_share == 1 and found < 0.03


def test_experts_in_one_contraction_do_too(normal, relative_error):
    def mixture(weights, x, ids):
        return jnp.einsum("ebd,edf->bf", jax.nn.one_hot(ids, 3).T[..., None] * x, weights)

    units = np.where(np.arange(48) < 2, 1e3, 1).astype(np.float32)
    weights, x, ids = normal(3, 48, 24), normal(512, 48), np.arange(512) % 2
    weights[2] /= units[:, None]
    qmixture, qweights = jaxint8.quantize(mixture, weights, data=[(x, ids)])
    test = x * units, np.full(512, 2)
    assert relative_error(qmixture(qweights, *test), mixture(weights, *test)) < 0.04


def test_examples_that_depend_on_each_other_are_not_cut_apart(normal):
    class Graph(nn.Module):
        @nn.compact
        def __call__(self, nodes, edges):
            return nn.Dense(24)(nodes[edges[0]] - nodes[edges[1]])

    batch = normal(200, 6) @ normal(6, 48), np.arange(600).reshape(2, 300) * 7 % 200
    variables = Graph().init(jax.random.key(0), *batch)
    with pytest.warns(jaxint8.QuantizationWarning, match="No examples were held out"):
        qmodel, _ = jaxint8.quantize(Graph(), variables, data=[batch])
    assert jaxint8.report(qmodel).held_out_rows == 0 and "held out" in str(jaxint8.report(qmodel))


def test_time_major_sequences_are_cut_along_their_batch(normal, errors):
    model = nn.RNN(nn.GRUCell(16), time_major=True)
    assert errors(model, normal(10, 8, 16), normal(10, 2, 16))[0].held_out_rows == 20


@pytest.mark.parametrize("shape", [(2, 200, 48), (10, 48)])
def test_too_little_data_is_named(normal, errors, shape):
    with pytest.warns(jaxint8.QuantizationWarning, match="too little data"):
        report, _ = errors(MLP, normal(*shape), normal(*shape))
    assert "too little data" in str(report)


def test_the_worst_output_is_named(normal):
    class Pair(nn.Module):
        @nn.compact
        def __call__(self, x):
            return x, {"fine": nn.Dense(16)(x), "coarse": nn.Dense(16)(x.at[:, 0].set(40))}

    x = jnp.asarray(normal(256, 48))
    variables = Pair().init(jax.random.key(0), x)
    quantized = jaxint8.quantize(Pair(), variables, data=x, tolerance=None, remedies=False)
    for result in (
        jaxint8.report(quantized[0]),
        jaxint8.compare(Pair(), variables, *quantized, data=x),
    ):
        assert result.worst_output == "output[1]['coarse']" and result.worst_output in str(result)


def test_products_of_one_input_share_their_smoothing(normal, tmp_path):
    x = normal(16, 20, 32) * np.geomspace(0.3, 30, 32, dtype=np.float32)
    model = nn.MultiHeadDotProductAttention(2)
    qmodel, qvariables = jaxint8.quantize(
        model, model.init(jax.random.key(0), x), data=x, tolerance=None
    )
    assert len(jax.tree.leaves(qvariables)) == 8  # Weights and a bias for each.
    jaxint8.save(tmp_path / "model", qmodel, qvariables)
    tensors = load_file(tmp_path / "model")
    query, key, value = (tensors[f"layers/{n}/input/smoothing"] for n in ("query", "key", "value"))
    assert (query == key).all() and (query == value).all()
