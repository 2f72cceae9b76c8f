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
    names = re.findall(r"custom_call @jaxint8_(\w+)_v1", text)
    return dict(collections.Counter(names + ["dot"] * text.count("stablehlo.dot_general")))


@pytest.fixture
def calls():
    return lambda function, *args: lowered_calls(jax.jit(function).lower(*args))


@pytest.fixture
def check():
    """Checks a fused function against the unfused one, and returns the calls that it makes.

    Rounding can move an activation to its next level, so with `flips` a few rows may differ more.
    """

    def check(function, *args, tolerance=2e-5, flips=False):
        lowered = jax.jit(jaxint8.fuse(function)).lower(*args)
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("JAXINT8_FUSION", "0")
            expected = jax.jit(lambda *args: function(*args))(*args)
        actual = lowered.compile()(*args)
        assert jax.tree.structure(actual) == jax.tree.structure(expected)
        for a, b in zip(*map(jax.tree.leaves, (actual, expected)), strict=True):
            assert (a.shape, a.dtype) == (b.shape, b.dtype)
            a, b = np.asarray(a, np.float64), np.asarray(b, np.float64)
            size = max(np.abs(b[np.isfinite(b)]).max(initial=0), 1)
            np.testing.assert_allclose(a, b, rtol=0, atol=(0.03 if flips else tolerance) * size)
            assert np.isclose(a, b, rtol=0, atol=tolerance * size, equal_nan=True).mean() > 0.6
        return lowered_calls(lowered)

    return check
