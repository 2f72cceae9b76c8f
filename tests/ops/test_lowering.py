import re
from pathlib import Path

import jax
import numpy as np
import pytest

from jaxint8 import ops

from .operations import OPERATIONS, assert_close, custom_calls, each_operation


def export(op, x, weights, shape):
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape(shape, like=x.shape), x.dtype)
    function = jax.jit(lambda x: op(x, weights))
    return jax.export.export(function, disabled_checks=ops.export_checks())(spec)


@each_operation
@pytest.mark.slow
def test_export_with_a_symbolic_batch_and_length(route, op, rng):
    x, weights = op.input(rng, 4), op.weights(rng)
    # A convolution's padding depends on its length, which must therefore be known.
    exported = export(op, x, weights, "b, ..." if op.gates == 1 else "b, t, _")
    assert_close(exported.call(x), op(x, weights))


def test_exported_programs_run_in_a_fresh_process(rng, run_python, tmp_path):
    for name, op in OPERATIONS.items():
        x, weights = op.input(rng, 4), op.weights(rng)
        (tmp_path / name).write_bytes(export(op, x, weights, "b, ...").serialize())
        np.savez(tmp_path / name, x, *jax.tree.leaves(op(x, weights)))
    output = run_python(f"""
        import pathlib, jax, numpy as np, jaxint8
        for path in pathlib.Path({str(tmp_path)!r}).glob("*.npz"):
            x, *expected = np.load(path).values()
            result = jax.export.deserialize(bytearray(path.with_suffix("").read_bytes())).call(x)
            for y, right in zip(jax.tree.leaves(result), expected, strict=True):
                np.testing.assert_allclose(y, right, atol=1e-5)
            print(path.stem)
    """)
    assert set(output.split()) == set(OPERATIONS)


@pytest.mark.slow
def test_persistent_compilation_cache(run_python, tmp_path):
    code = f"""
        import runpy, jax, numpy as np
        table = runpy.run_path({str(Path(__file__).with_name("operations.py"))!r})["OPERATIONS"]
        rng = np.random.default_rng(0)
        cases = [(op, op.input(rng, 4), op.weights(rng)) for op in table.values()]
        events = []
        jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
        results = jax.jit(lambda: [op(x, weights) for op, x, weights in cases])()
        print(events.count("/jax/compilation_cache/cache_hits"))
        print([np.asarray(y).tolist() for y in jax.tree.leaves(results)])
    """
    settings = {
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    cold, warm = (run_python(code, **settings).splitlines() for _ in range(2))
    assert (cold[0], warm[0]) == ("0", "1")
    assert cold[1] == warm[1]


@each_operation
@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_accelerators_get_the_product_in_plain_xla(op, rng, platform):
    traced = jax.jit(op).trace(op.input(rng, 4), op.weights(rng))
    module = traced.lower(lowering_platforms=(platform,)).as_text()
    assert "@jaxint8_" not in module
    assert re.search(r"dot_general.*xi8>, .*xi8>\) -> .*xi32>", module)


def assert_one_call_and_no_copies(function, x, *args):
    hlo = jax.jit(function).lower(x, *args).compile().as_text()
    assert len(custom_calls(hlo)) == 1
    moved = re.findall(r"= \w+\[([\d,]+)\]\S* (?:copy|transpose|fusion)\(", hlo)
    # Only the zero carry and such small things may be made around the call.
    assert all(np.prod([int(n) for n in shape.split(",")]) <= 400 for shape in moved), moved


@pytest.mark.parametrize("name", ["matmul", "dense", "log_prob", "top_k"])
def test_nothing_is_copied_around_a_product(tuned, rng, name):
    op = OPERATIONS[name]
    assert_one_call_and_no_copies(op, op.input(rng, 5, 7), op.weights(rng))


@pytest.mark.parametrize("cell", ["lstm", "gru"])
@pytest.mark.parametrize("time_major", [False, True])
@pytest.mark.parametrize("shape", [(5, 7, 24), (2, 3, 7, 24)])
def test_nothing_is_copied_around_a_sequence(tuned, rng, cell, time_major, shape):
    if len(shape) == 4:
        shape = (7, 2, 3, 24) if time_major else shape

    def layer(x, weights):
        return getattr(ops, cell)(x, *weights, time_major=time_major, reverse=True)

    assert_one_call_and_no_copies(layer, np.ones(shape, np.float32), OPERATIONS[cell].weights(rng))
