"""Reads attention's scores, from the softmax back to the product of the queries and the keys.

The call scales, caps, adds biases and masks with one known fill, in that order. Factors that come
later move forward, and other fills become biases.
"""

import contextlib
import dataclasses
import functools
import itertools
import operator
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np

from jaxint8._fusion.attention_call import Attention, Bias
from jaxint8._fusion.derived import derived
from jaxint8._fusion.masks import are_among, as_truth, conditions, is_zero_or_one, two_valued
from jaxint8._fusion.steps import (
    Choice,
    Refusal,
    Scaling,
    choices,
    in_any_float,
    is_product,
    maker_behind,
    node_of,
    same,
    scalings,
    sides,
)
from jaxint8._graph.casts import FLOATS, origin_through_casts
from jaxint8._graph.graph import Value
from jaxint8._graph.views import Axis, NoMatch, View, atoms, require
from jaxint8._numerics.arrays import Array

_MOST_STEPS = 24
_ABSORBING = -1e20  # Sums with a fill below this are the same in any order.
_Step = Callable[[Attention], Attention]


def widest(view: View) -> View:
    """Returns the view's origin, or the float32 array that it was cast from."""
    earlier = origin_through_casts(view)
    return earlier if earlier.value.dtype == np.float32 else view.origin()


def multiplier(scaling: Scaling) -> View:
    if scaling.divides:
        return derived(lambda divisor: 1 / divisor, scaling.factor)
    return (
        scaling.factor
        if scaling.factor.value.dtype in FLOATS
        else derived(lambda x: x, scaling.factor)
    )


def _unscaled(view: View) -> tuple[View, float]:
    view = widest(view)
    for scaling in scalings(view) if view.value.dtype in FLOATS else ():
        if scaling.number:
            return widest(scaling.operand), scaling.number
    return view, 1.0


def _first_product(scores: View, keys: list[Axis]) -> Attention:
    views, depth = sides(scores)
    for view in views:
        require(view.value.dtype in FLOATS, f"it works in {view.value.dtype}")
    query, key = views if set(atoms(keys)).isdisjoint(views[0].axes) else views[::-1]
    require(
        set(atoms(keys)).isdisjoint(query.axes),
        "the softmax runs along an axis that both the queries and the keys have",
    )
    (query, query_scale), (key, key_scale) = _unscaled(query), _unscaled(key)
    dot = node_of(scores, "dot_general")
    return Attention(dot, query, key, keys, depth, query_scale * key_scale)


def _times_number(factor: float, a: Attention) -> Attention:
    biases = tuple(bias._replace(factor=bias.factor * factor) for bias in a.biases)
    scaling = {"cap": a.cap * factor} if a.cap else {"scale": a.scale * factor}
    fill = None if a.fill is None else a.fill * factor
    return dataclasses.replace(a, biases=biases, fill=fill, **scaling)  # type: ignore[arg-type]


def _with_fill_as_bias(a: Attention) -> Attention:
    """Moves the mask's fill into a bias, for the same scores. Masked keys are then not skipped."""
    if a.fill is None or (a.fill == 0 and not a.fill_adds):
        return a
    truths, fill = list(map(as_truth, a.conditions)), a.fill

    def filled(*arrays: Array) -> Array:
        holds = (x.astype(bool) == own.wanted for x, own in zip(arrays, truths, strict=True))
        return jnp.where(functools.reduce(operator.and_, holds), 0, np.float32(fill))

    added = [Bias(derived(filled, *(own.view for own in truths)), 1.0, True)] if truths else []
    before = [bias for bias in a.biases if not bias.after_mask]
    biases = (*before, *added, *a.biases[len(before) :])
    if not a.fill_adds:
        return dataclasses.replace(a, biases=biases, fill=0.0)
    biases = tuple(bias._replace(after_mask=False) for bias in biases)
    return dataclasses.replace(a, biases=biases, conditions=(), fill=None, fill_adds=False)


def _times(scaling: Scaling, a: Attention) -> Attention:
    if scaling.number:
        return _times_number(scaling.number, a)
    a, factor = _with_fill_as_bias(a), scaling.factor

    def scaled(view: View) -> View:
        return derived(operator.truediv if scaling.divides else operator.mul, view, factor)

    a = dataclasses.replace(a, biases=tuple(b._replace(view=scaled(b.view)) for b in a.biases))
    if set(factor.axes).isdisjoint(atoms(a.key_axes)):
        if a.cap:
            return dataclasses.replace(a, cap_factors=(*a.cap_factors, multiplier(scaling)))
        return dataclasses.replace(a, score_factors=(*a.score_factors, multiplier(scaling)))
    require(not a.cap, "it scales capped scores by an array that differs for each key")
    require(
        set(factor.axes) <= set(a.key.axes),
        "it scales the scores by an array that differs for each query and key",
    )
    return dataclasses.replace(a, key=scaled(a.key))


def _capped(a: Attention) -> Attention:
    require(not (a.cap or a.biases) and a.fill is None, "it follows a bias, a mask or another cap")
    return dataclasses.replace(a, cap=1.0)


def _masked(choice: Choice, a: Attention) -> Attention:
    added, number = tuple(conditions(choice.condition, choice.wanted)), choice.fill.value.scalar
    fill = None if number is None else float(number)
    if are_among(a.conditions, added):  # The earlier fill is all replaced.
        biases = tuple(bias._replace(after_mask=False) for bias in a.biases)
        a = dataclasses.replace(a, biases=biases, conditions=(), fill=None, fill_adds=False)
    a = _with_fill_as_bias(a) if a.fill_adds else a
    allowed = (*a.conditions, *added)
    if fill is not None and a.fill in (None, fill) and not any(b.after_mask for b in a.biases):
        return dataclasses.replace(a, conditions=allowed, fill=fill)

    def where(wanted: bool, view: View) -> View:
        return derived(
            lambda mask, x: jnp.where(mask.astype(bool) == wanted, x, 0),
            choice.condition.origin(),
            view,
        )

    biases = tuple(
        bias._replace(view=where(choice.wanted, bias.view)) if bias.after_mask else bias
        for bias in _with_fill_as_bias(a).biases
    )
    biases += (Bias(where(not choice.wanted, choice.fill), 1.0, True),)
    return dataclasses.replace(a, biases=biases, conditions=allowed, fill=0.0)


def _plus_where_masked(mask: View, wanted: bool, fill: float, a: Attention) -> Attention:
    allowed = tuple(conditions(mask, wanted))
    if a.fill is None:
        return dataclasses.replace(a, conditions=allowed, fill=fill, fill_adds=True)
    if are_among(allowed, a.conditions) and are_among(a.conditions, allowed):
        return dataclasses.replace(a, fill=a.fill + fill)
    bias = derived(lambda own: jnp.where(own == wanted, 0, np.float32(fill)), mask.origin())
    return dataclasses.replace(a, biases=(*a.biases, Bias(bias, 1.0, True)))


def _added_by(choice: Choice) -> float | None:
    """Reads `where(mask, scores, scores - 1e9)` as the number that it adds."""
    if node := choice.fill.value.made_by("add", "sub"):
        scores, number = choice.fill.operands()
        if number.value.scalar is not None and same(scores, choice.kept):
            return float(number.value.scalar) * (1 if node.name == "add" else -1)
    return None


def _mask_and_rest(bias: View) -> tuple[View, View] | None:
    """Splits a bias `mask + positions`, so the sum is not stored and masked keys are skipped."""
    if (bias := origin_through_casts(bias)).value.made_by("add"):
        with contextlib.suppress(NoMatch):
            for mask, rest in itertools.permutations(bias.operands()):
                low, high = sorted(map(float, known[1:])) if (known := two_valued(mask)) else (0, 0)
                if low < _ABSORBING and high == 0:
                    return mask, rest
    return None


def _plus(bias: View, sign: float, a: Attention) -> Attention:
    known = two_valued(bias)
    if known and 0 in (known.when_false, known.when_true):
        fill = sign * (float(known.when_false) + float(known.when_true))
        return _plus_where_masked(known.condition, bool(known.when_true == 0), fill, a)
    if parts := _mask_and_rest(bias):
        return _plus(parts[0], sign, _plus(parts[1], sign, a))
    bias, factor = _unscaled(bias)
    return dataclasses.replace(a, biases=(*a.biases, Bias(bias, sign * factor, a.fill is not None)))


def _subtracted_from(bias: View, a: Attention) -> Attention:
    return _plus(bias, 1.0, _times_number(-1.0, a))


def _zero() -> View:
    return View(Value(jax.typeof(np.float32(0)), constant=np.float32(0)), [])


def _readings(scores: View) -> Iterator[tuple[View, _Step]]:
    """Yields each operand that may be the earlier scores, with what this step does to them."""
    for scaling in scalings(scores):
        if not scaling.divides and is_zero_or_one(scaling.factor):
            yield scaling.operand, functools.partial(_masked, Choice(*scaling[:2], True, _zero()))
        else:
            yield scaling.operand, functools.partial(_times, scaling)
    for choice in choices(scores):
        if (fill := _added_by(choice)) is not None:
            yield (
                choice.kept,
                functools.partial(_plus_where_masked, choice.condition, choice.wanted, fill),
            )
    for choice in choices(scores):
        yield choice.kept, functools.partial(_masked, choice)
    if node := scores.value.made_by("tanh", "neg"):
        step = _capped if node.name == "tanh" else functools.partial(_times_number, -1.0)
        yield scores.operands()[0], step
    if node := scores.value.made_by("add", "sub"):
        (a, b), adds = scores.operands(), node.name == "add"
        yield a, functools.partial(_plus, b, 1.0 if adds else -1.0)
        yield (
            b,
            functools.partial(_plus, a, 1.0) if adds else functools.partial(_subtracted_from, a),
        )


def _read(scores: View, keys: list[Axis], budget: Iterator[int]) -> Attention:
    require(next(budget, None) is not None, f"its scores take more than {_MOST_STEPS} steps")
    node, refusal = (scores := in_any_float(scores)).value.node, None
    if not node:
        raise NoMatch
    try:
        if is_product(node):
            return _first_product(scores, keys)
        readings = list(_readings(scores))
    except NoMatch as error:
        raise Refusal.of(node, error) from None
    for operand, step in readings:
        if set(operand.axes) == set(scores.axes) and maker_behind(operand.value, "dot_general"):
            try:
                return step(_read(operand, keys, budget))
            except NoMatch as error:
                refusal = refusal or Refusal.of(node, error)
    raise refusal or Refusal(node, "fused attention has no such step before its softmax")


def read_scores(scores: View, keys: list[Axis]) -> Attention:
    """Reads `scores`, the input of a softmax along `keys`, as an `Attention`."""
    return _read(scores, keys, iter(range(_MOST_STEPS)))
