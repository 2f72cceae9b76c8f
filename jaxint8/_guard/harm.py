"""How far each product moves a model's outputs, found in a bounded number of trials."""

import heapq
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from jaxint8._running.progress import track


class Harm(NamedTuple):
    error: float
    alone: bool = True  # Or it is a share of what was measured for a group.

    def __str__(self) -> str:
        if self.alone:
            return f"it alone moved the outputs by {self.error:.2g}"
        return f"it moved the outputs by an estimated {self.error:.2g}"


def apportion(
    error_of: Callable[[range], float],
    own_errors: Sequence[float],
    trials: int,
    progress: bool | None,
) -> list[Harm]:
    """`error_of` measures the outputs with only those products in INT8.

    With fewer trials than products, the most harmful group is halved again and again. That finds a
    few culprits exactly, and the rest share their group's error by their own.
    """
    products, label = range(len(own_errors)), "Measuring each product"
    if len(products) <= trials:
        return [Harm(error_of(products[at : at + 1])) for at in track(products, label, progress)]

    groups = [(False, -math.inf, 0, len(products))]  # Single products sort last.
    for _ in track(range(trials // 2), label, progress):
        *_, start, stop = heapq.heappop(groups)
        middle = (start + stop) // 2
        for half in (range(start, middle), range(middle, stop)):
            heapq.heappush(groups, (len(half) == 1, -error_of(half), half.start, half.stop))

    harms: dict[int, Harm] = {}
    for alone, negated, start, stop in groups:
        # Independent errors add as squares.
        shares = {at: own_errors[at] + 1e-9 for at in range(start, stop)}
        whole = math.hypot(*shares.values())
        harms |= {at: Harm(-negated * share / whole, alone) for at, share in shares.items()}
    return [harms[at] for at in products]
