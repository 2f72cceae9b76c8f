"""Traced weights under linen's `bind`, in the float model, and in an exported program."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxint8
from jaxint8 import ops

KEY = jax.random.key(0)


class Raw(nn.Module):
    def setup(self):
        self.w = self.param("w", nn.initializers.normal(0.3), (8, 8))
        self.calls = self.variable("cache", "calls", lambda: jnp.int32(0))

    def __call__(self, x):
        if self.is_mutable_collection("cache"):
            self.calls.value += 1
        return x @ self.w

    def noisy(self, x):
        return self(x) + jax.random.normal(self.make_rng("noise"), x.shape)


class Parts(nn.Module):
    def setup(self):
        self.blocks, self.head = [Raw(), Raw()], nn.Dense(8)

    def __call__(self, x):
        return self.head(self.blocks[1](self.blocks[0](x)))


@pytest.fixture
def parts(normal, from_shapes):
    x = normal(4, 8)
    variables = Parts().init(KEY, x)
    return x, variables, *from_shapes(Parts(), variables, [x])


def test_bound_modules_and_methods_run_in_int8(parts, int8_calls, needs_the_kernels):
    x, _, qmodel, qvariables = parts
    calls = int8_calls(lambda v: qmodel.bind(v)(x), qvariables)
    assert calls == int8_calls(qmodel.apply, qvariables, x)
    assert len(calls) == 1  # All three layers are fused.
    assert "dot_general" not in jax.jit(lambda v: qmodel.bind(v)(x)).lower(qvariables).as_text()
    assert len(int8_calls(lambda v: qmodel.bind(v).blocks[1](x), qvariables)) == 1
    np.testing.assert_array_equal(qmodel.bind(qvariables)(x), qmodel.apply(qvariables, x))


def test_a_bound_model_keeps_its_state_between_calls(parts, relative_error):
    x, variables, qmodel, qvariables = parts
    options = {"mutable": ["cache"], "rngs": {"noise": KEY}}
    bound, expected = qmodel.bind(qvariables, **options), Parts().bind(variables, **options)
    for _ in range(2):
        assert 0 < relative_error(bound.blocks[0].noisy(x), expected.blocks[0].noisy(x)) < 0.03
    assert bound.blocks[0].calls.value == expected.blocks[0].calls.value == 3
    assert bound.variables["cache"] == expected.variables["cache"]


def test_the_float_model_reads_quantized_weights(normal, from_shapes, relative_error):
    model, x = nn.Dense(16), normal(4, 8)
    variables = model.init(KEY, x)
    q, qvariables = from_shapes(lambda v, x: model.apply(v, x), variables, [x])
    with pytest.warns(jaxint8.QuantizationWarning, match="outside the quantized model's calls"):
        assert relative_error(model.apply(qvariables, x), model.apply(variables, x)) < 0.03
    np.testing.assert_array_equal(q(nn.unbox(qvariables), x), q(qvariables, x))
    assert nn.get_partition_spec(qvariables)["params"].keys() == {"kernel", "bias"}


def serialized(function, *args):
    export = jax.export.export(jax.jit(function), disabled_checks=ops.export_checks())
    return export(*args).serialize()


def test_an_exported_function_runs_in_another_process(normal, from_shapes, tmp_path, run_python):
    def function(params, x):
        return jax.lax.conv(x, params["kernel"], (1,), "SAME") @ params["stack"][1].T

    params, x = {"kernel": normal(8, 4, 3), "stack": normal(2, 16, 8)}, np.ones((1, 4, 8), "f")
    q, qparams = from_shapes(function, params, [x])
    (tmp_path / "program").write_bytes(serialized(q, qparams, x))
    jaxint8.save(tmp_path / "weights", q, qparams)
    output = run_python(f"""
        import pathlib, jax, jaxint8, numpy as np
        def function(params, x):
            return jax.lax.conv(x, params["kernel"], (1,), "SAME") @ params["stack"][1].T
        folder = pathlib.Path({str(tmp_path)!r})
        program = jax.export.deserialize(bytearray((folder / "program").read_bytes()))
        params = jaxint8.load(folder / "weights", function)[1]
        print(program.call(params, np.ones((1, 4, 8), "f")).sum())
    """)
    assert float(output) == pytest.approx(float(q(qparams, x).sum()), rel=1e-4)


def test_an_exported_operation_takes_packed_arguments(normal):
    def function(x, weights, filters):
        return ops.conv(ops.dense(x, weights), filters)

    args = (
        ops.quantize(normal(1, 4, 8)),
        *map(ops.quantize_weights, (normal(8, 8), normal(3, 8, 8))),
    )
    program = jax.export.deserialize(serialized(function, *args))
    np.testing.assert_array_equal(program.call(*args), jax.jit(function)(*args))
