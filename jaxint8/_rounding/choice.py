"""Chooses the remedies for the matrices of one input, on rows that they were not fitted to."""

import contextlib
from collections.abc import Sequence

import numpy as np

from jaxint8._calibration.statistics import InputStatistics
from jaxint8._numerics.rotation import asks_for_rotation
from jaxint8._rounding.error_feedback import can_feed_back
from jaxint8._rounding.plan import Site
from jaxint8._rounding.remedies import Choice, Remedies, Setting
from jaxint8._rounding.rounded import Rounding

# To be kept, a remedy must bring the error down to this share.
_WORTH_SMOOTHING, _WORTH_ROTATING, _WORTH_FEEDBACK = 0.95, 0.9, 0.98
# A rotation takes as long as a few dozen more columns, so a narrow product must gain more from it.
_ROTATION_IN_COLUMNS = 128
_FEWEST_FITTED, _FEWEST_HELD_OUT = 24, 8


def is_well_seen(seen: InputStatistics) -> bool:
    distinct = set()
    for row in seen.held_out.rows:
        distinct.add(row.tobytes())
        if len(distinct) == _FEWEST_HELD_OUT:
            return seen.fitted.count >= _FEWEST_FITTED
    return False


def overall_score(choices: Sequence[Choice]) -> float:
    return float(np.sqrt(np.mean([choice.score**2 for choice in choices])))


def _rotation_must_reach(remedies: Remedies) -> float:
    gain = max(1 - _WORTH_ROTATING, _ROTATION_IN_COLUMNS / remedies.columns)
    return 1 - gain * remedies.setting.rounder.rotation_price


def _smoothed(remedies: Remedies, best: list[Choice]) -> list[Choice]:
    def priced(choices: Sequence[Choice]) -> float:
        rotates = asks_for_rotation(choices[0].smoothing)
        return overall_score(choices) / (_rotation_must_reach(remedies) if rotates else 1)

    bar, setting = _WORTH_SMOOTHING * priced(best), remedies.setting
    tried = map(remedies.measure, remedies.smoothings(_rotation_must_reach(remedies) >= 0.5))
    for rival in sorted((own for own in tried if priced(own) < bar), key=priced):
        if (smoothing := rival[0].smoothing) is None or priced(rival) >= bar:
            break
        growth = setting.rounder.fitted_growth if setting.fitted else setting.rounder.safe_growth
        # A static range clips inputs unlike the calibration data anyway, so it needs no limit.
        limited = smoothing if setting.bounds else remedies.worst_case.limited(smoothing, growth)
        if limited is not None:
            own = rival if limited is smoothing else remedies.measure(limited)
            best, bar = (own, priced(own)) if priced(own) < bar else (best, bar)
    return best


@np.errstate(all="ignore")  # A candidate that overflows scores NaN, and loses.
def choose(
    site: Site, kernels: Sequence[np.ndarray], seen: InputStatistics, setting: Setting
) -> list[Choice]:
    """Returns the best remedies for each of the matrices that multiply one input.

    The matrices share their smoothing, so that the input is quantized once for all of them.
    """
    if not len(seen.trial_rows):
        plain = Rounding(setting.rounder, site.geometry, seen.fitted)
        return [Choice(0.0, 0.0, plain)] * len(kernels)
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
