"""The account of a quantization that travels with the model, as plain data."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxint8._calibration.findings import Findings, input_names
from jaxint8._files import trees
from jaxint8._layers.kind import LayerSpec, Path, path_name
from jaxint8._models.host import Host, States, abstract
from jaxint8._rounding.plan import ProductPlan, int8_multiply_adds

_UNKNOWN = "not a supported layer, or calibration did not run it"


def size_of(tree: Any) -> int:
    return sum(getattr(leaf, "nbytes", 0) for leaf in jax.tree.leaves(tree))


def _owner(path: Path, layers: Any) -> Path | None:
    return next((path[:depth] for depth in range(len(path)) if path[:depth] in layers), None)


def float_leftovers(
    host: Host, planned: set[Path], refused: Mapping[Path, tuple[str, str]]
) -> dict[Path, dict[str, Any]]:
    """A row for each layer that was refused, and for each other matrix of weights."""
    rows: dict[Path, dict[str, Any]] = {}
    for path, array in host.arrays().items():
        owner = _owner(path, refused)
        is_matrix = jnp.ndim(array) > 1 and jnp.issubdtype(array.dtype, jnp.floating)
        if _owner(path, planned) is None and (owner is not None or is_matrix):
            kind, reason = ("other", _UNKNOWN) if owner is None else refused[owner]
            key = path if owner is None else owner
            blank = {"name": path_name(key), "kind": kind, "mode": "float", "reason": reason}
            row = rows.setdefault(key, blank | {"bytes": 0})
            row["bytes"] += size_of(array)
    return rows


def _product_row(plan: ProductPlan, found: Findings, replaced: bool) -> dict[str, Any]:
    spec, form = plan.spec, plan.form
    ranges = [found.ranges[name] for name in input_names(spec, plan.index)]
    depth, columns = spec.shapes[plan.index]
    rows, steps = found.workload.call_shapes[spec.name]
    float_bytes = math.prod(spec.stack) * depth * columns * jnp.dtype(spec.dtype).itemsize
    return {
        "name": spec.name,
        "input": spec.kind.inputs[plan.index],
        "kind": spec.kind.name,
        "mode": form.mode,
        "range": (min(r[0] for r in ranges), max(r[1] for r in ranges))
        if form.mode == "static"
        else None,
        "remedies": form.remedies,
        "error": None if form.mode == "float" else form.error,
        "bytes": size_of(form.product) if replaced else float_bytes,
        "multiply_adds": plan.multiply_adds // found.workload.batches,
        # Only the first product takes many steps at once.
        "product_shape": (rows * (1 if plan.index else steps), depth, columns),
        "reason": plan.reason,
    }


def build(
    host: Host,
    found: Findings,
    plans: Sequence[ProductPlan],
    leftovers: Mapping[Path, dict[str, Any]],
    specs: Sequence[LayerSpec],
    states: States,
) -> dict[str, Any]:
    total = found.workload.other_multiply_adds + sum(plan.multiply_adds for plan in plans)
    float_bytes = size_of(host.variables)
    replaced = size_of([host.float_params(spec) for spec in specs])
    products = [_product_row(plan, found, plan.spec in specs) for plan in plans]
    return {
        "layers": [*products, *leftovers.values()],
        "int8_share": int8_multiply_adds(plans) / total,
        "float_bytes": float_bytes,
        "bytes": float_bytes - replaced + size_of(states),
    }


def replayable_call(host: Host, specs: Sequence[LayerSpec], found: Findings, method: Any) -> Any:
    """The shapes of a call and of the replaced parameters, which `load` checks a model against."""
    parameters = {spec.name: abstract(host.float_params(spec)) for spec in specs}
    try:
        return trees.encode((method, tuple(found.first_shapes), parameters), "", {})
    except TypeError:
        return None
