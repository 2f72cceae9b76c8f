"""Builds the record of a quantization, which `report` shows."""

import collections
import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxint8._calibration.findings import Findings, input_names
from jaxint8._files import trees
from jaxint8._fusion.fuse import is_enabled
from jaxint8._fusion.summary import Summary
from jaxint8._guard.judge import Judge
from jaxint8._layers.kind import LayerSpec, Path, path_name
from jaxint8._layers.layer import part_of
from jaxint8._models.api import States
from jaxint8._models.arrays import abstract, size_of
from jaxint8._models.host import Host
from jaxint8._models.parts import frozen_rows
from jaxint8._models.record import Record, Row
from jaxint8._models.survey import Survey, owner_of
from jaxint8._rounding.plan import ProductPlan
from jaxint8._running.runner import Candidate

_UNKNOWN = "not a supported layer, or calibration did not run it"
_UNFUSED = {
    "attention": "not fused, so XLA computes it",
    "matmul": "a product of two activations, which XLA computes",
}
_CLOSED_OVER = "the function closes over it, so it cannot be replaced"
_TABLE = "it is only looked up, and has a scale for each entry"
_ON_THE_FLY = ", so it keeps its float weights and quantizes them on every call"


def leftovers(host: Host, survey: Survey) -> dict[Path, Row]:
    """Returns a report row for each refused layer, and for each other matrix of weights."""
    rows: dict[Path, Row] = {}
    specs = [*survey.layers.values(), *host.frozen]
    accounted = {path for spec in specs for path in spec.stored_at}
    for path, array in host.arrays().items():
        owner = owner_of(path, survey.refused)
        is_matrix = np.ndim(array) > 1 and jnp.issubdtype(array.dtype, jnp.floating)
        if owner_of(path, accounted) is None and (owner is not None or is_matrix):
            kind, reason = ("other", _UNKNOWN) if owner is None else survey.refused[owner]
            key, in_int8 = path if owner is None else owner, owner in survey.on_the_fly
            size, count = (rows[key].bytes, rows[key].weight_count or 0) if key in rows else (0, 0)
            rows[key] = Row(
                name=path_name(key),
                kind=kind,
                mode="dynamic" if in_int8 else "float",
                bytes=size + size_of(array),
                weight_count=count + math.prod(np.shape(array)),
                reason=reason + _ON_THE_FLY * in_int8,
            )
    return rows


def _product_row(plan: ProductPlan, survey: Survey, found: Findings, states: States) -> Row:
    spec, form, number = plan.spec, plan.form, plan.site.number
    depth, columns = spec.shapes[number]
    rows, steps = found.workload.call_shapes[spec.name]
    count = math.prod(spec.stack) * depth * columns
    size, bounds = count * jnp.dtype(spec.dtype).itemsize, None
    if spec.name in states:
        size = size_of(part_of(spec, states[spec.name], number))
    if form.has_range:
        names = [name for name in input_names(spec, number) if name in found.ranges]
        static = form.mode == "static"
        ends = [found.ranges[n] if static else found.statistics[n].extent() for n in names]
        bounds = min(low for low, _ in ends), max(high for _, high in ends)
    if plan.site.geometry.is_depthwise:
        depth = 0  # A depth of 0 marks a depthwise layer, which only our own kernels run.
    notes = _TABLE * spec.only_looked_up, survey.notes.get(spec.path)
    reasons = (
        *([plan.reason] if plan.reason else notes),
        plan.note if form.mode != "float" else None,
    )
    return Row(
        name=spec.name,
        input=spec.kind.inputs[number],
        kind=spec.kind.name,
        mode=form.mode,
        weights=form.weights,
        weight_count=count,
        range=bounds,
        remedies=form.remedies,
        error=form.error(but=plan.float_slices) if form.mode != "float" and found.sample else None,
        bytes=size,
        multiply_adds=plan.multiply_adds // found.workload.batches,
        # Only the first product takes many steps at once.
        product_shape=None
        if spec.only_looked_up
        else (rows * (1 if number else steps), depth, columns),
        reason="; ".join(filter(None, reasons)) or None,
    )


def _float_work_rows(fusion: Summary) -> list[Row]:
    work: collections.Counter[tuple[str, bool]] = collections.Counter()
    for scope, is_attention, multiply_adds in fusion.float_work:
        # Linen's first scope is the model's class.
        work[scope.partition("/")[2], is_attention] += multiply_adds
    return [
        Row(
            name=name or f"({kind})",
            kind=kind,
            mode="float",
            bytes=0,
            multiply_adds=multiply_adds,
            reason=_UNFUSED[kind] if is_enabled() else "fusion is off, so XLA computes it",
        )
        for (name, is_attention), multiply_adds in work.items()
        for kind in ["attention" if is_attention else "matmul"]
    ]


def _replayable_call(host: Host, specs: Sequence[LayerSpec], found: Findings) -> Any:
    """Encodes the shapes of a call and of the replaced parameters, for `load` to check against."""
    parameters = {spec.name: abstract(host.float_params(spec)) for spec in specs if spec.is_module}
    try:
        return trees.encode((found.method, tuple(found.first_shapes), parameters), "", {})
    except TypeError:
        return None


def build(
    host: Host,
    survey: Survey,
    found: Findings,
    plans: Sequence[ProductPlan],
    specs: Sequence[LayerSpec],
    states: States,
    fusion: Summary,
    left_out: dict[str, str],
) -> Record:
    """Builds the record, except for the measured error and scores, which `with_verdict` adds."""
    workload = found.workload
    earlier = [
        row
        for spec in host.frozen
        for row in frozen_rows(host, spec, workload.rows.get(spec.name, 0) // workload.batches)
    ]
    total = workload.other_multiply_adds + sum(plan.multiply_adds for plan in plans)
    in_int8 = sum(plan.int8_multiply_adds for plan in plans)
    for row in earlier:
        work = (row.multiply_adds or 0) * workload.batches
        total, in_int8 = total + work, in_int8 + work * (row.mode != "float")
    products = [_product_row(plan, survey, found, states) for plan in plans]
    others = [*leftovers(host, survey).values(), *_float_work_rows(fusion)]
    others += [
        Row(name=f"({own})", kind="other", mode="float", bytes=0, reason=_CLOSED_OVER)
        for own in survey.closed_over
    ]
    return Record(
        layers=(*earlier, *products, *others),
        fused=fusion.fused,
        fusion_left_out=left_out,
        fusion_ends=fusion.ends,
        left_to_xla=fusion.leftovers,
        windows={name: tuple(own) for name, own in workload.windows.items()},
        int8_share=in_int8 / max(total, 1),
        float_bytes=size_of(host.variables),
        bytes=size_of(host.variables_with(specs, states)),
        output_error=math.nan,
        call=_replayable_call(host, specs, found),
        unread=survey.unread,
        ran_function=callable(found.method),
    )


def with_verdict(record: Record, judge: Judge, model: Candidate, caveats: Sequence[str]) -> Record:
    error, score = judge.error(model), judge.score(model)
    return dataclasses.replace(
        record,
        output_error=error.value,
        worst_output=error.output,
        held_out_rows=judge.held_out_rows,
        tolerance=None if score is not None or judge.limit is None else float(judge.limit),
        float_score=judge.float_score,
        score=score,
        caveats=tuple(caveats),
    )
