"""Inside linen and NNX models, the weights that no stock layer claims."""

import copy
import pickle

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxint8

INIT = nn.initializers.normal(0.25)
PLAINLY = {"tolerance": None, "remedies": False}


class LinenBlock(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        gates = self.param("gates", nn.with_partitioning(INIT, (None, None, None)), (2, 16, 24))
        hidden = nn.gelu(x @ gates[0]) * (x @ gates[1])
        return x + nn.Dense(16, name="down")(hidden), None


class LinenModel(nn.Module):
    @nn.compact
    def __call__(self, ids):
        embed = nn.Embed(40, 16, name="embed")
        blocks = nn.scan(
            nn.remat(LinenBlock),
            variable_axes={"params": 0},
            split_rngs={"params": True},
            length=2,
            metadata_params={nn.PARTITION_NAME: None},
        )
        return blocks(name="blocks")(embed(ids), None)[0] @ embed.embedding.T


class NnxBlock(nnx.Module):
    def __init__(self, rngs):
        self.gates = nnx.Param(INIT(rngs.params(), (2, 16, 24)))
        self.down = nnx.Linear(24, 16, rngs=rngs)

    def __call__(self, x):
        first, second = jnp.einsum("...d,gdf->g...f", x, self.gates[...])
        return x + self.down(nnx.gelu(first) * second)


class NnxModel(nnx.Module):
    def __init__(self):
        self.embed, self.last = nnx.Embed(40, 16, rngs=nnx.Rngs(0)), NnxBlock(nnx.Rngs(1))
        keys = jax.random.split(jax.random.key(2), 2)
        self.blocks = nnx.vmap(lambda key: NnxBlock(nnx.Rngs(key)))(keys)
        self.count = nnx.Variable(jnp.zeros((), int))

    def __call__(self, ids):
        self.count[...] += 1
        step = nnx.scan(
            nnx.remat(lambda x, block: block(x)), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry
        )
        return self.last(step(self.embed(ids), self.blocks)) @ self.embed.embedding[...].T

    def favourite(self, ids):
        return int(self(ids)[0, 0].argmax())


@pytest.fixture
def ids(rng):
    return rng.integers(0, 40, (4, 6), np.int32)


def int8(model):
    return {row.name: row.kind for row in jaxint8.report(model).layers if row.mode != "float"}


def largest_float(tree):
    return max(leaf.size for leaf in jax.tree.leaves(tree) if leaf.dtype != np.int8)


@pytest.mark.slow
def test_linen(ids, relative_error, tmp_path):
    model = LinenModel()
    variables = jax.jit(model.init)(jax.random.key(0), ids)
    qmodel, qvariables = jaxint8.quantize(model, variables, data=ids, **PLAINLY)
    dense = dict.fromkeys(["blocks/gates/0", "blocks/gates/1", "blocks/down"], "dense")
    assert int8(qmodel) == dense | {"embed/embedding": "embed"}
    assert len(jaxint8.report(qmodel).layers) == 4
    assert largest_float(qvariables) == 32
    y, expected = jax.jit(qmodel.apply)(qvariables, ids), jax.jit(model.apply)(variables, ids)
    assert 0 < relative_error(y, expected) < 0.04
    assert relative_error(qmodel.bind(qvariables)(ids), expected) < 0.04

    jaxint8.save(tmp_path / "model", qmodel, qvariables)
    loaded, loaded_variables = jaxint8.load(tmp_path / "model", model)
    np.testing.assert_array_equal(jax.jit(loaded.apply)(loaded_variables, ids), y)
    comparison = jaxint8.compare(model, variables, qmodel, qvariables, data=ids)
    assert {layer.name for layer in comparison.layers} >= set(dense)


@pytest.mark.slow
def test_nnx(ids, relative_error, tmp_path):
    model, call = NnxModel(), nnx.jit(lambda model, ids: model(ids))
    qmodel = jaxint8.quantize(model, data=ids, **PLAINLY)
    dense = [f"{block}/{name}" for block in ("blocks", "last") for name in ("gates", "down")]
    assert int8(qmodel) == dict.fromkeys(dense, "dense") | {"embed/embedding": "embed"}
    y = call(qmodel, ids)
    assert 0 < relative_error(y, call(model, ids)) < 0.04
    assert qmodel.favourite(ids) == y[0, 0].argmax()  # It cannot be traced.
    assert qmodel.count[...] == 2
    assert largest_float(nnx.state(qmodel)) == 32
    x = model.embed(ids)
    assert 0 < relative_error(qmodel.last(x), model.last(x)) < 0.04

    jaxint8.save(tmp_path / "model", qmodel)
    loaded = jaxint8.load(tmp_path / "model", nnx.eval_shape(NnxModel))
    for other in (loaded, copy.deepcopy(qmodel), nnx.merge(*nnx.split(qmodel))):
        np.testing.assert_array_equal(call(other, ids), y)


def test_a_quantized_part_keeps_its_weights_in_a_larger_model(normal, relative_error, tmp_path):
    def make(part):
        return nnx.Sequential(part, NnxBlock(nnx.Rngs(1)))

    x, block = normal(32, 16), NnxBlock(nnx.Rngs(0))
    whole = jaxint8.quantize(make(jaxint8.quantize(block, data=x, **PLAINLY)), data=x, **PLAINLY)
    assert set(int8(whole)) == {f"layers/{at}/{name}" for at in "01" for name in ("gates", "down")}
    assert 0 < relative_error(whole(x), make(block)(x)) < 0.04
    jaxint8.save(tmp_path / "model", whole)
    np.testing.assert_array_equal(jaxint8.load(tmp_path / "model", make(block))(x), whole(x))


def test_an_nnx_model_is_pickled(normal):
    x = normal(8, 16)
    qmodel = jaxint8.quantize(
        nnx.LoRALinear(16, 16, lora_rank=8, rngs=nnx.Rngs(0)), data=x, **PLAINLY
    )
    assert list(int8(qmodel)) == ["kernel"]  # The adapter stays trainable.
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(qmodel))(x), qmodel(x))


def test_float_variables_are_refused(normal):
    x, model = normal(8, 16), nn.DenseGeneral(16, batch_dims=(0,))
    variables = model.init(jax.random.key(0), x)
    qmodel, _ = jaxint8.quantize(model, variables, data=x, **PLAINLY)
    with pytest.raises(ValueError, match="no quantized weights"):
        qmodel.apply(variables, x)
