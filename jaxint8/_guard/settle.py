"""Brings the model that `quantize` will return within its limit."""

from collections.abc import Callable, Sequence
from typing import Any

from jaxint8._guard.judge import Judge
from jaxint8._guard.search import Search
from jaxint8._guard.trials import by_layer
from jaxint8._layers.kind import LayerSpec
from jaxint8._layers.layer import to_state
from jaxint8._models.api import States
from jaxint8._models.host import Host
from jaxint8._models.survey import Survey
from jaxint8._rounding.plan import ProductPlan
from jaxint8._running.runner import Candidate
from jaxint8._runtime.warning import warn


def _replaced_layers(
    survey: Survey, plans: Sequence[ProductPlan]
) -> dict[LayerSpec, list[ProductPlan]]:
    """Layers that are made of one array are replaced together, since the array is then gone."""
    replaced = {p.spec for p in plans if p.replaces_its_layer or p.spec.path in survey.on_the_fly}
    while True:
        gone = {source.path for spec in replaced for source in spec.sources}
        sharing = {p.spec for p in plans if any(own.path in gone for own in p.spec.sources)}
        if sharing <= replaced:
            return {spec: own for spec, own in by_layer(plans).items() if spec in replaced}
        replaced |= sharing


def _start_within(tolerance: float, plan: ProductPlan) -> None:
    """A product whose own error exceeds the tolerance needs no search to be fitted closer."""
    if plan.form.mode == "dynamic" and (error := plan.form.error()) > tolerance:
        plan.add_fitted_form()
        if (form := plan.forms[1]).is_fitted and form.error() <= tolerance:
            plan.chosen = 1
            cause = f"its own error was {error:.2g}"
            plan.reason = f"to meet tolerance={tolerance}: {cause}, so {form.difference}"


def settle(
    host: Host,
    survey: Survey,
    method: Any,
    plans: Sequence[ProductPlan],
    judge: Judge,
    fused: Callable[[Sequence[LayerSpec], States], Candidate],
    progress: bool | None,
) -> tuple[list[LayerSpec], States, Candidate]:
    """Searches, if need be, until the model that will be returned meets the limit."""
    search = None
    if judge.tolerance is not None:
        for plan in plans:
            _start_within(judge.tolerance, plan)
    # The search's model is not fused, and differs by float rounding, so it may need a margin.
    for margin in (1.0, 0.9, 0.5, 0.0, None):
        layers = _replaced_layers(survey, plans)
        states = {
            spec.name: to_state(spec.kind, tuple(plan.product for plan in own))
            for spec, own in layers.items()
        }
        candidate = fused(list(layers), states)
        if judge.limit is None or judge.loss(candidate) <= judge.limit:
            break
        if margin is None or not plans:
            warn(f"No choice of layers meets {judge.goal}. Check that the model is deterministic.")
            break
        search = search or Search(host, method, plans, judge, progress)
        search.tighten(judge.limit, margin)
    return list(layers), states, candidate
