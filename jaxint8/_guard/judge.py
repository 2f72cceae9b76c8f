"""Scores a candidate model against the float one, by output error or by the user's metric."""

import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any

from jaxint8._guard.output_error import output_error, summarise
from jaxint8._running.batches import Batch
from jaxint8._running.runner import Candidate

Metric = Callable[[Callable[..., Any]], float]


def _check_limit(name: str, limit: Any) -> None:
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
    """`loss` is held to `limit`, which is None when the model is only measured."""

    def __init__(
        self,
        reference: Candidate,
        sample: Sequence[Batch],
        tolerance: float | None,
        metric: Metric | None,
        max_drop: float | None,
    ) -> None:
        self._sample, self._metric = sample, metric
        self._expected = [summarise(reference(batch)) for batch in sample]
        self.limit = max_drop if metric else tolerance
        self.goal = f"{'max_drop' if metric else 'tolerance'}={self.limit}"
        self.float_score = self.score(reference)
        if self.float_score is not None and not math.isfinite(self.float_score):
            raise ValueError(f"metric gave {self.float_score} for the float model. Mend it first.")

    def error(self, model: Candidate) -> float:
        return output_error(self._expected, [summarise(model(batch)) for batch in self._sample])

    def score(self, model: Candidate) -> float | None:
        if self._metric is None:
            return None
        score = self._metric(lambda *args, **kwargs: model(Batch.of(args, kwargs)))
        try:
            return float(score)
        except (TypeError, ValueError) as error:
            raise TypeError(f"metric must return one number, but gave {score!r}.") from error

    def loss(self, model: Candidate) -> float:
        score = self.score(model)
        return (
            self.error(model)
            if score is None or self.float_score is None
            else self.float_score - score
        )

    def verdict(self, model: Candidate) -> dict[str, float | None]:
        """For the report."""
        return {
            "output_error": self.error(model),
            "tolerance": None if self._metric or self.limit is None else float(self.limit),
            "float_score": self.float_score,
            "score": self.score(model),
        }
