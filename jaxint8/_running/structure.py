"""Reads from a model's traced program what its layers' errors can reach."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax

from jaxint8._graph.causal import has_causal_convolution
from jaxint8._graph.dependence import Dependence, Last
from jaxint8._graph.marks import marked
from jaxint8._graph.norms import behind_norms
from jaxint8._layers.kind import LayerSpec
from jaxint8._layers.layer import HOOK
from jaxint8._models.host import Host
from jaxint8._numerics.arrays import is_float
from jaxint8._ops.operation import Products
from jaxint8._running.batches import Batch, is_array, is_number
from jaxint8._running.probe import own_products
from jaxint8._running.runner import Runner


class Structure(NamedTuple):
    """What the model's data flow says about its layers, which are given by name.

    Attributes:
        in_tolerance_loops: The layers whose float results decide when the loop around them ends.
        in_endless_loops: The layers whose choices end their loop, which has no step limit.
        hidden: The last layers before each output, where that output is not simply theirs.
        steady: The layers behind a norm, in a model that reads only tokens. The weights then set
            the magnitude of their input and of its channels, whatever the data.
        is_causal: Whether a convolution over several axes is padded in front only.
    """

    in_tolerance_loops: set[str]
    in_endless_loops: set[str]
    hidden: list[Last]
    steady: set[str]
    is_causal: bool


@functools.partial(jax.tree_util.register_dataclass, data_fields=["products"], meta_fields=["name"])
@dataclasses.dataclass(frozen=True)
class _Marker:
    products: Products
    name: str

    def run(self, compute: Callable[[Products], Any], seen: Any) -> Any:
        result = compute(self.products)
        # A look-up is not marked: it adds no noise to a loop, and has no input to quantize.
        return marked(result, self.name) if seen and seen(result).inputs else result


def _options(batch: Batch) -> Any:
    """Returns a key that is equal for batches that differ only in their arrays and numbers."""
    leaves, structure = jax.tree.flatten(batch)
    plain = [leaf for leaf in leaves if isinstance(leaf, bool | str)]
    return structure, *plain, sum(is_array(leaf) or is_number(leaf) for leaf in leaves)


def structure_of(
    host: Host, specs: Sequence[LayerSpec], method: Any, batches: Sequence[Batch]
) -> Structure:
    specs = [*specs, *host.frozen]
    states = {spec.name: {HOOK: _Marker(own_products(host, spec), spec.name)} for spec in specs}
    calls = {_options(batch): batch for batch in reversed(batches)}.values()
    programs = [Runner(host, specs, method).trace(states, own).jaxpr for own in calls]
    found = list(map(Dependence, programs))
    reads_tokens = any(spec.kind.looks_up_weights for spec in specs) and not any(
        is_float(array) for batch in calls for array in batch.arrays()
    )
    hidden = {last.label: last for own in found for last in own.last if not last.is_returned}
    has_images = any(spec.filters and len(spec.filters.taps) > 1 for spec in specs)
    in_float = (Runner(host, (), method).trace({}, own).jaxpr for own in calls)
    return Structure(
        {name for own in found for name in own.in_tolerance_loops},
        {name for own in found for name in own.in_endless_loops},
        list(hidden.values()),
        set.intersection(*map(behind_norms, programs)) if reads_tokens else set(),
        has_images and any(map(has_causal_convolution, in_float)),
    )
