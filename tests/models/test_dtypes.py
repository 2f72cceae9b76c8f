"""Quantized models return the dtypes that their originals do."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx


class Network:
    def __call__(self, ids):
        embedded = self.embed(ids)
        carry, y = self.rnn(embedded, return_carry=True)
        mixed = self.mix(y)
        return embedded, carry, y, mixed, self.embed.attend(mixed)


class LinenNetwork(nn.Module):
    dtype: object = None
    param_dtype: object = jnp.float32

    def setup(self):
        dtypes = {"dtype": self.dtype, "param_dtype": self.param_dtype}
        self.embed, self.mix = nn.Embed(24, 16, **dtypes), nn.Dense(16, **dtypes)
        init = nn.initializers.normal()  # There is no orthogonal one in half precision.
        self.rnn = nn.RNN(nn.OptimizedLSTMCell(16, recurrent_kernel_init=init, **dtypes))

    __call__ = Network.__call__


class NnxNetwork(Network, nnx.Module):
    def __init__(self, **dtypes):
        options = dtypes | {"rngs": nnx.Rngs(0)}
        zeros = {"kernel_init": nnx.initializers.zeros}
        self.embed = nnx.Embed(24, 16, embedding_init=nnx.initializers.zeros, **options)
        self.mix = nnx.Linear(16, 16, **zeros, **options)
        zeros["recurrent_kernel_init"] = nnx.initializers.zeros
        self.rnn = nnx.RNN(nnx.GRUCell(16, 16, **zeros, **options))


EVERYTHING = {
    "int8": ["embed", "rnn/cell", "mix"],
    "calls": ["lookup", "recurrence", "dense", "dense"],
}


@pytest.fixture
def network(api, build, ids):
    return lambda **dtypes: build((LinenNetwork if api == "linen" else NnxNetwork)(**dtypes), ids)


@pytest.mark.parametrize(
    "dtypes",
    [{"dtype": jnp.bfloat16}, {"param_dtype": jnp.bfloat16}, {"param_dtype": jnp.float16}],
    ids=["bfloat16 arithmetic", "bfloat16 parameters", "float16 parameters"],
)
@pytest.mark.slow
def test_half_precision(network, ids, dtypes):
    network(**dtypes).check(ids, **EVERYTHING)


@pytest.mark.slow
def test_x64_changes_nothing(network, ids):
    model = network()
    expected = model.quantize(ids)(ids)
    with jax.enable_x64():
        wide = ids.astype(np.int64)
        got = model.check(wide, **EVERYTHING)(wide)
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, atol=1e-6, strict=True), got, expected
    )


@pytest.mark.slow
def test_float64_models_keep_their_dtype(network, ids):
    with jax.enable_x64():
        assert (
            network(param_dtype=jnp.float64).check(ids, **EVERYTHING)(ids)[-1].dtype == np.float64
        )
