"""The bounded sample of batches that the guard measures on, part of which is held out."""

import bisect
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from jaxint8._running.batches import Batch
from jaxint8._running.probe import Probed

_MOST_EXAMPLES = 4096
_MOST_BYTES = 32 << 20  # This counts the batches' own arrays.
_MOST_OUTPUT_VALUES = 1 << 24
_MOST_MULTIPLY_ADDS = 4e10
# Each shape costs a compilation of every layer. More are taken while examples are scarce.
_FEW_SHAPES, _MOST_SHAPES, _LAYERS_COMPILED, _ENOUGH_EXAMPLES = 3, 16, 64, 64
_ONE_HELD_OUT_IN = 4


class Entry(NamedTuple):
    """A batch in the sample, with its fingerprint and its load."""

    fingerprint: bytes
    load: float  # The batch's share of the sample's budget.
    batch: Batch


class Partition(NamedTuple):
    held_out: list[Entry]
    fitted: list[Entry]  # These are measured too, as the held-out part may miss a rare fault.
    unmeasured: list[Entry]


def rows_to_keep(width: int) -> int:
    """Returns how many rows of one output of one batch the guard keeps. It samples any more."""
    return max((1 << 19) // max(width, 1), 64)


def load_of(batch: Batch, probed: Probed, multiply_adds: int) -> float:
    widths = [(math.prod(own), own[-1] if len(own) > 1 else 1) for own in probed.output_shapes]
    outputs = sum(min(size, width * rows_to_keep(width)) for size, width in widths)
    return max(
        max(batch.examples(), 2) / _MOST_EXAMPLES,  # A call costs something however small it is.
        sum(array.nbytes for array in batch.numeric_arrays()) / _MOST_BYTES,
        outputs / _MOST_OUTPUT_VALUES,
        multiply_adds / _MOST_MULTIPLY_ADDS,
    )


class BatchSample:
    """A bounded sample of batches, chosen by content so that their order does not matter."""

    def __init__(self) -> None:
        self._kept: list[Entry] = []
        self._kept_load = self._whole_load = 0.0
        self._distinct = 0

    def __bool__(self) -> bool:
        return bool(self._kept)

    def __contains__(self, batch: Batch) -> bool:
        return any(kept.batch is batch for kept in self._kept)

    def offer(self, batch: Batch, load: float) -> list[Entry]:
        """Adds a batch, and returns those that leave the sample, which may include this one."""
        entry = Entry(batch.fingerprint(), load, batch)
        at = bisect.bisect_left(self._kept, entry.fingerprint, key=lambda kept: kept.fingerprint)
        if at < len(self._kept) and self._kept[at].fingerprint == entry.fingerprint:
            return []  # A repeat of a batch that is held out must not be fitted to.
        self._kept.insert(at, entry)
        self._distinct += 1
        self._kept_load += load
        self._whole_load += load
        left = []
        while len(self._kept) > 1 and self._kept_load - self._kept[-1].load >= 1:
            self._kept_load -= self._kept[-1].load
            left.append(self._kept.pop())
        return left

    def split(self, cut: Callable[[Batch, int], Sequence[Batch]], layers: int) -> Partition:
        """Splits the sample into held-out, fitted and unmeasured batches.

        `cut(batch, count)` returns about `count` pieces, or just the batch if it cannot be cut.
        """
        entries = []
        for entry in self._kept:
            wanted = math.ceil(_ONE_HELD_OUT_IN * entry.load) if entry.load > 1 else 1
            if self._distinct < _ONE_HELD_OUT_IN:
                wanted = max(wanted, _ONE_HELD_OUT_IN)
            pieces = cut(entry.batch, wanted) if wanted > 1 else [entry.batch]
            entries += [Entry(b.fingerprint(), entry.load / len(pieces), b) for b in pieces]

        split = Partition([], [], [])
        load = held_load = 0.0
        examples, shapes = 0, set[object]()
        affordable = min(max(_LAYERS_COMPILED // layers, _FEW_SHAPES), _MOST_SHAPES)
        for entry in sorted(entries, key=lambda entry: entry.fingerprint):
            _, own, batch = entry
            most_shapes = affordable if examples >= _ENOUGH_EXAMPLES else _MOST_SHAPES
            if shapes and (load + own > 1.001 or len(shapes | {batch.shapes()}) > most_shapes):
                split.unmeasured.append(entry)
                continue
            # At least one is held out, but never all of the data.
            share = (held_load + own) / self._whole_load
            if share < (1.001 / _ONE_HELD_OUT_IN if split.held_out else 0.7):
                split.held_out.append(entry)
                held_load += own
            else:
                split.fitted.append(entry)
            load, examples = load + own, examples + batch.examples()
            shapes.add(batch.shapes())
        return split
