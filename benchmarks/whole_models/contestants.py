"""Who is timed. A contestant prepares a model once, then returns a `Runner` for each shape.

subject = encoders.minilm()
batch = subject.held_out["1 x 128"][0]
runner = openvino_int8(subject)(batch)
call = runner.bind(batch)
"""

import os
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache, partial
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import numpy as np

from benchmarks.peers import Feed, UnavailableError, onnx_runtime, open_vino, require
from benchmarks.whole_models.cache import cached
from benchmarks.whole_models.subject import Batch, Subject, Variant


@dataclass(frozen=True)
class Runner:
    """A model that is ready for one shape."""

    # Converts a batch, and returns the call to time. That returns the finished output, which
    # the next call may overwrite.
    bind: Callable[[Batch], Callable[[], Any]]
    compile_seconds: float | None = None  # To trace and compile, for JAX.
    operators: dict[str, int] = field(default_factory=dict)  # What a peer made of the model.
    custom_calls: int = 0  # jaxint8's, in the compiled program.
    restore: Callable[[np.ndarray], np.ndarray] = np.asarray  # To the JAX model's layout.


Prepared = Callable[[Batch], Runner]


def jax_fp32(subject: Subject) -> Prepared:
    return partial(jitted, Variant(subject.model, subject.variables))


@lru_cache(maxsize=1)
def _default(subject: Subject) -> Variant:
    return _quantized(subject, Variant(subject.model, subject.variables))


def jaxint8_default(subject: Subject) -> Prepared:
    return partial(jitted, _default(subject))


def jaxint8_closed(subject: Subject) -> Prepared:
    """Runs jaxint8 with the variables compiled in as constants, as the peers have them."""
    if subject.is_transformer:
        raise UnavailableError("a transformer has few arrays for its time")
    own = _default(subject)
    apply = getattr(own.model, "apply", own.model)
    return partial(jitted, Variant(lambda _, *batch: apply(own.variables, *batch), ()))


def jaxint8_variant(name: str, subject: Subject) -> Prepared:
    return partial(jitted, _quantized(subject, subject.variants[name]()))


def jaxint8_on(backend: str, subject: Subject) -> Prepared:
    """Forces one backend, which is read when quantizing and when tracing."""
    import jaxint8

    if backend not in jaxint8.info().available_backends:
        raise UnavailableError("this build or CPU does not have that backend")
    forced = mock.patch.dict(os.environ, JAXINT8_BACKEND=backend)
    own = forced(_quantized)(subject, Variant(subject.model, subject.variables))
    return partial(forced(jitted), own)


def _quantized(subject: Subject, variant: Variant) -> Variant:
    import jaxint8  # Late, so that the peers can be timed without building the extension.

    data = [variant.convert(batch) for batch in subject.calibration]
    if variant.is_pytree:
        net = jaxint8.quantize(
            variant.variables, data=data, method=variant.model, **subject.options
        )
        return Variant(variant.model, net, variant.convert)
    model, variables = jaxint8.quantize(
        variant.model, variant.variables, data=data, **subject.options
    )
    return Variant(model, variables, variant.convert)


def _contents(feeds: list[Feed]) -> list[bytes]:
    return [x.tobytes() for feed in feeds for x in feed.values()]


def onnxruntime_int8(subject: Subject) -> Prepared:
    require("onnx", "onnxruntime")
    import onnx

    feeds = subject.calibration_feeds()

    def write(folder: Path) -> None:
        onnx.save(subject.onnxruntime_recipe(subject.onnx_model, feeds), folder / "model.onnx")

    folder = cached(
        f"{subject.name}-onnxruntime",
        write,
        data=[subject.onnx_model.SerializeToString(), *_contents(feeds)],
        code=[subject.onnxruntime_recipe, onnx_runtime.fuse_transformer, onnx_runtime.quantize],
        packages=["onnxruntime"],
    )
    session = onnx_runtime.session(folder / "model.onnx")
    operators = dict(onnx_runtime.operators(onnx.load(folder / "model.onnx")))

    def bind(batch: Batch) -> Callable[[], Any]:
        feed = subject.feed(*batch)
        return lambda: session.run(None, feed)[0]

    return lambda example: Runner(bind, operators=operators, restore=subject.restore)


def openvino_int8(subject: Subject) -> Prepared:
    require("openvino", "nncf")
    import openvino

    feeds = subject.calibration_feeds()

    def write(folder: Path) -> None:
        model = open_vino.quantize(subject.onnx_model, feeds, subject.is_transformer)
        openvino.save_model(model, folder / "model.xml", compress_to_fp16=False)

    folder = cached(
        f"{subject.name}-openvino",
        write,
        data=[
            subject.onnx_model.SerializeToString(),
            bytes([subject.is_transformer]),
            *_contents(feeds),
        ],
        code=[open_vino.quantize],
        packages=["openvino", "nncf"],
    )
    model = openvino.Core().read_model(folder / "model.xml")

    def specialize(example: Batch) -> Runner:
        compiled = open_vino.compile_for(model, subject.feed(*example))
        if left := open_vino.float_layers(compiled):
            raise RuntimeError(f"OpenVINO runs {left} of {subject.name} in float")
        run = open_vino.runner(compiled)

        def bind(batch: Batch) -> Callable[[], Any]:
            feed = subject.feed(*batch)
            return lambda: run(feed)[0]

        counts = {" ".join(key): n for key, n in open_vino.operators(compiled).items()}
        return Runner(bind, operators=counts, restore=subject.restore)

    return specialize


PORTS = ("linen", "function", "equinox")  # The variants that examples/models has.
VARIANTS = (*PORTS, "bfloat16", "dense", "sub-pixel")
PEERS = {"onnxruntime": onnx_runtime, "openvino": open_vino}
CONTESTANTS: dict[str, Callable[[Subject], Prepared]] = {
    "fp32": jax_fp32,
    "jaxint8": jaxint8_default,
    "closed": jaxint8_closed,
    "onednn": partial(jaxint8_on, "onednn"),
    **{name: partial(jaxint8_variant, name) for name in VARIANTS},
    "onnxruntime": onnxruntime_int8,
    "openvino": openvino_int8,
}


def jitted(variant: Variant, example: Batch) -> Runner:
    """Returns a runner for the model under `jax.jit`."""
    device = jax.devices("cpu")[0]
    variables, example = jax.device_put((variant.variables, variant.convert(example)), device)
    run = jax.jit(getattr(variant.model, "apply", variant.model))
    start = time.perf_counter()
    program = run.lower(variables, *example).compile()
    seconds = time.perf_counter() - start

    def bind(batch: Batch) -> Callable[[], Any]:
        inputs = jax.device_put(variant.convert(batch), device)
        return lambda: run(variables, *inputs).block_until_ready()

    calls = (program.as_text() or "").count('custom_call_target="jaxint8_')
    return Runner(bind, seconds, custom_calls=calls)
