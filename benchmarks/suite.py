"""Time jaxint8 beside Flax FP32 and other INT8 runtimes, and write a table, JSON and a chart."""

import argparse
import json
import platform
import statistics
import sys
import time
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field
from functools import cache
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

from benchmarks.cases import CASES, Case
from benchmarks.contestants import BACKENDS, CONTESTANTS, INT8_PEERS, relative_error
from benchmarks.peers import UnavailableError, cpu_field, usable_cores
from benchmarks.timing import race, rival_cpu_seconds

_PACKAGES = ("jaxint8", "jax", "flax", "onnxruntime", "openvino", "nncf", "torch")
# Quantization costs a few percent on these models. Far more means a different function.
_MAX_ERROR = 0.2
# Above this, PyTorch's OpenMP threads wait whole time slices for each other, which flatters us.
MAX_RIVAL_CORES = 0.25


@dataclass
class Machine:
    cpu: str
    threads: int
    versions: dict[str, str] = field(default_factory=dict)
    isa: str | None = None
    backend: str | None = None
    core_multiply_adds_per_second: float | None = None

    def __str__(self) -> str:
        isa = f" ({self.isa})" if self.isa else ""
        return f"{self.cpu}{isa}, {self.threads} thread{'s' * (self.threads != 1)}"


@dataclass(frozen=True)
class Result:
    """One case: each contestant's seconds a call and relative error against Flax FP32."""

    case: str
    multiply_adds: int
    seconds: dict[str, float]
    errors: dict[str, float]
    rival_cores: float  # How many of our cores other jobs kept busy meanwhile.

    def speed_up(self, ours: str, rivals: Iterable[str]) -> float | None:
        """How many times faster `ours` is than the fastest rival, if both ran."""
        times = [self.seconds[rival] for rival in rivals if rival in self.seconds]
        return min(times) / self.seconds[ours] if times and ours in self.seconds else None


def _measure_ceiling(machine: Machine) -> None:
    """Keeps the best rate so far, since a ceiling measured low would flatter us."""
    from jaxint8._runtime.backend import tuned_extension

    if native := tuned_extension():
        rates = [native.peak_multiply_adds() for _ in range(10)]
        machine.core_multiply_adds_per_second = max(
            machine.core_multiply_adds_per_second or 0, *rates
        )


def describe_machine(with_jaxint8: bool) -> Machine:
    machine = Machine(cpu_field("model name") or platform.machine(), usable_cores())
    for package in _PACKAGES:
        for distribution in metadata.distributions(name=package):
            machine.versions.setdefault(package, distribution.version)
    if with_jaxint8:
        import jaxint8

        info = jaxint8.info()
        machine.cpu, machine.threads = info.cpu, info.threads
        machine.isa, machine.backend = info.isa, info.backend_setting
        _measure_ceiling(machine)
        if info.onednn_version:
            machine.versions["oneDNN"] = info.onednn_version
    return machine


def measure(case: Case, names: Sequence[str], seconds: float) -> Result:
    """Race the named contestants on one case. Flax FP32 always runs: it is the reference."""
    workload = case.build()
    entries = {}
    for name in dict.fromkeys(["fp32", *names]):
        try:
            entries[name] = CONTESTANTS[name](workload)
        except UnavailableError as reason:
            _note_once(f"Skipping {name}: {reason}.")
    reference = entries["fp32"].output
    errors = {name: relative_error(entry.output, reference) for name, entry in entries.items()}
    start, rival_start = time.perf_counter(), rival_cpu_seconds()
    times = race({name: entry.call for name, entry in entries.items()}, seconds)
    rival_cores = max(0.0, rival_cpu_seconds() - rival_start) / (time.perf_counter() - start)
    return Result(case.name, case.multiply_adds, times, errors, rival_cores)


def markdown(results: Sequence[Result], machine: Machine) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in machine.versions.items())
    paragraphs = [
        f"{machine}. {versions}.",
        "Microseconds a call from Python (lower quartile), with the relative error against Flax"
        " FP32 in brackets. Dense shapes are M x K x N.",
        _table(results, machine),
    ]
    if ceiling := machine.core_multiply_adds_per_second:
        paragraphs.append(
            "The last three columns are for `auto`, and a ratio above 1 means that it is faster."
            f" The ceiling is {ceiling / 1e9:.0f} billion INT8 multiply-adds a second on one core,"
            " times the threads."
        )
    if means := _geometric_means(results):
        paragraphs.append(means)
    if disturbed := sum(result.rival_cores > MAX_RIVAL_CORES for result in results):
        paragraphs.append(
            f"**Other jobs used these cores during {disturbed} of {len(results)} cases.** That"
            " slows some contestants far more than others, so repeat the run on a quiet machine."
        )
    return "\n\n".join(paragraphs) + "\n"


def _table(results: Sequence[Result], machine: Machine) -> str:
    names = [name for name in CONTESTANTS if any(name in result.seconds for result in results)]
    header = ["Case", *(f"jaxint8 {name}" if name in BACKENDS else name for name in names)]
    header += ["vs best INT8 peer", "vs FP32", "Share of ceiling"]
    ceiling = (machine.core_multiply_adds_per_second or 0) * machine.threads
    rows = [header, ["---"] + ["--:"] * (len(header) - 1)]
    for result in results:
        ours = result.seconds.get("auto")
        ratios = [result.speed_up("auto", rivals) for rivals in (INT8_PEERS, ["fp32"])]
        rows.append(
            [
                result.case,
                *(_cell(result, name) for name in names),
                *(f"{ratio:.2f}x" if ratio else "" for ratio in ratios),
                f"{result.multiply_adds / ours / ceiling:.0%}" if ours and ceiling else "",
            ]
        )
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _cell(result: Result, name: str) -> str:
    if name not in result.seconds:
        return ""
    microseconds = result.seconds[name] * 1e6
    text = f"{microseconds:,.{int(microseconds < 100)}f}"
    return text if name == "fp32" else f"{text} ({result.errors[name]:.1%})"


def _geometric_means(results: Sequence[Result]) -> str:
    rivals = {
        "the best INT8 peer": INT8_PEERS,
        "ONNX Runtime": ("onnxruntime",),
        "OpenVINO": ("openvino",),
        "Flax FP32": ("fp32",),
    }
    lines = []
    for ours in ("auto", "onednn"):
        for label, names in rivals.items():
            if ratios := [ratio for result in results if (ratio := result.speed_up(ours, names))]:
                lines.append(
                    f"- `{ours}` against {label}: geometric mean"
                    f" {statistics.geometric_mean(ratios):.2f}x, worst case {min(ratios):.2f}x"
                )
    return "\n".join(lines)


def _write(results: Sequence[Result], machine: Machine, stem: Path) -> None:
    stem.with_suffix(".md").write_text(markdown(results, machine))
    record = {"machine": asdict(machine), "results": [asdict(result) for result in results]}
    stem.with_suffix(".json").write_text(json.dumps(record, indent=2) + "\n")
    if find_spec("matplotlib") is None:
        _note_once("Skipping the chart: matplotlib is not installed.")
        return
    from benchmarks.chart import draw

    seconds = {result.case: result.seconds for result in results}
    draw(seconds, str(machine), stem.with_suffix(".png"))


@cache
def _note_once(message: str) -> None:
    print(message, file=sys.stderr)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.suite", description=__doc__)
    add = parser.add_argument
    add("--cases", choices=CASES, default="suite", help="the list to run; it names the files")
    add("--only", default="", metavar="SUBSTRING", help="keep cases with this in their name")
    add("--contestants", default=",".join(CONTESTANTS), metavar="A,B", help="default: %(default)s")
    add("--seconds", type=float, default=3.0, metavar="S", help="timed seconds for each case")
    add("--output", type=Path, default=Path(__file__).parent / "results", metavar="DIR")
    return parser


def main(argv: Sequence[str] | None = None) -> None:
    parser = _parser()
    options = parser.parse_args(argv)
    names = options.contestants.split(",")
    if unknown := [name for name in names if name not in CONTESTANTS]:
        parser.error(f"unknown contestants {unknown}; choose from {', '.join(CONTESTANTS)}")
    cases = [case for case in CASES[options.cases] if options.only.lower() in case.name.lower()]
    if not cases:
        known = "; ".join(case.name for case in CASES[options.cases])
        parser.error(f"no case matches {options.only!r}; the cases are: {known}")
    options.output.mkdir(parents=True, exist_ok=True)

    machine = describe_machine(with_jaxint8=any(name in BACKENDS for name in names))
    results = []
    for index, case in enumerate(cases, start=1):
        print(f"[{index}/{len(cases)}] {case.name}", file=sys.stderr)
        results.append(measure(case, names, options.seconds))
        if machine.backend:  # A shared core's speed drifts during a run.
            _measure_ceiling(machine)
    print(markdown(results, machine), end="")
    _write(results, machine, options.output / options.cases)

    wrong = [
        f"{name} on {result.case}"
        for result in results
        for name, error in result.errors.items()
        if not error <= _MAX_ERROR  # Also true of NaN.
    ]
    if wrong:
        sys.exit(f"More than {_MAX_ERROR:.0%} away from Flax FP32: {'; '.join(wrong)}")


if __name__ == "__main__":
    main()
