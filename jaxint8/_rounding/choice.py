"""Chooses the remedies for the matrices of one input, on rows that they were not fitted to."""

import contextlib
from collections.abc import Sequence

import numpy as np

from jaxint8._calibration.statistics import InputStatistics
from jaxint8._rounding.error_feedback import can_feed_back
from jaxint8._rounding.plan import Site
from jaxint8._rounding.remedies import Choice, Remedies, Setting
from jaxint8._rounding.rounded import Rounding

# A remedy must bring the error down to this share.
_WORTH_SMOOTHING, _WORTH_FEEDBACK = 0.95, 0.98
# How many times a smoothing may multiply an output's error, on inputs that it does not suit.
_SAFE_GROWTH, _FITTED_GROWTH = 2, 8
_FEWEST_FITTED, _FEWEST_HELD_OUT = 24, 8


def is_well_seen(seen: InputStatistics) -> bool:
    distinct = len({row.tobytes() for row in seen.held_out.rows})
    return seen.fitted.count >= _FEWEST_FITTED and distinct >= _FEWEST_HELD_OUT


def overall_score(choices: Sequence[Choice]) -> float:
    return float(np.sqrt(np.mean([choice.score**2 for choice in choices])))


def _smoothed(remedies: Remedies, best: list[Choice]) -> list[Choice]:
    bar, setting = _WORTH_SMOOTHING * overall_score(best), remedies.setting
    tried = map(remedies.measure, remedies.smoothings())
    for rival in sorted((own for own in tried if overall_score(own) < bar), key=overall_score):
        if (smoothing := rival[0].smoothing) is None or overall_score(rival) >= bar:
            break
        growth = _FITTED_GROWTH if setting.fitted else _SAFE_GROWTH
        # A static range clips unlike inputs anyway.
        limited = smoothing if setting.bounds else remedies.worst_case.limited(smoothing, growth)
        if limited is not None:
            own = rival if limited is smoothing else remedies.measure(limited)
            best, bar = (own, overall_score(own)) if overall_score(own) < bar else (best, bar)
    return best


@np.errstate(all="ignore")  # A candidate that overflows scores NaN, and loses.
def choose(
    site: Site, kernels: Sequence[np.ndarray], seen: InputStatistics, setting: Setting
) -> list[Choice]:
    """The matrices share their smoothing, so that the input is quantized once for all of them."""
    if not len(seen.trial_rows):
        return [Choice(0.0, 0.0, Rounding(site.geometry, seen.fitted))] * len(kernels)
    remedies = Remedies(site, kernels, seen, setting)
    best = remedies.measure(None)
    if not setting.remedies:
        return best
    best = _smoothed(remedies, best)
    if remedies.may_feed_back and can_feed_back():
        with contextlib.suppress(np.linalg.LinAlgError):
            pairs = zip(remedies.measure(best[0].smoothing, True), best, strict=True)
            return [new if new.score < _WORTH_FEEDBACK * old.score else old for new, old in pairs]
    return best
