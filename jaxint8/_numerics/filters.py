"""A convolution's kernel as a matrix."""

import math
from typing import NamedTuple

from jaxint8._numerics.arrays import Array, namespace


class Filters(NamedTuple):
    """A `[*taps, group_channels, features]` kernel, flattened to `[K, features]`."""

    taps: tuple[int, ...]
    group_channels: int
    features: int
    groups: int

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.taps, self.group_channels, self.features)

    @property
    def is_depthwise(self) -> bool:
        return self.groups > 1 and self.group_channels == 1

    @property
    def inputs(self) -> int:
        return self.group_channels * self.groups

    @property
    def channels(self) -> int:
        """Those that are quantized. A depthwise input is repeated, once for each feature."""
        return self.features if self.is_depthwise else self.inputs

    @property
    def channel_groups(self) -> int:
        return self.channels // self.group_channels

    def by_window(self, by_channel: Array) -> Array:
        """From `[..., channels]` to `[..., channel_groups, K]`."""
        grouped = by_channel.reshape(*by_channel.shape[:-1], self.channel_groups, -1)
        return namespace(grouped).tile(grouped, math.prod(self.taps))

    def by_weight(self, by_channel: Array) -> Array:
        """From `[channels]` to the matrix's shape."""
        return self.by_window(by_channel).T.repeat(self.features // self.channel_groups, 1)
