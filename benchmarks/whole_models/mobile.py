"""MobileNetV2 (Sandler et al., 2018) and EfficientNet-B0 (Tan and Le, 2019), in linen."""

from collections.abc import Iterator

import flax.linen as nn
import jax

from examples.models.resnet import Unit

# For each stage: the expansion, the features, the blocks, the first block's stride, and the window.
_MOBILENET = (
    *((1, 16, 1, 1, 3), (6, 24, 2, 2, 3), (6, 32, 3, 2, 3), (6, 64, 4, 2, 3)),
    *((6, 96, 3, 1, 3), (6, 160, 3, 2, 3), (6, 320, 1, 1, 3)),
)
_EFFICIENTNET = (
    *((1, 16, 1, 1, 3), (6, 24, 2, 2, 3), (6, 40, 2, 2, 5), (6, 80, 3, 2, 3)),
    *((6, 112, 3, 1, 5), (6, 192, 4, 2, 5), (6, 320, 1, 1, 3)),
)


def blocks(efficient: bool) -> Iterator[tuple[int, int, int, int]]:
    for expansion, features, count, stride, size in _EFFICIENTNET if efficient else _MOBILENET:
        for index in range(count):
            yield expansion, features, 1 if index else stride, size


class Mobile(nn.Module):
    efficient: bool  # With SiLU and squeeze-and-excitation.

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        activate = nn.silu if self.efficient else nn.relu6
        x = activate(Unit(32, 3, 2, name="stem")(x))
        for i, (expansion, features, stride, size) in enumerate(blocks(self.efficient)):
            wide = expansion * x.shape[-1]
            y = activate(Unit(wide, name=f"expand{i}")(x)) if expansion > 1 else x
            y = activate(Unit(wide, size, stride, wide, name=f"depthwise{i}")(y))
            if self.efficient:
                squeeze = nn.Conv(x.shape[-1] // 4, (1, 1), name=f"squeeze{i}")
                summary = activate(squeeze(y.mean((1, 2), keepdims=True)))
                y *= nn.sigmoid(nn.Conv(wide, (1, 1), name=f"excite{i}")(summary))
            y = Unit(features, name=f"project{i}")(y)
            x = x + y if x.shape == y.shape else y
        x = activate(Unit(1280, name="head")(x))
        return nn.Dense(1000, name="classifier")(x.mean((1, 2)))
