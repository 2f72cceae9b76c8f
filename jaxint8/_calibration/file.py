"""Reads and writes calibration files, which docs/file-format.md describes."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxint8._calibration.findings import Findings, Workload
from jaxint8._calibration.schema import VERSION_1, check_contents
from jaxint8._calibration.statistics import InputStatistics
from jaxint8._files import container, trees
from jaxint8._files.container import FilePath
from jaxint8._files.schema import ANYTHING, check
from jaxint8._numerics.filters import geometry_of
from jaxint8._running.batches import Batch

_WORKLOAD = [field.name for field in dataclasses.fields(Workload)]
_OF_IMAGES = ("details", "pixels")
_EXTREMES = ("count", "lows", "highs")
_MOMENTS = (*_EXTREMES, "active", "sums", "scatter")


def _encode_statistics(seen: InputStatistics) -> dict[str, Any]:
    return {
        "bins": seen.histogram.bins,
        "counts": seen.histogram.counts,
        "extremes": {key: getattr(seen.extremes, key) for key in _EXTREMES},
        "fitted": {key: getattr(seen.fitted, key) for key in _MOMENTS}
        | {"scatter": np.asarray(seen.fitted.scatter)},
        "fitted_sample": seen.fitted_sample.rows,
        "held_out": seen.held_out.rows,
        **{key: getattr(seen, key).rows for key in _OF_IMAGES},
    }


def _decode_statistics(fields: Mapping[str, Any]) -> InputStatistics:
    lows, highs = fields["extremes"]["lows"], fields["extremes"]["highs"]
    seen = InputStatistics.empty(geometry_of((len(lows), 1), None))
    seen.histogram.bins, seen.histogram.counts = fields["bins"], fields["counts"]
    seen.histogram.low, seen.histogram.high = float(lows.min()), float(highs.max())
    vars(seen.extremes).update({key: fields["extremes"][key] for key in _EXTREMES})
    vars(seen.fitted).update({key: fields["fitted"][key] for key in _MOMENTS})
    seen.fitted_sample.rows, seen.held_out.rows = fields["fitted_sample"], fields["held_out"]
    for key in fields.keys() & _OF_IMAGES:
        getattr(seen, key).rows = fields[key]
    seen.finish()
    return seen


def _from_version_1(contents: Mapping[str, Any]) -> dict[str, Any]:
    """Upgrades the contents of a version 1 file.

    That version held no rows out. Its sample of rows stands in for those, and the report says so.
    """

    def statistics(old: Mapping[str, np.ndarray]) -> dict[str, Any]:
        count, sample = int(old["count"]), old["sample"]
        active = np.count_nonzero(sample, 0) * count // max(len(sample), 1)
        moments = {**old, "count": count, "active": active}
        samples = {"fitted_sample": sample, "held_out": sample}
        return {**old, **samples, "extremes": moments, "fitted": moments}

    # Version 1 did not record edits. An observer changes most ranges, and editing only a few.
    inputs = contents["statistics"]
    extents = {name: (own["lows"].min(), own["highs"].max()) for name, own in inputs.items()}
    changed = [name for name, bounds in contents["ranges"].items() if bounds != extents.get(name)]
    return {
        **contents,
        "statistics": list(map(statistics, inputs.values())),
        "inputs": {name: at for at, name in enumerate(inputs)},
        "workload": contents["workload"] | {"examples": 0},
        "held_out": 0,
        "edited": changed if 2 * len(changed) <= len(inputs) else [],
    }


def write(path: FilePath, found: Findings) -> None:
    distinct = {seen: at for at, seen in enumerate(dict.fromkeys(found.statistics.values()))}
    contents = {
        "ranges": found.ranges,
        "edited": sorted(found.edited),
        "statistics": list(map(_encode_statistics, distinct)),
        "inputs": {name: distinct[seen] for name, seen in found.statistics.items()},
        "first_shapes": tuple(found.first_shapes),
        "sample": [tuple(batch) for batch in found.sample],
        "held_out": found.held_out,
        "workload": vars(found.workload),
        # A function cannot be saved. `quantize` asks for it again.
        "method": found.method if isinstance(found.method, str | None) else False,
    }
    tensors: dict[str, np.ndarray] = {}
    document = trees.encode(contents, "calibration", tensors)
    container.write(path, "calibration", container.NEWEST_VERSION, document, tensors)


def _findings(contents: Mapping[str, Any]) -> Findings:
    distinct = list(map(_decode_statistics, contents["statistics"]))
    return Findings(
        {name: (float(low), float(high)) for name, (low, high) in contents["ranges"].items()},
        {name: distinct[at] for name, at in contents["inputs"].items()},
        Batch(*contents["first_shapes"]),
        [Batch(*batch) for batch in contents["sample"]],
        contents["held_out"],
        Workload(**{key: own for key, own in contents["workload"].items() if key in _WORKLOAD}),
        contents["method"],
        set(contents["edited"]),
    )


def from_pickle_1(state: Mapping[str, Any]) -> Findings:
    """Converts a `Calibration` that was pickled by the release that wrote format version 1."""
    contents = {name.removeprefix("_"): own for name, own in state.items()}
    inputs = contents["statistics"].items()
    contents["statistics"] = {name: vars(own.histogram) | vars(own) for name, own in inputs}
    return _findings(_from_version_1(contents | {"workload": vars(contents["workload"])}))


def read(path: FilePath) -> Findings:
    with container.reading(path, "calibration") as (document, tensors, _):
        contents = trees.decode(document, tensors, "calibration", stand_ins=True)
        tensors.check_all_read("calibration")
        check(contents, {"statistics": ANYTHING}, "calibration")
        if isinstance(contents["statistics"], dict):
            check(contents, VERSION_1, "calibration")
            contents = _from_version_1(contents)
        check_contents(contents)
        return _findings(contents)
