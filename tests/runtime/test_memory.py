import sys

import jax
import numpy as np
import pytest

from jaxint8 import ops


@pytest.fixture
def primitives_built(native, monkeypatch):
    if not native.onednn_kernel():
        pytest.skip("needs oneDNN")
    monkeypatch.setenv("JAXINT8_BACKEND", "onednn")
    return lambda: native.primitive_counts()[1]


def test_new_weights_at_an_old_address_are_read_afresh(backend):
    multiply = jax.jit(lambda weights: ops.matmul(np.ones(64, np.uint8), weights))
    for value in range(-10, 10):
        sums = multiply(ops.pack(np.full((64, 64), value, np.int8), np.ones(64)))
        assert set(sums.tolist()) == {64 * value}


def test_new_ranges_and_weights_build_no_primitive(primitives_built, rng):
    def run(high):
        weights = ops.quantize_weights(rng.standard_normal((184, 41)))
        ops.dense(np.ones((23, 184)), weights, input_range=(-1, high)).block_until_ready()

    before = primitives_built()
    run(1)
    after_first = primitives_built()
    for high in range(2, 10):
        run(high)
    assert before < after_first == primitives_built()


def test_primitives_level_off_as_lengths_grow(primitives_built):
    weights = ops.quantize_weights(np.ones((16, 64)), gates=4)

    def run(lengths):
        def layers(x):
            return [ops.lstm(x[:, :steps], weights, weights)[0] for steps in lengths]

        jax.block_until_ready(jax.jit(layers)(np.ones((1, 500, 16), np.float32)))
        return primitives_built()

    # Inputs are projected 48 steps at a time, so only the remainder can be a new shape.
    assert run([1, 20, 48]) == run([49, 68, 96, 241, 500])


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_scratch_does_not_grow_with_the_sequence(native, run_python):
    code = """
        import pathlib, jax, numpy as np
        from jaxint8 import ops

        def kilobytes(name):
            status = pathlib.Path("/proc/self/status").read_text()
            return int(status.split(name + ":")[1].split()[0])

        weights = ops.quantize_weights(np.ones((64, 256)), gates=4)
        source = np.ones((8, 20_000, 64), np.float32)  # Kept, or freeing it would leave a peak.
        x = jax.device_put(source).block_until_ready()
        layer = jax.jit(lambda x: ops.lstm(x, weights, weights, reverse=True)[1]).lower(x).compile()
        before = kilobytes("VmRSS")
        y = layer(x).block_until_ready()
        print((kilobytes("VmHWM") - before) * 1024 / y.nbytes)
    """
    # Projecting all the steps at once would take four times the output.
    assert float(run_python(code)) < 1.5
