"""What INT8 would not reproduce stays in float, gives the float result, and has a reason."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from flax import nnx

STACKED = {"split_rngs": {"params": True}, "variable_axes": {"params": 1}}


def halved_dot(*args, **options):
    return jax.lax.dot_general(*args, **options) / 2


class LinenDoubled(nn.Dense):
    @nn.compact
    def __call__(self, x):
        return 2 * super().__call__(x)


class NnxDoubled(nnx.Linear):
    def __call__(self, x):
        return 2 * super().__call__(x)


class LinenReader(nn.Module):
    @nn.compact
    def __call__(self, x):
        child = nn.Dense(16)
        return child(x) @ child.variables["params"]["kernel"].T


class LinenTableReader(nn.Module):
    @nn.compact
    def __call__(self, x):
        embed = nn.Embed(24, 16)
        return embed.attend(x) @ embed.embedding


class NnxReader(nnx.Module):
    def __init__(self, rngs):
        self.child = nnx.Linear(16, 16, rngs=rngs)

    def __call__(self, x):
        return self.child(x) @ self.child.kernel[...].T


class NnxInnerStack(nnx.Module):
    def __init__(self, size):
        def make(key):
            return nnx.Linear(16, 16, use_bias=False, rngs=nnx.Rngs(key))

        self.stack = nnx.vmap(make, out_axes=1)(jax.random.split(jax.random.key(0), size))

    def __call__(self, x):
        return nnx.vmap(lambda layer: layer(x), in_axes=1)(self.stack)


def pruned(variables):
    def prune(path, leaf):
        return jnp.where(abs(leaf) > 0.2, leaf, 0) if "kernel" in str(path) else leaf

    return jax.tree.map_with_path(prune, variables)


def inner_stack(size):
    return nn.vmap(nn.Dense, in_axes=None, axis_size=size, **STACKED)(16, use_bias=False)


LINEN = {
    "gate": (lambda: nn.RNN(nn.LSTMCell(16, gate_fn=nn.hard_sigmoid)), "custom gate_fn"),
    "activation": (lambda: nn.RNN(nn.GRUCell(16, activation_fn=nn.relu)), "custom activation_fn"),
    "dot_general": (lambda: nn.Dense(16, dot_general=halved_dot), "custom dot_general"),
    "promote_dtype": (
        lambda: nn.Dense(16, promote_dtype=lambda *arrays, **_: arrays),
        "custom promote_dtype",
    ),
}
NNX = {
    "gate": (
        lambda r: nnx.RNN(nnx.LSTMCell(16, 16, gate_fn=nnx.hard_sigmoid, rngs=r)),
        "custom gate_fn",
    ),
    "dot_general": (
        lambda r: nnx.Linear(16, 16, dot_general=halved_dot, rngs=r),
        "custom dot_general",
    ),
    "preferred_element_type": (
        lambda r: nnx.Linear(16, 16, preferred_element_type=jnp.float32, rngs=r),
        "custom preferred_element_type",
    ),
    "spectral norm in training": (
        lambda r: nnx.SpectralNorm(nnx.Linear(16, 16, rngs=r), rngs=r),
        "transforms its parameters",
    ),
}

# No adapter takes these, so their weights are found in the traced program.
LINEN_TRACED = {
    "subclass": lambda: LinenDoubled(16),
    "batch_dims": lambda: nn.DenseGeneral(16, batch_dims=(0,)),
    "einsum": lambda: nn.Einsum((5, 16, 8), "btd,tdk->btk"),
    "circular and transposed": lambda: nn.ConvTranspose(16, 3, padding="CIRCULAR"),
    "weight norm": lambda: nn.WeightNorm(nn.Dense(16)),
    "map_variables": lambda: nn.map_variables(nn.Dense, "params", pruned, init=True)(16),
    "kernel read": LinenReader,
    "table read": LinenTableReader,
    "inner axis": lambda: inner_stack(2),
    "inner axis of a cube": lambda: inner_stack(16),
}
NNX_TRACED = {
    "subclass": lambda r: NnxDoubled(16, 16, rngs=r),
    "batch_axis": lambda r: nnx.LinearGeneral(16, 16, batch_axis={0: 3}, rngs=r),
    "einsum": lambda r: nnx.Einsum("btd,tdk->btk", (5, 16, 8), rngs=r),
    "weight norm": lambda r: nnx.WeightNorm(nnx.Linear(16, 16, rngs=r), rngs=r),
    "kernel read": NnxReader,
    "inner axis": lambda r: NnxInnerStack(2),
}


class LinenPair(nn.Module):
    make: object

    @nn.compact
    def __call__(self, x):
        return self.make()(x), nn.Dense(16, name="plain")(x)


class NnxPair(nnx.Module):
    def __init__(self, odd, rngs):
        self.odd, self.plain = odd, nnx.Linear(16, 16, rngs=rngs)

    def __call__(self, x):
        return self.odd(x), self.plain(x)


def check_left(model, x, reason):
    quantized = model.quantize(x)
    assert quantized.int8 == {"plain"}
    assert quantized.calls(x) == ["dense"]
    assert any(reason in given for given in quantized.reasons.values()), quantized.reasons
    assert jnp.allclose(quantized(x)[0], model(x)[0], atol=1e-6)


@pytest.mark.parametrize("case", LINEN)
def test_linen(build, x, case):
    make, reason = LINEN[case]
    check_left(build(LinenPair(make), x), x, reason)


@pytest.mark.parametrize("case", NNX)
def test_nnx(build, rngs, x, case):
    make, reason = NNX[case]
    check_left(build(NnxPair(make(rngs), rngs)), x, reason)


def check_traced(model, x):
    quantized = model.quantize(x)
    assert len(quantized.int8) > 1
    assert all(name.endswith("bias") for name in quantized.reasons)
    assert 0 < quantized.error(model, x) < 0.05


@pytest.mark.parametrize("case", LINEN_TRACED)
def test_linen_layers_that_no_adapter_takes(build, x, case):
    check_traced(build(LinenPair(LINEN_TRACED[case]), x), x)


@pytest.mark.parametrize("case", NNX_TRACED)
def test_nnx_layers_that_no_adapter_takes(build, rngs, x, case):
    check_traced(build(NnxPair(NNX_TRACED[case](rngs), rngs)), x)


def test_a_model_with_nothing_else_is_an_error_that_gives_the_reason(build, x):
    with pytest.raises(ValueError, match=r"(?s)nothing to quantize.*custom gate_fn"):
        build(LINEN["gate"][0](), x).quantize(x)
