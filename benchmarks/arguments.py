"""What each way of passing a quantized model to `jit` costs, in Equinox and in Flax, at batch 1.

The weights are random, and are quantized from shapes. Needs: equinox.
"""

import argparse
from collections.abc import Callable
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


def _ways(model: Model, inputs: tuple[Any, ...]) -> dict[str, Call]:
    shapes = tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in inputs)
    quantized, params = jaxint8.quantize(*model, data=[shapes], tolerance=None)
    function, inputs = getattr(quantized, "apply", quantized), jax.device_put(inputs)
    arrays, static = eqx.partition(params, eqx.is_array)
    leaves, structure = jax.tree.flatten(arrays)

    def on_arrays(arrays: Any, *inputs: Any) -> Any:
        return function(eqx.combine(arrays, static), *inputs)

    def on_leaves(leaves: Any, *inputs: Any) -> Any:
        return on_arrays(jax.tree.unflatten(structure, leaves), *inputs)

    def bound(run: Callable[..., Any], *first: Any) -> Call:
        run(*first, *inputs)
        return lambda: run(*first, *inputs).block_until_ready()

    return {
        "`eqx.filter_jit`": bound(eqx.filter_jit(function), params),
        "`jax.jit`": bound(jax.jit(on_arrays), arrays),
        "`jax.jit`, flattened once": bound(jax.jit(on_leaves), leaves),
        "`jax.jit`, closed over": bound(jax.jit(lambda *inputs: function(params, *inputs))),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=4.0, help="for each row")
    seconds, rows = parser.parse_args().seconds, []
    for name, build in {"MLP 64-256-256-32": _mlp, "MiniLM, 1 x 16": _minilm}.items():
        *models, inputs = build()
        in_flax, in_equinox = (_ways(model, inputs) for model in models)
        for way in in_flax:
            flax, equinox = race({"flax": in_flax[way], "eqx": in_equinox[way]}, seconds).values()
            times = (f"{1e6 * own:.1f}" for own in (flax, equinox))
            rows.append([name, way, *times, f"{flax / equinox:.2f}x"])
    print(table(["Model", "Called by", "Flax, µs", "Equinox, µs", "Equinox's speed"], rows))


if __name__ == "__main__":
    main()
