"""Batches that are more than arrays, and JAX's modes."""

import collections
import contextlib
import types

import flax.linen as nn
import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxint8
from jaxint8._running import listening
from jaxint8._running.runner import Runner

KEY = jax.random.key(0)
Pair = collections.namedtuple("Pair", "x scale")


@flax.struct.dataclass
class Struct:
    x: jax.Array
    scale: float


class Reads(nn.Module):
    @nn.compact
    def __call__(self, batch):
        x = batch["x"] if isinstance(batch, collections.UserDict) else batch.x
        return nn.Dense(16, name="d")(jnp.asarray(x))


@pytest.fixture
def compilations(monkeypatch):
    counted, compile = [], Runner._compile
    monkeypatch.setattr(Runner, "_compile", lambda *args: counted.append(1) or compile(*args))
    return counted


@pytest.mark.parametrize(
    "wrap",
    [
        lambda x: (collections.UserDict(x=x),),
        lambda x: types.SimpleNamespace(x=x),
        lambda x: Pair(x, 1.0),
        lambda x: Struct(x, 1.0),
    ],
)
def test_every_batch_is_really_read(rng, wrap):
    # NumPy abbreviates these arrays to the same text, and the loader refills one buffer.
    inner = rng.standard_normal((2, 64, 40), np.float32) * np.float32([[[0.1]], [[1]]])
    whole, buffer = np.pad(inner, [(0, 0), (0, 0), (4, 4)]), np.zeros((64, 48), np.float32)

    def refilled():
        for x in whole:
            buffer[:] = x
            yield wrap(buffer)

    variables = Reads().init(KEY, Pair(whole[0], 1))
    calibration = jaxint8.calibrate(Reads(), variables, data=refilled())
    assert calibration["d:input"] == (whole.min(), whole.max())


class Step(nn.Module):
    slices: bool = False

    @nn.compact
    def __call__(self, x, position):
        return nn.Dense(16, name="d")(x[:position] if self.slices else x * position)


def test_a_python_number_that_varies_is_traced(mlp, compilations):
    x = mlp[2][0]
    data = [(x, position) for position in range(1, 12)]
    calibration = jaxint8.calibrate(Step(), Step().init(KEY, x, 1), data=data)
    assert calibration["d:input"] == (11 * x.min(), 11 * x.max()) and len(compilations) == 2


def test_a_number_that_cannot_be_traced_is_named(mlp):
    x, model = mlp[2][0], Step(slices=True)
    with pytest.warns(jaxint8.QuantizationWarning, match="compiled again.*cannot trace"):
        jaxint8.calibrate(model, model.init(KEY, x, 1), data=[(x, n) for n in range(1, 6)])


def test_many_shapes_leave_the_users_caches_alone(mlp, monkeypatch):
    monkeypatch.setattr("jaxint8._running.runner._MOST_PROGRAMS", 2)
    traces = []
    own = jax.jit(lambda x: traces.append(1) or x)
    own(1)
    jaxint8.calibrate(*mlp[:2], data=[mlp[2][0][:n] for n in range(1, 6)])
    own(1)
    assert traces == [1]


def test_a_mapped_layer_is_probed_as_a_batch(mlp):
    class Mapped(nn.Module):
        @nn.compact
        def __call__(self, x):
            shared = {"variable_axes": {"params": None}, "split_rngs": {"params": False}}
            return nn.vmap(nn.Dense, **shared)(16, name="d")(x)

    variables = Mapped().init(KEY, mlp[2][0])
    quantized = jaxint8.quantize(Mapped(), variables, data=mlp[2], tolerance=None)
    assert jaxint8.compare(Mapped(), variables, *quantized, data=mlp[2][0]).layers[0].calls == 1
    assert jaxint8.report(quantized[0]).layers[0].multiply_adds == 48 * 40 * 16


@pytest.mark.parametrize(
    "modes",
    [
        lambda: [jax.disable_jit(), jax.transfer_guard("disallow")],
        lambda: [jax.numpy_rank_promotion("raise"), jax.checking_leaks()],
    ],
)
def test_debugging_modes(mlp, modes, tmp_path, relative_error):
    model, variables, batches = mlp
    with contextlib.ExitStack() as stack:
        for mode in modes():
            stack.enter_context(mode)
        quantized = jaxint8.quantize(model, variables, data=batches, tolerance=None)
        jaxint8.save(tmp_path / "model", *quantized)
        qmodel, qvariables = jaxint8.load(tmp_path / "model", model)
    x = batches[0]
    assert relative_error(qmodel.apply(qvariables, x), model.apply(variables, x)) < 0.03


def test_an_interrupt_in_a_callback_stays_an_interrupt(mlp, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(listening, "_MOST_BYTES_RETURNED", 0)  # So that callbacks are used.
    monkeypatch.setattr(listening.Log, "receive", interrupt)
    with pytest.raises(KeyboardInterrupt):
        jaxint8.calibrate(*mlp[:2], data=mlp[2])
    monkeypatch.undo()
    assert len(jaxint8.calibrate(*mlp[:2], data=mlp[2])) == 2


def test_a_warning_points_at_the_callers_line(mlp):
    with pytest.warns(jaxint8.QuantizationWarning) as caught:
        jaxint8.quantize(*mlp[:2], data=mlp[2][0][:2])
    assert {warning.filename for warning in caught} == {__file__}
