"""What the fuzzers share."""

import math
import os

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import AxisType, PartitionSpec


def seeds(count):
    """`FUZZ_SEEDS=100:600 pytest tests/fusion -k a_random` tries other programs."""
    return range(*map(int, os.environ.get("FUZZ_SEEDS", f"0:{count}").split(":")))


class Chooser:
    """The same seed makes the same choices."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]


def with_parameters(run, args, rng, dtype=np.float32):
    """Turns `run(parameter, *args)`, which asks for arrays by shape, into a function of a list."""
    params = []

    def new(*shape):
        scale = math.prod(shape[:-1]) ** -0.5
        params.append((rng.standard_normal(shape, np.float32) * np.float32(scale)).astype(dtype))
        return jnp.asarray(params[-1])

    def function(params, *args):
        given = iter(params)
        return run(lambda *_: next(given), *args)

    jax.eval_shape(lambda *args: run(new, *args), *args)
    return function, params


def transformed(function, args, seed):
    """Under `vmap`, `scan` or `shard_map`, or as it is."""
    x, *others = args
    fixed = [None] * len(others)
    way = np.random.default_rng([seed, 2]).integers(8)
    if way < 2:
        axis = int(way * x.ndim)
        return jax.vmap(function, (None, axis, *fixed)), (np.stack([x, -x], axis), *others)
    if way == 2:
        mapped = lambda p, xs, *rest: lax.map(lambda x: function(p, x, *rest), xs)  # noqa: E731
        return mapped, (np.stack([x, -x]), *others)
    if way == 3:
        mesh = jax.make_mesh((1,), ("d",), (AxisType.Auto,))
        whole, split = PartitionSpec(), PartitionSpec("d")
        mapped = jax.vmap(function, (None, 0, *fixed))
        specs = {"in_specs": (whole, split, *[whole] * len(others)), "out_specs": split}
        return jax.shard_map(mapped, mesh=mesh, **specs), (x[None], *others)
    return function, args
