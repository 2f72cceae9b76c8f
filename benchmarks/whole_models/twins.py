"""A race between a function in float and the quantized spellings of it."""

import jax

import jaxint8
from benchmarks.timing import race
from benchmarks.whole_models.contestants import jitted
from benchmarks.whole_models.measure import mean_cosine, outputs
from benchmarks.whole_models.subject import Batch, Variant
from benchmarks.whole_models.tables import milliseconds

HEADER = ["JAX FP32", "jaxint8", "Its twin", "Calls", "Times the twin"]


def from_shapes(variant: Variant, example: Batch) -> Variant:
    """Quantizes without data, since remedies and the guard mean nothing for random weights."""
    shapes = jax.eval_shape(lambda: example)
    return Variant(*jaxint8.quantize(variant.model, variant.variables, data=[shapes]))


def cells(
    original: Variant, ours: Variant, twin: Variant, batch: Batch, seconds: float
) -> list[str]:
    """The times of all three, our custom calls, and our time as a multiple of the twin's.

    `ours` is `original` quantized, and its mean cosine to that follows its time in brackets.
    """
    variants = {"original": original, "ours": ours, "twin": twin}
    runners = {name: jitted(variant, batch) for name, variant in variants.items()}
    cosine = mean_cosine(outputs(runners["ours"], [batch]), outputs(runners["original"], [batch]))
    times = race({name: runner.bind(batch) for name, runner in runners.items()}, seconds)
    text = {name: milliseconds(time) for name, time in times.items()}
    return [
        text["original"],
        f"{text['ours']} ({cosine:.4f})",
        text["twin"],
        f"{runners['ours'].custom_calls} and {runners['twin'].custom_calls}",
        f"{times['ours'] / times['twin']:.2f}",
    ]
