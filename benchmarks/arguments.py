"""Time a call of the same small model in Equinox and in Flax, at batch 1.

The weights are random, and are quantized from shapes. Needs: equinox.
"""

import argparse
from collections.abc import Callable
from functools import partial
from typing import Any

import equinox as eqx
import flax.linen as nn
import jax
import numpy as np

import jaxint8
from benchmarks.calls import Call
from benchmarks.timing import race
from benchmarks.whole_models.tables import table
from examples.models import minilm, minilm_ports

Model = tuple[Any, Any]  # A linen module or a function, and its parameters.
Twins = tuple[Model, Model, tuple[np.ndarray, ...]]  # In Flax, in Equinox, and their inputs.


def _mlp() -> Twins:
    key, x = jax.random.key(0), np.ones((1, 64), np.float32)
    model = nn.Sequential([nn.Dense(256), nn.relu, nn.Dense(256), nn.relu, nn.Dense(32)])
    net = eqx.nn.MLP(64, 32, 256, 2, key=key)
    return (model, model.init(key, x)), (lambda net, x: jax.vmap(net)(x), net), (x,)


def _minilm() -> Twins:
    rng, model = np.random.default_rng(0), minilm.MiniLM()
    inputs = rng.integers(1000, 20000, (1, 16), np.int32), np.ones((1, 16), bool)
    shapes = jax.eval_shape(model.init, jax.random.key(0), *inputs)
    variables = jax.tree.map(lambda own: rng.standard_normal(own.shape, np.float32) / 20, shapes)
    net = minilm_ports.in_equinox(variables["params"])
    return (model, variables), (minilm_ports.embed_in_equinox, net), inputs


def _calls(twins: Twins) -> dict[str, Call]:
    (model, variables), (forward, net), inputs = twins
    shapes = tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in inputs)
    quantize = partial(jaxint8.quantize, data=[shapes], tolerance=None)
    qmodel, qvariables = quantize(model, variables)
    qnet, (qforward, qparams) = quantize(net, method=forward), quantize(forward, net)
    inputs = jax.device_put(inputs)

    def bound(run: Callable[..., Any], weights: Any) -> Call:
        run(weights, *inputs)
        return lambda: run(weights, *inputs).block_until_ready()

    return {
        "linen, `jax.jit`": bound(jax.jit(qmodel.apply), qvariables),
        "Equinox, `jax.jit`": bound(jax.jit(forward), qnet),
        "linen, `eqx.filter_jit`": bound(eqx.filter_jit(qmodel.apply), qvariables),
        "Equinox, `eqx.filter_jit`": bound(eqx.filter_jit(forward), qnet),
        "Equinox as a function's parameters, `eqx.filter_jit`": bound(
            eqx.filter_jit(qforward), qparams
        ),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=4.0, help="for each model")
    seconds = parser.parse_args().seconds
    models = {"MLP 64-256-256-32": _mlp, "MiniLM, 1 x 16": _minilm}
    races = [race(_calls(build()), seconds) for build in models.values()]
    rows = [[way, *(f"{1e6 * times[way]:.1f}" for times in races)] for way in races[0]]
    print(table(["Microseconds a call", *models], rows))


if __name__ == "__main__":
    main()
