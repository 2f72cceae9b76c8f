"""What works on a float model works on a quantized one."""

import copy

import flax.linen as nn
import jax
import numpy as np
import pytest
from flax import nnx

import jaxint8

KEY = jax.random.key(0)


def quantize(model, *variables, data):
    return jaxint8.quantize(model, *variables, data=data, tolerance=None)


def test_deep_copies(x, rngs):
    model = nnx.RNN(nnx.LSTMCell(16, 16, rngs=rngs))
    expected = quantize(model, data=x)(x)
    np.testing.assert_array_equal(copy.deepcopy(quantize(model, data=x))(x), expected)
    np.testing.assert_array_equal(quantize(copy.deepcopy(model), data=x)(x), expected)


@pytest.mark.slow
def test_a_subclass_is_unpickled_by_another_process(run_python, tmp_path):
    (tmp_path / "mine.py").write_text("from flax import nnx\nclass Mine(nnx.Linear): pass\n")
    start = f"""
        import pathlib, pickle, numpy as np
        from flax import nnx
        x, file = np.eye(16, dtype="f"), pathlib.Path({str(tmp_path / "model")!r})
    """
    save = """
        import jaxint8, mine
        qmodel = jaxint8.quantize(mine.Mine(16, 8, rngs=nnx.Rngs(0)), data=x, tolerance=None)
        file.write_bytes(pickle.dumps((qmodel, qmodel(x))))
    """
    load = """
        qmodel, y = pickle.loads(file.read_bytes())
        print((qmodel(x) == y).all(), type(qmodel).__name__)
    """
    run_python(start + save, PYTHONPATH=str(tmp_path))
    assert run_python(start + load, PYTHONPATH=str(tmp_path)) == "True QuantMine\n"


class Inner(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(16, name="layers_0")(x)


class Nested(nn.Module):
    """Runs another model whose layer has the same path as one of its own."""

    @nn.compact
    def __call__(self, x):
        inner = Inner(parent=None)
        if self.is_initializing():
            self.put_variable("params", "inner", inner.init(KEY, x)["params"])
        own = nn.Dense(16, name="layers_0")(x)
        made_up = {"params": {"kernel": jax.numpy.eye(16) * 2}}
        doubled = nn.Dense(16, use_bias=False, parent=None).apply(made_up, own)
        return inner.apply({"params": self.variables["params"]["inner"]}, doubled)


def test_nested_apply(build, x, tmp_path):
    model = build(Nested(), x)
    quantized = model.check(x, int8=["layers_0", "inner/layers_0"], calls=["dense", "dense"])
    jaxint8.save(tmp_path / "model", quantized.module, quantized.variables)
    loaded, variables = jaxint8.load(tmp_path / "model", Nested())
    np.testing.assert_array_equal(jax.jit(loaded.apply)(variables, x), quantized(x))


def test_a_quantized_linen_model_inside_another(build, x):
    inner = build(nn.Sequential([nn.Dense(16)]), x).quantize(x)

    class Outer(nn.Module):
        part: object

        @nn.compact
        def __call__(self, x):
            return nn.Dense(16, name="layers_0")(self.part(x))

    with pytest.raises(TypeError, match=r"qmodel.apply\(qvariables.*qmodel.bind"):
        Outer(inner.module).init(KEY, x)
    for part in (
        inner.module.bind(inner.variables),
        lambda x: inner.module.apply(inner.variables, x),
    ):
        build(Outer(part), x).check(x, int8=["layers_0"], calls=["dense", "dense"])


def test_mutable_parameters_come_back_as_they_were(build, x):
    quantized = build(nn.Dense(16), x).quantize(x)
    _, variables = quantized.module.apply(quantized.variables, x, mutable=True)
    assert jax.tree.structure(variables) == jax.tree.structure(quantized.variables)


def child():
    return nnx.Sequential(nnx.Linear(16, 16, rngs=nnx.Rngs(0)))


def parent(part):
    return nnx.Sequential(part, nnx.Linear(16, 16, rngs=nnx.Rngs(1)))


def adapted(model):
    model.layers[0] = nnx.LoRA(16, 2, 16, base_module=model.layers[0], rngs=nnx.Rngs(1))
    return model


@pytest.mark.parametrize(
    ("around", "again", "int8"), [(parent, True, 2), (parent, False, 1), (adapted, False, 1)]
)
def test_a_quantized_part_of_a_larger_model(x, tmp_path, around, again, int8):
    model = around(quantize(child(), data=x))
    model = quantize(model, data=x) if again else model
    report = jaxint8.report(model)
    assert sum(row.mode == "dynamic" for row in report.layers) == int8
    assert not again or report.int8_share == 1
    jaxint8.save(tmp_path / "model", model)
    np.testing.assert_array_equal(jaxint8.load(tmp_path / "model", around(child()))(x), model(x))


@pytest.mark.parametrize("skipped", [[], [jaxint8.Rule("layers/0", skip=True)]])
def test_a_shared_kernel_is_counted_once(x, skipped, relative_error):
    first, second = (nnx.Linear(16, 16, use_bias=False, rngs=nnx.Rngs(0)) for _ in range(2))
    second.kernel = first.kernel
    model = nnx.Sequential(first, second)
    qmodel = jaxint8.quantize(model, data=x, tolerance=None, rules=skipped)
    report = jaxint8.report(qmodel)
    assert report.float_bytes == 16 * 16 * 4 and relative_error(qmodel(x), model(x)) < 0.03
    assert report.bytes == sum(leaf.nbytes for leaf in jax.tree.leaves(nnx.state(qmodel)))


@pytest.mark.slow
def test_transformed_parameters_are_found_under_the_new_remat(run_python):
    code = """
        import flax.linen as nn, jax, numpy as np, jaxint8
        class Normed(nn.Module):
            @nn.compact
            def __call__(self, x):
                return nn.WeightNorm(nn.Dense(16, name="inner"))(x)
        model, x = nn.Sequential([nn.remat(Normed)(), nn.Dense(16)]), np.eye(16, dtype="f")
        variables = model.init(jax.random.key(0), x)
        qmodel, _ = jaxint8.quantize(model, variables, data=x, tolerance=None)
        print(jaxint8.report(qmodel).layers[1].reason)
    """
    assert "transforms its parameters" in run_python(code, JAX_REMAT3="1")
