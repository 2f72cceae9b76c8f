"""Rounds the products of different inputs on different threads."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence

from jaxint8._rounding.plan import ProductPlan
from jaxint8._rounding.rounded import sweeps_of
from jaxint8._running.progress import track
from jaxint8._runtime.heap import release_freed_memory
from jaxint8._runtime.workers import in_parallel


def _weights(plans: Sequence[ProductPlan]) -> int:
    return sum(math.prod(own.kernel.shape) for plan in plans for own in plan.site.matrices)


def input_by_input(
    work: Callable[[ProductPlan], object],
    inputs: Mapping[ProductPlan, Hashable],
    label: str,
    progress: bool | None,
) -> None:
    """The products of one input share their remedies, so one thread takes them in turn."""
    groups: dict[Hashable, list[ProductPlan]] = {}
    for plan, key in inputs.items():
        groups.setdefault(key, []).append(plan)
    # The largest go first, so that the threads end together, and while memory is still empty.
    ordered = sorted(groups.values(), key=_weights, reverse=True)
    try:
        in_parallel(
            lambda plans: list(map(work, plans)),
            ordered,
            _weights([*inputs]),
            lambda items: track(items, label, progress),
        )
    finally:
        sweeps_of.cache_clear()
        release_freed_memory()
