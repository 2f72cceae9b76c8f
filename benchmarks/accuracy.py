"""Accuracy, size and speed of real models at default options, on held-out data.

    python -m benchmarks.accuracy [--models DIR] [--data DIR] [--only NAME]
                                  [--observers | --four-bits]

`--models` is a folder of further `NAME.py` files, each with a `load()` like those in
examples/models. `--data` is a folder with `stsb-en-dev.csv` and `wikitext2.test.txt`.
"""

import argparse
import functools
import importlib
import runpy
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import numpy as np
from flax import nnx

import jaxint8
from benchmarks.timing import race
from examples.models import Example


def _example(name: str, *arguments: Any) -> Example:
    return importlib.import_module(f"examples.models.{name}").load(*arguments)


def find_models(models: Path | None, data: Path | None) -> dict[str, Callable[[], Example]]:
    found: dict[str, Callable[[], Example]] = {}
    for file in sorted(models.glob("*.py")) if models else ():
        found[file.stem] = functools.partial(
            lambda f: Example(*runpy.run_path(f)["load"]()), str(file)
        )
    found["pydoc_lm"] = functools.partial(_example, "pydoc_lm")
    found["g2p"] = functools.partial(_example, "g2p")
    found["gpt2"] = functools.partial(_example, "gpt2", data and data / "wikitext2.test.txt")
    found["smollm2"] = functools.partial(_example, "llama", data and data / "wikitext2.test.txt")
    if data:
        found["minilm"] = functools.partial(_example, "minilm", data / "stsb-en-dev.csv")
    return found


def jitted(model: Any, variables: Any) -> Callable[[Any], Any]:
    if variables is None:
        graph, variables = nnx.split(model)
        call = jax.jit(lambda state, *args: nnx.merge(graph, state)(*args))
    else:
        call = jax.jit(model.apply)
    return lambda batch: call(variables, *(batch if isinstance(batch, tuple) else (batch,)))


def quantized(example: Example, **options: Any) -> tuple[Any, Any]:
    result = jaxint8.quantize(
        example.model, example.variables, data=example.calibration_batches, **options
    )
    return (result, None) if example.variables is None else result


def scores(example: Example, outputs: list[Any]) -> str:
    return ", ".join(f"{name} {value:.4f}" for name, value in example.metric_fn(outputs).items())


def mean_cosine(expected: list[Any], actual: list[Any]) -> float:
    def cosines(a: np.ndarray, b: np.ndarray) -> float:
        return np.mean((a * b).sum(-1) / np.linalg.norm(a, axis=-1) / np.linalg.norm(b, axis=-1))

    return float(
        np.mean(
            [cosines(np.asarray(a), np.asarray(b)) for a, b in zip(expected, actual, strict=True)]
        )
    )


def measure(example: Example, show_report: bool) -> None:
    start = time.perf_counter()
    qmodel, qvariables = quantized(example)
    took = time.perf_counter() - start
    runs = {"float": jitted(example.model, example.variables), "int8": jitted(qmodel, qvariables)}
    outputs = {name: [run(batch) for batch in example.eval_batches] for name, run in runs.items()}
    for name in runs:
        print(f"  {name:<6}{scores(example, outputs[name])}")
    if outputs["float"][0].dtype == np.float32:
        print(f"  mean cosine {mean_cosine(outputs['float'], outputs['int8']):.5f}")

    # Batches from across the set, as their shapes may differ.
    batches = jax.device_put(example.eval_batches[:: -(-len(example.eval_batches) // 4)])
    seconds = race(
        {name: functools.partial(_run_all, run, batches) for name, run in runs.items()}, 3
    )
    report = jaxint8.report(qmodel)
    print(
        f"  {seconds['float'] / seconds['int8']:.2f}x faster, "
        f"{report.bytes / report.float_bytes:.3f} of the size, {report.int8_share:.1%} in INT8, "
        f"output error {report.output_error:.4f}, quantized in {took:.1f} s"
    )
    print(f"  {errors_on_new_data(example, qmodel, qvariables)}")
    if show_report:
        print(report)


def _run_all(run: Callable[[Any], Any], batches: list[Any]) -> None:
    for batch in batches:
        jax.block_until_ready(run(batch))


def compare_observers(example: Example) -> None:
    """Scores each observer, with static ranges, no remedies and no accuracy guard."""
    observers = jaxint8.observers
    for observer in (observers.MinMax, observers.Percentile, observers.Entropy, observers.MSE):
        options = {"activations": "static", "remedies": False, "tolerance": None}
        run = jitted(*quantized(example, observer=observer(), **options))
        print(f"  {observer.__name__:<11}{scores(example, list(map(run, example.eval_batches)))}")


def compare_four_bits(example: Example) -> None:
    """Scores int4 weights without remedies, with them, and with the accuracy guard too."""
    model, variables = example.model, example.variables
    expected = list(map(jitted(model, variables), example.eval_batches))
    print(f"  float: {scores(example, expected)}")
    calibration = jaxint8.calibrate(model, variables, data=example.calibration_batches)
    for options in ({"tolerance": None, "remedies": False}, {"tolerance": None}, {}):
        result = jaxint8.quantize(
            model, variables, calibration=calibration, weights="int4", **options
        )
        pair = (result, None) if variables is None else result
        report, outputs = jaxint8.report(pair[0]), list(map(jitted(*pair), example.eval_batches))
        print(
            f"  {options or 'default'}: {scores(example, outputs)}, "
            f"{report.bits_per_weight:.2f} bits a weight, output error {report.output_error:.3f}",
            flush=True,
        )


def shifted(batch: Any, rng: np.random.Generator) -> Any:
    """Returns the batch with its floats tripled, and each row's tokens in a random order."""

    def shift(array: np.ndarray) -> np.ndarray:
        if array.dtype.kind == "f":
            return 3 * array
        return rng.permuted(array, axis=1) if array.dtype.kind == "i" and array.ndim > 1 else array

    return jax.tree.map(lambda array: shift(np.asarray(array)), batch)


def synthetic_inputs() -> dict[str, Callable[[], Example]]:
    """Returns untrained MLPs with inputs on which calibrated ranges fail."""
    rng = np.random.default_rng(0)

    def example(rows: np.ndarray) -> Example:
        model = nn.Sequential([nn.Dense(256), nn.relu, nn.Dense(64)])
        batches = np.split(rows.astype(np.float32), 8)
        variables = model.init(jax.random.key(0), batches[0])
        return Example(model, variables, batches[:2], batches[2:], lambda _: {})

    return {
        "one_hot": lambda: example(np.eye(2000)[rng.integers(0, 2000, 4096)]),
        "heavy_tails": lambda: example(rng.standard_t(2, (4096, 128))),
    }


def errors_on_new_data(example: Example, qmodel: Any, qvariables: Any) -> str:
    """Returns the report's measure of output error, on data that calibration did not see."""
    models = [m for m in (example.model, example.variables, qmodel, qvariables) if m is not None]
    rng = np.random.default_rng(0)
    held_out = example.eval_batches[:: -(-len(example.eval_batches) // 8)]
    plain, moved = (
        jaxint8.compare(*models, data=data).output_error
        for data in (held_out, [shifted(batch, rng) for batch in held_out])
    )
    return f"output error {plain:.3f} on held-out data, and {moved:.3f} on shifted data"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--models", type=Path)
    parser.add_argument("--data", type=Path)
    parser.add_argument("--only", help="comma-separated model names")
    parser.add_argument("--observers", action="store_true", help="compare the observers instead")
    parser.add_argument("--four-bits", action="store_true", help="measure int4 weights instead")
    parser.add_argument("--report", action="store_true", help="print each model's report")
    arguments = parser.parse_args()
    models = find_models(arguments.models, arguments.data) | synthetic_inputs()
    names = arguments.only.split(",") if arguments.only else list(models)
    if unknown := set(names) - set(models):
        parser.error(f"unknown models {sorted(unknown)}: there are {', '.join(models)}")
    print(jaxint8.info())
    for name in names:
        example = models[name]()
        print(f"\n{name}", flush=True)
        if arguments.observers:
            compare_observers(example)
        elif arguments.four_bits:
            compare_four_bits(example)
        else:
            measure(example, arguments.report)


if __name__ == "__main__":
    main()
