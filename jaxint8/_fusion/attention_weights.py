"""Reads attention's weights, from the product with the values back to the softmax.

Factors and masks on the weights move to the result or to the values, unless they differ for each
query and key. Then only the mask that the scores had can be fused.
"""

import contextlib
import dataclasses
import operator
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxint8._fusion.attention_call import Attention
from jaxint8._fusion.derived import derived
from jaxint8._fusion.masks import Relation, Truth, are_among, as_truth, conditions, is_zero_or_one
from jaxint8._fusion.scores import multiplier, read_scores, widest
from jaxint8._fusion.sinks import Sink
from jaxint8._fusion.softmax import log_softmax_input, normalises, unshifted, without_shift
from jaxint8._fusion.steps import (
    Refusal,
    Scaling,
    choices,
    in_any_float,
    maker_behind,
    node_of,
    scalings,
)
from jaxint8._graph.graph import Node
from jaxint8._graph.views import Axis, NoMatch, View, atoms, require
from jaxint8._numerics.arrays import Array

_MOST_STEPS = 16


class _Step(NamedTuple):
    """A scaling of the weights, or a condition without which they are zero."""

    node: Node
    work: Scaling | Truth | Relation


class Weighing(NamedTuple):
    """An attention and its values. `divides_late` means the softmax divides after the matmul."""

    attention: Attention
    value: View
    divides_late: bool


def _back_to_powers(weights: View) -> tuple[View, list[_Step]]:
    """Walks back from the weights to the `exp`, or to a slice that drops a sink.

    Returns that result and the steps after it, last first.
    """
    steps: list[_Step] = []
    for _ in range(_MOST_STEPS):
        if not (node := (weights := in_any_float(weights)).value.node):
            break
        if node.name == "exp" or (node.moves and node.moves[0].cuts):
            return weights, steps
        scaling = next((s for s in scalings(weights) if maker_behind(s.operand.value, "exp")), None)
        choice = next((c for c in choices(weights) if c.fill.value.scalar == 0), None)
        if scaling and not scaling.divides and is_zero_or_one(scaling.factor):
            steps += [_Step(node, own) for own in conditions(scaling.factor)]
        elif scaling:
            steps += [_Step(node, scaling)] if scaling.number != 1 else []
        elif choice:
            steps += [_Step(node, own) for own in conditions(choice.condition, choice.wanted)]
        else:
            raise Refusal(node, "fused attention has no such step after its softmax")
        weights = scaling.operand if scaling else choice.kept  # type: ignore[union-attr]
    raise NoMatch(f"its weights take more than {_MOST_STEPS} steps")


def _softmax(powers: View, steps: list[_Step]) -> tuple[View, list[Axis], _Step | None, bool]:
    """Returns the softmax's input, axes and dividing step, and whether it uses `logsumexp`."""
    assert powers.value.node
    (exponent,) = powers.operands()
    with contextlib.suppress(NoMatch):
        x, axes, is_rounded = log_softmax_input(exponent)
        return x, axes, None, is_rounded
    try:
        x, axes = unshifted(exponent)
    except NoMatch:
        reason = "its softmax does not first subtract the largest score"
        raise Refusal(powers.value.node, reason) from None
    for step in reversed(steps):
        if not isinstance(step.work, Scaling):
            raise Refusal(step.node, "it masks the softmax's exponentials, and not the scores")
        if normalises(step.work, powers, x, axes):
            return x, axes, step, False
    node = steps[-1].node if steps else powers.value.node
    raise Refusal(node, "its softmax does not divide by the plain sum of the exponentials")


def _without_rows(a: Attention, hidden: Truth) -> Attention:
    """Zeroes whole rows with a sink above every score, which works even on a row of NaN."""

    def sink(mask: Array, earlier: Array | float = -np.inf) -> Array:
        return jnp.where(mask.astype(bool) == hidden.wanted, earlier, np.finfo(np.float32).max)

    return dataclasses.replace(a, sink=derived(sink, hidden.view, *([a.sink] if a.sink else [])))


def _moved(weighing: Weighing, step: _Step, value_axes: list[Axis]) -> Weighing:
    a, work = weighing.attention, step.work
    if isinstance(work, Scaling):
        factor, fits = multiplier(work), True
        reason = "it scales each weight by its own factor, as dropout does"
        if set(factor.axes).isdisjoint(atoms(a.key_axes)):
            a = dataclasses.replace(a, result_factors=(*a.result_factors, factor))
            return weighing._replace(attention=a)
    else:
        view, wanted = truth = as_truth(work)
        if set(view.axes).isdisjoint(atoms(a.key_axes)):
            return weighing._replace(attention=_without_rows(a, truth))
        factor = derived(lambda mask: mask.astype(bool) == wanted, view)
        # A row whose scores are all -inf has weights of NaN, which values of zero would not hide.
        fits = not a.biases and (a.fill != -np.inf or a.zeroes_masked)
        reason = "it hides other weights than the mask of the scores does, as dropout does"
    if not (fits and set(factor.axes) <= set(atoms(value_axes))):
        raise Refusal(step.node, reason)
    return weighing._replace(value=derived(operator.mul, weighing.value, factor))


def read_weights(weights: View, keys: list[Axis], value: View, late: Scaling | None) -> Weighing:
    """Reads the weights as an attention's softmax, or raises `NoMatch`.

    `keys` are the axes that the second matmul sums over, and `late` is a scaling of its result.
    """
    powers, steps = _back_to_powers(weights)
    sink, inner = None, list[_Step]()
    if not powers.value.made_by("exp"):
        sink, whole = Sink.dropped_by(powers, keys)
        powers, inner = _back_to_powers(whole)
        steps += inner
        node_of(powers, "exp")
    assert powers.value.node
    last = [_Step(powers.value.node, late)] if late else []
    scores, axes, division, is_rounded = _softmax(powers, last + steps)
    scores = without_shift(scores, axes)
    logit = None
    if sink:
        # A factor that still has the sink's place would not fit the keys.
        require(all(step is division for step in inner) and atoms(axes) == atoms([sink.axis]))
        (scores, logit), axes = sink.parts(scores), keys
    if set(atoms(axes)) != set(atoms(keys)):
        reason = "its softmax is not along the axis that the product with the values sums over"
        raise Refusal(powers.value.node, reason)
    a = dataclasses.replace(read_scores(scores, axes), sink=logit)
    rest = [step for step in steps if step is not division]

    hiding = [step.work for step in rest if not isinstance(step.work, Scaling)]
    if a.conditions and are_among(a.conditions, hiding):
        a = dataclasses.replace(a, zeroes_masked=True)
        rest = [
            s for s in rest if isinstance(s.work, Scaling) or not are_among([s.work], a.conditions)
        ]
    # Beside a large fill, `logsumexp` loses the logarithm, and the weights do not sum to one.
    if is_rounded and (a.biases or not (a.fill in (None, -np.inf) or a.zeroes_masked)):
        raise Refusal(powers.value.node, "`logsumexp` gives masked rows other weights than softmax")
    weighing = Weighing(a, widest(value), any(step is division for step in last))
    for step in reversed(rest):
        weighing = _moved(weighing, step, value.axes)
    return weighing
