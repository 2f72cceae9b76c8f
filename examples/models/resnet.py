"""ResNet-18 and ResNet-50 in linen. They map pictures [B, 224, 224, 3] to ImageNet logits.

Weights: timm/resnet18.a1_in1k and timm/resnet50.a1_in1k on Hugging Face (Wightman et al., 2021;
Apache-2.0). Class names: microsoft/resnet-50. Pictures: scikit-image.
Needs: huggingface_hub, safetensors, scikit-image.
"""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import unflatten_dict
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file

from examples.models import Example, pictures

STAGES = {18: (2, 2, 2, 2), 50: (3, 4, 6, 3)}


class Unit(nn.Module):
    """A convolution and its batch norm."""

    features: int
    size: int = 1
    stride: int = 1
    groups: int = 1

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        conv = nn.Conv(
            self.features,
            (self.size, self.size),
            self.stride,
            self.size // 2,
            feature_group_count=self.groups,
            use_bias=False,
            name="conv",
        )
        return nn.BatchNorm(use_running_average=True, name="norm")(conv(x))


class Block(nn.Module):
    width: int
    stride: int
    bottleneck: bool

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        if self.bottleneck:
            y = nn.relu(Unit(self.width, name="unit1")(x))
            y = nn.relu(Unit(self.width, 3, self.stride, name="unit2")(y))
            y = Unit(4 * self.width, name="unit3")(y)
        else:
            y = nn.relu(Unit(self.width, 3, self.stride, name="unit1")(x))
            y = Unit(self.width, 3, name="unit2")(y)
        if x.shape != y.shape:
            x = Unit(y.shape[-1], 1, self.stride, name="shortcut")(x)
        return nn.relu(x + y)


class ResNet(nn.Module):
    depth: int = 18

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = nn.relu(Unit(64, 7, 2, name="stem")(x))
        x = nn.max_pool(x, (3, 3), (2, 2), ((1, 1), (1, 1)))
        for stage, blocks in enumerate(STAGES[self.depth], 1):
            for index in range(blocks):
                stride = 2 if stage > 1 and index == 0 else 1
                x = Block(32 << stage, stride, self.depth > 18, name=f"layer{stage}_{index}")(x)
        return nn.Dense(1000, name="classifier")(x.mean((-3, -2)))


def pretrained(depth: int = 18) -> tuple[ResNet, dict[str, Any]]:
    weights = load_file(hf_hub_download(f"timm/resnet{depth}.a1_in1k", "model.safetensors"))
    flat = {
        "params/classifier/kernel": weights["fc.weight"].T,
        "params/classifier/bias": weights["fc.bias"],
    }

    def copy_unit(ours: str, conv: str, norm: str) -> None:
        if f"{conv}.weight" in weights:
            flat[f"params/{ours}/conv/kernel"] = weights[f"{conv}.weight"].transpose(2, 3, 1, 0)
            flat[f"params/{ours}/norm/scale"] = weights[f"{norm}.weight"]
            flat[f"params/{ours}/norm/bias"] = weights[f"{norm}.bias"]
            for name in ("mean", "var"):
                flat[f"batch_stats/{ours}/norm/{name}"] = weights[f"{norm}.running_{name}"]

    copy_unit("stem", "conv1", "bn1")
    for stage, blocks in enumerate(STAGES[depth], 1):
        for index in range(blocks):
            ours, theirs = f"layer{stage}_{index}", f"layer{stage}.{index}"
            for n in (1, 2, 3):
                copy_unit(f"{ours}/unit{n}", f"{theirs}.conv{n}", f"{theirs}.bn{n}")
            copy_unit(f"{ours}/shortcut", f"{theirs}.downsample.0", f"{theirs}.downsample.1")
    return ResNet(depth), jax.tree.map(jnp.asarray, unflatten_dict(flat, "/"))


def class_names() -> list[str]:
    settings = json.loads(Path(hf_hub_download("microsoft/resnet-50", "config.json")).read_text())
    return [settings["id2label"][str(number)].split(",")[0] for number in range(1000)]


def load(depth: int = 18) -> Example:
    """Scores agreement with the float model's predictions, as the pictures have no labels."""
    model, variables = pretrained(depth)
    calibration, batches = (
        np.split(pictures.normalized(pictures.crops(names, 8 * count)), count)
        for names, count in ((pictures.CALIBRATION, 5), (pictures.HELD_OUT, 12))
    )

    def metric_fn(outputs: Sequence[Any]) -> dict[str, float]:
        expected = np.concatenate([jax.jit(model.apply)(variables, batch) for batch in batches])
        same = np.concatenate(outputs).argmax(-1) == expected.argmax(-1)
        return {"same_top1_pct": 100 * float(same.mean())}

    return Example(model, variables, calibration, batches, metric_fn)
