"""oneDNN against the native kernels over many shapes, which checks the costs in gemm/engine.cc.

Set ONEDNN_MAX_CPU_ISA=AVX2 to sweep an older instruction set on a newer CPU.
"""

import argparse
import functools
import itertools
import os
import statistics
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple
from unittest import mock

import jax
import numpy as np

import jaxint8
from benchmarks.calls import Call, compiled, dense_call, lstm_call, random, random_weights
from jaxint8 import ops
from jaxint8._runtime.backend import BACKEND_CODES, tuned_extension
from jaxint8._runtime.info import convolution_kernel, product_kernel

_ROWS = (1, 4, 16, 64, 1024, 131_072)
_SIDES = (32, 256, 1024, 4096)
_MOST_MULTIPLY_ADDS = 5e9
_MOST_VALUES = 4e7
# Beyond this, a first call mostly times the first touch of its buffers.
_MOST_VALUES_FOR_FIRST_CALLS = 2.5e6
_ENGINES = ("onednn", "native")
_BACKENDS = (*_ENGINES, "auto")
# The costs leave out JAX's own time, which is much of a shorter call.
_LEAST_COMPARED_SECONDS = 30e-6
_ROUNDS, _BURST_SECONDS = 15, 0.002
_ALLOWANCE = 1.03  # As in xla_ffi/gemm/select.h.


class Case(NamedTuple):
    name: str
    make: Callable[[], Call]
    kernel: Callable[[], str]  # Names its largest product's kernel under the backend in force.
    values: int = 0  # The size of its input and output, if that may be large.
    product: tuple[int, int, int] | None = None  # Its shape, if it is just one product.


class Timing(NamedTuple):
    """A warm call's time, and the extra time of the first call, in seconds."""

    warm: float
    first_extra: float


def _products() -> Iterator[Case]:
    for depth, columns, rows in itertools.product(_SIDES, _SIDES, _ROWS):
        shape, values = (rows, depth, columns), rows * (depth + columns)
        if rows * depth * columns <= _MOST_MULTIPLY_ADDS and values <= _MOST_VALUES:
            name = f"Dense {rows} x {depth} x {columns}"
            kernel = functools.partial(product_kernel, *shape)
            yield Case(name, functools.partial(dense_call, *shape), kernel, values, shape)


def _convolution_call(side: int, taps: int, channels: int) -> Call:
    weights = ops.quantize_weights(np.asarray(random(taps, taps, channels, channels)))
    convolve = functools.partial(ops.conv, input_range=(0, 4))
    return compiled(convolve, random(1, side, side, channels), weights)


def _convolutions() -> Iterator[Case]:
    for taps, side, channels in itertools.product((1, 3), (7, 20, 64), (24, 64, 192, 512)):
        name = f"Conv {taps} x {taps} on {side} x {side} x {channels}"
        axes = (1, 1, 1, 1, 1, 1, 0, 0, 0), *[(side, side, taps, 1, 1, 1, taps // 2, 0, 0)] * 2
        window = (0, *itertools.chain(*axes))  # As `Window.encoded` gives it.
        kernel = functools.partial(convolution_kernel, window, channels, channels, 1, True)
        yield Case(name, functools.partial(_convolution_call, side, taps, channels), kernel)


def _program_call(rows: int, width: int) -> Call:
    def layers(x: jax.Array, up: ops.Weights, down: ops.Weights) -> jax.Array:
        return ops.dense(jax.nn.relu(ops.dense(x, up)), down)

    weights = random_weights(width, 4 * width), random_weights(4 * width, width)
    return compiled(jaxint8.fuse(layers), random(rows, width), *weights)


def _programs() -> Iterator[Case]:
    for width, rows in itertools.product((128, 768), (1, 16, 256)):
        kernel = functools.partial(product_kernel, rows, width, 4 * width, 8 * width**2)
        yield Case(f"MLP {rows} x {width}", functools.partial(_program_call, rows, width), kernel)


def _recurrences() -> Iterator[Case]:
    for units, batch in itertools.product((128, 768), (1, 8, 64)):
        make = functools.partial(lstm_call, batch, 8, units)
        kernel = functools.partial(product_kernel, batch, units, 4 * units, 8 * units**2)
        yield Case(f"LSTM {units}, batch {batch}", make, kernel)


_FAMILIES = {
    "products": _products,
    "convolutions": _convolutions,
    "programs": _programs,
    "recurrences": _recurrences,
}


def _seconds(call: Call) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def _burst(call: Call) -> float:
    end, times = time.perf_counter() + _BURST_SECONDS, [_seconds(call)]
    while time.perf_counter() < end:
        times.append(_seconds(call))
    return statistics.median_low(times)


def warm_seconds(calls: dict[str, Call]) -> dict[str, float]:
    """Times each call against `native` in neighbouring bursts, as a shared core's speed drifts."""
    rounds = [{name: _burst(call) for name, call in calls.items()} for _ in range(_ROUNDS)]
    ours = sorted(own["native"] for own in rounds)[_ROUNDS // 4]
    return {
        name: ours * statistics.median(own[name] / own["native"] for own in rounds)
        for name in calls
    }


def measure(case: Case) -> dict[str, Timing]:
    """Times the case under each backend."""
    calls, first = {}, {}
    for backend in _BACKENDS:
        with mock.patch.dict(os.environ, JAXINT8_BACKEND=backend):
            calls[backend] = case.make()
        first[backend] = _seconds(calls[backend])
    return {name: Timing(own, first[name] - own) for name, own in warm_seconds(calls).items()}


def _expected_ratio(product: tuple[int, int, int]) -> float:
    """Returns the ratio of oneDNN's modelled cost to ours."""
    native = tuned_extension()
    assert native is not None
    theirs, ours = (native.product_cost(BACKEND_CODES[name], *product) for name in _ENGINES)
    return theirs / ours


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=list(_FAMILIES), default=list(_FAMILIES))
    cases = [case for name in parser.parse_args().only for case in _FAMILIES[name]()]
    if "onednn" not in jaxint8.info().available_backends:
        raise SystemExit("The sweep compares oneDNN with our kernels, and this machine lacks it.")
    print(jaxint8.info(), end="\n\n")
    print(
        "| Case | onednn us | native us | Their ratio | By the costs | auto takes "
        "| auto against the best | First call +ms |\n|---|--:|--:|--:|--:|---|--:|--:|"
    )
    regrets, extras, errors, withheld, misplaced = [], [], [], [], []
    for case in cases:
        timed = measure(case)
        theirs, ours, auto = (timed[backend].warm for backend in _BACKENDS)
        regrets.append(auto / min(theirs, ours))
        extra = max(own.first_extra for own in timed.values())
        extras += [extra] * (case.values <= _MOST_VALUES_FOR_FIRST_CALLS)
        expected = case.product and _expected_ratio(case.product)
        if expected and ours > _LEAST_COMPARED_SECONDS:
            errors.append(abs(theirs / ours / expected - 1))
        with mock.patch.dict(os.environ, JAXINT8_BACKEND="auto"):
            chosen = case.kernel().split()[0]
        is_level = theirs / ours <= _ALLOWANCE
        withheld += [case.name] * (is_level and chosen != "onednn")
        misplaced += [case.name] * (not is_level and chosen == "onednn")
        print(
            f"| {case.name} | {theirs * 1e6:.1f} | {ours * 1e6:.1f} | {theirs / ours:.2f} "
            f"| {f'{expected:.2f}' if expected else ''} | {chosen} | {regrets[-1]:.2f} "
            f"| {extra * 1e3:.2f} |",
            flush=True,
        )
    print(
        f"\n{len(regrets)} shapes. auto takes {statistics.geometric_mean(regrets):.3f} of the best "
        f"backend's time, and {max(regrets):.2f} at worst. Up to 10 MB of data, a first call takes "
        f"{statistics.median(extras) * 1e3:.2f} ms more (median), and {max(extras) * 1e3:.2f} ms "
        "at worst."
    )
    print(f"oneDNN was within 3%, and was not chosen, on: {'; '.join(withheld) or 'none'}.")
    print(f"It was not within 3%, and was chosen, on: {'; '.join(misplaced) or 'none'}.")
    if errors:
        print(f"On long products the costs miss by {statistics.median(errors):.1%} (median).")


if __name__ == "__main__":
    main()
