"""Decides whether long attention may multiply in bfloat16, on the CPUs where that is faster.

Only a fused program has this form, so it is judged on the model that the search has settled on.
"""

from jaxint8._fusion.precision import Permits
from jaxint8._guard.judge import Judge
from jaxint8._running.runner import Candidate
from jaxint8._runtime.backend import tuned_extension

_LONG_ATTENTION = 128  # Over fewer keys, it is too small a part of a model to be worth any loss.
_SHORTEST_TRIAL = 8  # Fewer keys show too little of what rounding the scores does to their softmax.
_MOST_GROWTH = 1.1  # Bfloat16 may multiply the output error by at most this.


def bfloat16_is_faster() -> bool:
    native = tuned_extension()
    return bool(native and native.fast_bfloat16())


def choose_form(
    model: Candidate, permits: Permits, most_keys: int, judge: Judge
) -> tuple[Candidate, Permits]:
    """Returns the model whose error to report, and permits that allow bfloat16 if it passed."""
    if judge.limit is None or most_keys < _SHORTEST_TRIAL or not bfloat16_is_faster():
        return model, permits
    before = judge.error(model).value
    # The trial rounds at every length, since the sample may hold no long sequence.
    trial = model._replace(runner=model.runner.fused(permits._replace(rounded_from=0)))
    after = judge.error(trial).value
    if not (after <= _MOST_GROWTH * before and judge.loss(trial) <= judge.limit):
        return model, permits
    return trial if after > before else model, permits._replace(rounded_from=_LONG_ATTENTION)
