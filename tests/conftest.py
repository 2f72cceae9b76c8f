import gc
import logging
import os
import subprocess
import sys
import textwrap

import flax.linen as nn
import jax
import numpy as np
import pytest

import jaxint8

os.environ["KERAS_BACKEND"] = "jax"
# Compiling is most of the suite's time, and this saves a third of it. An unknown flag aborts XLA.
if jax.__version_info__ < (0, 11):
    flags = "--xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"
    os.environ.setdefault("XLA_FLAGS", flags)
# Pytest's stacks are deep, and every operation would carry a copy into its program.
jax.config.update("jax_traceback_in_locations_limit", 0)


def pytest_collection_finish():
    """JAX keeps millions of objects, which the collector would otherwise walk again and again."""
    gc.freeze()
    gc.set_threshold(50_000, 20, 50)


@pytest.fixture(params=["onednn", "native", "xla"])
def backend(request, monkeypatch):
    """Runs a test once on each backend that this machine has."""
    if request.param not in jaxint8.info().available_backends:
        pytest.skip(f"no {request.param} backend here")
    monkeypatch.setenv("JAXINT8_BACKEND", request.param)
    return request.param


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """Compiling is nearly all the time that tests of whole tiny models take, fixtures included."""
    before = jax.config.read("jax_disable_most_optimizations")
    folders = ("calibration", "files", "keras_models", "layers", "models", "reports", "weights")
    jax.config.update("jax_disable_most_optimizations", before or item.path.parent.name in folders)
    try:
        return (yield)
    finally:
        jax.config.update("jax_disable_most_optimizations", before)


class Failing(logging.Handler):
    def emit(self, record):
        pytest.fail(record.getMessage())


@pytest.fixture(autouse=True)
def strict_fusion():
    """Users only lose speed to a faulty fusion rule, but a test must not pass over one."""
    logger, handler = logging.getLogger("jaxint8"), Failing(logging.WARNING)
    logger.addHandler(handler)
    yield handler
    logger.removeHandler(handler)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def run_python():
    """Runs code in a new process, with extra environment variables, and returns its output."""

    def run(code, *, prefix=(), **environment):
        done = subprocess.run(
            [*prefix, sys.executable, "-P", "-c", textwrap.dedent(code)],
            env=os.environ | environment,
            capture_output=True,
            text=True,
            timeout=300,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return run


class Mlp(nn.Module):
    widths: tuple = (64, 32)

    @nn.compact
    def __call__(self, x):
        for index, width in enumerate(self.widths):
            x = nn.Dense(width, name=f"dense{index}")(nn.relu(x) if index else x)
        return x


@pytest.fixture
def mlp():
    """A linen model of two dense layers, its variables, and four batches."""
    batches = list(np.random.default_rng(1).standard_normal((4, 48, 40), np.float32))
    return Mlp(), jax.jit(Mlp().init)(jax.random.key(0), batches[0]), batches


@pytest.fixture
def relative_error():
    return lambda actual, expected: float(
        np.linalg.norm(np.asarray(actual, np.float64) - expected) / np.linalg.norm(expected)
    )
