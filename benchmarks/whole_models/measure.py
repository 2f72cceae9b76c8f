"""Check that the contestants compute one function, then score and race them."""

import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from benchmarks.contestants import relative_error
from benchmarks.peers import UnavailableError
from benchmarks.timing import race, rival_cpu_seconds
from benchmarks.whole_models.contestants import CONTESTANTS, PEERS, VARIANTS, Prepared, Runner
from benchmarks.whole_models.subject import Batch, Subject

# Rounding in float32 gives about a hundredth of this.
_MAX_FLOAT_ERROR = 1e-3


@dataclass(frozen=True)
class Result:
    """One model at one shape. The dictionaries are by contestant."""

    model: str
    shape: str
    seconds: dict[str, float]
    scores: dict[str, float]  # Against FP32.
    compile_seconds: dict[str, float]
    custom_calls: dict[str, int]
    operators: dict[str, dict[str, int]]
    rival_cores: float  # How many of our cores other jobs kept busy meanwhile.


def measure(subject: Subject, names: Sequence[str], seconds: float) -> Iterator[Result]:
    """Race the named contestants at each shape. FP32 always runs: it is the reference."""
    prepared: dict[str, Prepared] = {}
    for name in dict.fromkeys(["fp32", *names]):
        if name in VARIANTS and name not in subject.variants:
            continue
        try:
            prepared[name] = CONTESTANTS[name](subject)
        except UnavailableError as reason:
            print(f"Skipping {name}: {reason}.", file=sys.stderr)
    for index, (shape, batches) in enumerate(subject.held_out.items()):
        print(f"{subject.name}, {shape}", file=sys.stderr)
        runners = {}
        for name, specialize in prepared.items():
            try:
                runners[name] = specialize(batches[0])
            except UnavailableError as reason:
                print(f"Skipping {name}: {reason}.", file=sys.stderr)
        if index == 0:
            check_peers(subject, runners, batches[0])
        yield compare(subject, shape, runners, seconds)


def compare(subject: Subject, shape: str, runners: Mapping[str, Runner], seconds: float) -> Result:
    """Score and race `runners`, of which one is "fp32"."""
    batches = subject.held_out[shape]
    results = {name: outputs(runner, batches) for name, runner in runners.items()}
    score = mean_divergence if subject.classifies else mean_cosine
    calls = {name: runner.bind(batches[0]) for name, runner in runners.items()}
    start, rival_start = time.perf_counter(), rival_cpu_seconds()
    times = race(calls, seconds)
    rival_cores = max(0.0, rival_cpu_seconds() - rival_start) / (time.perf_counter() - start)
    return Result(
        subject.name,
        shape,
        times,
        {name: score(output, results["fp32"]) for name, output in results.items()},
        {name: r.compile_seconds for name, r in runners.items() if r.compile_seconds is not None},
        {name: r.custom_calls for name, r in runners.items() if r.custom_calls},
        {name: runner.operators for name, runner in runners.items() if runner.operators},
        rival_cores,
    )


def check_peers(subject: Subject, runners: Mapping[str, Runner], batch: Batch) -> None:
    """Raise unless each peer that runs, given the float ONNX model, agrees with FP32."""
    for name in filter(runners.__contains__, PEERS):
        found = subject.restore(PEERS[name].run_in_float(subject.onnx_model, subject.feed(*batch)))
        error = relative_error(found, outputs(runners["fp32"], [batch]))
        message = f"{subject.name}: in float, {name} is {error:.1e} away from JAX"
        if not error <= _MAX_FLOAT_ERROR:  # Also true of NaN.
            raise RuntimeError(message)
        print(message, file=sys.stderr)


def outputs(runner: Runner, batches: Sequence[Batch]) -> np.ndarray:
    copies = (np.array(runner.bind(batch)(), np.float64) for batch in batches)
    return np.concatenate([runner.restore(output) for output in copies])


def mean_cosine(output: np.ndarray, reference: np.ndarray) -> float:
    """The mean over all vectors along the last axis. A vector of zeros scores 0."""
    norms = np.linalg.norm(output, axis=-1) * np.linalg.norm(reference, axis=-1)
    return float(np.mean((output * reference).sum(-1) / np.where(norms, norms, 1)))


def mean_divergence(logits: np.ndarray, reference: np.ndarray) -> float:
    """The KL divergence of the reference's predictions from these."""
    from scipy.special import log_softmax

    expected, found = log_softmax(reference, -1), log_softmax(logits, -1)
    return float(np.mean((np.exp(expected) * (expected - found)).sum(-1)))
