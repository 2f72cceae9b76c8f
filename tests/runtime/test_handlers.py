"""The handlers check their own buffers, as an exported program skips the checks in Python."""

import jax
import numpy as np
import pytest

from jaxint8 import ops
from jaxint8._program.ops import native_ops
from jaxint8._runtime.extension import target

ABSENT = np.zeros(0, np.float32)


def floats(*shape):
    return np.ones(shape, np.float32)


def ints(*shape):
    return np.ones(shape, np.int32)


def packed(depth, columns, gates=1):
    return np.asarray(ops.quantize_weights(floats(depth, columns), gates=gates).packed)


def tensor(*runs, offset=0):
    """A bare axis stands for the next dimension of the array."""
    runs = [run if isinstance(run, tuple) else (run, -1, at) for at, run in enumerate(runs)]
    numbers = [n for axis, size, stride in runs for n in (axis, size, *divmod(stride, 2**31))]
    return [len(runs), *numbers, 0, offset, 0]


def description(result=(0, 3), *terms, keys=(1, 2), offset=0, caches=(0,)):
    operands = [0, *tensor(0, 2), 0, *tensor(*keys, offset=offset), 0, *tensor(1, 3)]
    return np.int32([*caches, 0, 0, 0, 0, 0, 128, 0, *tensor(*result), *operands, *terms])


def adjustment(first=1, count=3, step="mul", kind=2):
    return np.int32([first, count, native_ops()[step].code if native_ops() else 0, 0, kind])


def program(x=(0, 0, 0, 0, 1, 8, 8, 0), activation=0, step="exp", reads=1, more=()):
    """Encodes exp(x @ weights). A buffer is its home, type, sharing, place, pixels, width, stride
    and first channel.
    """
    buffers = [*x, *(6, 0, 0, 0, 1, 4, 4, 0), *(1, 0, 0, 0, 1, 4, 4, 0)]
    infinity = int(np.float32(np.inf).view(np.int32))
    product = [0, 1, 0, 0, 1, 0, -1, 0]
    epilogue = [0, -1, 0, activation, 0, infinity - 2**31, infinity]
    code = native_ops()[step].code if step in native_ops() else 0
    stage = [1, 0, 1, *product, *epilogue, 1, code, 2, reads, 0]
    return np.int32([1, 3, *buffers, 1, 8, 4, 8, 0, 0, 1, *stage, *more])


def call(name, **changes):
    """Calls a handler correctly, except for `changes`. None leaves an operand out."""
    rows = {"x": floats(2, 8), "scales": ABSENT, "zero_points": ABSENT}
    product = {"weights": packed(8, 4), "bias": ABSENT, "range": ABSENT, "smoothing": ABSENT}
    recurrent = {"x": floats(2, 3, 8), "lengths": ABSENT, **product, "weights": packed(8, 12, 3)}
    recurrent |= {f"hidden_{key}": value for key, value in product.items()}
    recurrent |= {"hidden_weights": packed(4, 12, 3), "h": floats(2, 4)}
    flags = dict.fromkeys(["time_major", "reverse", "keep_order"], False)
    columns = {"columns": np.int32(4)}
    operands, results, attributes = {
        "matmul": (
            rows | {"x": np.ones((2, 8), np.uint8), "weights": packed(8, 4)},
            [ints(2, 4)],
            {},
        ),
        "dense": (
            rows | product | {"residual": ABSENT},
            [floats(2, 4)],
            {"activation": np.int32(0)},
        ),
        "experts": (
            rows | {"ids": ints(2)} | product | {"weights": np.stack([packed(8, 4)] * 3)},
            [floats(2, 4)],
            {},
        ),
        "log_prob": (rows | product | {"targets": ints(2)}, [floats(2)], columns),
        "look_up": ({"ids": ints(2)} | product, [floats(2, 8)], {"entries": np.int32(4)}),
        "top_k": (rows | product, [floats(2, 3), ints(2, 3)], columns),
        "adjusted_top_k": (
            rows | product | {"factors": floats(2)},
            [floats(2, 3), ints(2, 3)],
            columns | {"description": adjustment()},
        ),
        "attention": (
            {"queries": floats(3, 8), "keys": floats(5, 8), "values": floats(5, 2)},
            [floats(3, 2)],
            {"description": description()},
        ),
        "program": ({"x": floats(2, 8)} | product, [floats(2, 4)], {"program": program()}),
        "gru": (recurrent, [floats(2, 3, 4), floats(2, 4)], flags),
    }[name]
    attributes["backend"] = np.int32(0)
    shapes = [jax.ShapeDtypeStruct(r.shape, r.dtype) for r in changes.get("results", results)]
    operands = [changes.get(key, value) for key, value in operands.items()]
    attributes = {key: changes.get(key, value) for key, value in attributes.items()}
    handler = jax.ffi.ffi_call(target(name), shapes)
    return jax.block_until_ready(handler(*(x for x in operands if x is not None), **attributes))


BAD_CALLS = [
    ("matmul", "8-bit operands", {"x": floats(2, 8)}),
    ("matmul", "a result must be int32", {"results": [floats(2, 4)]}),
    ("dense", "x must have 2 axes", {"x": floats(16)}),
    ("dense", "x must be float32, uint8 or int8", {"x": ints(2, 8)}),
    ("dense", r"the call needs \[9", {"x": floats(2, 9)}),
    ("dense", "scales of x must have shape", {"scales": floats(1)}),
    ("dense", "not packed", {"weights": np.ones(3, np.int8)}),
    ("dense", "not packed", {"weights": np.ones(5000, np.int8)}),
    ("dense", "float weights have 32 values", {"weights": floats(8, 4)}),
    ("dense", "bias must have shape", {"bias": floats(3)}),
    ("dense", "range must be float32", {"range": ints(2)}),
    ("dense", "smoothing must have shape", {"smoothing": floats(8)}),
    ("dense", "residual must have shape", {"residual": floats(1, 4)}),
    ("dense", "is missing", {"residual": None}),
    ("dense", "a result must have shape", {"results": [floats(1, 4)]}),
    ("dense", "too few axes", {"results": [floats(8)]}),
    ("dense", "unknown activation", {"activation": np.int32(8)}),
    ("dense", "unknown backend", {"backend": np.int32(-1)}),
    ("experts", "need a float input", {"x": np.ones((2, 8), np.uint8)}),
    ("experts", "ids must have shape", {"ids": ints(3)}),
    ("experts", "a stack of experts", {"weights": np.ones((0, 4), np.int8)}),
    ("experts", "not packed", {"weights": np.ones((3, 5000), np.int8)}),
    ("experts", "the call needs", {"results": [floats(2, 5)]}),
    ("experts", r"bias must have shape \[3, 4", {"bias": floats(4)}),
    ("experts", "smoothing must have shape", {"smoothing": floats(2, 2, 8)}),
    ("log_prob", "targets must have shape", {"targets": ints(1)}),
    ("log_prob", "the call needs", {"columns": np.int32(64)}),
    ("top_k", "k must be between", {"results": [floats(2, 5), ints(2, 5)]}),
    ("top_k", "result 1 is missing", {"results": [floats(2, 3)]}),
    ("attention", "disagree about axis 1", {"values": floats(4, 2)}),
    ("adjusted_top_k", "must lie among", {"description": adjustment(first=2)}),
    ("adjusted_top_k", "must lie among", {"description": adjustment(first=-1)}),
    ("adjusted_top_k", "k must be between", {"description": adjustment(count=2)}),
    ("adjusted_top_k", "unknown step", {"description": adjustment(step="sum_pixels")}),
    ("adjusted_top_k", "unknown kind", {"description": adjustment(kind=4)}),
    ("adjusted_top_k", "step must have shape", {"description": adjustment(kind=3)}),
    ("look_up", "ids must have shape", {"ids": ints(3)}),
    ("look_up", "the call needs", {"entries": np.int32(5)}),
    ("attention", "keys do not fit", {"description": description(keys=[(1, 5, 9), 2])}),
    ("attention", "keys do not fit", {"description": description(offset=1)}),
    ("attention", "keys do not fit", {"description": description(keys=[(1, 5, 2**61 + 1), 2])}),
    ("attention", "is negative", {"description": description(keys=[(1, 5, -8), 2], offset=32)}),
    (
        "attention",
        "must be aliased",
        {"description": description(caches=(1, 0)), "results": [floats(3, 2), floats(3, 8)]},
    ),
    ("attention", "wrong type", {"keys": ints(5, 8)}),
    (
        "attention",
        "must lack axis 1",
        {"description": description((0, 1)), "results": [floats(3, 5)]},
    ),
    ("attention", "lacks an axis", {"description": description((0,)), "results": [floats(3)]}),
    ("attention", "'masks' is missing", {"description": description((0, 3), 2, 1, 0)}),
    ("program", "wrong dtype or shape", {"x": floats(2, 7)}),
    ("program", "wrong dtype or shape", {"x": floats(1, 8)}),
    ("program", "wrong dtype or shape", {"x": np.ones((2, 8), np.float16)}),
    ("program", "wrong dtype or shape", {"results": [ints(2, 4)]}),
    ("program", "the call needs", {"weights": packed(9, 4)}),
    ("program", "576 values instead of 512", {"weights": floats(9, 64)}),
    ("program", "is missing", {"smoothing": None}),
    ("program", "cut short", {"program": program()[:-1]}),
    ("program", "too long.* export it again", {"program": program(more=[0])}),
    ("program", "unknown operation.* export it again", {"program": program(step="other")}),
    ("program", "has no entry 3", {"program": program(reads=3)}),
    ("program", "has no entry 1", {"program": program(x=(0, 0, 0, 1, 1, 8, 8, 0))}),
    ("program", "malformed", {"program": program(x=(0, 0, 0, 0, 1, 8, 8, 1))}),
    ("program", "malformed", {"program": program(x=(7, 0, 0, 0, 1, 8, 8, 0))}),
    ("program", "out of memory", {"program": program(x=(3, 0, 0, 0, 2**30, 8, 2**30, 0))}),
    ("program", "stage 0 .* does not fit", {"program": program(reads=-1)}),
    ("program", "stage 0 .* does not fit", {"program": program(reads=0)}),
    ("program", "stage 0 .* does not fit", {"program": program(activation=8)}),
    ("gru", "x must be float32", {"x": ints(2, 3, 8)}),
    ("gru", "lengths must have shape", {"lengths": ints(1)}),
    ("gru", "h must have shape", {"h": floats(1, 4)}),
    ("gru", "a result must have shape", {"results": [floats(2, 2, 4), floats(2, 4)]}),
]


@pytest.mark.parametrize(("name", "message", "changes"), BAD_CALLS)
def test_bad_buffers_are_rejected(native, name, message, changes):
    with pytest.raises((ValueError, jax.errors.JaxRuntimeError), match=f"jaxint8: .*{message}"):
        call(name, **changes)


def test_cut_and_foreign_weights_are_rejected_and_the_next_call_works(native, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("JAXINT8_BACKEND", "xla")
        foreign = packed(8, 4)
    for weights, message in [(packed(8, 4)[:-1], "bytes instead of"), (foreign, "in panels of 1 ")]:
        with pytest.raises((ValueError, jax.errors.JaxRuntimeError), match=message):
            call("dense", weights=weights)
    np.testing.assert_allclose(call("dense")[0], 8, rtol=0.02)
    np.testing.assert_allclose(call("program")[0], np.exp(call("dense")[0]), rtol=1e-5)


def test_a_program_that_was_read_before_keeps_nothing_of_that_call(native):
    def run(rows, **changes):
        changes |= {"x": floats(rows, 8) / 8, "results": [floats(rows, 4)]}
        return np.log(call("program", **changes)[0])

    zeros = np.zeros((1, 8, 64), np.float32)
    for _ in range(2):
        np.testing.assert_allclose(run(2), floats(2, 4), 0.02)
        np.testing.assert_allclose(run(5, bias=floats(4)), 2 * floats(5, 4), 0.02)
        np.testing.assert_allclose(run(3, weights=zeros), 0 * floats(3, 4), atol=1e-6)
        with pytest.raises(Exception, match="the call needs"):
            run(2, weights=packed(9, 4))
