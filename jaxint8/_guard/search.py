"""The search for the cheapest set of safer forms that brings a model within its limit."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jaxint8._guard.judge import Judge
from jaxint8._layers.kind import LayerSpec
from jaxint8._layers.layer import HOOK, to_state
from jaxint8._models.host import Host, States, Survey
from jaxint8._ops.operation import Products
from jaxint8._rounding.plan import ProductPlan
from jaxint8._running.progress import track
from jaxint8._running.runner import Candidate, Runner
from jaxint8._runtime.warning import warn

# The time that a form adds to its product, against that of moving it to float.
_COST = {"static": 0.0, "dynamic": 0.03, "float": 1.0}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Switch:
    """Holds every form of a layer, so that trying another changes an index and not the program."""

    forms: tuple[Products, ...]
    index: Any

    def run(self, compute: Callable[[Products], Any], seen: Any) -> Any:
        combinations = itertools.product(*self.forms)
        return jax.lax.switch(self.index, [functools.partial(compute, c) for c in combinations])


def _by_layer(plans: Sequence[ProductPlan]) -> dict[LayerSpec, list[ProductPlan]]:
    return {spec: list(own) for spec, own in itertools.groupby(plans, lambda plan: plan.spec)}


class _Search:
    """Moves `chosen` in the plans."""

    def __init__(
        self,
        host: Host,
        method: Any,
        plans: Sequence[ProductPlan],
        judge: Judge,
        progress: bool | None,
    ) -> None:
        self._plans, self._judge, self._progress = plans, judge, progress
        self._runner = Runner(host, list(_by_layer(plans)), method)
        self._harm: list[list[float]] = [
            [self._error_alone(i, level) for level in range(len(plan.forms) - 1)] + [0.0]
            for i, plan in enumerate(track(plans, "Measuring each product", progress))
        ]

    def _model(self, levels: Sequence[int]) -> Candidate:
        states, remaining = {}, iter(levels)
        for spec, plans in _by_layer(self._plans).items():
            forms = tuple(tuple(form.product for form in plan.forms) for plan in plans)
            index = np.ravel_multi_index([next(remaining) for _ in plans], list(map(len, forms)))
            states[spec.name] = {HOOK: _Switch(forms, np.full(spec.stack, index, np.int32))}
        return Candidate(self._runner, states)

    def _error_alone(self, index: int, level: int) -> float:
        """With every other product in float: among the others' errors, its own would not show."""
        levels = [len(plan.forms) - 1 for plan in self._plans]
        levels[index] = level
        return min(self._judge.error(self._model(levels)), 1e6)

    def _loss(self) -> float:
        return self._judge.loss(self._model([plan.chosen for plan in self._plans]))

    def _best_move(self) -> tuple[ProductPlan, int] | None:
        def worth(index: int, level: int) -> float:
            plan = self._plans[index]
            # Independent errors add as squares. A product's own error settles ties.
            before, after = (
                self._harm[index][at] ** 2 + 1e-4 * plan.forms[at].error ** 2
                for at in (plan.chosen, level)
            )
            cost = _COST[plan.forms[level].mode] - _COST[plan.form.mode]
            return (before - after) / (cost * max(plan.multiply_adds, 1))

        moves = [
            (index, level)
            for index, plan in enumerate(self._plans)
            for level in range(plan.chosen + 1, len(plan.forms))
        ]
        best = max(moves, key=lambda move: worth(*move), default=None)
        return best and (self._plans[best[0]], best[1])

    def tighten(self, limit: float) -> None:
        for _ in track(itertools.count(), "Searching", self._progress):
            if self._loss() <= limit or not (move := self._best_move()):
                break
            move[0].chosen = move[1]

        # An early move to float may have become needless. The costliest get their chance first.
        floated = [plan for plan in self._plans if plan.chosen and plan.form.mode == "float"]
        floated.sort(key=lambda plan: -plan.multiply_adds)
        for plan in track(floated, "Rechecking", self._progress):
            plan.chosen -= 1
            if not self._loss() <= limit:
                plan.chosen += 1

        for plan, harm in zip(self._plans, self._harm, strict=True):
            if plan.chosen:
                plan.reason = (
                    f"to meet {self._judge.goal}: as {plan.forms[plan.chosen - 1].mode} INT8 it "
                    f"alone moved the outputs by {harm[plan.chosen - 1]:.2g}"
                )


def settle(
    host: Host,
    survey: Survey,
    method: Any,
    plans: Sequence[ProductPlan],
    judge: Judge,
    progress: bool | None,
) -> tuple[list[LayerSpec], States, Candidate]:
    """Searches, if need be, until the model that will be returned meets the limit."""
    search = None
    # The search's model differs from the final one by float rounding, so it may need a margin.
    for margin in (1.0, 0.9, 0.5, 0.0, None):
        layers = {
            spec: own
            for spec, own in _by_layer(plans).items()
            if spec.path in survey.on_the_fly or any(plan.form.mode != "float" for plan in own)
        }
        states = {
            spec.name: to_state(spec.kind, tuple(plan.form.product for plan in own))
            for spec, own in layers.items()
        }
        candidate = Candidate(Runner(host, list(layers), method), states)
        if judge.limit is None or judge.loss(candidate) <= judge.limit:
            break
        if margin is None:
            warn(f"No choice of layers meets {judge.goal}. Check that the model is deterministic.")
            break
        search = search or _Search(host, method, plans, judge, progress)
        search.tighten(margin * judge.limit)
    return list(layers), states, candidate
