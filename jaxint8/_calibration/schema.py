"""The schema of calibration files. Mark a new key optional with "?", so that older files open."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxint8._files.schema import (
    ANYTHING,
    COUNT,
    FINITE,
    NOT_NAN,
    POSITIVE,
    RANGE,
    TEXT,
    ByName,
    Is,
    Tensor,
    check,
    require,
)

_COUNTS = Is("at least 0", lambda counts: (counts >= 0).all())


def _are_bins(bins: np.ndarray) -> bool:
    """Whether the bins rise, and each is the top 17 bits of a finite float32."""
    is_finite = (bins >= 0) & (bins < 1 << 17) & (bins & 0xFF00 != 0xFF00)
    return bool(bins.size and is_finite.all() and (np.diff(bins) > 0).all())


def _are_ordered(own: Any) -> bool:
    """Whether the extremes are finite and in order, which is waived if no row was seen."""
    lows, highs = own["lows"], own["highs"]
    are_finite = np.isfinite(lows).all() and np.isfinite(highs).all()
    return bool(lows.size and (not own["count"] or (are_finite and (lows <= highs).all())))


def _are_moments(own: Any) -> bool:
    depth, block = own["scatter"].shape
    has_means = (
        not own["count"]
        or (
            np.abs(own["sums"]) / own["count"]
            <= 1.01 * np.maximum(-own["lows"], own["highs"], dtype=float)
        ).all()
    )
    return bool(has_means and block in (0, min(depth, 512)))


def _extremes(size: str, count: Any, **others: Any) -> Is:
    ends = dict.fromkeys(("lows", "highs"), Tensor(np.float32, (size,), NOT_NAN))
    return Is("finite lows below finite highs", _are_ordered, {"count": count} | ends | others)


def _has_values(batch: Any) -> bool:
    def is_usable(leaf: Any) -> bool:
        if isinstance(leaf, np.ndarray):
            return not (jnp.issubdtype(leaf.dtype, jnp.floating) and np.isnan(leaf).any())
        return isinstance(leaf, jax.Array | bool | int | float | str)

    return all(map(is_usable, jax.tree.leaves(batch)))


_MOMENTS = _extremes(
    "depth",
    COUNT,
    active=Tensor(np.int64, ("depth",), _COUNTS),
    sums=Tensor(np.float64, ("depth",), FINITE),
    scatter=Tensor(np.float32, ("depth", "block")),  # It may have overflowed.
)
_STATISTICS = {
    "bins": Tensor(np.int32, ("bins",), Is("rising bins of float32", _are_bins)),
    "counts": Tensor(np.int64, ("bins",), _COUNTS),
    "extremes": _extremes("channels", POSITIVE),
    "fitted": Is("the moments of rows within their extremes", _are_moments, _MOMENTS),
    "fitted_sample": Tensor(np.float32, ("fitted rows", "depth"), FINITE),
    "held_out": Tensor(np.float32, ("held-out rows", "depth"), FINITE),
    "details?": Tensor(np.float32, ("images", "channels"), NOT_NAN),
    "pixels?": Tensor(np.float32, ("pixels", "channels"), FINITE),
}
_BATCH = ([ANYTHING], ByName(ANYTHING))
_CONTENTS = {
    "ranges": ByName(RANGE),
    "edited": [TEXT],
    "statistics": [_STATISTICS],
    "inputs": ByName(COUNT),
    "first_shapes": _BATCH,
    "sample": [Is("a batch of values without NaN", _has_values, _BATCH)],
    "held_out": COUNT,
    "workload": {
        "batches": POSITIVE,
        "examples": COUNT,
        "other_multiply_adds": COUNT,
        "rows": ByName(COUNT),
        "call_shapes": ByName((COUNT, COUNT)),
        "refused": ByName(TEXT),
        "partly_run?": [TEXT],
        "windows?": ByName([COUNT]),
    },
    "method": Is(
        "a name, null or false", lambda own: own is None or own is False or type(own) is str
    ),
}
# The fields needed to upgrade a version 1 file, which is then checked as version 2.
VERSION_1 = {
    "ranges": ByName(RANGE),
    "workload": {},
    "statistics": ByName(
        _extremes(
            "depth",
            Tensor(np.int64, (), Is("positive", lambda count: count > 0)),
            sample=Tensor(np.float32, ("rows", "depth")),
        )
    ),
}


def check_contents(contents: Any) -> None:
    """Raises `Malformed` unless each field fits its schema and the other fields."""
    check(contents, _CONTENTS, "calibration")
    ranges, inputs, workload = contents["ranges"], contents["inputs"], contents["workload"]
    require(ranges.keys() == inputs.keys(), "'ranges' and 'inputs' have different names")
    require(set(contents["edited"]) <= ranges.keys(), "'edited' names an input that has no range")
    require(
        set(inputs.values()) == set(range(len(contents["statistics"]))),
        "'inputs' must index all of 'statistics' and nothing else",
    )
    for own in contents["statistics"]:
        has_images = {bool(len(own.get(key, ()))) for key in ("details", "pixels")}
        require(len(has_images) == 1, "'details' and 'pixels' must both have rows, or neither")
    layers = workload["rows"].keys()
    require(layers == workload["call_shapes"].keys(), "'rows' and 'call_shapes' name other layers")
    for name in ranges:
        require(name.rpartition(":")[0] in layers, f"'rows' lacks the layer of '{name}'")
    batches = len(contents["sample"])
    require(batches, "'sample' is empty")
    require(contents["held_out"] <= batches, f"'held_out' exceeds the sample's {batches} batches")
