"""Rounds the products of different inputs on different threads."""

from collections.abc import Callable, Hashable, Sequence
from itertools import accumulate

from jaxint8._rounding.plan import ProductPlan
from jaxint8._rounding.rounded import sweeps_of
from jaxint8._running.progress import track
from jaxint8._runtime.memory import release_freed_memory
from jaxint8._runtime.shelf import unload_shelves
from jaxint8._runtime.workers import in_parallel

_WEIGHTS_BETWEEN_RELEASES = 1 << 26


def _weights(plans: Sequence[ProductPlan]) -> int:
    return sum(plan.weight_count for plan in plans)


def input_by_input(
    work: Callable[[ProductPlan], object],
    plans: Sequence[ProductPlan],
    label: str,
    progress: bool | None,
) -> None:
    """Calls `work` on each plan, in parallel across inputs.

    The products of one input share their remedies, so one thread takes them in turn.
    """
    groups: dict[Hashable, list[ProductPlan]] = {}
    for plan in plans:
        groups.setdefault(plan.input_key or plan, []).append(plan)
    # The largest go first, so that the threads end together, and while memory is still empty.
    ordered = sorted(groups.values(), key=_weights, reverse=True)
    totals = zip(accumulate(map(_weights, ordered)), ordered, strict=True)
    releasing = {total // _WEIGHTS_BETWEEN_RELEASES: group[0] for total, group in totals}.values()

    def one_input(group: Sequence[ProductPlan]) -> None:
        for plan in group:
            work(plan)
        # Freed temporaries would otherwise pile up between the packed weights.
        (release_freed_memory if group[0] in releasing else unload_shelves)()

    unload_shelves()
    try:
        in_parallel(
            one_input,
            ordered,
            _weights(plans),
            lambda items: track(items, label, progress),
        )
    finally:
        sweeps_of.cache_clear()
        release_freed_memory()
