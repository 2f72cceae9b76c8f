"""A whole word language model, and its decoder alone, which has a 93 MB result.

The model is an embedding of 33,278 x 400, an LSTM 400-1150-1150-400, a decoder with the
embedding's values, log-softmax and the mean loss, at T 35 and batch 20.
"""

import functools

import flax.linen as nn
import jax
import numpy as np

import jaxint8
from benchmarks import suite
from benchmarks.cases import dense
from benchmarks.timing import race
from jaxint8.linen import QuantDense

_VOCABULARY, _WIDTH, _BATCH, _STEPS = 33_278, 400, 20, 35


class LanguageModel(nn.Module):
    streams_logits: bool

    @nn.compact
    def __call__(self, ids: jax.Array, targets: jax.Array) -> jax.Array:
        x = nn.Embed(_VOCABULARY, _WIDTH, name="embed")(ids)
        for index, units in enumerate((1150, 1150, _WIDTH)):
            x = nn.RNN(nn.OptimizedLSTMCell(units, name=f"lstm{index}"))(x)
        if self.streams_logits:
            return -QuantDense(_VOCABULARY, name="decoder").log_prob(x, targets).mean()
        log_probs = nn.log_softmax(nn.Dense(_VOCABULARY, name="decoder")(x))
        return -jax.numpy.take_along_axis(log_probs, targets[..., None], -1).mean()


def main() -> None:
    rng = np.random.default_rng(0)
    calibration, batch = (
        tuple(
            jax.device_put(
                list(rng.integers(_VOCABULARY, size=(2, _BATCH, _STEPS), dtype=np.int32))
            )
        )
        for _ in range(2)
    )
    stock = LanguageModel(streams_logits=False)
    variables = jax.jit(stock.init)(jax.random.key(0), *batch)
    params = variables["params"]
    params["embed"]["embedding"] *= _WIDTH**0.5  # Logits that vary, as a trained model's do.
    params["decoder"]["kernel"] = params["embed"]["embedding"].T
    models = {
        "Flax FP32": (stock, variables),
        "jaxint8, model unchanged": jaxint8.quantize(stock, variables, data=[calibration]),
        "jaxint8 with log_prob": jaxint8.quantize(
            LanguageModel(True), variables, data=[calibration]
        ),
    }
    calls = {
        name: functools.partial(jax.jit(m.apply), v, *batch) for name, (m, v) in models.items()
    }
    losses = {name: float(call()) for name, call in calls.items()}
    seconds = race(
        {n: functools.partial(lambda c: c().block_until_ready(), c) for n, c in calls.items()}, 4
    )
    print("| Model | ms | Against FP32 | Loss |\n|---|--:|--:|--:|")
    for name, took in seconds.items():
        gain = seconds["Flax FP32"] / took
        print(f"| {name} | {took * 1e3:.1f} | {gain:.2f}x | {losses[name]:.4f} |")

    decoder = suite.measure(dense(_BATCH * _STEPS, _WIDTH, _VOCABULARY), ["onnxruntime", "auto"], 3)
    print("\n" + suite.markdown([decoder], suite.describe_machine(True)))


if __name__ == "__main__":
    main()
