"""Random plain functions, quantized, and then fused against unfused.

Sizes are few and often equal, so that an axis that is mistaken for another still fits.
"""

import contextlib
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxint8

from .fuzzing import Chooser, seeds, transformed, with_parameters

ACTIVATIONS = [
    *(jax.nn.relu, jax.nn.relu6, jax.nn.gelu, jax.nn.silu, jax.nn.hard_swish, jax.nn.sigmoid),
    *(jnp.tanh, jnp.abs, jnp.negative, jnp.sin, jax.nn.leaky_relu, lax.stop_gradient),
    lambda x: jax.nn.gelu(x, approximate=False),
    lambda x: jnp.tanh(x) ** 2,
    lambda x: (1 + x * x) ** -0.5,
    lambda x: 1 / jnp.sqrt(2 + jnp.abs(x)),
    lambda x: jnp.clip(x, -0.5, 1),
    lambda x: jnp.where(True, x, 0) - 0,
    lambda x: (x + x.astype(np.float16).astype(x.dtype)) / 2,  # Alone, it would not be rounded.
]
PAIRS = [
    *(jnp.add, jnp.add, jnp.subtract, jnp.maximum, jnp.minimum),
    lambda a, b: a * jnp.tanh(b),
    lambda a, b: a * jax.nn.sigmoid(b),
    lambda a, b: a / (1 + jnp.abs(b)),
]


class Program(Chooser):
    """One run of a random function."""

    def __init__(self, seed, parameter, number, index):
        super().__init__(seed)
        self.parameter, self.number, self.index, self.values = parameter, number, index, []

    def axis(self, x):
        return self.pick(x.ndim - 1, *range(x.ndim))

    def order(self, x):
        return tuple(self.rng.permutation(x.ndim).tolist())

    def noise(self, *shape):
        return self.parameter(math.prod(shape)).reshape(shape)

    def product(self, x, axis=None, width=None):
        axis = self.axis(x) if axis is None else axis
        depth = x.shape[axis]
        w = self.parameter(depth, width or self.pick(depth, depth, 4, 6, 20))
        return self.pick(
            lambda: jnp.moveaxis(jnp.tensordot(x, w, (axis, 0)), -1, axis),
            lambda: jnp.moveaxis(jnp.tensordot(w.T, x, (1, axis)), 0, axis),
            lambda: jnp.apply_along_axis(lambda row: w.T @ row, axis, x),
        )()

    def activation(self, x):
        return self.pick(*ACTIVATIONS)(x)

    def paired(self, x, other):
        return self.pick(*PAIRS)(*self.pick((x, other), (x, other), (other, x)))

    def with_earlier(self, x):
        turned = [own.transpose(self.pick(None, self.order(own))) for own in self.values]
        fits = [own for own in (*self.values, *turned) if own.shape == x.shape]
        sized = [own.reshape(x.shape) for own in self.values if own.size == x.size]
        return self.paired(x, self.pick(*fits, *sized))

    def with_vector(self, x):
        axis = self.axis(x)
        shape = self.pick(x.shape, [n if at == axis else 1 for at, n in enumerate(x.shape)])
        return self.paired(x, lax.broadcast_in_dim(self.parameter(x.shape[axis]), shape, [axis]))

    def with_scalar(self, x):
        return self.paired(
            x, self.pick(0.0, 0.5, -2.0, self.number, x.mean(), jnp.full(x.shape, 3.0))
        )

    def reduced(self, x, keepdims=False):
        axes = self.pick(self.axis(x), self.axis(x), tuple({self.axis(x), self.axis(x)}), None)
        return self.pick(jnp.mean, jnp.mean, jnp.max, jnp.var)(x, axes, keepdims=keepdims)

    def with_reduction(self, x):
        y = self.reduced(x, True)
        other = y.transpose(self.order(y))
        fits = all(a in (1, b) for a, b in zip(other.shape, x.shape, strict=True))
        return self.paired(x, self.pick(y, other) if fits else y)

    def norm(self, x):
        return x * lax.rsqrt(jnp.mean(x * x, self.axis(x), keepdims=True) + 0.1)

    def rearranged(self, x):
        order, axis = self.order(x), self.axis(x)
        turned, size = [x.shape[at] for at in order], x.shape[axis]
        half = max(size // 2, 1)
        return self.pick(
            lambda: x.transpose(order),
            lambda: x.reshape(turned),
            lambda: lax.reshape(x, x.shape, order),
            lambda: lax.broadcast_in_dim(x, turned, np.argsort(order).tolist()),
            lambda: lax.broadcast_in_dim(x, [2, *turned], (1 + np.argsort(order)).tolist()),
            lambda: jnp.expand_dims(x, self.pick(axis, -1)),
            lambda: x.squeeze(),
            lambda: x.reshape(-1, x.shape[-1]),
            lambda: x.reshape(*x.shape[:-1], math.gcd(2, x.shape[-1]), -1),
            lambda: jnp.flip(x, axis),
            lambda: lax.slice_in_dim(x, size - half, size, self.pick(1, 2), axis),
            lambda: jnp.split(x, [half], axis)[self.pick(0, int(size > 1))],
            lambda: lax.dynamic_slice_in_dim(x, self.pick(1, 99, self.index), half, axis),
            lambda: jnp.concatenate([x, lax.slice_in_dim(x, 0, self.pick(0, half), 1, axis)], axis),
            lambda: jnp.pad(x, [(at == axis, 0) * np.array(1) for at in range(x.ndim)]),
        )()

    def nested(self, x):
        w = self.parameter(x.shape[-1], x.shape[-1])

        def layer(x):
            return jnp.tanh(x @ w) + x

        return self.pick(
            lambda: jax.jit(layer)(x),
            lambda: jax.checkpoint(layer)(x),
            lambda: lax.scan(lambda x, _: (layer(x), None), x, length=2)[0],
            lambda: lax.cond(self.number > 0, layer, jnp.negative, x),
        )()

    def grow(self, x, steps, count):
        """Gives the last value, and two others that thereby have a second use."""
        for _ in range(count):
            self.values.append(x := jnp.atleast_1d(x))
            x = self.pick(*steps)(x)
        return x, self.pick(None, *self.values), self.pick(None, self.reduced(self.values[-1]))

    def rows(self, x):
        steps = [self.product, self.activation, self.with_earlier, self.rearranged] * 3
        steps += [self.with_vector, self.with_scalar, self.with_reduction, self.norm] * 2
        first = jnp.tanh(self.product(self.pick(self.norm, jnp.asarray)(x), -1 % x.ndim))
        return self.grow(first, [*steps, self.reduced, self.nested], 12)

    def images(self, x):
        layout = self.pick("NHWC", "NCHW")
        channels, pixels = layout.index("C"), (layout.index("H"), layout.index("W"))

        def conv(x):
            width, taps = x.shape[channels], self.pick(1, 3)
            groups = self.pick(1, 1, width) if taps > 1 else 1
            w = self.parameter(taps, taps, width // groups, width)
            strides, names = [self.pick(1, 1, 1, 2)] * 2, (layout, "HWIO", layout)
            return lax.conv_general_dilated(x, w, strides, "SAME", None, None, names, groups)

        def by_channel(x):
            return jnp.expand_dims(self.parameter(x.shape[channels]), (0, *pixels))

        def batch_norm(x):
            mean, variance, scale = (by_channel(x) for _ in range(3))
            return (x - mean) * (lax.rsqrt(variance**2 + 0.5) * scale) + by_channel(x)

        def pool(x):
            axes = self.pick(pixels, pixels, (self.axis(x),))
            window = [self.pick(2, 3) if at in axes else 1 for at in range(4)]
            start, reducer = self.pick((-np.inf, lax.max), (0.0, lax.add))
            return lax.reduce_window(x, start, reducer, window, [1] * 4, "SAME") / 2

        def gate(x):
            return x * jax.nn.sigmoid(conv(self.pick(jnp.mean, jnp.max)(x, pixels, keepdims=True)))

        def shuffled(x):
            return self.pick(x.swapaxes(*pixels), x.transpose(self.order(x)).reshape(x.shape))

        steps = [conv, conv, self.activation, self.with_earlier, batch_norm] * 2
        steps += [pool, gate, shuffled, self.with_vector, self.with_scalar, self.with_reduction]
        x = x if layout == "NHWC" else x.transpose(0, 3, 1, 2)
        return self.grow(jax.nn.relu(conv(x)), steps, 10)

    def mask(self, shape, queries, keys):
        def along(axis, dtype=np.int32):
            counted = jnp.arange(shape[axis], dtype=dtype)
            whole = lax.broadcasted_iota(dtype, shape, axis)
            return self.pick(whole, counted.reshape(-1, *[1] * (len(shape) - axis - 1)))

        dtype = self.pick(np.int32, np.int32, np.uint8, np.uint32, np.float32)
        compare = self.pick(jnp.less, jnp.greater_equal, jnp.equal, jnp.not_equal)
        some = [self.pick(size, 1) for size in shape]
        return self.pick(
            lambda: compare(along(queries, dtype), along(keys, dtype)),
            lambda: compare(along(keys) - 1, along(self.pick(*range(len(shape)))) // 2),
            lambda: compare(along(queries, dtype) - along(keys, dtype), 2),
            lambda: compare(along(keys), self.index.astype(np.int32)),
            lambda: self.rng.random(some) < 0.7,
            lambda: jax.random.bits(jax.random.key(1), some, np.uint8) > 70,
            lambda: self.mask(shape, queries, keys) & ~self.mask(shape, queries, keys),
            lambda: self.mask(shape, queries, keys) | self.mask(shape, queries, keys),
            lambda: self.number > 0,
        )()

    def attention(self, x):
        sizes = dict(zip("bhtd", x.shape, strict=True))
        sizes |= {"s": self.pick(4, 4, 6, 70), "e": self.pick(1, 4, 6)}
        shared = self.pick("bh", "bh", "b", "h", "")

        def shuffled(names):
            return self.pick(names, "".join(self.rng.permutation(list(names))))

        def operand(names):
            shape, order = [sizes[name] for name in names], shuffled(names)
            stack = self.noise(2, *(sizes[name] for name in order))
            if self.pick(True, False):  # A cache.
                stack = lax.dynamic_update_index_in_dim(stack, -stack[0], self.index, 0)
            own = lax.dynamic_index_in_dim(stack, self.pick(1, self.index), 0, False)
            return lax.broadcast_in_dim(own, shape, list(map(names.index, order)))

        q, k, v, s = map(shuffled, ("bhtd", f"{shared}sd", f"{shared}se", "bhts"))
        pair = self.pick(slice(None), slice(None, None, -1))
        query = jnp.tanh(self.product(x, 3, sizes["d"])).transpose(list(map("bhtd".index, q)))
        scores = jnp.einsum(",".join((q, k)[pair]) + f"->{s}", *(query / 2, operand(k))[pair])
        mask = self.mask(scores.shape, s.index("t"), s.index("s"))
        fill = self.pick(-3.0, -1e9, -np.inf, float(np.finfo(np.float32).min))

        def biased(y):
            return y + self.noise(*(self.pick(size, 1) for size in y.shape)) * 2

        masked = self.pick(
            lambda y: jnp.where(mask, y, fill),
            lambda y: jnp.where(mask, fill, y),
            lambda y: y + jnp.where(mask, 0, fill if fill > -9 else -np.inf),
            lambda y: y - (1 - jnp.asarray(mask, np.float32)) * 30,
        )
        for step in (lambda y: y * 0.3, lambda y: 2 * jnp.tanh(y), biased, masked, biased):
            scores = self.pick(step, jnp.asarray)(scores)
        weights = jax.nn.softmax(scores, s.index("s"))
        spec = ",".join((s, v)[pair]) + f"->{shuffled('bhte')}"
        return self.rearranged(jnp.einsum(spec, *(weights, operand(v))[pair]))

    def heads(self, x):
        width = self.pick(4, 6, 300)
        bias = self.parameter(width).at[1].set(self.pick(0, 0, 0, -np.inf, np.nan))
        y = self.product(jnp.tanh(self.product(x, x.ndim - 1)), x.ndim - 1, width)
        y = self.pick(y, y, y + bias, y.reshape(-1, width), y.transpose(self.order(y)))
        dtype = self.pick(np.int32, np.int32, np.uint32, np.uint8, np.int16)
        targets = self.rng.integers(-2, y.shape[-1] + 2, y.shape[:-1]).astype(dtype)

        def at(table):
            mode = self.pick("clip", "fill")
            return jnp.take_along_axis(table, targets[..., None], -1, mode=mode)[..., 0]

        return self.pick(
            lambda: y.argmax(self.axis(y), keepdims=self.pick(True, False)),
            lambda: lax.top_k(y, self.pick(1, y.shape[-1] // 2)),
            lambda: at(jax.nn.log_softmax(y, self.axis(y))),
            lambda: jax.nn.logsumexp(y, -1) - at(y),
            lambda: (jax.nn.log_softmax(y) * jax.nn.one_hot(targets, y.shape[-1])).sum(-1),
            lambda: (jax.nn.one_hot(targets, y.shape[-1]) * jax.nn.log_softmax(y)).mean(),
        )()


def random_case(family, seed):
    """A function of parameters and three inputs, its parameters, and those inputs."""
    rng = np.random.default_rng([seed, 1])
    rank = 4 if family in ("images", "attention") else rng.integers(1, 5)
    shape = [*rng.choice([1, 2, 4, 4, 6], rank - 1).tolist(), int(rng.choice([4, 4, 6, 20]))]
    index = rng.choice([0, 1, -1])
    index = index.astype(rng.choice(["int32", "uint32", "uint8"]))
    args = rng.standard_normal(shape, np.float32), np.array(0.7, np.float32), np.array(index)

    def run(parameter, x, *others):
        return getattr(Program(seed, parameter, *others), family)(x)

    return *with_parameters(run, args, rng), args


@pytest.mark.parametrize("seed", seeds(8))
@pytest.mark.parametrize("family", ["rows", "images", "attention", "heads"])
@pytest.mark.filterwarnings("ignore::jaxint8.QuantizationWarning")
def test_a_random_function_keeps_its_values(check, family, seed):
    with jax.enable_x64() if seed % 7 == 6 else contextlib.nullcontext():
        function, params, args = random_case(family, seed)
        # With real data, `quantize` compares fused with unfused too, and must find nothing.
        data = [args if seed % 8 == 7 else jax.eval_shape(lambda: args)]
        quantized, params = jaxint8.quantize(
            function, params, data=data, tolerance=None, remedies=False
        )
        quantized, args = transformed(quantized, args, seed)
        made = check(quantized, params, *args, flips=2.0 if family == "heads" else 0.2)
    assert ("attention" if family == "attention" else "program") in made
