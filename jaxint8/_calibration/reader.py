"""Turns a batch into the rows that each product is fed, and cuts batches where that is safe."""

import collections
import functools
from typing import Any

import numpy as np

from jaxint8._calibration.fed import Fed
from jaxint8._calibration.findings import input_names
from jaxint8._layers.kind import path_name
from jaxint8._models.arrays import float_leaves, size_of
from jaxint8._models.host import Host
from jaxint8._running.batches import Batch
from jaxint8._running.probe import Probed, Probing
from jaxint8._runtime.memory import release_freed_memory

_FEWEST_BYTES_KEPT, _BYTES_WORTH_RELEASING = 1 << 28, 1 << 27


def _energies(inputs: dict[str, Fed]) -> dict[str, float]:
    values = {name: fed.values for name, fed in inputs.items()}
    return {name: np.einsum("mk,mk->", x, x, dtype=np.float64) for name, x in values.items()}


class Reader:
    def __init__(self, host: Host, probing: Probing) -> None:
        self._host, self._probing = host, probing
        self._kept: dict[int, tuple[Batch, int, dict[str, Fed]]] = {}
        self._last_bytes = 0
        # Even with the covariances, this cache is smaller than the quantized weights will be.
        self._room = max(_FEWEST_BYTES_KEPT, size_of(host.variables) // 8)

    def run(self, index: int, batch: Batch) -> Probed:
        # The next inputs may be copied by another of XLA's threads.
        if self._last_bytes > _BYTES_WORTH_RELEASING:
            release_freed_memory()
        probed = self._probing.run(index, batch)
        self._last_bytes = size_of([call.inputs for call in probed.calls])
        return probed

    def inputs(self, probed: Probed) -> dict[str, Fed]:
        parts, names = collections.defaultdict(list), functools.cache(input_names)
        for call in probed.calls:
            for product, rows in enumerate(call.inputs):
                if len(rows) and call.rows and call.spec.path in self._probing.survey.layers:
                    name = names(call.spec, product)[call.position]
                    parts[name, call.spec.geometry(product)].append((rows, call.window))
        inputs, shared = {}, dict[Any, Fed]()
        for (name, geometry), calls in parts.items():
            key = geometry, *((id(rows), window) for rows, window in calls)
            inputs[name] = shared[key] = shared.get(key) or Fed(calls, geometry)
        return inputs

    def keep(self, batch: Batch, inputs: dict[str, Fed]) -> None:
        """Caches a batch's inputs if there is room, so that its next `read` need not run."""
        size = sum(fed.most_bytes for fed in set(inputs.values()))
        if size + sum(own for _, own, _ in self._kept.values()) <= self._room:
            self._kept[id(batch)] = batch, size, inputs

    def read(self, batch: Batch) -> dict[str, Fed]:
        """Returns each product's input for a batch that is known to fit the model's call."""
        if kept := self._kept.pop(id(batch), None):
            return kept[2]
        return self.inputs(self.run(0, batch))

    def check_finite(self, index: int, batch: Batch, probed: Probed) -> None:
        """Raises if a batch holds NaN or feeds NaN or infinity to a layer, naming the cause.

        An infinity that reaches no layer is allowed: it may be a mask, in a batch or in the
        variables.
        """
        remedy = "Remove or mend that batch."
        fed = {id(x): x for call in probed.calls for x in call.inputs}
        bad = {key for key, x in fed.items() if not np.isfinite(x).all()}
        layer = next((c.spec.name for c in probed.calls if bad & set(map(id, c.inputs))), None)
        clean = all(np.isfinite(array).all() for array in float_leaves(batch))
        if clean and (layer or any(np.isnan(y).any() for y in float_leaves(probed.outputs))):
            for is_bad in (np.isnan, np.isinf) if layer else (np.isnan,):
                for path, array in self._host.arrays().items():
                    if any(is_bad(values).any() for values in float_leaves(array)):
                        raise bad_weights(path_name(path))
        if layer:
            raise ValueError(
                f"The batch at index {index} feeds NaN or infinity to layer '{layer}'. {remedy}"
            )
        if any(np.isnan(array).any() for array in float_leaves(batch)):
            raise ValueError(f"The batch at index {index} holds NaN. {remedy}")

    def _energies_kept(self, batch: Batch) -> dict[str, float]:
        self.keep(batch, inputs := self.read(batch))
        return _energies(inputs)

    def cut(self, batch: Batch, wanted: int) -> list[Batch]:
        """Cuts a batch into about `wanted` pieces along an axis of independent examples.

        The pieces must feed the layers what the whole batch does. Otherwise it is returned uncut.
        """
        whole = _energies(self.read(batch))
        for axis in (0, 1):
            size = batch.examples(axis)
            # Pieces of one size share a program.
            even = (n for n in range(wanted, 2 * wanted) if size % n == 0)
            pieces = batch.cut(min(next(even, wanted), size), axis)
            if len(pieces) < 2 or not all(map(self._probing.fits, (pieces[0], pieces[-1]))):
                continue
            parts = list(map(self._energies_kept, pieces))
            # An input that does not depend on the examples comes once with each piece.
            if all(
                np.allclose(energies, total, 1e-3, 0) or np.isclose(sum(energies), total, 1e-3, 0)
                for name, total in whole.items()
                for energies in [[part.get(name, 0) for part in parts]]
            ):
                return pieces
        return [batch]


def bad_weights(name: str) -> ValueError:
    return ValueError(f"The weights '{name}' hold NaN or infinity. Check the checkpoint.")
