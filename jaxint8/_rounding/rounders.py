"""How float weights are put on each integer format's grid, and which remedies suit that format."""

import abc
from collections.abc import Sequence

import numpy as np

from jaxint8._numerics.formats import INT4, INT8, int4
from jaxint8._numerics.formats.integer import IntegerFormat
from jaxint8._numerics.formats.interface import Tensors
from jaxint8._numerics.headroom import column_scales, factors_before_rotation
from jaxint8._rounding import error_feedback
from jaxint8._rounding.error_feedback import Feedback


class Rounder(abc.ABC):
    """Rounds matrices to one format.

    Attributes:
        cost: What the format adds to a `Form`'s cost, relative to INT8.
        shares: The smoothing strengths to try on a dense product. Each is the share of the inputs'
            imbalance that moves into the weights.
        rotated_shares: The smoothing strengths to try before a rotation.
        rotation_price: Scales the share of the error that a rotation must remove to pay its time.
        safe_growth, fitted_growth: How many times a smoothing may multiply an output's error, on
            inputs that it does not suit.
    """

    format: IntegerFormat
    cost: float
    shares: Sequence[float]
    rotated_shares: Sequence[float]
    rotation_price: float
    safe_growth: float
    fitted_growth: float

    @abc.abstractmethod
    def feedback_for(self, moments: np.ndarray, rows: int, rotated: bool = False) -> Feedback:
        """Returns the feedback for a block of inputs, from second moments of `rows` rows."""

    def before_rotation(self, factors: np.ndarray) -> np.ndarray:
        """Returns smoothing factors, changed so that the rotated weights suit the grid."""
        return factors

    @abc.abstractmethod
    def round(self, kernel: np.ndarray, headroom: bool, blocks: Sequence[Feedback] = ()) -> Tensors:
        """Rounds a float32 matrix, with error feedback if its blocks of inputs have any."""


class _Int8(Rounder):
    format, cost = INT8, 0.0
    # After a rotation the error follows the product of both sides' norms, which is least at 0.5.
    shares, rotated_shares = (0.5, 0.75), (0.5,)
    rotation_price, safe_growth, fitted_growth = 1, 2, 8

    def feedback_for(self, moments: np.ndarray, rows: int, rotated: bool = False) -> Feedback:
        # After a rotation, what holds on all data shows as strong correlations. Following the weak
        # ones too gains nothing on similar data, and does worse than none on text of another kind.
        if rotated:
            return error_feedback.feedback_for(moments, rows, least_shrinkage=0.5)
        return error_feedback.feedback_for(moments, rows, least_shrinkage=0.02, refinements=2)

    def before_rotation(self, factors: np.ndarray) -> np.ndarray:
        return factors * factors_before_rotation(len(factors))

    def round(self, kernel: np.ndarray, headroom: bool, blocks: Sequence[Feedback] = ()) -> Tensors:
        if not blocks:
            return INT8.quantize(kernel, headroom)
        scales = np.asarray(column_scales(kernel, headroom))
        values = error_feedback.round_with_feedback(kernel / scales, blocks)
        return {"values": values, "scales": scales}


class _Int4(Rounder):
    """Rounds to four bits, with milder remedies: the weights' error is large, and dominates.

    Smoothing protects the weights of large-magnitude inputs, as in AWQ (Lin et al., 2023).
    """

    format, cost = INT4, -0.2
    shares, rotated_shares = (0.25, 0.5), (0.25,)
    rotation_price, safe_growth, fitted_growth = 0.1, 2, 3

    def feedback_for(self, moments: np.ndarray, rows: int, rotated: bool = False) -> Feedback:
        # Sixteen levels have no room for the whole error of a very large input.
        return error_feedback.feedback_for(moments, rows, least_shrinkage=0.2, loudest=8)

    def round(self, kernel: np.ndarray, headroom: bool, blocks: Sequence[Feedback] = ()) -> Tensors:
        if not error_feedback.can_feed_back():
            return INT4.quantize(kernel)
        scales = int4.column_scales(kernel)
        codes, groups = error_feedback.round_to_int4(kernel / scales, blocks)
        return int4.as_tensors(codes, int4.Grid.of_bytes(groups), scales)


ROUNDERS: dict[IntegerFormat, Rounder] = {own.format: own for own in (_Int8(), _Int4())}
