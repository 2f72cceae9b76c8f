"""The results in Markdown."""

import statistics
from collections.abc import Iterable, Sequence

from benchmarks.suite import MAX_RIVAL_CORES, Machine
from benchmarks.whole_models.contestants import PEERS, PORTS, VARIANTS
from benchmarks.whole_models.measure import Result

_LABELS = {
    "fp32": "JAX FP32",
    "onednn": "jaxint8 on oneDNN alone",
    "linen": "In linen",
    "function": "As a plain function",
    "equinox": "In Equinox",
    "onnxruntime": "ONNX Runtime INT8",
    "openvino": "OpenVINO INT8",
}
# The contestant that is judged, and the one that it should match.
_TWINS = {
    "bfloat16 against float32": ("bfloat16", "jaxint8"),
    "Variables closed over against passed": ("closed", "jaxint8"),
    "A convolution against a dense layer": ("jaxint8", "dense"),
    "ConvTranspose against a sub-pixel convolution": ("jaxint8", "sub-pixel"),
}
_APART = (*VARIANTS, "closed")  # These are not in the main tables.
_RIVALS = {"vs the faster peer": PEERS, "vs FP32": ("fp32",)}


def markdown(results: Sequence[Result], machine: Machine) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in machine.versions.items())
    paragraphs = [
        f"{machine}. {versions}.",
        "Milliseconds a call from Python (lower quartile), with a score against JAX FP32 on"
        " held-out inputs in brackets: the mean cosine, or for a classifier the mean KL divergence."
        " Calls are jaxint8's custom calls. A ratio above 1 means that jaxint8 is faster.",
        _times(results),
        "Geometric means over each model's shapes.",
        _means(results),
        "Seconds to trace and compile under `jax.jit`, measured once.",
        _compile_times(results),
    ]
    if ported := [r for r in results if "jaxint8" in r.seconds and r.seconds.keys() & set(PORTS)]:
        paragraphs += ["Ports of a model, and their speed against the original's.", _ports(ported)]
    if rows := _twin_rows(results):
        header = ["Model, input", "Twins", "The first", "The second", "Calls", "Times as long"]
        paragraphs += ["One function in two spellings, both quantized.", table(header, rows)]
    if disturbed := sum(result.rival_cores > MAX_RIVAL_CORES for result in results):
        paragraphs.append(
            f"**Other jobs used these cores during {disturbed} of {len(results)} races.** That"
            " slows some contestants far more than others, so repeat the run on a quiet machine."
        )
    return "\n\n".join(paragraphs) + "\n"


def _times(results: Sequence[Result]) -> str:
    names = [name for name in _names(result.seconds for result in results) if name not in _APART]
    rows = [
        [_title(r), _calls(r, "jaxint8"), *(_cell(r, name) for name in names), *_ratios([r])]
        for r in results
    ]
    labels = (_LABELS.get(name, name) for name in names)
    return table(["Model, input", "Calls", *labels, *_RIVALS], rows)


def _twin_rows(results: Sequence[Result]) -> list[list[str]]:
    return [
        [
            _title(result),
            label,
            _cell(result, first),
            _cell(result, second),
            f"{_calls(result, first)} and {_calls(result, second)}",
            f"{result.seconds[first] / result.seconds[second]:.2f}",
        ]
        for result in results
        for label, (first, second) in _TWINS.items()
        if {first, second} <= result.seconds.keys()
    ]


def _ports(results: Sequence[Result]) -> str:
    names = [name for name in PORTS if any(name in r.seconds for r in results)]

    def cell(result: Result, name: str) -> str:
        if name not in result.seconds:
            return ""
        return f"{_cell(result, name)}, {result.seconds['jaxint8'] / result.seconds[name]:.2f}x"

    rows = [[_title(r), _cell(r, "jaxint8"), *(cell(r, name) for name in names)] for r in results]
    return table(["Model, input", "Original", *map(_LABELS.__getitem__, names)], rows)


def _means(results: Sequence[Result]) -> str:
    rows = [
        [model, *_ratios([result for result in results if result.model == model])]
        for model in dict.fromkeys(result.model for result in results)
    ]
    return table(["Model", *_RIVALS], rows)


def _compile_times(results: Sequence[Result]) -> str:
    names = [n for n in _names(result.compile_seconds for result in results) if n not in _APART]
    rows = [
        [_title(result), *(f"{result.compile_seconds[name]:.2f}" for name in names)]
        for result in results
    ]
    return table(["Model, input", *(_LABELS.get(name, name) for name in names)], rows)


def _ratios(results: Sequence[Result]) -> list[str]:
    cells = []
    for rivals in _RIVALS.values():
        ratios = [
            min(times) / result.seconds["jaxint8"]
            for result in results
            if "jaxint8" in result.seconds
            and (times := [result.seconds[name] for name in rivals if name in result.seconds])
        ]
        cells.append(f"{statistics.geometric_mean(ratios):.2f}x" if ratios else "")
    return cells


def _cell(result: Result, name: str) -> str:
    if name not in result.seconds:
        return ""
    text = milliseconds(result.seconds[name])
    return text if name == "fp32" else f"{text} ({result.scores[name]:.4f})"


def _calls(result: Result, name: str) -> str:
    return str(result.custom_calls.get(name, 0)) if name in result.seconds else ""


def _title(result: Result) -> str:
    return f"{result.model}, {result.shape}"


def _names(groups: Iterable[Iterable[str]]) -> list[str]:
    return list(dict.fromkeys(name for group in groups for name in group))


def milliseconds(seconds: float) -> str:
    value = seconds * 1e3
    return f"{value:,.{(value < 1) + (value < 10) + (value < 100)}f}"


def table(header: list[str], rows: list[list[str]]) -> str:
    rule = ["---"] + ["--:"] * (len(header) - 1)
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, rule, *rows])
