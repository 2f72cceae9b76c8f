"""Programs that the last release exported. Its targets, operands and attributes are spelled out
here, since a stored program would hold weights that are packed for one CPU.
"""

import jax
import numpy as np
import pytest

from jaxint8 import ops

ABSENT = np.zeros(0, np.float32)


def exported(target, x, others, columns, **attributes):
    call = jax.ffi.ffi_call(target, jax.ShapeDtypeStruct((len(x), columns), np.float32))
    function = jax.jit(lambda x: call(x, *others, backend=np.int32(0), **attributes))
    allowed = [jax.export.DisabledSafetyCheck.custom_call(target)]
    stored = jax.export.export(function, disabled_checks=allowed)(x).serialize()
    return jax.export.deserialize(stored).call


@pytest.mark.parametrize("name", ["chain", "network", "attention"])
def test_a_fused_call_is_refused_with_the_remedy(native, name):
    x = np.ones((2, 8), np.float32)
    attributes = {"description" if name == "attention" else "program": np.int32([1, 2, 3])}
    call = exported(f"jaxint8_{name}_v1", x, [ABSENT], 4, **attributes)
    remedy = "jaxint8: .*earlier release.* jaxint8.load, and export it again"
    with pytest.raises((ValueError, jax.errors.JaxRuntimeError), match=remedy):
        jax.block_until_ready(call(x))


def test_a_lone_dense_call_still_runs(native, rng, relative_error):
    x, kernel, bias, residual = (
        rng.standard_normal(shape, np.float32) for shape in [(5, 24), (24, 9), (9,), (5, 9)]
    )
    packed = np.asarray(ops.quantize_weights(kernel).packed)
    others = [ABSENT, ABSENT, packed, bias, ABSENT, ABSENT, residual]
    call = exported("jaxint8_dense_v1", x, others, 9, activation=np.int32(1))
    assert relative_error(call(x), np.maximum(x @ kernel + bias, 0) + residual) < 0.02
