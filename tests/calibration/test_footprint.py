"""What `quantize` holds in memory, and how often it runs the model."""

import gc
import tempfile
import threading
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import threadpoolctl
from flax import nnx
from jax.experimental import checkify

import jaxint8
from jaxint8._calibration.scatter import CompactScatter
from jaxint8._numerics.arena import WeightArena, belongs_in_arena
from jaxint8._running.probe import Probing
from jaxint8._running.runner import Runner
from jaxint8._runtime import shelf, workers

LAYERS, WIDTH = 8, 256


@pytest.fixture
def temporaries(monkeypatch):
    """The bytes that XLA sets aside for each program that is compiled to measure a model."""
    sizes, compile_ = [], Runner._compile

    def noting(*args):
        program = compile_(*args)
        sizes.append(program.call.memory_analysis().temp_size_in_bytes)
        return program

    monkeypatch.setattr(Runner, "_compile", noting)
    return sizes


@pytest.fixture
def normal(rng):
    return lambda *shape: rng.standard_normal(shape, np.float32)


def looped(weights, x):
    for kernel in weights:
        x = x + jnp.tanh(x @ kernel)
    return x


def scanned(weights, x):
    return jax.lax.scan(lambda x, kernel: (x + jnp.tanh(x @ kernel), None), x, weights)[0]


@pytest.mark.parametrize(("function", "held"), [(looped, list), (scanned, jnp.asarray)])
def test_a_bfloat16_model_is_never_widened_whole(function, held, rng, temporaries):
    weights = held((rng.normal(size=(LAYERS, WIDTH, WIDTH)) / WIDTH).astype(jnp.bfloat16))
    data = list(rng.normal(size=(4, 8, WIDTH)).astype(jnp.bfloat16))
    jaxint8.quantize(function, weights, data=data, remedies=False)
    assert len(temporaries) >= 3 and max(temporaries) < 3 * WIDTH * WIDTH * 4


class Tied(nnx.Module):
    def __init__(self):
        self.tokens = nnx.Embed(4000, WIDTH, param_dtype=jnp.bfloat16, rngs=nnx.Rngs(0))

    def __call__(self, ids):
        return self.tokens.attend(jnp.tanh(self.tokens(ids) * 16))


def test_a_bfloat16_table_is_widened_in_pieces(rng, temporaries, monkeypatch):
    model, data = Tied(), list(rng.integers(0, 4000, (4, 8), np.int32))
    whole = jaxint8.report(jaxint8.quantize(model, data=data)).output_error
    assert max(temporaries) >= 4000 * WIDTH * 4
    temporaries.clear()
    jax.clear_caches()
    monkeypatch.setattr("jaxint8._ops.product.MOST_WEIGHTS_WIDENED", 512 * WIDTH)
    error = jaxint8.report(jaxint8.quantize(model, data=data)).output_error
    assert max(temporaries) < 4000 * WIDTH and error == pytest.approx(whole, rel=0.02)


def test_calibration_runs_each_batch_once(normal, monkeypatch):
    runs, run = [], Probing.run
    monkeypatch.setattr(Probing, "run", lambda *args: runs.append(1) or run(*args))
    jaxint8.calibrate(looped, [normal(16, 16)], data=list(normal(6, 8, 16)))
    assert len(runs) == 6


def test_covariances_keep_a_quarter_of_their_bytes(rng):
    rows = rng.normal(size=(50, 3)) @ rng.normal(size=(3, 100)) * 10 ** rng.uniform(-9, 9, 100)
    rows[:, 7] = 0
    scatter = np.zeros((100, 64), np.float32)
    scatter[:64], scatter[64:, :36] = (own.T @ own for own in np.split(rows, [64], 1))
    compact = CompactScatter(scatter)
    found, spreads = np.asarray(compact), np.linalg.norm(rows, axis=0)
    for span, size in (slice(64), 64), (slice(64, 100), 36):
        errors = np.abs(found - scatter)[span, :size]
        assert (errors <= 2e-5 * np.outer(spreads[span], spreads[span])).all()
    assert compact.levels.nbytes + compact.diagonal.nbytes < scatter.nbytes / 4
    np.testing.assert_array_equal(CompactScatter(found), found)


@pytest.mark.parametrize("is_loaded", [False, True])
def test_a_functions_weights_stay_side_by_side_and_its_floats_are_copies(rng, tmp_path, is_loaded):
    def function(params, x):
        return x @ params["a"] @ params["b"] + params["bias"]

    shapes = {"a": (256, 256), "b": (256, 256), "bias": (256,)}
    params = {name: jnp.asarray(rng.standard_normal(own, "f")) for name, own in shapes.items()}
    rows = jax.ShapeDtypeStruct((4, 256), "float32")
    quantized = jaxint8.quantize(function, params, data=rows, tolerance=None)
    if is_loaded:
        jaxint8.save(tmp_path / "model", *quantized)
        quantized = jaxint8.load(tmp_path / "model", function)
    first, second = filter(belongs_in_arena, jax.tree.leaves(quantized[1]))
    gap = abs(second.unsafe_buffer_pointer() - first.unsafe_buffer_pointer())
    assert gap == -(-first.size // 64) * 64
    assert quantized[1]["bias"].unsafe_buffer_pointer() != params["bias"].unsafe_buffer_pointer()


def test_the_arena_frees_what_it_takes(rng):
    values = rng.integers(-128, 128, (512, 256), np.int8)
    packed, small = jnp.array(values), jnp.array(values[0])
    first, second, kept = WeightArena().taking([packed, packed, small])
    assert packed.is_deleted() and first is second and kept is small
    np.testing.assert_array_equal(first, values)


def test_workers_change_no_result(normal, monkeypatch):
    weights, data = list(normal(3, 64, 64) / 8), list(normal(4, 32, 64))
    alone = jaxint8.quantize(looped, weights, data=data)[1]
    monkeypatch.setattr(workers, "_FEWEST_VALUES", 0)
    monkeypatch.setattr(workers, "own_threads", lambda: 3)
    together = jaxint8.quantize(looped, weights, data=data)[1]
    jax.tree.map(np.testing.assert_array_equal, jax.tree.leaves(alone), jax.tree.leaves(together))


def test_a_search_from_the_shelf_gives_the_same_model(normal, monkeypatch):
    kernels, data = list(normal(2, 512, WIDTH) / 16), list(normal(4, 16, 512))

    def function(kernels, x):
        return x @ kernels[0] + 0.1 * ((x * x) @ kernels[1])

    def searched():
        with warnings.catch_warnings(action="ignore"):
            model, own = jaxint8.quantize(
                function, kernels, data=data, weights="int4", tolerance=0.03
            )
        assert [row.weights for row in jaxint8.report(model).layers] == ["int8", "int8"]
        return jax.tree.leaves(own)

    expected, sizes, thresholds = searched(), [], gc.get_threshold()
    monkeypatch.setattr(shelf, "_FEWEST_BYTES", 1)
    add = shelf._shelves.add
    monkeypatch.setattr(shelf._shelves, "add", lambda own: sizes.append(len(own)) or add(own))
    found = searched()
    jax.tree.map(np.testing.assert_array_equal, found, expected)
    gc.collect()
    gc.collect()  # JAX lets go of an array's memory in the first.
    assert len(sizes) >= 2 and not shelf._shelves and gc.get_threshold() == thresholds


def test_without_a_temporary_file_arrays_stay_in_memory(monkeypatch, tmp_path):
    monkeypatch.setattr(shelf, "_FEWEST_BYTES", 1)
    arrays = [np.arange(5.0), np.zeros((0, 3)), np.eye(3, dtype=np.int8)[::-1], np.zeros(0)]
    copies = shelf.shelved(arrays)
    shelf.unload_shelves()
    jax.tree.map(np.testing.assert_array_equal, copies, arrays)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    assert shelf.shelved(arrays) is None


def test_workers_raise_and_give_blas_its_threads_back(monkeypatch):
    monkeypatch.setattr(workers, "own_threads", lambda: 2)
    blas, seen = workers._blas(), []

    def work(item):
        seen.append((threading.current_thread(), {own["num_threads"] for own in blas.info()}))
        return 1 / item

    with threadpoolctl.threadpool_limits(2, "blas"):
        before = blas.info()
        assert workers.in_parallel(work, [1, 2, 4], 1 << 30) == [1, 0.5, 0.25]
        with pytest.raises(ZeroDivisionError):
            workers.in_parallel(work, [1, 0], 1 << 30)
        assert blas.info() == before
    assert all(own is not threading.current_thread() and counts <= {1} for own, counts in seen)


def test_a_model_with_checks_is_traced_again_without_them(normal):
    class Checked(nnx.Module):
        def __init__(self):
            self.dense = nnx.Linear(64, 64, rngs=nnx.Rngs(0))

        def __call__(self, x):
            checkify.check((x > 0).all(), "negative")
            return self.dense(x)

    report = jaxint8.report(jaxint8.quantize(Checked(), data=list(normal(4, 16, 64))))
    assert report.int8_share == 1 and 0 < report.output_error < 0.05
