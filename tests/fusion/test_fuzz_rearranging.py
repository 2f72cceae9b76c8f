"""Random slices, transposes, joins and broadcasts behind a layer, against the unfused program."""

import jax.numpy as jnp
import numpy as np
import pytest

from jaxint8 import ops

from .fuzzing import Chooser, seeds


class Rearranger(Chooser):
    """Most of its steps keep to the axes of a row, and the others must be left to XLA."""

    def axis(self, x):
        return self.pick(*range(x.ndim), *[*range(2, x.ndim)] * 5)

    def along(self, x, index):
        return x[(slice(None),) * self.axis(x) + (index,)]

    def sliced(self, x):
        ways = slice(None, None, 2), slice(None, None, -1), slice(-2, None), slice(-1, None, -2)
        return self.along(x, self.pick(*ways, slice(3), *[-1] * (x.ndim > 3)))

    def split(self, x):
        axis = self.axis(x)
        first, *others = jnp.split(x, 2 - x.shape[axis] % 2, axis)
        return self.joined(*others, -first) if self.pick(0, 1) else first * sum(others, 1)

    def joined(self, *parts):
        parts = [*parts, *self.pick([], [parts[0]], [jnp.tanh(parts[-1])])]
        return self.pick(jnp.concatenate, jnp.stack)(parts, self.axis(parts[0]))

    def reshaped(self, x):
        pairs = 2 - x.shape[-1] % 2
        shapes = (*x.shape[:-1], pairs, -1), (*x.shape[:-1], -1, pairs), (*x.shape[:2], -1)
        return x.reshape(self.pick(*shapes))

    def scaled(self, x):
        shape = [self.pick(1, size) for size in x.shape]
        own = x[tuple(slice(size) for size in shape)]
        return x * self.pick(own, self.rng.standard_normal(shape, np.float32))

    def step(self, x):
        return self.pick(
            self.sliced,
            self.split,
            self.joined,
            *[self.reshaped, self.scaled] * 2,
            lambda x: x.swapaxes(self.axis(x), self.axis(x)),
            lambda x: x - x.mean(self.axis(x), keepdims=True),
            lambda x: jnp.repeat(x, 2, self.axis(x)),
            lambda x: jnp.tile(x, 2),
            lambda x: jnp.roll(x, 1, self.axis(x)),
            lambda x: jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(1, 2)], constant_values=0.5),
        )(x)


@pytest.mark.parametrize("seed", seeds(4))
def test_a_random_rearrangement_keeps_its_values(check, normal, seed):
    batch = Chooser(seed).pick((1, 1), (1, 3), (2, 1), (2, 4))
    weights = ops.quantize_weights(normal(8, 24) / 3)

    def model(x):
        own, values = Rearranger(seed), [ops.dense(x, weights).reshape(*batch, 3, 8)]
        for _ in range(8):
            values.append(own.step(own.pick(*values[-1:] * 5, *values[-3:])))
        return values[-1], own.pick(*values)

    check(model, normal(*batch, 8))
