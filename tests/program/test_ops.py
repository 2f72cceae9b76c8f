"""The table of steps: its two halves agree, and each native line computes what JAX does.

A new row needs no edit here. Its oracle is then its own `reference` in float64.
"""

import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxint8._ops.program_call import run_program
from jaxint8._program.memory import plan_memory
from jaxint8._program.ops import OPS, Reach, native_ops
from jaxint8._program.program import Program, Stage, Step, new_buffer, taking
from jaxint8._runtime.backend import tuned_extension

pytestmark = pytest.mark.skipif(not native_ops(), reason="needs the tuned kernels")

ELEMENT_WISE = [name for name, op in OPS.items() if op.reach is Reach.ELEMENT]
TINY, HUGE = float(np.finfo(np.float32).tiny), float(np.finfo(np.float32).max)
erfc = np.vectorize(math.erfc)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


SAME_IN_NUMPY = (
    "copy add abs sign floor ceil round sqrt cbrt exp exp2 expm1 log log1p sin cos tan asin acos "
    "atan atan2 tanh sinh cosh asinh acosh atanh pow"
)
ORACLES = {name: getattr(np, name) for name in SAME_IN_NUMPY.split()} | {
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "rem": np.fmod,
    "max": np.maximum,
    "min": np.minimum,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "eq": np.equal,
    "ne": np.not_equal,
    "is_finite": np.isfinite,
    "not": lambda x: 1 - x,
    "select": lambda which, first, second: np.where(which, second, first),
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "erf": np.vectorize(math.erf),
    "erfc": erfc,
    "round_away": lambda x: np.trunc(x + np.copysign(0.5, x)),
    "as_bfloat16": lambda x: x.astype(jnp.bfloat16),
    "as_float16": lambda x: x.astype(np.float16),
    "relu": lambda x: np.maximum(x, 0),
    "leaky_relu": lambda x, slope: np.where(x < 0, x * slope, x),
    "sigmoid": sigmoid,
    "silu": lambda x: x * sigmoid(x),
    "gelu": lambda x: x * sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3)),
    "exact_gelu": lambda x: x / 2 * erfc(-x / math.sqrt(2)),
    "hard_swish": lambda x: x * np.clip(x + 3, 0, 6) / 6,
    "sum_channels": lambda x, width: np.stack(np.split(x, width, 2), 2).sum(3),
    "max_channels": lambda x, width: np.stack(np.split(x, width, 2), 2).max(3),
    "repeat_channels": lambda x, width: x[..., np.arange(width) * x.shape[2] // width],
    "sum_pixels": lambda x, _: x.sum(1, keepdims=True),
    "max_pixels": lambda x, _: x.max(1, keepdims=True),
}
# Rounding an exponent to float32 costs this much at the ends of the range.
LOOSER = {"pow": 2e-5, "erfc": 1e-5, "sigmoid": 1e-5}


def tolerances(name):
    """An epilogue's activations are quick ones, which do not keep the digits of their tails."""
    is_quick = native_ops()[name].activation and name not in ("tanh", "sigmoid")
    return {"rtol": LOOSER.get(name, 1e-6), "atol": 1e-6 if is_quick else 2 * TINY}


def natively(steps, operands):
    """Runs each (name, operand numbers, result shape and dtype) on `[items, pixels, width]`."""
    tuned_extension()
    numbers, items = itertools.count(), len(operands[0])
    given = [new_buffer(numbers, *x.shape[1:], dtype=x.dtype.name) for x in operands]
    tail = tuple(
        Step(name, new_buffer(numbers, *shape, dtype=dtype), tuple(given[i] for i in reads))
        for name, reads, shape, dtype in steps
    )
    program = plan_memory(Program((Stage(tail=tail),), tuple(step.out.storage for step in tail)))
    arrays = {buffer.storage: x for buffer, x in zip(given, operands, strict=True)}
    results = run_program(program, arrays, {}, (items,), "native")
    return [np.reshape(y, (items, *s.out.shape)) for y, s in zip(results, tail, strict=True)]


def operands_of(name, operands):
    return operands[: native_ops()[name].operands]


def element_wise(operands):
    """What each line of the native table gives, by name."""
    shape = (1, operands.shape[1])
    steps = [(name, operands_of(name, range(3)), shape, "float32") for name in ELEMENT_WISE]
    results = natively(steps, list(operands[:, None, None]))
    return {name: y.ravel() for name, y in zip(ELEMENT_WISE, results, strict=True)}


@pytest.fixture(scope="module")
def ordinary():
    rng, count = np.random.default_rng(0), 3000

    def values():
        signs = rng.choice([-1, 1], (4, count))
        sizes = [
            10 ** rng.uniform(-37, 38, count),
            10 ** rng.uniform(-4, 7, count),
            1 + rng.normal(size=count) * 10 ** rng.uniform(-7, 0, count),
            rng.integers(1, 100_000, count) // 10 ** rng.integers(0, 5, count) * np.pi / 2,
        ]
        even = [rng.uniform(-size, size, count) for size in (1, 11, 110)]
        return np.concatenate([*(signs * sizes), *even, rng.integers(-20, 21, count) / 2])

    operands = np.float32([np.tile(values(), 2) for _ in range(3)])
    rng.shuffle(operands[1, 8 * count :])  # Half of the pairs are of unlike sizes.
    return operands, element_wise(operands)


@pytest.fixture(scope="module")
def special():
    values = [0.0, -0.0, np.inf, -np.inf, np.nan, 1, -1, 0.25, -0.25, 2, -2, 3, -3]
    operands = np.float32(list(itertools.product(values, values, [7, -0.0, np.nan]))).T

    @jax.jit
    def in_jax(operands):
        results = (OPS[name].reference(*operands_of(name, operands)) for name in ELEMENT_WISE)
        return dict(zip(ELEMENT_WISE, map(jnp.float32, results), strict=True))

    return element_wise(operands), in_jax(list(operands))


def test_each_row_has_a_native_line_and_each_line_a_row():
    assert set(OPS) == set(native_ops())
    assert len({own.code for own in native_ops().values()}) == len(OPS)


@pytest.mark.parametrize("name", ELEMENT_WISE)
def test_values_of_every_size(ordinary, name):
    operands, results = ordinary
    with np.errstate(all="ignore"), jax.enable_x64():
        exact = ORACLES.get(name, OPS[name].reference)(*operands_of(name, np.float64(operands)))
        expected = np.clip(np.asarray(exact, np.float64), -HUGE, HUGE)
    np.testing.assert_allclose(np.clip(results[name], -HUGE, HUGE), expected, **tolerances(name))


@pytest.mark.parametrize("name", ELEMENT_WISE)
def test_zeros_infinities_and_nan(special, name):
    actual, expected = (np.asarray(results[name]) for results in special)
    if name == "exact_gelu":  # It gives its limit at -inf, where JAX multiplies that by zero.
        expected = np.where(np.isneginf(special[0]["copy"]), 0, expected)
    np.testing.assert_allclose(actual, expected, rtol=2e-6, atol=tolerances(name)["atol"])
    zeros = expected == 0
    np.testing.assert_array_equal(actual[zeros], 0)
    if name not in ("relu", "tanh", "exact_gelu"):  # No epilogue spends time on a zero's sign.
        np.testing.assert_array_equal(np.signbit(actual[zeros]), np.signbit(expected[zeros]))


@pytest.mark.parametrize(
    "name", [name for name in OPS if name not in (*ELEMENT_WISE, "take_channels")]
)
def test_steps_over_channels_and_pixels(name):
    x = np.random.default_rng(0).standard_normal((6, 300, 74), np.float32)
    x[1, 299, 73], x[2, 0, 0], x[3, 7, 40], x[4] = np.nan, np.nan, np.inf, -np.inf
    width = 3 * 74 if name.startswith("repeat") else 2
    expected = ORACLES.get(name, OPS[name].reference)(np.float64(x), width)
    (actual,) = natively([(name, [0], expected.shape[1:], "float32")], [x])
    np.testing.assert_allclose(actual, expected, atol=3e-5)


@pytest.mark.parametrize(
    ("channels", "runs"),
    [
        (np.arange(70).reshape(2, 35)[:, 3:22].ravel(), 2),
        (np.arange(70).reshape(2, 35).T.ravel(), 2),
        (np.arange(70)[::-3], 1),
        (np.arange(35).repeat(2), 2),
        (np.array([5, 0, 69, 1, 1, 7, 30]), 4),
    ],
)
def test_taking_channels(channels, runs):
    tuned_extension()
    x, numbers = np.random.default_rng(0).standard_normal((3, 2, 70), np.float32), itertools.count()
    given, out = new_buffer(numbers, 2, 70), new_buffer(numbers, 2, len(channels))
    program = plan_memory(Program((taking(out, given, channels),), (out.storage,)))
    (actual,) = run_program(program, {given.storage: x}, {}, (3,), "native")
    np.testing.assert_array_equal(actual.reshape(3, 2, -1), x[..., channels])
    assert len(program.stages[0].step.runs) == runs


@pytest.mark.parametrize("dtype", [np.dtype(jnp.bfloat16), np.dtype(np.float16)], ids=str)
def test_half_precision_is_exact_and_rounds_to_even(dtype):
    halves = np.arange(2**16, dtype=np.uint16).view(dtype)
    with np.errstate(all="ignore"):
        exact = halves.astype(np.float32)
        # Each tie, and the floats on either side. The last tie lies before a value too large.
        gaps = np.diff(np.float64(exact), prepend=0), np.diff(np.float64(exact), append=0)
        ties = np.float32(exact + np.where(np.isfinite(gaps[1]), gaps[1], gaps[0]) / 2)
        beside = [np.nextafter(ties, np.float32(end)) for end in (-np.inf, np.inf)]
        any_bits = np.random.default_rng(0).integers(2**32, size=2**16, dtype=np.uint32)
        any_bits[:3] = 0x7F800001, 0x7FFFFFFF, 0xFFFFFFFF  # NaNs that rounding could lose.
        floats = np.stack([exact, ties, *beside, any_bits.view(np.float32)])[:, None]
        expected = floats.astype(dtype).astype(np.float32)
    shape = floats.shape[1:]
    steps = [("copy", [0], shape, "float32"), ("copy", [1], shape, dtype.name)]
    steps.append((f"as_{dtype}", [1], shape, "float32"))
    results = natively(steps, [np.broadcast_to(halves, floats.shape), floats])
    for actual, wanted in zip(results, [exact, expected, expected], strict=True):
        actual = actual.astype(np.float32)
        same = actual.view(np.uint32) == wanted.view(np.uint32)
        assert np.where(np.isnan(wanted), np.isnan(actual), same).all()
