"""Decides whether long attention may multiply in bfloat16."""

from collections.abc import Sequence
from typing import Any

from jaxint8._fusion.precision import LONG_ATTENTION, Permits, bfloat16_is_faster
from jaxint8._guard.judge import Judge
from jaxint8._layers.kind import LayerSpec
from jaxint8._models.host import Host
from jaxint8._running.runner import Candidate, Runner

_MOST_GROWTH = 1.1  # Of the output error.


def judge_rounding(
    host: Host, specs: Sequence[LayerSpec], method: Any, model: Candidate, judge: Judge
) -> tuple[int | None, Candidate]:
    """The keys from which attention is rounded, if at all, and the model whose error to report.

    The trial rounds it at every length, since the sample may hold no long sequence.
    """
    if judge.limit is None or not bfloat16_is_faster():
        return None, model
    before = judge.error(model).value
    permits = Permits(rounded_from=0)
    trial = Candidate(Runner(host, specs, method, True, permits), model.states)
    after = judge.error(trial).value
    if not (after <= _MOST_GROWTH * before and judge.loss(trial) <= judge.limit):
        return None, model
    return LONG_ATTENTION, trial if after > before else model
