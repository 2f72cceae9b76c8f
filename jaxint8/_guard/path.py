"""Orders the products' moves to more precise forms. A path holds their levels after each move."""

import functools
from collections.abc import Mapping, Sequence

from jaxint8._guard.harm import Harm
from jaxint8._rounding.plan import Form, ProductPlan

Path = list[dict[ProductPlan, int]]


def _cost(plan: ProductPlan, form: Form, work_per_weight: float) -> float:
    """Returns a form's cost: by weight count at four bits, which saves bytes, and else by work."""
    if form.is_narrow:
        return form.cost * plan.weight_count * work_per_weight
    # Until it has INT8 forms, float stands in for them.
    return 0.0 if plan.widen else form.cost * max(plan.multiply_adds, 1)


def safer_path(plans: Sequence[ProductPlan], harms: Mapping[Form, Harm]) -> Path:
    """Returns a path from the current levels to float, most error removed per cost first."""
    work = max(sum(plan.multiply_adds for plan in plans), 1)
    work_per_weight = work / sum(plan.weight_count for plan in plans)

    @functools.cache
    def worth(plan: ProductPlan, old: int, new: int) -> float:
        forms = plan.forms[old], plan.forms[new]
        # Independent errors add as squares. A product's own error settles ties.
        before, after = (harms[own].error ** 2 + 1e-4 * own.error() ** 2 for own in forms)
        cheaper, dearer = (_cost(plan, own, work_per_weight) for own in forms)
        return (before - after) / (dearer - cheaper)

    path = [{plan: plan.chosen for plan in plans}]
    while moves := [
        (plan, old, new)
        for plan, old in path[-1].items()
        for new in range(old + 1, len(plan.forms))
    ]:
        plan, _, new = max(moves, key=lambda move: worth(*move))
        path.append(path[-1] | {plan: new})
    return path


def fitting_path(plans: Sequence[ProductPlan]) -> Path:
    """Returns a path of only the moves to fitted forms, largest drop in own error first."""

    def gain(plan: ProductPlan) -> float:
        return plan.form.error() ** 2 - plan.forms[plan.chosen + 1].error() ** 2

    path = [{plan: plan.chosen for plan in plans}]
    fitting = [p for p in plans if any(f.is_fitted for f in p.forms[p.chosen + 1 :][:1])]
    for plan in sorted(fitting, key=gain, reverse=True):
        path.append(path[-1] | {plan: plan.chosen + 1})
    return path
