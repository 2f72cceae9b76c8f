"""The search for the cheapest set of safer forms that brings a model within its limit."""

import bisect
import functools
import itertools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np

from jaxint8._guard.harm import Harm, apportion
from jaxint8._guard.judge import Judge
from jaxint8._guard.trials import Trials
from jaxint8._layers import stacks
from jaxint8._models.host import Host
from jaxint8._ops.product import Product
from jaxint8._rounding.plan import ProductPlan
from jaxint8._running.progress import track

# Each trial runs the whole model, so a trial for each product would take hours on a large one.
_MULTIPLY_ADDS_FOR_TRIALS, _FEWEST_TRIALS = 6e12, 32
_FREE_MARGIN = 0.9  # Fitted forms cost no speed, so they aim below the limit and save a second try.


def _in_slices(plan: ProductPlan, slices: Collection[int], level: int, otherwise: int) -> Any:
    levels = np.full(plan.spec.stack, otherwise)
    levels.flat[list(slices)] = level
    return levels


def _fewest(
    is_enough: Callable[[int], bool], first: int, last: int, progress: bool | None = False
) -> int:
    """Doubles a count until it is enough, then bisects. `last` is taken to be, and is not tried."""
    fewest = most = first
    for _ in track(itertools.count(), "Searching", progress):
        if most == last or is_enough(most):
            break
        fewest, most = most + 1, min(max(2 * most, 1), last)
    return bisect.bisect_left(range(last + 1), True, fewest, most, key=is_enough)


class Search:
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
        for plan in track(plans, "Fitting closer", progress):
            plan.add_fitted_form()
        self._trials = Trials(host, method, {plan: self._products(host, plan) for plan in plans})
        work = judge.multiply_adds(sum(plan.multiply_adds for plan in plans))
        self._most_trials = max(int(_MULTIPLY_ADDS_FOR_TRIALS / max(work, 1)), _FEWEST_TRIALS)
        self._harm: dict[tuple[ProductPlan, int], Harm] = {}

    @staticmethod
    def _products(host: Host, plan: ProductPlan) -> list[Product]:
        """Its forms, and then, for a stack, that of a slice whose input stays in float."""
        products = [form.product for form in plan.forms[:-1]]
        if plan.spec.is_plain:
            products += stacks.borrowed_products(plan.spec, host.float_params(plan.spec))
        else:
            products.append(plan.forms[-1].product)
        slices = math.prod(plan.spec.stack)
        return (
            [*products, plan.mixed(range(slices))] if min(slices, len(products)) > 1 else products
        )

    def _error_alone(self, levels: Mapping[ProductPlan, Any]) -> float:
        """With every other product in float: among the others' errors, theirs would not show."""
        in_float = {plan: len(plan.forms) - 1 for plan in self._plans}
        return min(self._judge.error(self._trials.model({**in_float, **levels})).value, 1e6)

    def _measure_harm(self) -> None:
        self._harm = {(plan, len(plan.forms) - 1): Harm(0.0) for plan in self._plans}
        for level in range(max(len(plan.forms) for plan in self._plans) - 1):
            plans = [plan for plan in self._plans if level < len(plan.forms) - 1]
            harms = apportion(
                functools.partial(self._error_of_group, plans, level),
                [plan.forms[level].error() for plan in plans],
                self._most_trials,
                self._progress,
            )
            self._harm |= {(plan, level): harm for plan, harm in zip(plans, harms, strict=True)}

    def _error_of_group(self, plans: Sequence[ProductPlan], level: int, group: range) -> float:
        return self._error_alone({plans[at]: level for at in group})

    def _loss(self) -> float:
        levels = {p: _in_slices(p, p.float_slices, len(p.forms), p.chosen) for p in self._plans}
        return self._judge.loss(self._trials.model(levels))

    def _path(self) -> list[dict[ProductPlan, int]]:
        """The levels now, and after each move to a safer form, the most worthwhile first."""

        @functools.cache
        def worth(plan: ProductPlan, old: int, new: int) -> float:
            # Independent errors add as squares. A product's own error settles ties.
            before, after = (
                self._harm[plan, at].error ** 2 + 1e-4 * plan.forms[at].error() ** 2
                for at in (old, new)
            )
            cost = plan.forms[new].cost - plan.forms[old].cost
            return (before - after) / (cost * max(plan.multiply_adds, 1))

        path = [{plan: plan.chosen for plan in self._plans}]
        while moves := [
            (plan, old, new)
            for plan, old in path[-1].items()
            for new in range(old + 1, len(plan.forms))
        ]:
            plan, _, new = max(moves, key=lambda move: worth(*move))
            path.append(path[-1] | {plan: new})
        return path

    def _fitting_path(self) -> list[dict[ProductPlan, int]]:
        """As `_path`, with only the moves to fitted forms, by the products' own errors."""

        def gain(plan: ProductPlan) -> float:
            return plan.form.error() ** 2 - plan.forms[plan.chosen + 1].error() ** 2

        path = [{plan: plan.chosen for plan in self._plans}]
        fitting = [p for p in self._plans if any(f.is_fitted for f in p.forms[p.chosen + 1 :][:1])]
        for plan in sorted(fitting, key=gain, reverse=True):
            path.append(path[-1] | {plan: plan.chosen + 1})
        return path

    def _fits_closer(self, limit: float, margin: float) -> bool:
        """Tries what costs no speed first, which needs no trial for each product."""
        path = self._fitting_path()
        if len(path) == 1 or not self._judge.loss(self._trials.model(path[-1])) <= limit:
            return False
        self._move_until(path, _FREE_MARGIN * margin * limit)
        for plan in self._plans:
            if plan.chosen != path[0][plan]:
                plan.reason = f"to meet {self._judge.goal}, {plan.form.difference}"
        return True

    def _move_until(self, path: Sequence[Mapping[ProductPlan, int]], limit: float) -> None:
        def move(count: int) -> None:
            for plan, level in path[count].items():
                plan.chosen = level

        def is_enough(count: int) -> bool:
            move(count)
            return self._loss() <= limit

        move(_fewest(is_enough, 0, len(path) - 1, self._progress))

    def _spare_slices(self, plan: ProductPlan, limit: float) -> str:
        """Takes a stack back to INT8 but for its worst slices, if that is enough. Says which."""
        in_float, slices = plan.chosen, range(math.prod(plan.spec.stack))
        harm = apportion(
            lambda some: self._error_alone({plan: _in_slices(plan, some, in_float - 1, in_float)}),
            plan.forms[in_float - 1].errors,
            self._most_trials,
            False,
        )
        worst = sorted(slices, key=lambda at: -harm[at].error)
        names = [str(list(at)) for at in np.ndindex(plan.spec.stack)]
        plan.chosen -= 1

        def is_enough(count: int) -> bool:
            plan.float_slices = sorted(worst[:count])
            return self._loss() <= limit

        # Layers of experts have thousands of slices, so not every count is tried.
        most = len(slices) // 2
        if (count := _fewest(is_enough, 1, most + 1)) <= most:
            plan.float_slices = sorted(worst[:count])
            spared = ", ".join(names[at] for at in plan.float_slices)
            return f"; only slice {spared} of the stack multiplies in float, by INT8 weights"
        plan.chosen, plan.float_slices = in_float, ()
        return (
            f"; slice {names[worst[0]]} is the worst, but the slices of a stack share one type of "
            f"weights, so all {len(slices)} are in float"
        )

    def tighten(self, limit: float, margin: float) -> None:
        """Aims at `margin` times the limit."""
        if not self._harm:
            if self._fits_closer(limit, margin):
                return
            self._measure_harm()
        limit *= margin
        for plan in self._plans:
            plan.chosen, plan.float_slices = plan.chosen + bool(plan.float_slices), ()
        self._move_until(self._path(), limit)

        # An early move to float may have become needless. The costliest get their chance first.
        floated = [plan for plan in self._plans if plan.chosen and plan.form.mode == "float"]
        floated.sort(key=lambda plan: -plan.multiply_adds)
        about_slices = {}
        for plan in track(floated[: self._most_trials // 2], "Rechecking", self._progress):
            plan.chosen -= 1
            if not self._loss() <= limit:
                plan.chosen += 1
                if math.prod(plan.spec.stack) > 1:
                    about_slices[plan] = self._spare_slices(plan, limit)

        for plan in self._plans:
            if (left := plan.chosen - (not plan.float_slices)) >= 0:
                plan.reason = (
                    f"to meet {self._judge.goal}: as {plan.forms[left].mode} INT8 "
                    f"{self._harm[plan, left]}{about_slices.get(plan, '')}"
                )
                if plan.form.mode == plan.forms[left].mode and not plan.float_slices:
                    plan.reason += f", so {plan.form.difference}"
