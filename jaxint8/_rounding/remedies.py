"""Measures remedies on the matrices that multiply one input, and applies the chosen ones."""

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jaxint8._calibration.statistics import Extremes, InputStatistics
from jaxint8._layers.kind import Matrix
from jaxint8._numerics import activations
from jaxint8._numerics.rotation import BLOCK, with_rotation
from jaxint8._ops.product import Product
from jaxint8._ops.weights import pack_tensors
from jaxint8._rounding.plan import Site
from jaxint8._rounding.ranges import Bounds, smoothed_range, usual_ends
from jaxint8._rounding.rounded import Rounding, balance, relative, well_seen_inputs
from jaxint8._rounding.rounders import Rounder
from jaxint8._rounding.scores import FeatureScore, RowScore, Score
from jaxint8._rounding.worst_case import WorstCase, caps_for_unseen_inputs

_WORTH_CORRECTING = 0.98  # Bias correction must bring the score down to this share.


class Choice(NamedTuple):
    """The remedies of one matrix, and how well they did."""

    score: float  # Lower is better.
    error: float  # The relative error of the product's outputs.
    rounding: Rounding
    corrects_bias: bool = False

    @property
    def smoothing(self) -> np.ndarray | None:
        return self.rounding.smoothing


class Setting(NamedTuple):
    """The constraints on a choice of remedies.

    Attributes:
        bounds: The static range, or None for per-token dynamic ranges.
        fitted: Whether to assume inputs like the calibration data. That allows more smoothing, and
            centring and bias correction, which add errors of a fixed size.
    """

    bounds: Bounds | None
    remedies: bool
    fitted: bool
    rounder: Rounder


class Remedies:
    """Measures candidate remedies on the kernels of one input. `site` is that of any of them."""

    def __init__(
        self, site: Site, kernels: Sequence[np.ndarray], seen: InputStatistics, setting: Setting
    ) -> None:
        self._geometry, self._kernels, self._seen = site.geometry, kernels, seen
        self.setting, rows = setting, seen.trial_rows
        self._is_table = site.spec.kind.looks_up_weights
        self._scores: list[Score]
        self._channels: Extremes
        if self._geometry.taps:
            self._scores = [FeatureScore(kernel, rows, self._geometry) for kernel in kernels]
            self._channels, self._caps = seen.extremes, None
            self._shares, self._may_centre = [0.5, 0.75, 1], False  # Padding must stay zero.
            # Feedback would give a masked weight a value.
            is_masked = site.spec.mask is not None or not all(k.any(1).all() for k in kernels)
            may_feed_back = self._geometry.groups == 1 and not is_masked
        else:
            self._scores = [RowScore(own, rows) for own in kernels]
            self._channels, self._caps = seen.fitted, None
            self._shares, self._may_centre = [*setting.rounder.shares], setting.fitted
            may_feed_back = True
            if setting.remedies:
                self._caps = caps_for_unseen_inputs(kernels, self._geometry, seen.extremes)
        self.may_feed_back = may_feed_back and not seen.fitted.has_overflowed
        self.columns = sum(kernel.shape[1] for kernel in kernels)
        # A static range is set channel by channel, and a capped channel must stay apart.
        is_free = not (self._geometry.taps or setting.bounds) and self._caps is None
        self._may_rotate = is_free and self.may_feed_back and self._geometry.channels >= BLOCK

    @functools.cached_property
    def worst_case(self) -> WorstCase:
        return WorstCase(self._kernels, self._geometry)

    def smoothings(self, rotating: bool) -> Iterator[np.ndarray]:
        """Yields candidate smoothings, and with `rotating` also some that end in a rotation.

        A channel has one factor for all its taps.
        """
        rotating, rounder = rotating and self._may_rotate, self.setting.rounder
        fitted, by_channel = self._seen.fitted, self._geometry.by_channel
        weight_sizes = np.sqrt(np.mean([own.weight_sizes() ** 2 for own in self._scores], 0))
        well_seen = by_channel(well_seen_inputs(fitted)).max(0)
        lows, highs = by_channel(fitted.lows).min(0), by_channel(fitted.highs).max(0)
        for centred in (False, True) if self._may_centre else (False,):
            centres = np.where(well_seen & centred, by_channel(fitted.means).mean(0), 0)
            input_sizes = relative(np.maximum(highs - centres, centres - lows))
            tried = [balance(weight_sizes, input_sizes, well_seen, own) for own in self._shares]
            for factors in tried + [np.ones_like(centres)] * centred:
                yield np.stack([centres, factors]).astype(np.float32)
            for share in rounder.rotated_shares if rotating else ():
                # A rotation mixes the channels, so their energies matter and their peaks do not.
                sizes = relative(np.sqrt(fitted.variances + np.square(fitted.means - centres)))
                factors = rounder.before_rotation(balance(weight_sizes, sizes, well_seen, share))
                yield with_rotation(np.stack([centres, factors]).astype(np.float32))

    def _quantized_rows(self, rounding: Rounding) -> np.ndarray:
        seen, geometry, smoothing = self._seen, self._geometry, rounding.smoothing
        rows = rounding.smoothed(seen.trial_rows)
        bounds = smoothed_range(self.setting.bounds, seen, self._channels, smoothing)
        if bounds is None and len(seen.details.rows):
            bounds = usual_ends(seen, smoothing)
        if bounds is None and geometry.is_depthwise:  # Without a range, its input is not rounded.
            return rows
        codes = activations.to_uint8(rows.reshape(len(rows), geometry.channel_groups, -1), bounds)
        return activations.to_float(codes)

    def _scored(self, score: Score, rounding: Rounding, rows: np.ndarray) -> Choice:
        rounded = rounding.of(score.columns, self.setting.fitted)
        matrix = np.asarray(rounding.rounder.format.matrix(rounded.tensors, len(score.columns)))
        outputs = self._geometry.multiply(rows, matrix)
        weights = rounding.unfolded(matrix) if self._is_table else None
        plain = Choice(*score(outputs + rounded.offset(False), weights), rounding)
        if not self.setting.fitted:
            return plain
        corrected = Choice(*score(outputs + rounded.offset(True), weights), rounding, True)
        return corrected if corrected.score < _WORTH_CORRECTING * plain.score else plain

    def measure(self, smoothing: np.ndarray | None, feeds_back: bool = False) -> list[Choice]:
        """Returns each kernel's score with this smoothing, and with error feedback if asked."""
        if self._caps is not None:
            centres, factors = (0 * self._seen.fitted.means, 1) if smoothing is None else smoothing
            smoothing = np.stack([centres, np.minimum(factors, self._caps)])
        rounder, fitted = self.setting.rounder, self._seen.fitted
        rounding = Rounding(rounder, self._geometry, fitted, smoothing, feeds_back)
        rows = self._quantized_rows(rounding)
        return [self._scored(score, rounding, rows) for score in self._scores]


def build_product(
    site: Site,
    matrix: Matrix[np.ndarray],
    seen: InputStatistics,
    bounds: Bounds | None,
    choice: Choice,
) -> Product:
    rounded, bias = choice.rounding.of(matrix.kernel, choice.corrects_bias), matrix.bias
    if (offset := rounded.offset(choice.corrects_bias)).any():
        bias = offset + (0 if bias is None else bias)
    format, shape, spec = choice.rounding.rounder.format, matrix.kernel.shape, site.spec
    weights = pack_tensors(format, rounded.tensors, shape, spec.kind.gates, spec.filters)
    input_range = smoothed_range(bounds, seen, seen.extremes, choice.smoothing)
    return Product(weights, bias, input_range, choice.smoothing)
