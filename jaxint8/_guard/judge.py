"""Scores a candidate model against the float one, by output error or by the user's metric."""

import collections
import math
import numbers
from collections.abc import Callable
from typing import Any

from jaxint8._calibration.findings import Findings
from jaxint8._guard.last_layers import Watcher
from jaxint8._guard.output_error import Error, row_counts
from jaxint8._running.batches import Batch
from jaxint8._running.runner import Candidate
from jaxint8._runtime.shelf import unload_shelves

Metric = Callable[[Callable[..., Any]], float]
_FEWEST_EXAMPLES, _FEWEST_ROWS = 4, 16


def _check_limit(name: str, limit: Any) -> None:
    if isinstance(limit, int) and limit.bit_length() >= 1024:
        raise ValueError(f"{name} is too large for a float. For no limit, pass math.inf.")
    if isinstance(limit, bool) or not isinstance(limit, numbers.Real) or not float(limit) >= 0:
        raise ValueError(f"{name} must be a number of at least 0, but is {limit!r}.")


def check_goal(tolerance: Any, metric: Any, max_drop: Any) -> None:
    if (metric is None) != (max_drop is None):
        raise ValueError("metric and max_drop go together. Pass both, or use tolerance.")
    if metric is not None:
        if not callable(metric):
            raise TypeError(
                "metric must be a function: metric(predict) -> score, higher is better."
            )
        _check_limit("max_drop", max_drop)
    elif tolerance is not None:
        _check_limit("tolerance", tolerance)


class Judge:
    """Measures a candidate's `loss`, which must stay within `limit` unless that is None."""

    def __init__(
        self,
        reference: Candidate,
        watcher: Watcher,
        found: Findings,
        tolerance: float | None,
        metric: Metric | None,
        max_drop: float | None,
    ) -> None:
        self._found, self._metric, self._watcher = found, metric, watcher
        self._expected = [watcher.observe(reference, batch) for batch in found.sample]
        self._outputs = [own.outputs for own in self._expected]
        self._latest = collections.deque[tuple[Candidate, Error]](maxlen=2)
        self.limit = max_drop if metric else tolerance
        self.tolerance = None if metric else tolerance
        self.goal = f"{'max_drop' if metric else 'tolerance'}={self.limit}"
        self.float_score = self.score(reference)
        if self.float_score is not None and not math.isfinite(self.float_score):
            raise ValueError(f"metric gave {self.float_score} for the float model. Mend it first.")

    def error(self, model: Candidate) -> Error:
        """Returns the output error on the held-out batches or the whole sample, if that is more."""
        if not self._found.sample:
            return Error(math.nan, None)
        for known, error in self._latest:
            if known is model:
                return error
        unload_shelves()  # This frees the pages of the last model's forms.
        actual = [self._watcher.observe(model, batch) for batch in self._found.sample]
        ends = {self._found.held_out or len(actual), len(actual)}
        errors = [self._watcher.error(self._expected[:end], actual[:end]) for end in ends]
        self._latest.append((model, error := max(errors, key=lambda error: error.value)))
        return error

    def multiply_adds(self, of_products: int) -> float:
        """Estimates one measurement's multiply-adds, given the products' on all the data."""
        workload, sample = self._found.workload, self._found.sample
        share = len(sample) / workload.batches
        if workload.examples:
            share = min(share, sum(batch.examples() for batch in sample) / workload.examples)
        return (of_products + workload.other_multiply_adds) * share

    @property
    def held_out_rows(self) -> int:
        return row_counts(self._outputs[: self._found.held_out])[0]

    def lack_of_data(self) -> str | None:
        """Returns a warning's text if the sample is too small to judge by, and otherwise None."""
        (rows, integers), examples = row_counts(self._outputs), self._found.workload.examples
        if 0 < examples < _FEWEST_EXAMPLES:
            lack = f"{examples} example{'s' * (examples > 1)}"
        elif max(rows, examples) < _FEWEST_ROWS:
            lack = f"{rows} row{'s' * (rows != 1)} of output"
        elif self.limit and not self._metric and 0 < integers * self.limit < 1:
            lack = f"{integers} integer outputs, where one change exceeds the tolerance"
        else:
            return None
        return f"There is too little data to judge by: {lack}. Calibrate on more."

    def score(self, model: Candidate) -> float | None:
        if self._metric is None:
            return None
        unload_shelves()
        score = self._metric(lambda *args, **kwargs: model(Batch.of(args, kwargs)))
        try:
            return float(score)
        except (TypeError, ValueError, OverflowError) as error:
            raise TypeError(f"metric must return one number, but gave {score!r}.") from error

    def loss(self, model: Candidate) -> float:
        score = self.score(model)
        return (
            self.error(model).value
            if score is None or self.float_score is None
            else self.float_score - score
        )
