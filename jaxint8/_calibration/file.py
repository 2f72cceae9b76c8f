"""Calibration files. docs/file-format.md describes them."""

import numpy as np

from jaxint8._calibration.findings import Findings, Workload
from jaxint8._calibration.statistics import InputStatistics
from jaxint8._files import container, trees
from jaxint8._files.container import FilePath
from jaxint8._running.batches import Batch

_WORKLOAD_KEYS = ("batches", "other_multiply_adds", "rows", "call_shapes", "refused")


def write(path: FilePath, found: Findings) -> None:
    tensors: dict[str, np.ndarray] = {}
    contents = {
        "ranges": found.ranges,
        "statistics": {name: seen.to_arrays() for name, seen in found.statistics.items()},
        "first_shapes": tuple(found.first_shapes),
        "sample": [tuple(batch) for batch in found.sample],
        "workload": {key: getattr(found.workload, key) for key in _WORKLOAD_KEYS},
        # A function cannot be saved. `quantize` asks for it again.
        "method": found.method if isinstance(found.method, str | None) else False,
    }
    container.write(path, "calibration", trees.encode(contents, "calibration", tensors), tensors)


def read(path: FilePath) -> Findings:
    document, tensors = container.read(path, "calibration")
    try:
        contents = trees.decode(document, tensors)
        return Findings(
            contents["ranges"],
            {n: InputStatistics.from_arrays(a) for n, a in contents["statistics"].items()},
            Batch(*contents["first_shapes"]),
            [Batch(*batch) for batch in contents["sample"]],
            Workload(**{key: contents["workload"][key] for key in _WORKLOAD_KEYS}),
            contents["method"],
        )
    except (LookupError, TypeError, ValueError) as error:
        raise container.malformed(path, error) from error
