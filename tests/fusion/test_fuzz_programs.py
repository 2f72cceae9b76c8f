"""Random programs, run natively after every pass, against their reference before any.

No jaxpr is read, so these reach mixes of views, homes and schedules that a model seldom does.
"""

import itertools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxint8 import ops
from jaxint8._numerics.window import Window
from jaxint8._ops.product import Product, stamped
from jaxint8._ops.program_call import multiplication, run_program
from jaxint8._ops.program_reference import evaluate
from jaxint8._ops.weights import filters_of, float_weights, is_integer
from jaxint8._program.passes import prepared
from jaxint8._program.program import (
    PLACE,
    Buffer,
    Head,
    Program,
    Stage,
    constant,
    new_buffer,
    one_step,
    taking,
)
from jaxint8._program.samples import PADDING, Samples

from .fuzzing import Chooser, seeds

DTYPES = ("float32", "float32", "float32", "bfloat16", "float16")
UNARY = ("relu", "relu", "gelu", "silu", "sigmoid", "tanh", "hard_swish", "abs", "sin", "copy")


class Image(NamedTuple):
    """A buffer, and the axes of its pixels."""

    buffer: Buffer
    sizes: tuple[int, ...]


class Builder(Chooser):
    """Writes a stage for each head and each step, as the rule does."""

    def __init__(self, seed):
        super().__init__(seed)
        self.numbers = itertools.count()
        self.stages, self.images, self.arrays, self.products = [], [], {}, {}
        self.items = self.pick(1, 2, 3, 5, 5, 19)
        self.sizes = self.pick((1,), (1, 1), (7,), (40,), (4, 4), (5, 6), (13, 11), (2, 3, 4))
        self.widths = self.pick((8, 16), (8, 16, 24), (1, 3, 8), (4, 20), (32, 72), (1, 65))
        if self.pick(False, False, False, True):  # Enough for several blocks, tiles and threads.
            self.items, self.sizes, self.widths = self.pick(
                (301, (1,), (64, 130)), (3, (33, 31), (8, 24)), (5, (2,), (8, 1601))
            )

    def normal(self, *shape):
        return self.rng.standard_normal(shape, np.float32)

    def step(self, op, shape, *operands, **options):
        self.stages.append(
            one_step(op, out := new_buffer(self.numbers, *shape, **options), *operands)
        )
        return out

    def head(self, stage, sizes):
        self.stages.append(stage)
        return Image(stage.out, sizes)

    def given(self, pixels, width, shared):
        """Items differ in loudness, so that a usual range suits only some."""
        x = new_buffer(self.numbers, pixels, width, dtype=self.pick(*DTYPES), shared=shared)
        loudness = 1 if shared else self.rng.choice([1, 1, 1, 0.05, 4], (self.items, 1))
        values = self.normal(1 if shared else self.items, pixels * width) * loudness
        self.arrays[x.storage] = values.astype(np.float32)
        if x.storage.dtype == "float32":
            return x
        return self.step("copy", x.shape, x, shared=shared and pixels == 1)

    def other(self, x):
        """Anything that an element-wise step can read beside `x`."""
        sized = [own for own, _ in self.images if own.storage.size == x.storage.size]
        shapes = (x.shape, (1, x.width), (x.pixels, 1), (1, 1))
        return self.pick(
            lambda: Buffer(self.pick(x, *sized).storage, *x.shape),
            lambda: self.pick(x, *(own for own, _ in self.images if own.shape in shapes)),
            lambda: self.given(*self.pick(*shapes), shared=self.pick(True, False)),
            lambda: self.given(1, x.width, shared=True),
            lambda: self.step("tanh", (1, x.width), self.given(1, x.width, True), shared=True),
            lambda: self.take(self.given(1, 3, True), x.width, shared=True),
            lambda: self.take(self.given(x.pixels, 4, self.pick(True, False)), x.width),
            lambda: constant(self.pick(0, 0.5, -1.5, 2)),
            lambda: self.reduced(Image(x, ())).buffer if x.width < 3 else self.total(x),
        )()

    def element_wise(self, image):
        x = image.buffer

        def step(op, *operands):
            return self.step(op, x.shape, *operands)

        def binary():
            op, other = self.pick("add", "add", "sub", "mul", "max", "min"), self.other(x)
            other = (
                self.step("tanh", other.shape, other) if op == "mul" and self.pick(0, 1) else other
            )
            return step(op, *self.pick((x, other), (x, other), (other, x)))

        y = self.pick(
            *[binary] * 4,
            *[lambda: step(self.pick(*UNARY), x)] * 2,
            lambda: step("leaky_relu", x, constant(0.2)),
            lambda: step("div", x, constant(3)),
            lambda: step("min", step("max", x, constant(-0.5)), constant(1)),
            lambda: step("select", step("gt", x, constant(0)), step("sin", x), step("tanh", x)),
        )()
        return image._replace(buffer=y)

    def total(self, x):
        if x.pixels == 1:
            return x
        total = self.step(self.pick("sum_pixels", "max_pixels"), (1, x.width), x)
        return self.step("mul", total.shape, total, constant(x.pixels**-0.5))

    def reduced(self, image):
        x, op = image.buffer, self.pick("sum_channels", "max_channels")
        groups = math.gcd(x.width, self.pick(1, 2, 4)) if x.width > 4 else 1
        return image._replace(
            buffer=self.step(op if x.width > 1 else "copy", (x.pixels, groups), x)
        )

    def centred(self, image):
        x = image.buffer
        mean = self.reduced(Image(self.pick(x, self.total(x)), ())).buffer
        if mean.width > 1:
            mean = self.step("repeat_channels", (mean.pixels, x.width), mean)
        mean = self.step("tanh", mean.shape, mean)
        return image._replace(buffer=self.step(self.pick("sub", "mul"), x.shape, x, mean))

    def pooled_whole(self, image):
        return Image(self.total(image.buffer), (1,) * len(image.sizes))

    def sliced(self, image):
        x = image.buffer
        width = min(self.pick(*self.widths, max(x.width // 2, 1)), x.width)
        part = x.channels(self.pick(0, x.width - width, (x.width - width) // 2), width)
        return image._replace(buffer=self.step("copy", part.shape, part))

    def take(self, x, width, **options):
        """Channels in a pattern with runs, or in none."""
        counted = np.arange(width)
        spread = counted // 2, -counted, counted % 2 * 5 + counted // 2, counted // 4 * 8 + counted
        channels = self.pick(*spread, self.rng.permutation(width)) % x.width
        out = new_buffer(self.numbers, x.pixels, width, **options)
        self.stages.append(taking(out, x, channels))
        return out

    def taken(self, image):
        return image._replace(buffer=self.take(image.buffer, self.pick(*self.widths)))

    def joined(self, image):
        pixels = image.buffer.pixels
        fits = [own for own, _ in self.images[-6:] if own.pixels == pixels and own.width < 100]
        parts = [
            image.buffer,
            *(self.pick(*fits, constant(0.5)) for _ in range(self.pick(0, 1, 2))),
        ]
        whole, first = new_buffer(self.numbers, pixels, sum(own.width for own in parts)), 0
        for part in self.pick(parts, parts[::-1]):
            self.stages.append(one_step(PLACE, whole.channels(first, part.width), part))
            first += part.width
        return image._replace(buffer=whole)

    def reshaped(self, image):
        (x, sizes), size = image, image.buffer.storage.size
        pixels = self.pick(1, sizes[0], x.pixels * math.gcd(x.width, 2))
        pixels = pixels if size // pixels < 2000 else x.pixels
        return Image(Buffer(x.storage, pixels, size // pixels), self.pick((pixels,), (1, pixels)))

    def product(self, kernel, groups=1, channels=0):
        """A convolution's has `channels`."""
        kernel /= math.prod(kernel.shape[:-1]) ** 0.5
        weights, width = ops.quantize_weights(kernel, groups=groups), kernel.shape[-1]
        usual = np.float32([-5, 5, self.pick(0, 0.1), self.pick(0, 0.1)])
        options = self.pick(
            {}, {"input_range": usual[:2]}, *[{"usual_range": usual}] * 3 * bool(channels)
        )
        if self.pick(*[False] * 5, True):
            weights, options = float_weights(kernel.reshape(-1, width), 1, filters_of(weights)), {}
        elif self.pick(False, False, True):
            factors = self.rng.uniform(0.5, 1.5, channels or len(kernel))
            options = options | {"smoothing": np.float32([0 * factors, factors])}
        product = Product(weights, self.pick(None, self.normal(width)), **options)
        if not channels and is_integer(weights) and self.pick(False, False, True):
            product = stamped(product._replace(in_float=np.float32(self.pick(0, 1))))
        self.products[number := len(self.products)] = product
        return number, product

    def dense(self, image):
        x = image.buffer
        out = new_buffer(self.numbers, x.pixels, self.pick(*self.widths))
        if self.pick(False, False, False, True):
            inner, dtype = self.pick(1, out.width), self.pick(*DTYPES)
            shape = x.width * out.width // inner, inner
            matrix = new_buffer(self.numbers, *shape, dtype=dtype, shared=True)
            self.arrays[matrix.storage] = self.normal(1, math.prod(shape)) / x.width**0.5
            return self.head(Stage(Head.PRODUCT, x, out, matrix=matrix), image.sizes)
        product = self.product(self.normal(x.width, out.width))
        return self.head(multiplication(*product, x, out), image.sizes)

    def window(self, sizes, spreads):
        def axis(size):
            taps, dilation = self.pick(1, 2, 3, 3), self.pick(1, 1, 2)
            spread, span = self.pick(*spreads) if size < 9 else 1, (taps - 1) * dilation
            same = span // 2, span - span // 2
            odd = self.pick(0, 1, 2, -1), self.pick(0, 1, 3, -1)
            stride = self.pick(1, 1, 1, 2) if len(spreads) == 1 else 1
            return size, taps, stride, dilation, spread, self.pick(same, same, (0, 0), odd)

        window = Window(*zip(*map(axis, sizes), strict=True))
        fits = 0 < math.prod(window.outputs) < 1200 and math.prod(window.taps) < 19
        return window if fits else self.window(sizes, (1,))

    def conv(self, image, spreads=(1,)):
        (x, sizes), ones = image, (1,) * len(image.sizes)
        pointwise = Window(sizes, ones, ones, ones, ones, ((0, 0),) * len(sizes))
        window = self.pick(*[self.window(sizes, spreads)] * 2, pointwise)
        groups = self.pick(1, 1, 1, x.width, math.gcd(x.width, 2))
        width = x.width if groups > 1 else self.pick(*self.widths)
        kernel = self.normal(*window.taps, x.width // groups, width)
        number, product = self.product(kernel, groups, x.width)
        if sum(size > 1 for size in sizes) < 2:
            product = self.products[number] = product._replace(usual_range=None)
        out = new_buffer(self.numbers, math.prod(window.outputs), width)
        return self.head(multiplication(number, product, x, out, window), window.outputs)

    def transposed(self, image):
        return self.conv(image, (1, 2, 2, 3))

    def pool(self, image):
        (x, sizes), (head, fill) = image, self.pick((Head.SUM, 0.0), (Head.MAX, -math.inf))
        window = self.window(sizes, (1,))
        out = new_buffer(self.numbers, math.prod(window.outputs), x.width)
        self.stages.append(Stage(head, x, out, window, fill=fill))
        return Image(self.step("tanh", out.shape, out), window.outputs)

    def resampled(self, image):
        (x, sizes), mixes = image, self.pick(False, False, True)

        def axis(at):
            size, margins = sizes[at], (self.pick(0, 1), self.pick(0, 1, 2))
            own = Samples.taking(np.pad(np.arange(size), margins, constant_values=PADDING))
            if mixes:
                offsets = self.rng.integers(-1, size, (self.pick(size, 1, 5), self.pick(1, 2)))
                own = Samples(offsets, self.normal(*offsets.shape) / 2)
            return own.spaced(math.prod(sizes[at + 1 :]))

        samples, fill = (
            tuple(map(axis, range(len(sizes)))),
            0.0 if mixes else self.pick(0.0, 0.0, -1.0),
        )
        out = new_buffer(self.numbers, math.prod(map(len, samples)), x.width)
        stage = Stage(Head.RESAMPLE, x, out, fill=fill, samples=samples)
        return self.pick(self.conv, self.pool, lambda own: own)(
            self.head(stage, tuple(map(len, samples)))
        )

    def program(self):
        x = self.given(math.prod(self.sizes), self.pick(*self.widths), shared=False)
        self.images = [Image(x, self.sizes)]
        windows = [self.conv] * 3 + [self.transposed, self.pool, self.resampled]
        kinds = [self.element_wise] * 6 + [self.sliced, self.joined, self.taken] * 2
        kinds += [self.dense] * self.pick(0, 1, 4) + windows * self.pick(0, 1, 1, 2)
        kinds += [self.centred, self.centred, self.pooled_whole, self.reshaped]
        for _ in range(14):
            source = self.pick(*self.images[-1:] * 5, *self.images[-4:])
            self.images.append(self.pick(*kinds)(source))
        results = []
        for x, _ in [
            self.images[-1],
            *(self.pick(*self.images) for _ in range(self.pick(0, 1, 2))),
        ]:
            dtype = self.pick(*DTYPES)
            results.append(
                self.step(PLACE if dtype == "float32" else "copy", x.shape, x, dtype=dtype)
            )
        return Program(tuple(self.stages), tuple(own.storage for own in results))


@pytest.mark.parametrize("seed", seeds(6))
def test_a_random_program_keeps_its_values(agrees, seed):
    builder = Builder(seed)
    program, items, storages = builder.program(), builder.items, list(builder.arrays)
    ready, backend = prepared(program), ("auto", "native")[seed % 2]

    def typed(arrays):
        return {s: jnp.asarray(x, s.dtype) for s, x in zip(storages, arrays, strict=True)}

    @jax.jit
    def native(arrays, products):
        batch = arrays[0].shape[:1]
        return list(run_program(ready, typed(arrays), products, batch, backend))

    @jax.jit
    def reference(arrays, products):
        return evaluate(program, typed(arrays), products, items)

    arrays, products = list(builder.arrays.values()), builder.products
    if seed % 3 == 2:
        arrays[0][0, -1] = np.nan
    agrees(native, reference, (arrays, products), tolerance=1e-4, flips=0.5)
    alone = native([x[-1:] for x in arrays], products)
    for among_others, by_itself in zip(native(arrays, products), alone, strict=True):
        np.testing.assert_array_equal(
            np.float32(among_others[-1:]), np.float32(by_itself), str(ready)
        )
