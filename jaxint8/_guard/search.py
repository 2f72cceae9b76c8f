"""Searches for the cheapest moves to more precise forms that bring a model within its limit."""

import bisect
import functools
import itertools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np

from jaxint8._guard.harm import Harm, apportion
from jaxint8._guard.judge import Judge
from jaxint8._guard.path import Path, fitting_path, safer_path
from jaxint8._guard.shelving import shelve_forms, shelved_products
from jaxint8._guard.trials import Trials
from jaxint8._layers import stacks
from jaxint8._models.host import Host
from jaxint8._ops.product import Product
from jaxint8._rounding.plan import Form, ProductPlan
from jaxint8._rounding.side_by_side import input_by_input
from jaxint8._running.progress import track

# Each trial runs the whole model, so a trial for each product would take hours on a large one.
_MULTIPLY_ADDS_FOR_TRIALS, _FEWEST_TRIALS = 6e12, 32
_FREE_MARGIN = 0.9  # Fitted forms cost no speed, so they aim below the limit and save a second try.
_NEW_FORMS_MEASURED = 6
# These limit the tries to move products back to four bits.
_MOST_RETURNS, _MOST_FAILED_RETURNS = 16, 4
# Moves from four bits are small, and would end so near the limit that fusing could cross it.
_NARROW_MARGIN = 0.97


def _in_slices(plan: ProductPlan, slices: Collection[int], level: int, otherwise: int) -> Any:
    levels = np.full(plan.spec.stack, otherwise)
    levels.flat[list(slices)] = level
    return levels


def _fewest(
    is_enough: Callable[[int], bool],
    first: int,
    last: int,
    progress: bool | None = False,
    guess: int = 0,
) -> int:
    """Returns the least count that is enough, by doubling and then bisecting.

    `last` is taken to be enough, and is not tried.
    """
    fewest, most = first, min(max(first, guess), last)
    for _ in track(itertools.count(), "Searching", progress):
        if most == last or is_enough(most):
            break
        fewest, most = most + 1, min(max(2 * most, 1), last)
    return bisect.bisect_left(range(last + 1), True, fewest, most, key=is_enough)


class Search:
    """The guard's search, which sets `chosen` in each plan.

    A product with 4-bit weights gets its INT8 forms only once it has to leave four bits. Until then
    its float form, which takes no memory, stands in for those.
    """

    def __init__(
        self,
        host: Host,
        method: Any,
        plans: Sequence[ProductPlan],
        judge: Judge,
        progress: bool | None,
    ) -> None:
        self._host, self._method = host, method
        self._plans, self._judge, self._progress = plans, judge, progress
        shelve_forms(plans)
        self._fit_closer()
        self._trials = self._new_trials()
        work = judge.multiply_adds(sum(plan.multiply_adds for plan in plans))
        self._most_trials = max(int(_MULTIPLY_ADDS_FOR_TRIALS / max(work, 1)), _FEWEST_TRIALS)
        self._harm: dict[Form, Harm] = {}
        self._first_reasons = {plan: plan.reason for plan in plans}

    def _fit_closer(self) -> bool:
        """Adds the products' fitted forms, and returns whether any product gained one."""
        before = [len(plan.forms) for plan in self._plans]
        input_by_input(ProductPlan.add_fitted_form, self._plans, "Refitting", self._progress)
        return before != [len(plan.forms) for plan in self._plans]

    def _new_trials(self) -> Trials:
        shelve_forms(self._plans)
        products = {plan: self._products(plan) for plan in self._plans}
        return Trials(self._host, self._method, products)

    def _products(self, plan: ProductPlan) -> list[Product]:
        """Returns each form's product and then, for a stack, one whose input stays in float."""
        products = [form.product for form in plan.forms[:-1]]
        if plan.spec.is_plain:
            products += stacks.borrowed_products(plan.spec, self._host.float_params(plan.spec))
        else:
            products.append(plan.forms[-1].product)
        slices = math.prod(plan.spec.stack)
        may_mix = min(slices, len(products)) > 1 and not plan.widen
        return [*products, *shelved_products([plan.mixed(range(slices))])] if may_mix else products

    def _error_alone(self, levels: Mapping[ProductPlan, Any]) -> float:
        """Returns the output error with every other product in float, so none hides these."""
        in_float = {plan: len(plan.forms) - 1 for plan in self._plans}
        return min(self._judge.error(self._trials.model({**in_float, **levels})).value, 1e6)

    def _measure_harm(self) -> None:
        self._harm = {plan.forms[-1]: Harm(0.0) for plan in self._plans}
        for level in range(max(len(plan.forms) for plan in self._plans) - 1):
            plans = [plan for plan in self._plans if level < len(plan.forms) - 1]
            harms = apportion(
                functools.partial(self._error_of_group, plans, level),
                [plan.forms[level].error() for plan in plans],
                self._most_trials,
                self._progress,
                [f"{plan.spec.name}:{plan.spec.kind.inputs[plan.site.number]}" for plan in plans],
            )
            self._harm |= {p.forms[level]: harm for p, harm in zip(plans, harms, strict=True)}

    def _estimate_new_harm(self) -> None:
        """Estimates new forms' sensitivity from their own errors, and measures the largest."""
        new = [(p, own) for p in self._plans for own in p.forms if own not in self._harm]
        for plan, form in new:
            share = min(form.error() / (plan.forms[0].error() + 1e-30), 1)
            self._harm[form] = Harm(share * self._harm[plan.forms[0]].error, alone=False)
        new.sort(key=lambda pair: -self._harm[pair[1]].error)
        for plan, form in new[:_NEW_FORMS_MEASURED]:
            self._harm[form] = Harm(self._error_alone({plan: plan.forms.index(form)}))

    def _error_of_group(
        self, plans: Sequence[ProductPlan], level: int, group: Sequence[int]
    ) -> float:
        return self._error_alone({plans[at]: level for at in group})

    def _loss(self) -> float:
        levels = {p: _in_slices(p, p.float_slices, len(p.forms), p.chosen) for p in self._plans}
        return self._judge.loss(self._trials.model(levels))

    def _fits_closer(self, limit: float, margin: float) -> bool:
        """Tries fitted forms alone, and returns whether they meet the limit.

        They cost no speed, and need no trial for each product.
        """
        path = fitting_path(self._plans)
        if len(path) == 1 or not self._judge.loss(self._trials.model(path[-1])) <= limit:
            return False
        self._move_until(path, _FREE_MARGIN * margin * limit)
        for plan in self._plans:
            if plan.chosen != path[0][plan]:
                plan.reason = f"to meet {self._judge.goal}, {plan.form.difference}"
        return True

    def _move_until(self, path: Path, limit: float, guess: int = 0) -> int:
        """Makes the fewest moves along the path that meet the limit, and returns their number."""

        def move(count: int) -> None:
            for plan, level in path[count].items():
                plan.chosen = level

        def is_enough(count: int) -> bool:
            move(count)
            return self._loss() <= limit

        move(count := _fewest(is_enough, 0, len(path) - 1, self._progress, guess))
        return count

    def _move_to_safety(self, limit: float) -> None:
        """Moves products to more precise forms until the limit is met.

        It starts again with more forms while a product in float may have one that would do.
        """
        first_forms, count = {plan: plan.form for plan in self._plans}, 0
        for attempt in itertools.count():
            count = self._move_until(path := safer_path(self._plans, self._harm), limit, count)
            floated = [plan for plan in self._plans if plan.chosen and plan.form.mode == "float"]
            if any(plan.widen for plan in floated):
                # INT8 errs more than its stand-in, and each attempt compiles, so it looks ahead.
                count = min(count + (count // 2 + attempt) * 4**attempt, len(path) - 1)
                leaving = [plan for plan, level in path[count].items() if level and plan.widen]
                input_by_input(ProductPlan.add_wider_forms, leaving, "Trying int8", self._progress)
            elif not (floated and self._fit_closer()):
                return
            for plan, form in first_forms.items():
                plan.chosen = plan.forms.index(form)
            self._trials = self._new_trials()
            self._estimate_new_harm()

    def _return_to_narrow(self, limit: float) -> None:
        """Moves products back to four bits where later moves made room, least sensitive first."""
        widened = [p for p in self._plans if p.has_widened and p.form.mode != "float"]
        widened.sort(key=lambda plan: self._harm[plan.forms[0]].error)
        failures = 0
        for plan in track(widened[:_MOST_RETURNS], "Rechecking", self._progress):
            kept, plan.chosen, plan.float_slices = (plan.chosen, plan.float_slices), 0, ()
            if not self._loss() <= limit:
                (plan.chosen, plan.float_slices), failures = kept, failures + 1
                if failures == _MOST_FAILED_RETURNS:
                    return

    def _reason(self, plan: ProductPlan, about_slices: str) -> str:
        """Returns the report's reason why a product left its first form."""
        reasons, left = [], plan.forms[plan.chosen - (not plan.float_slices)]
        if plan.has_widened:
            reasons.append(f"in {plan.forms[0].weights} {self._harm[plan.forms[0]]}")
        if left.is_narrow:
            reasons[-1] += ", so its weights now have 8 bits"
        else:
            reasons.append(f"as {left.mode} INT8 {self._harm[left]}{about_slices}")
            if plan.form.mode == left.mode and not plan.float_slices:
                reasons[-1] += f", so {plan.form.difference}"
        return f"to meet {self._judge.goal}: {'; '.join(reasons)}"

    def _spare_slices(self, plan: ProductPlan, limit: float) -> str:
        """Moves a stack back to INT8 but for its worst slices, if that meets the limit.

        Returns the words about those slices for the report's reason.
        """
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
            return f"; only slice {spared} of the stack keeps a float input, with INT8 weights"
        plan.chosen, plan.float_slices = in_float, ()
        return (
            f"; slice {names[worst[0]]} is the worst, but the slices of a stack share one type of "
            f"weights, so all {len(slices)} are in float"
        )

    def tighten(self, limit: float, margin: float) -> None:
        """Moves products until the loss is within `margin` times the limit, and records why."""
        if not self._harm:
            if self._fits_closer(limit, margin):
                return
            self._measure_harm()
        is_narrow = any(plan.forms[0].is_narrow for plan in self._plans)
        limit *= min(margin, _NARROW_MARGIN) if is_narrow else margin
        for plan in self._plans:
            plan.chosen, plan.float_slices = plan.chosen + bool(plan.float_slices), ()
        self._move_to_safety(limit)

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
        self._return_to_narrow(limit)

        for plan in self._plans:
            if plan.chosen or plan.float_slices:
                plan.reason = self._reason(plan, about_slices.get(plan, ""))
            else:
                plan.reason = self._first_reasons[plan]
