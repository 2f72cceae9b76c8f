"""Fusion needs no call, and changes nothing else that a model does."""

import pickle

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxint8
from jaxint8 import ops

KEY = jax.random.key(0)
ONE_BLOCK = {"program": 2, "attention": 1}


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, _=None):
        x += nn.MultiHeadDotProductAttention(2)(
            nn.LayerNorm()(x), mask=nn.make_causal_mask(x[..., 0])
        )
        return x + nn.Dense(16)(nn.gelu(nn.Dense(32)(nn.LayerNorm()(x)))), None


class NnxBlock(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.attention = nnx.MultiHeadAttention(2, 16, decode=False, rngs=rngs)
        self.norm, self.up = nnx.RMSNorm(16, rngs=rngs), nnx.Linear(16, 16, rngs=rngs)

    def __call__(self, x, decode=False):
        return self.mix(x + self.attention(self.norm(x), decode=decode))

    def mix(self, x):
        return x * nnx.silu(self.up(x))

    def noted(self, x):
        self.mixed = nnx.Intermediate(y := self.mix(x))
        return y


@pytest.fixture(scope="module")
def x():
    return np.random.default_rng(0).standard_normal((4, 10, 16), np.float32)


def quantize_linen(model, x):
    return jaxint8.quantize(model, model.init(KEY, x), data=x, tolerance=None)


@pytest.fixture(scope="module")
def linen(x):
    return quantize_linen(Block(), x)


@pytest.fixture(scope="module")
def qblock(x):
    return jaxint8.quantize(NnxBlock(), data=x, tolerance=None)


def test_linen(linen, x, check, calls, tmp_path, monkeypatch):
    assert check(linen[0].apply, linen[1], x, flips=True) == ONE_BLOCK
    jaxint8.save(tmp_path / "model", *linen)
    loaded, variables = jaxint8.load(tmp_path / "model", Block())
    assert calls(loaded.apply, variables, x) == ONE_BLOCK
    monkeypatch.setenv("JAXINT8_FUSION", "0")
    assert calls(loaded.clone().apply, variables, x).keys() == {"dense", "dot"}


def test_nnx(qblock, x, check, calls, tmp_path):
    jaxint8.save(tmp_path / "model", qblock)
    graph, state = nnx.split(jaxint8.load(tmp_path / "model", NnxBlock()))
    assert isinstance(qblock, NnxBlock) and type(qblock).__name__ == "NnxBlock"
    assert check(lambda x: qblock(x), x, flips=True) == ONE_BLOCK
    assert calls(lambda state, x: nnx.merge(graph, state)(x), state, x) == ONE_BLOCK
    assert calls(lambda model, x: model.mix(x), qblock, x) == {"program": 1}


def test_an_nnx_model_is_pickled_with_its_fusion(x, calls):
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.Linear(16, 16, rngs=rngs), nnx.Linear(16, 16, rngs=rngs))
    qmodel = pickle.loads(pickle.dumps(jaxint8.quantize(model, data=x, tolerance=None)))
    assert calls(lambda x: qmodel(x), x) == {"program": 1}


def test_a_cache_is_updated_through_a_fused_call(qblock, x):
    fused, eager = nnx.clone(qblock), nnx.clone(qblock)
    step = nnx.jit(lambda model, x: model(x, decode=True))
    for model in (fused, eager):
        model.attention.init_cache(x.shape)
    for t in range(3):
        np.testing.assert_allclose(
            step(fused, x[:, t, None]), eager(x[:, t, None], True), atol=0.02
        )
    assert fused.attention.cache_index[...] == 3
    assert "jaxint8_attention" in step.lower(fused, x[:, :1]).as_text()
    with pytest.raises(Exception, match="different trace level"):  # As the float model does.
        jax.jit(lambda x: eager(x, decode=True))(x[:, :1])


def test_what_cannot_be_traced_still_runs_and_says_so(qblock, x):
    model = nnx.clone(qblock)
    with pytest.warns(jaxint8.QuantizationWarning, match="'noted' runs without fusion.*attributes"):
        y = nnx.jit(lambda model, x: model.noted(x))(model, x)
    np.testing.assert_array_equal(model.mixed[...], y)

    def fills(cache, x):
        cache["y"] = qblock.mix(x)

    def outer(x):
        jaxint8.fuse(fills)(cache := {}, x)
        return cache["y"]

    with pytest.warns(jaxint8.QuantizationWarning, match="changes a container"):
        np.testing.assert_allclose(jax.jit(outer)(x), y, atol=1e-5)


def test_a_result_that_hides_arrays_is_not_taken_out_of_the_trace(qblock, x):
    def later(x):
        y = qblock.mix(x)
        return lambda: y

    with pytest.warns(jaxint8.QuantizationWarning, match="results hold a function"):
        y = jax.jit(lambda x: jaxint8.fuse(later)(x)())(x)
    np.testing.assert_allclose(y, qblock.mix(x), atol=1e-5)


def test_arguments_and_results_pass_as_they_are(x):
    def function(options, count):
        return {"z": [options["b"][:count], "text"], "a": (list(options), count)}

    def outer(x):
        result = jaxint8.fuse(function)({"b": x, "a": None}, np.int32(2))
        assert list(result) == ["z", "a"] and result["a"] == (["b", "a"], 2)
        return result["z"][0]

    np.testing.assert_array_equal(jax.jit(outer)(x), x[:2])


def test_bodies_of_loops_and_branches(x, check):
    stack = nn.scan(
        nn.remat(Block), variable_axes={"params": 0}, split_rngs={"params": True}, length=2
    )
    qmodel, qvariables = quantize_linen(stack(), x)

    def sample(variables, x):
        def body(carry):
            y = jax.lax.cond(
                carry[0] > 0, lambda x: x, lambda x: qmodel.apply(variables, x)[0], carry[1]
            )
            return carry[0] + 1, y

        return jax.lax.while_loop(lambda carry: carry[0] < 2, body, (0, x))[1]

    assert check(sample, qvariables, x, flips=True) == ONE_BLOCK


def test_effects_keep_their_order(qblock, x, calls):
    seen = []

    def watched(x):
        y = qblock.mix(x)
        jax.debug.callback(lambda y: seen.append(y.shape), y, ordered=True)
        jax.debug.callback(lambda x: seen.append(x.shape), x[0], ordered=True)
        return qblock.mix(y)

    jax.jit(jaxint8.fuse(watched))(x).block_until_ready()
    jax.effects_barrier()
    assert seen == [x.shape, x.shape[1:]] and calls(jaxint8.fuse(watched), x) == {"program": 1}


def test_vmap_and_grad(linen, x, check, monkeypatch):
    def apply(x):
        return linen[0].apply(linen[1], x)[0]

    assert check(jax.vmap(apply), x, flips=True) == ONE_BLOCK
    gradient = jax.jit(jax.grad(lambda x: jnp.sin(apply(x)).sum()))(x)
    monkeypatch.setenv("JAXINT8_FUSION", "0")
    expected = jax.jit(jax.grad(lambda x: jnp.sin(apply(x)).sum()))(x)
    np.testing.assert_allclose(gradient, expected, atol=1e-5)


def test_export_and_other_platforms(linen, x):
    apply, variables = jax.jit(linen[0].apply), linen[1]
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, t, 16"), np.float32)
    exported = jax.export.export(apply, disabled_checks=ops.export_checks())(variables, spec)
    assert (
        "jaxint8_attention" in exported.mlir_module()
        and "jaxint8_program" in exported.mlir_module()
    )
    np.testing.assert_allclose(exported.call(variables, x)[0], apply(variables, x)[0], atol=1e-5)
    for_a_gpu = apply.trace(variables, x).lower(lowering_platforms=("cuda",)).as_text()
    assert "@jaxint8_" not in for_a_gpu and "xi8>" in for_a_gpu


@pytest.mark.slow
def test_several_devices(run_python):
    code = f"""
        import re, runpy, jax, numpy as np
        from jax.sharding import AxisType, NamedSharding, PartitionSpec as P
        here = runpy.run_path({__file__!r})
        x = np.random.default_rng(0).standard_normal((4, 10, 16), np.float32)
        qmodel, variables = here["quantize_linen"](here["Block"](), x)
        def apply(variables, x):
            return qmodel.apply(variables, x)[0]
        for kind in ("auto", "manual", "explicit"):
            own = AxisType.Explicit if kind == "explicit" else AxisType.Auto
            mesh = jax.make_mesh((2,), ("b",), (own,))
            places = NamedSharding(mesh, P()), NamedSharding(mesh, P("b"))
            given = jax.device_put((variables, x), places)
            f = jax.shard_map(apply, mesh=mesh, in_specs=(P(), P("b")), out_specs=P("b"))
            compiled = jax.jit(f if kind == "manual" else apply).lower(*given).compile()
            assert np.median(np.abs(compiled(*given) - np.asarray(apply(variables, x)))) < 1e-5
            text = compiled.as_text()
            assert "all-gather" not in text
            print(kind, *sorted(set(re.findall(r'target="jaxint8_(\\w+)_v\\d', text))))
    """
    assert run_python(code, JAX_NUM_CPU_DEVICES="2").splitlines() == [
        "auto attention program",
        "manual attention program",
        "explicit attention program",
    ]
