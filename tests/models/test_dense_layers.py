"""`quantize` on the stock layers that are one matrix product."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxint8


@pytest.mark.parametrize("use_bias", [True, False])
def test_a_dense_layer_at_top_level(api, build, rngs, x, use_bias):
    options = {"use_bias": use_bias}
    layer = nn.Dense(16, **options) if api == "linen" else nnx.Linear(16, 16, **options, rngs=rngs)
    model = build(layer, x)
    quantized = model.check(x, int8=["(model)"], calls=["dense"])
    assert quantized.error(model, x[0, 0]) < 0.05
    assert quantized(x[:0]).shape == (0, 5, 16)


def test_a_general_layer_sorts_its_axes(api, build, rngs, x):
    if api == "linen":
        layer = nn.DenseGeneral((2, 8), axis=(-1, 0))
    else:
        layer = nnx.LinearGeneral((3, 16), (2, 8), axis=(-1, 0), rngs=rngs)
    build(layer, x).check(x, int8=["(model)"], calls=["dense"])


@pytest.mark.parametrize(
    ("equation", "kernel", "bias"),
    [("...d,hdk->...hk", (2, 16, 8), (2, 8)), ("btd, dkth -> hbk", (16, 8, 5, 2), (2, 8))],
)
def test_an_einsum_that_is_a_plain_product(api, build, rngs, x, equation, kernel, bias):
    if api == "linen":
        layer = nn.Einsum(kernel, equation)
    else:
        layer = nnx.Einsum(equation, kernel, bias, rngs=rngs)
    build(layer, x).check(x, int8=["(model)"], calls=["dense"])


def test_an_einsum_whose_equation_comes_with_the_call(build, x):
    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.Einsum((8, 16), name="product")(x, "btd,kd->btk")

    build(Model(), x).check(x, int8=["product"], calls=["dense"])


PROJECTIONS = ["query", "key", "value", "out"]


def test_linen_attention_and_its_decode_cache(build, x):
    model = build(nn.MultiHeadDotProductAttention(2), x)
    quantized = model.check(x, int8=PROJECTIONS, calls=["dense"] * 4)
    whole = quantized(x, mask=nn.make_causal_mask(x[..., 0]))

    decoder = quantized.module.clone(decode=True)
    cache = build(model.module.clone(decode=True), x).variables["cache"]
    step = jax.jit(lambda variables, x: decoder.apply(variables, x, mutable=["cache"]))
    for t in range(x.shape[1]):
        y, changed = step(quantized.variables | {"cache": cache}, x[:, t : t + 1])
        cache = changed["cache"]
        np.testing.assert_allclose(y[:, 0], whole[:, t], atol=0.02)


def test_linen_attention_calibrated_while_decoding(build, x):
    model = build(nn.MultiHeadDotProductAttention(2, decode=True), x)
    quantized = model.quantize(data=[{"inputs_q": x[:, :1], "mutable": ["cache"]}])
    assert quantized.int8 == set(PROJECTIONS)
    assert 0 < quantized.error(model, x[:, :1], mutable=["cache"]) < 0.05


def test_nnx_attention_and_its_decode_cache(build, rngs, x):
    model = build(nnx.MultiHeadAttention(2, 16, decode=False, rngs=rngs))
    quantized = model.check(x, int8=PROJECTIONS, calls=["dense"] * 4)
    whole = quantized(x, mask=nnx.make_causal_mask(x[..., 0]))

    quantized.module.init_cache(x.shape)
    step = nnx.jit(lambda module, x: module(x, decode=True))
    for t in range(x.shape[1]):
        y = step(quantized.module, x[:, t : t + 1])
        np.testing.assert_allclose(y[:, 0], whole[:, t], atol=0.02)


class Tied:
    def __call__(self, ids):
        return self.embed.attend(jnp.tanh(self.mix(self.embed(ids))))

    def look_up(self, ids):
        return self.embed(ids)

    def by_hand(self, ids):
        return self.embed(ids) @ self.embed.embedding[...].T

    def untied(self, ids):
        return self.mix(self.embed(ids))


class LinenTied(nn.Module, Tied):
    def setup(self):
        self.embed, self.mix = nn.Embed(24, 16), nn.Dense(16)

    def __call__(self, ids):
        return Tied.__call__(self, ids)


class NnxTied(Tied, nnx.Module):
    def __init__(self, rngs):
        self.embed, self.mix = nnx.Embed(24, 16, rngs=rngs), nnx.Linear(16, 16, rngs=rngs)


@pytest.fixture
def tied(api, build, rngs, ids):
    return build(LinenTied() if api == "linen" else NnxTied(rngs), ids)


def test_a_tied_embedding(tied, ids, check_guarded):
    quantized = tied.check(
        ids, int8=["embed", "mix"], calls=["lookup", "dense", "dense"], remedies=True
    )
    # Flax wraps negative ids, and gives NaN beyond the table.
    unusual = np.array([0, 23, -1, -24, 24, -25], np.int32)
    got, expected = (model(unusual, method="look_up") for model in (quantized, tied))
    np.testing.assert_allclose(got, expected, atol=0.02)
    assert not np.array_equal(got[:4], expected[:4])
    with pytest.raises(ValueError, match="integer"):
        quantized(ids.astype(np.float32))
    check_guarded(tied, quantized, ids)


def test_a_table_that_is_only_looked_up(tied, ids, backend, tmp_path):
    quantized = tied.check(ids, method="untied", int8=["embed", "mix"], calls=["lookup", "dense"])
    every = np.arange(-26, 26).reshape(4, 13)
    for own in (every, every.astype(np.int8), every.astype(np.uint32), every[0, 5], every[:0]):
        got, expected = (model(own, method="look_up") for model in (quantized, tied))
        step = np.abs(expected).max(-1, keepdims=True) / 127  # A scale for each entry.
        np.testing.assert_array_equal(np.isnan(got), np.isnan(expected))
        assert not (np.abs(got - expected) > 0.501 * step).any()
    jaxint8.save(tmp_path / "model", quantized.module, quantized.variables)
    loaded = jaxint8.load(tmp_path / "model", tied.module)
    loaded = type(tied)(*(loaded if tied.variables else [loaded]))
    assert loaded.error(quantized, ids, method="untied") == 0


@pytest.mark.parametrize("method", ["__call__", "by_hand"])
def test_a_table_still_serves_a_method_that_multiplies_by_it(tied, ids, method):
    quantized = tied.quantize(ids, method="untied")
    with pytest.warns(jaxint8.QuantizationWarning, match="unpacked on every call"):
        assert quantized.error(tied, ids, method=method) < 0.03


def test_the_guard_judges_a_table(rng):
    class Net(nn.Module):
        @nn.compact
        def __call__(self, ids):
            return sum(nn.Embed(n, 32, name=name)(ids % n)[:, 1:] for name, n in sizes.items())

    sizes, ids = {"good": 500, "lopsided": 500, "tiny": 2}, rng.integers(0, 500, 256)
    variables = Net().init(jax.random.key(0), ids)
    lopsided = variables["params"]["lopsided"]
    lopsided["embedding"] = lopsided["embedding"].at[:, 0].set(100)
    with pytest.warns(jaxint8.QuantizationWarning, match="not be faster"):
        qmodel, _ = jaxint8.quantize(Net(), variables, data=ids)
    rows = {row.name: row for row in jaxint8.report(qmodel).layers}
    assert rows["good"].mode == "dynamic" and rows["good"].bytes < 0.33 * rows["lopsided"].bytes
    assert "to meet" in rows["lopsided"].reason and "too small" in rows["tiny"].reason


def test_a_zero_column_gives_its_bias(api, build, rngs, x):
    model = build(nn.Dense(16) if api == "linen" else nnx.Linear(16, 16, rngs=rngs), x)
    if api == "linen":
        params = model.variables["params"]
        params.update(kernel=params["kernel"].at[:, 3].set(0), bias=params["bias"].at[3].set(0.5))
    else:
        model.module.kernel[:, 3], model.module.bias[3] = 0, 0.5
    quantized = model.check(x, int8=["(model)"], calls=["dense"], remedies=True)
    np.testing.assert_array_equal(quantized(x)[..., 3], 0.5)
