"""The reasons for which a product is never offered an INT8 form."""

import math
from collections.abc import Sequence

import numpy as np

from jaxint8._calibration.findings import Findings
from jaxint8._layers.kind import LayerSpec
from jaxint8._models.arrays import size_of
from jaxint8._models.host import Host
from jaxint8._numerics.formats import INT8
from jaxint8._numerics.layout import Layout
from jaxint8._rounding.plan import ProductPlan
from jaxint8._running.structure import Structure

# With fewer inputs or outputs, quantizing or padding costs more than the product saves.
_SMALLEST_SIDE = 8
# Below this many multiply-adds in a batch, a call's time is JAX's dispatch.
LEAST_WORK = 20_000
# Products with less than these shares of the work and of the size are not worth any loss.
_LITTLE_WORK, _LITTLE_SIZE = 0.05, 0.25
_LARGEST_TABLE = 0.6  # A quantized table must be under this share of its float size.


def _shrinks(table: LayerSpec) -> bool:
    """Whether an embedding table shrinks enough. A small one is mostly padding and scales."""
    float_bytes = math.prod(table.shapes[0]) * np.dtype(table.dtype).itemsize
    return INT8.packed_bytes(Layout(*table.shapes[0], 1, 1)) < _LARGEST_TABLE * float_bytes


def masks_a_tap(spec: LayerSpec) -> bool:
    """Whether the mask hides a whole tap, as causal masks do and pruning masks do not."""
    return (mask := spec.mask) is not None and not mask.any((1, 2)).all()


def for_its_meaning(spec: LayerSpec, structure: Structure, is_causal: bool) -> str | None:
    """Returns why quantizing a layer could break the model whatever the tolerance, or None."""
    if spec.name in structure.in_tolerance_loops:
        return (
            "its float results decide when the loop around it ends, and rounding noise could keep "
            "that loop from converging"
        )
    if spec.name in structure.in_endless_loops:
        return "tokens chosen from its results decide when a loop ends, which has no step limit"
    if is_causal and (mask := spec.mask) is not None and (mask.any(2) != mask.all(2)).any():
        return "its mask hides an input from only some outputs, and a shared range would leak it"
    return None


def for_the_guard(plan: ProductPlan, found: Findings) -> str | None:
    """Returns why a product should stay in float, or None. `tolerance=None` waives these."""
    spec, (depth, columns) = plan.spec, plan.spec.shapes[plan.site.number]
    if spec.only_looked_up:
        is_small = not _shrinks(spec)
        return f"a table of {columns} x {depth} is too small to shrink" if is_small else None
    if min(depth, columns) < _SMALLEST_SIDE and not plan.site.geometry.is_depthwise:
        return f"{depth} x {columns} is too small to gain speed"
    if spec.name in found.workload.partly_run:
        return "it is also called in a branch that calibration never took, on unknown inputs"
    return None


def gain_nothing(host: Host, found: Findings, plans: Sequence[ProductPlan]) -> bool:
    workload, work = found.workload, sum(plan.multiply_adds for plan in plans)
    size = size_of([host.float_params(spec) for spec in {plan.spec for plan in plans}])
    little = max(
        _LITTLE_WORK * (work + workload.other_multiply_adds), LEAST_WORK * workload.batches
    )
    return work < little and size < _LITTLE_SIZE * size_of(host.variables)
