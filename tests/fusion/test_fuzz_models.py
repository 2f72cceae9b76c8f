"""Random models of dense layers, convolutions and the usual steps, fused against unfused.

They come in each dtype, with channels first or last, and some are calibrated on real images.
"""

import contextlib
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, nn

import jaxint8

from .fuzzing import Chooser, seeds, transformed, with_parameters

# Each is continuous, since half precision moves its argument.
FUNCTIONS = [
    *(nn.relu, nn.relu, nn.leaky_relu, nn.elu, nn.selu, nn.celu, nn.softplus, nn.mish, nn.gelu),
    *(nn.silu, nn.hard_swish, nn.hard_tanh, nn.soft_sign, nn.log_sigmoid, nn.squareplus),
    *(jnp.arctan, jnp.arcsinh, jnp.cos, lax.erf),
    lambda x: x * nn.sigmoid(1.702 * x),
    lambda x: jnp.where((x > -1) & ~(x > 1), x, jnp.sign(x)),
    lambda x: jnp.where(x < 0, 0, x) - (x >= 1) * (x - 1),
    lambda x: jnp.clip(x, -0.5, 1.5),
    lambda x: lax.clamp(x.dtype.type(-1), x, x.dtype.type(0.5)),
    lambda x: jnp.abs(jnp.tanh(x)) ** 1.5,
    lambda x: jnp.tanh(x) ** 3 - (1 + x * x) ** -2,
    lambda x: 2 ** -jnp.abs(x),
    lambda x: jnp.sign(x) * jnp.log1p(jnp.abs(x)),
    lambda x: (x - 0.25) / 2,
    jnp.nan_to_num,
]


class Model(Chooser):
    """One run of a random model, on `[batch, *pixels, channels]` or with the channels second."""

    def __init__(self, seed, parameter, x):
        super().__init__(seed)
        self.parameter, self.values = parameter, []
        self.channels = self.pick(1, x.ndim - 1, x.ndim - 1)
        self.pixels = tuple(axis for axis in range(1, x.ndim) if axis != self.channels)
        self.widths = self.pick((8, 16), (8, 16), (4, 6, 8), (2, 8, 20))

    def by_channel(self, x):
        return jnp.expand_dims(self.parameter(x.shape[self.channels]), (0, *self.pixels))

    def axis(self):
        return self.pick(self.channels, self.channels, *self.pixels)

    def dense(self, x):
        w = self.parameter(x.shape[self.channels], self.pick(*self.widths))
        y = jnp.moveaxis(jnp.moveaxis(x, self.channels, -1) @ w, -1, self.channels)
        return self.pick(y, y + self.by_channel(y))

    def convolved(self, x, taps, strides, padding, spreads=None):
        width, spatial = x.shape[self.channels], "DHW"[-len(self.pixels) :]
        groups = self.pick(1, 1, 1, width, math.gcd(width, 2))
        features = self.pick(1, 1, 1, 2) * width if groups > 1 else self.pick(*self.widths)
        layout = f"NC{spatial}" if self.channels == 1 else f"N{spatial}C"
        w, dilation = self.parameter(*taps, width // groups, features), self.each(1, 1, 1, 2)
        y = lax.conv_general_dilated(
            x, w, strides, padding, spreads, dilation, (layout, f"{spatial}IO", layout), groups
        )
        return self.pick(y, y + self.by_channel(y)) if y.size else x

    def each(self, *choices):
        return [self.pick(*choices) for _ in self.pixels]

    def conv(self, x):
        taps = self.pick(self.each(1), self.each(3), self.each(1, 2, 3))
        return self.convolved(x, taps, self.each(1, 1, 1, 2), self.pick("SAME", "SAME", "VALID"))

    def has_room(self, x):
        return math.prod(x.shape[axis] for axis in self.pixels) < 80

    def transposed(self, x):
        padding = self.each((1, 1), (2, 1), (2, 2), (0, 3), (-1, 2))
        spreads = self.each(1, 2, 2, 3) if self.has_room(x) else None
        return self.convolved(x, self.each(1, 2, 3), self.each(1, 1, 1, 1, 1, 2), padding, spreads)

    def function(self, x):
        return self.pick(*FUNCTIONS)(x)

    def gated(self, x):
        axis = self.axis()
        return self.pick(
            lambda: nn.glu(x, axis) if x.shape[axis] % 2 == 0 else x,
            lambda: jnp.where(x >= 0, x, self.by_channel(x) * x),
            lambda: jnp.clip(x, max=self.by_channel(x)),
            lambda: x * nn.sigmoid(self.dense(x).mean(self.channels, keepdims=True)),
            lambda: x * nn.sigmoid(self.like(self.conv(self.pooled_whole(x)), x)),
            lambda: x * nn.softmax(x, axis),
        )()

    def like(self, y, x):
        w = self.parameter(y.shape[self.channels], x.shape[self.channels])
        return jnp.moveaxis(jnp.moveaxis(y, self.channels, -1) @ w, -1, self.channels)

    def standardized(self, x, axes, centres=True):
        wide = x.astype(self.pick(np.float32, np.float32, x.dtype))
        mean = wide.mean(axes, keepdims=True) if centres else 0
        squares = self.pick(
            lambda: jnp.mean((wide - mean) ** 2, axes, keepdims=True),
            lambda: wide.var(axes, keepdims=True),
        )()
        y = self.pick(
            (wide - mean) * lax.rsqrt(squares + 0.5), (wide - mean) / (squares + 0.5) ** 0.5
        )
        return y.astype(x.dtype)

    def norm(self, x):
        at, groups = self.channels, math.gcd(x.shape[self.channels], self.pick(1, 2, 4))
        grouped = x.reshape(*x.shape[:at], groups, x.shape[at] // groups, *x.shape[at + 1 :])
        within = tuple(axis for axis in range(1, grouped.ndim) if axis != at)
        y = self.pick(
            lambda: self.standardized(x, at),
            lambda: self.standardized(x, at, centres=False),
            lambda: self.standardized(x, self.pixels),
            lambda: self.standardized(grouped, within).reshape(x.shape),
            lambda: (x - self.by_channel(x)) * lax.rsqrt(self.by_channel(x) ** 2 + 0.5),
        )()
        return self.pick(y, y * jnp.tanh(self.by_channel(x)) + self.by_channel(x))

    def residual(self, x):
        def fits(own):
            return all(a in (1, b) for a, b in zip(own.shape, x.shape, strict=True))

        other = self.pick(*filter(fits, self.values))
        return self.pick(x + other, other + x, x * jnp.tanh(other), jnp.maximum(x, other))

    def joined(self, x):
        axis = self.pick(self.axis(), self.axis(), self.axis(), 0)
        others = [at for at in range(x.ndim) if at != axis]
        fits = [own for own in self.values if all(own.shape[at] == x.shape[at] for at in others)]
        parts = [x, *(self.pick(*fits, self.function(x)) for _ in range(self.pick(1, 1, 2)))]
        y = jnp.concatenate(self.pick(parts, parts[::-1]), axis)
        return y[1 : 1 + x.shape[0]] if axis == 0 else y

    def sliced(self, x):
        axis = self.axis()
        size = x.shape[axis]
        count = self.pick(max(size // 2, 1), max(size - 1, 1))
        first = self.pick(0, size - count)
        return self.pick(
            lambda: lax.slice_in_dim(x, first, first + count, self.pick(1, 1, 2), axis),
            lambda: jnp.split(x, [first, first + count], axis)[1],
            lambda: lax.dynamic_slice_in_dim(x, first, count, axis),
            lambda: jnp.roll(x, 1, axis),
            lambda: jnp.flip(x, self.pick(0, axis)),
        )()

    def padded(self, x):
        axes = self.pick(self.pixels, self.pixels, (self.axis(),), (self.channels, *self.pixels))
        widths = [
            self.pick((1, 1), (0, 1), (2, 0)) if at in axes else (0, 0) for at in range(x.ndim)
        ]
        y = self.pick(
            lambda: jnp.pad(x, widths),
            lambda: jnp.pad(x, widths, constant_values=self.pick(0, -1.5)),
            lambda: jnp.pad(x, widths, self.pick("edge", "reflect", "symmetric", "wrap")),
            lambda: jnp.pad(x, widths, self.pick("maximum", "mean", "linear_ramp")),
            lambda: lax.pad(x, x.dtype.type(0), [(a, b, int(a > b)) for a, b in widths]),
        )()
        return self.pick(self.conv, self.pool, jnp.asarray)(y)

    def resized(self, x):
        factors = dict(zip(self.pixels, self.each(1, 2, 2, 3), strict=True))
        if self.has_room(x) and self.pick(True, False, False):
            for axis, factor in factors.items():
                x = jnp.repeat(x, factor, axis)
            return x
        scale = self.pick(1, 0.7) if self.has_room(x) else 0.25
        shape = [
            math.ceil(n * factors[at] * scale) if at in factors else n
            for at, n in enumerate(x.shape)
        ]
        method = self.pick("nearest", "bilinear", "bilinear", "cubic")
        return jax.image.resize(x, shape, method, self.pick(True, False)).astype(x.dtype)

    def pool(self, x):
        taps, stride = self.pick(2, 3), self.pick(1, 2)
        window, strides = (
            [n if at in self.pixels else 1 for at in range(x.ndim)] for n in (taps, stride)
        )
        padding = self.pick("SAME", "VALID")
        y = self.pick(
            lambda: lax.reduce_window(x, -np.inf, lax.max, window, strides, padding),
            lambda: (
                lax.reduce_window(x, 0.0, lax.add, window, strides, padding) / math.prod(window)
            ),
        )()
        return y if y.size else x

    def pooled_whole(self, x):
        return self.pick(jnp.mean, jnp.max)(x, self.pixels, keepdims=True)

    def classified(self, x):
        rows = self.pick(x, self.pooled_whole(x))
        rows = rows.reshape(x.shape[0], math.prod(rows.shape[1:]))
        hidden = self.function(rows @ self.parameter(rows.shape[1], 8))
        return hidden @ self.parameter(8, self.pick(1, 5))

    def __call__(self, x):
        mixed = [self.conv, self.dense, self.transposed]
        layers = self.pick([self.conv], mixed, [self.dense] if self.channels > 1 else mixed)
        steps = [self.function, self.norm, self.residual, self.joined] * 2
        steps += [self.gated, self.sliced, self.padded, self.resized] * 2
        x = jnp.moveaxis(x, -1, self.channels)
        for kinds in (
            steps,
            layers,
            steps,
            steps,
            layers,
            steps,
            [*steps, self.pool],
            layers,
            steps,
        ):
            self.values.append(x)
            x = self.pick(*kinds)(x)
        return self.pick(self.classified, jnp.asarray)(x), self.pick(None, *self.values[1:])


def random_model(seed):
    """A quantized function, its parameters, and images of which some are unlike those it saw."""
    chooser, dtype = (
        Chooser([seed, 1]),
        (np.float32, jnp.bfloat16, np.float32, np.float16)[seed % 4],
    )
    sizes = chooser.pick((8, 8), (8, 8), (5, 6), (5, 6), (1, 1), (1, 7), (8,), (3, 4, 4))
    shape = chooser.pick(1, 2, 3, 8), *sizes, chooser.pick(3, 8, 8)
    seen, x = chooser.rng.standard_normal((2, *shape), np.float32)
    x *= chooser.rng.choice([1, 1, 0.02, 3], (len(x), *[1] * (x.ndim - 1)))

    def run(parameter, x):
        # Past the barrier, the model sees an input of its own dtype.
        return Model(seed, parameter, x)(lax.optimization_barrier(x.astype(dtype)))

    function, params = with_parameters(run, (x,), chooser.rng, dtype)
    data = [seen if seed % 3 == 0 else jax.eval_shape(lambda: seen)]
    options = {"activations": "static"} if seed % 15 == 0 else {}
    options |= {"data": data, "tolerance": None, "remedies": seed % 9 == 3}
    return *jaxint8.quantize(function, params, **options), x


@pytest.mark.parametrize("seed", seeds(6))
@pytest.mark.filterwarnings("ignore::jaxint8.QuantizationWarning")
def test_a_random_model_keeps_its_values(check, seed):
    with jax.enable_x64() if seed % 7 == 4 else contextlib.nullcontext():
        quantized, params, x = random_model(seed)
        quantized, args = transformed(quantized, (x,), seed)
        tolerance = (1e-4, 0.06, 1e-4, 0.01)[seed % 4]
        assert "program" in check(quantized, params, *args, tolerance=tolerance, flips=0.3)
