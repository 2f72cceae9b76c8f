"""Finds each product's sensitivity (`Harm`), the output error that it adds, in bounded trials."""

import collections
import heapq
import math
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from jaxint8._running.progress import track

_SUSPECTS = 12  # After the groups, this many of the worst products are measured alone.
_FITTING_ROUNDS = 20
ErrorOf = Callable[[Sequence[int]], float]


class Harm(NamedTuple):
    error: float
    alone: bool = True  # If False, the error is a share of what was measured for a group.

    def __str__(self) -> str:
        if self.alone:
            return f"it alone moved the outputs by {self.error:.2g}"
        return f"it moved the outputs by an estimated {self.error:.2g}"


def _lines(names: Sequence[str]) -> list[list[int]]:
    """Groups products into the columns (roles) and rows (repeated blocks) of a table.

    Those of a column play one role in each block, so their names differ only in their numbers.
    """
    roles = collections.defaultdict(list)
    for at, name in enumerate(names):
        roles[re.sub(r"\d+", "", name, count=1)].append(at)
    repeated = [own for own in roles.values() if len(own) > 1]
    depths = range(max(map(len, repeated), default=0))
    return [*roles.values(), *([own[at] for own in repeated if at < len(own)] for at in depths)]


def _by_lines(
    error_of: ErrorOf, own_errors: Sequence[float], lines: list[list[int]], progress: bool | None
) -> list[Harm]:
    """Estimates each product's sensitivity from the measured error of each role and block.

    The products' squared errors are scaled until they add up to each group's. The product with the
    largest estimate is then measured alone, and the rest are fitted again.
    """
    totals = [error_of(line) ** 2 for line in track(lines, "Measuring groups", progress)]
    alone = {line[0]: own for line, own in zip(lines, totals, strict=True) if len(line) == 1}

    def estimates() -> np.ndarray:
        squares, known = np.square(np.add(own_errors, 1e-9)), np.zeros(len(own_errors))
        squares[list(alone)], known[list(alone)] = 0, list(alone.values())
        for _ in range(_FITTING_ROUNDS):
            for line, total in zip(lines, totals, strict=True):
                # Errors add only roughly, so the known ones never take all of a line's.
                rest = max(total - known[line].sum(), 1e-3 * total, 1e-30)
                squares[line] = rest * (squares[line] / (squares[line].sum() or 1))
        return squares

    for _ in track(range(_SUSPECTS), "Measuring the worst", progress):
        at = int(np.argmax(estimates()))
        alone[at] = error_of([at]) ** 2
    return [Harm(math.sqrt(alone.get(at, own)), at in alone) for at, own in enumerate(estimates())]


def apportion(
    error_of: ErrorOf,
    own_errors: Sequence[float],
    trials: int,
    progress: bool | None,
    names: Sequence[str] = (),
) -> list[Harm]:
    """Returns each product's sensitivity, measured or estimated.

    `error_of(indices)` measures the outputs with only those products quantized. With fewer trials
    than products, this measures each block and each role, if the `names` show repeated blocks. If
    not, the most sensitive group is halved again and again. Both find a few culprits exactly, and
    the rest share their group's error in proportion to their `own_errors`.
    """
    products, label = range(len(own_errors)), "Measuring each product"
    if len(products) <= trials:
        return [Harm(error_of(products[at : at + 1])) for at in track(products, label, progress)]

    if 0 < len(lines := _lines(names)) <= len(products) // 3:
        return _by_lines(error_of, own_errors, lines, progress)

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
