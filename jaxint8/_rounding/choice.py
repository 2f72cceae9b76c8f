"""Chooses the remedies for the matrices of one input, on rows that they were not fitted to."""

import contextlib
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from jaxint8._calibration.statistics import InputStatistics
from jaxint8._rounding.error_feedback import can_feed_back
from jaxint8._rounding.rounded import Rounding
from jaxint8._rounding.worst_case import WorstCase

# A remedy must bring the error down to this share.
_WORTH_SMOOTHING, _WORTH_FEEDBACK, _WORTH_CORRECTING = 0.95, 0.98, 0.98
# How many times a smoothing may multiply an output's error, on inputs that it does not suit.
_SAFE_GROWTH, _FITTED_GROWTH = 2, 8
_FEWEST_FITTED, _FEWEST_HELD_OUT = 24, 8

Bounds = tuple[float, float]


class Choice(NamedTuple):
    """The remedies of one matrix, and how well they did."""

    score: float  # Lower is better.
    error: float  # Of the product's outputs, relative.
    smoothing: np.ndarray | None = None
    feeds_back: bool = False
    corrects_bias: bool = False
    rounding: Rounding | None = None  # With that smoothing and feedback, if it was tried.

    def or_corrected(self, score: float, error: float) -> "Choice":
        """With its bias corrected, if the score and the error that this gives are worth it."""
        corrected = self._replace(score=score, error=error, corrects_bias=True)
        return corrected if score < _WORTH_CORRECTING * self.score else self


class Setting(NamedTuple):
    """What a choice may use.

    Attributes:
        bounds: The static range, or None for each row's own.
        fitted: Whether to assume inputs like the calibration data. That allows more smoothing, and
            centring and bias correction, which add errors of a fixed size.
    """

    bounds: Bounds | None
    remedies: bool
    fitted: bool


class Trials(Protocol):
    """Measures roundings of the matrices, on a sample of their columns."""

    takes_feedback: bool

    @property
    def worst_case(self) -> WorstCase: ...

    def smoothings(self) -> Iterable[np.ndarray]: ...

    def measure(self, smoothing: np.ndarray | None, feeds_back: bool = False) -> list[Choice]: ...


def is_well_seen(seen: InputStatistics) -> bool:
    distinct = len({row.tobytes() for row in seen.held_out.rows})
    return seen.fitted.count >= _FEWEST_FITTED and distinct >= _FEWEST_HELD_OUT


def overall_score(choices: Sequence[Choice]) -> float:
    return float(np.sqrt(np.mean([choice.score**2 for choice in choices])))


def _smoothed(trials: Trials, best: list[Choice], setting: Setting) -> list[Choice]:
    bar = _WORTH_SMOOTHING * overall_score(best)
    rivals = [own for own in map(trials.measure, trials.smoothings()) if overall_score(own) < bar]
    for rival in sorted(rivals, key=overall_score):
        if (smoothing := rival[0].smoothing) is None or overall_score(rival) >= bar:
            break
        growth = _FITTED_GROWTH if setting.fitted else _SAFE_GROWTH
        # A static range clips unlike inputs anyway.
        limited = smoothing if setting.bounds else trials.worst_case.limited(smoothing, growth)
        if limited is not None:
            own = rival if limited is smoothing else trials.measure(limited)
            best, bar = (own, overall_score(own)) if overall_score(own) < bar else (best, bar)
    return best


def choose(trials: Trials, seen: InputStatistics, setting: Setting) -> list[Choice]:
    """The matrices share their smoothing, so that the input is quantized once for all of them."""
    best = trials.measure(None)
    if not setting.remedies:
        return best
    best = _smoothed(trials, best, setting)
    if trials.takes_feedback and can_feed_back() and np.isfinite(seen.fitted.scatter).all():
        with contextlib.suppress(np.linalg.LinAlgError):
            pairs = zip(trials.measure(best[0].smoothing, True), best, strict=True)
            return [new if new.score < _WORTH_FEEDBACK * old.score else old for new, old in pairs]
    return best
