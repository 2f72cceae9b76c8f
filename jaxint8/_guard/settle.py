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

_MUCH_WIDENED = 0.25  # Warn if over this share of the 4-bit weights had to get more bits.


def _replaced_layers(
    survey: Survey, plans: Sequence[ProductPlan]
) -> dict[LayerSpec, list[ProductPlan]]:
    """Returns the layers to replace, with their plans.

    Layers that are made of one array are replaced together, since the array is then gone.
    """
    replaced = {p.spec for p in plans if p.replaces_its_layer or p.spec.path in survey.on_the_fly}
    while True:
        gone = {source.path for spec in replaced for source in spec.sources}
        sharing = {p.spec for p in plans if any(own.path in gone for own in p.spec.sources)}
        if sharing <= replaced:
            return {spec: own for spec, own in by_layer(plans).items() if spec in replaced}
        replaced |= sharing


def _start_within(tolerance: float, plan: ProductPlan) -> None:
    """Starts a product in its fitted form, if only that keeps its own error within tolerance."""
    if plan.form.mode == "dynamic" and (error := plan.form.error()) > tolerance:
        plan.add_fitted_form()
        if (form := plan.forms[1]).is_fitted and form.error() <= tolerance:
            plan.chosen = 1
            cause = f"its own error was {error:.2g}"
            plan.reason = f"to meet tolerance={tolerance}: {cause}, so {form.difference}"


def _warn_of_widening(plans: Sequence[ProductPlan], judge: Judge, first_loss: float) -> None:
    narrow = [plan for plan in plans if plan.forms[0].is_narrow]
    moved = sum(plan.weight_count for plan in narrow if plan.has_widened)
    if (share := moved / max(sum(plan.weight_count for plan in narrow), 1)) <= _MUCH_WIDENED:
        return
    name, loss, remedy = narrow[0].forms[0].weights, "the score fell by", "max_drop"
    if judge.tolerance is not None:
        loss = "the output error was"
        remedy = "tolerance, guard your own score with metric and max_drop, or pass tolerance=None"
    warn(
        f"To meet {judge.goal}, {share:.0%} of the {name} weights moved to 8 bits or to float. "
        f"With all of them in {name}, {loss} {first_loss:.2g}. To keep more, raise {remedy}."
    )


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
    search, losses = None, []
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
        if judge.limit is None:
            break
        losses.append(judge.loss(candidate))
        if losses[-1] <= judge.limit:
            break
        if margin is None or not plans:
            warn(f"No choice of layers meets {judge.goal}. Check that the model is deterministic.")
            break
        search = search or Search(host, method, plans, judge, progress)
        search.tighten(judge.limit, margin)
    if search:
        _warn_of_widening(plans, judge, losses[0])
        for plan in plans:
            plan.free_other_forms()
    return list(layers), states, candidate
