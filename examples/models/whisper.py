"""The encoder of Whisper tiny in linen: two convolutions, then four layers over 1,500 positions.

Weights: openai/whisper-tiny on Hugging Face (Radford et al., 2022; Apache-2.0).
Needs: huggingface_hub, safetensors.
"""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file

EPSILON = 1e-5
SAMPLE_RATE = 16_000
SAMPLES = 30 * SAMPLE_RATE
POSITIONS = 1500

_REPOSITORY = "openai/whisper-tiny"
_WIDTH = 384
_HEADS = 6
_LAYERS = 4
_WINDOW = 400
_HOP = 160


class Stem(nn.Module):
    """Maps log-mel frames [B, 3000, 80] to the layers' input [B, 1500, 384]."""

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for stride in (1, 2):
            x = nn.Conv(_WIDTH, (3,), stride, padding=1, name=f"conv{stride}")(x)
            x = nn.gelu(x, approximate=False)
        return x + nn.Embed(POSITIONS, _WIDTH, name="positions")(jnp.arange(POSITIONS))[None]


class Layer(nn.Module):
    """A pre-norm transformer layer."""

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        y = nn.LayerNorm(EPSILON, name="attention_norm")(x)
        x += nn.MultiHeadDotProductAttention(_HEADS, name="attention")(y)
        y = nn.LayerNorm(EPSILON, name="feed_forward_norm")(x)
        y = nn.gelu(nn.Dense(4 * _WIDTH, name="up")(y), approximate=False)
        return x + nn.Dense(_WIDTH, name="down")(y)


class Encoder(nn.Module):
    """Maps log-mel frames [B, 3000, 80] to the states that the decoder reads."""

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = Stem(name="stem")(x)
        for i in range(_LAYERS):
            x = Layer(name=f"layer{i}")(x)
        return nn.LayerNorm(EPSILON, name="final_norm")(x)


def pretrained() -> tuple[Encoder, dict[str, Any], Callable[[np.ndarray], np.ndarray]]:
    """Returns the encoder, its variables and `log_mel(audio)`, which makes its input.

    That takes 30 seconds of audio in [-1, 1] at 16 kHz, [B, 480000].
    """
    checkpoint = load_file(hf_hub_download(_REPOSITORY, "model.safetensors"))
    weights = {name.removeprefix("model.encoder."): array for name, array in checkpoint.items()}
    settings = Path(hf_hub_download(_REPOSITORY, "preprocessor_config.json")).read_text()
    filters = np.array(json.loads(settings)["mel_filters"])
    stem = {
        name: {"kernel": weights[f"{name}.weight"].T, "bias": weights[f"{name}.bias"]}
        for name in ("conv1", "conv2")
    }
    stem["positions"] = {"embedding": weights["embed_positions.weight"]}

    params = jax.tree.map(jnp.asarray, _params(weights) | {"stem": stem})
    return Encoder(), {"params": params}, lambda audio: _log_mel(audio, filters)


def _log_mel(audio: np.ndarray, filters: np.ndarray) -> np.ndarray:
    padded = np.pad(audio, ((0, 0), (_WINDOW // 2, _WINDOW // 2)), "reflect")
    frames = np.lib.stride_tricks.sliding_window_view(padded, _WINDOW, axis=1)[:, :-1:_HOP]
    power = np.abs(np.fft.rfft(frames * np.hanning(_WINDOW + 1)[:-1])) ** 2
    logs = np.log10(np.maximum(power @ filters.T, 1e-10))
    # Whisper keeps 80 dB below each clip's peak, and scales that to about [-1, 1].
    logs = np.maximum(logs, logs.max((1, 2), keepdims=True) - 8)
    return ((logs + 4) / 4).astype(np.float32)


def _params(weights: dict[str, np.ndarray]) -> dict[str, Any]:
    """Rearranges the PyTorch checkpoint, whose kernels are [out, in], for `Encoder`."""

    def norm(name: str) -> dict[str, np.ndarray]:
        return {"scale": weights[f"{name}.weight"], "bias": weights[f"{name}.bias"]}

    def dense(
        name: str, inputs: tuple[int, ...] = (_WIDTH,), outputs: tuple[int, ...] = (_WIDTH,)
    ) -> dict[str, np.ndarray]:
        # The keys have no bias, and Flax gives one to every projection or to none.
        bias = weights.get(f"{name}.bias", np.zeros(outputs, np.float32))
        kernel = weights[f"{name}.weight"].T
        return {"kernel": kernel.reshape(inputs + outputs), "bias": bias.reshape(outputs)}

    params: dict[str, Any] = {"final_norm": norm("layer_norm")}
    heads = (_HEADS, _WIDTH // _HEADS)
    for i in range(_LAYERS):
        layer = f"layers.{i}"
        attention = {
            name: dense(f"{layer}.self_attn.{name[0]}_proj", outputs=heads)
            for name in ("query", "key", "value")
        }
        attention["out"] = dense(f"{layer}.self_attn.out_proj", inputs=heads)
        params[f"layer{i}"] = {
            "attention_norm": norm(f"{layer}.self_attn_layer_norm"),
            "attention": attention,
            "feed_forward_norm": norm(f"{layer}.final_layer_norm"),
            "up": dense(f"{layer}.fc1", outputs=(4 * _WIDTH,)),
            "down": dense(f"{layer}.fc2", inputs=(4 * _WIDTH,)),
        }
    return params
