"""The geometry of a product. A plain matrix is a convolution with no spatial axes."""

import math
from typing import NamedTuple

from jaxint8._numerics.arrays import ArrayT, namespace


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
        """The number of quantized channels. A depthwise input is repeated to one per feature."""
        return self.features if self.is_depthwise else self.inputs

    @property
    def channel_groups(self) -> int:
        return self.channels // self.group_channels

    @property
    def window_size(self) -> int:
        """The number of values under one window, in all groups."""
        return math.prod(self.taps) * self.channels

    def by_window(self, by_channel: ArrayT) -> ArrayT:
        """Repeats `[..., channels]` for each tap, to give `[..., channel_groups, K]`."""
        grouped = by_channel.reshape(*by_channel.shape[:-1], self.channel_groups, -1)
        return namespace(grouped).tile(grouped, math.prod(self.taps))

    def by_channel(self, by_window: ArrayT) -> ArrayT:
        """Rearranges `[channel_groups, K]`, flattened or not, into `[taps, channels]`."""
        by_tap = by_window.reshape(self.channel_groups, math.prod(self.taps), -1).swapaxes(0, 1)
        return by_tap.reshape(len(by_tap), -1)

    def by_weight(self, by_channel: ArrayT) -> ArrayT:
        """Expands `[channels]` to a shape that broadcasts against the `[K, N]` matrix."""
        by_group, groups = self.by_window(by_channel).T, self.channel_groups
        return by_group.repeat(self.features // groups, 1) if groups > 1 else by_group

    def by_group(self, matrix: ArrayT) -> ArrayT:
        """Splits the columns of `[K, N]`, to give `[channel_groups, K, N / channel_groups]`."""
        return matrix.reshape(len(matrix), self.channel_groups, -1).swapaxes(0, 1)

    def multiply(self, windows: ArrayT, matrix: ArrayT) -> ArrayT:
        """Multiplies `[M, window_size]` windows to `[M, N]`, each group by its own columns."""
        outputs = self.by_group(windows) @ self.by_group(matrix)
        return outputs.swapaxes(0, 1).reshape(len(windows), -1)


def geometry_of(shape: tuple[int, int], filters: Filters | None) -> Filters:
    """Returns a convolution's `filters`, or for a plain `[K, N]` matrix ones with no taps."""
    return filters or Filters((), *shape, 1)
