import collections
import re

import jax
import numpy as np
import pytest

import jaxint8


@pytest.fixture(autouse=True)
def needs_the_kernels():
    if jaxint8.info().backend == "xla":
        pytest.skip("fusion needs the tuned kernels")


@pytest.fixture
def normal(rng):
    return lambda *shape: rng.standard_normal(shape, np.float32)


def lowered_calls(lowered):
    """Counts our custom calls in a lowered program, and XLA's own products as "dot"."""
    text = lowered.as_text()
    names = re.findall(r"custom_call @jaxint8_(\w+)_v\d", text)
    return dict(collections.Counter(names + ["dot"] * text.count("stablehlo.dot_general")))


@pytest.fixture
def calls():
    return lambda function, *args: lowered_calls(jax.jit(function).lower(*args))


def nudged(args, rng):
    def nudge(x):
        is_float = isinstance(x, np.ndarray | jax.Array) and x.dtype == np.float32
        return x * rng.uniform(0.998, 1.002, x.shape).astype(np.float32) if is_float else x

    return jax.tree.map(nudge, args)


def assert_agrees(computed, reference, args, tolerance=2e-5, flips=False):
    """Every element of the two functions' results must agree to `tolerance`.

    With `flips`, rounding may move an activation to its next code. That is chance and a fault is
    not, so an element that is off, by no more than `flips`, must agree once the inputs have been
    nudged.
    """
    bound = 0.03 if flips is True else flips or tolerance

    def agreement(args):
        actual, expected = computed(*args), reference(*args)
        assert jax.tree.structure(actual) == jax.tree.structure(expected)
        agrees = []
        for a, b in zip(*map(jax.tree.leaves, (actual, expected)), strict=True):
            assert jax.typeof(a) == jax.typeof(b)
            a, b = np.asarray(a, np.float64), np.asarray(b, np.float64)
            size = max(np.abs(b[np.isfinite(b)]).max(initial=0), 1)
            np.testing.assert_allclose(a, b, rtol=0, atol=bound * size)
            agrees.append(np.isclose(a, b, 0, tolerance * size, equal_nan=True).ravel())
        return np.concatenate(agrees)

    agreed, rng = agreement(args), np.random.default_rng(0)
    for _ in range(40):
        if not agreed.all():
            agreed |= agreement(nudged(args, rng))
    assert agreed.all(), f"{np.sum(~agreed)} of {agreed.size} elements are always off"


@pytest.fixture
def agrees():
    return assert_agrees


@pytest.fixture
def check():
    """Checks a fused function against the unfused one, and returns the calls that it makes."""

    def check(function, *args, **bounds):
        lowered = jax.jit(jaxint8.fuse(function)).lower(*args)
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("JAXINT8_FUSION", "0")
            unfused = jax.jit(lambda *args: function(*args)).lower(*args).compile()
        assert_agrees(lowered.compile(), unfused, args, **bounds)
        return lowered_calls(lowered)

    return check
