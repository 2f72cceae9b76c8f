"""The bounded sample of batches that the guard measures on."""

from collections.abc import Callable

from jaxint8._running.batches import Batch

_MOST_BATCHES = 8
_MOST_SHAPES = 3  # Each shape costs a compilation.
_MOST_BYTES = 32 << 20
_MOST_MULTIPLY_ADDS = 4e10


class BatchSample:
    """Chosen by content, so it does not depend on the order of the batches."""

    def __init__(self) -> None:
        self._kept: list[tuple[int, float, Batch]] = []

    def offer(self, batch: Batch, multiply_adds: int, fits: Callable[[Batch], bool]) -> None:
        """A batch over the whole budget is cut along its first axis, if the model allows it."""
        arrays = batch.arrays()
        load = max(sum(a.nbytes for a in arrays) / _MOST_BYTES, multiply_adds / _MOST_MULTIPLY_ADDS)
        size = next((len(a) for a in arrays if a.ndim), 0)
        if load > 1 and size > 1:
            stride = min(int(load) + 1, size)
            cut = batch.with_arrays(
                a[::stride].copy() if a.shape[:1] == (size,) else a for a in arrays
            )
            if fits(cut):
                batch, load = cut, load / stride
        self._kept.append((batch.fingerprint(), load, batch))
        self._kept = sorted(self._kept, key=lambda entry: entry[0])[:_MOST_BATCHES]

    def batches(self) -> list[Batch]:
        chosen: list[Batch] = []
        total = 0.0
        for _, load, batch in self._kept:
            shapes = {b.signature() for b in (*chosen, batch)}
            if not chosen or (total + load <= 1 and len(shapes) <= _MOST_SHAPES):
                chosen.append(batch)
                total += load
        return chosen
