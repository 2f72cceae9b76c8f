"""Rules: a product whose logits are only reduced never stores them."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxint8._fusion.masks import two_valued
from jaxint8._fusion.replacement import dense_operands, typed_as
from jaxint8._fusion.softmax import node_of, reduced_axes, unshifted
from jaxint8._graph.graph import Graph, Node, Value, feeds_only
from jaxint8._graph.views import AxisLayout, NoMatch, View, atoms, new_axes, require
from jaxint8._numerics.arrays import Array
from jaxint8._ops import checks
from jaxint8._ops.heads import apply_log_prob, apply_top_k

_MOST_CANDIDATES = 256  # The streaming head keeps a heap, which loses to a sort beyond this.


def _replace(
    graph: Graph,
    last: Node,
    logits: Value,
    width: Any,
    kind: str,
    head: Callable[..., Sequence[Array]],
    *others: Value,
) -> None:
    """`head(x, product, *others)` takes the place of all between the product and `last`."""
    dense = logits.source.node
    if not (dense and (operands := dense_operands(dense))):
        raise NoMatch
    x, residual, product = operands
    require(residual is None and dense.params["use"].operation.activation is None)
    require(product.weights.shape[1] == width and feeds_only(dense, last))
    values, structure = jax.tree.flatten((x, product, *others))

    def run(*arrays: Array) -> list[Array]:
        return list(map(typed_as, last.outputs, head(*jax.tree.unflatten(structure, arrays))))

    graph.replace(last, Node(kind, values, run, fused={kind: 1}))


def fuse_top_k(graph: Graph, node: Node, backend: str) -> None:
    require(node.name in ("top_k", "argmax"))
    (logits,), k = node.inputs, node.params.get("k", 1)
    (axis,) = node.params.get("axes") or (node.params["axis"],)
    require(isinstance(k, int) and 1 <= k <= _MOST_CANDIDATES)
    require(all(size == 1 for size in logits.shape[axis:][1:]))

    def head(x: Array, product: Any) -> Sequence[Array]:
        return apply_top_k(x, product, k)[-len(node.outputs) :]

    _replace(graph, node, logits, logits.shape[axis], node.name, head)


def _picks_one_in_each_row(gather: Node) -> bool:
    (table, targets), params = gather.inputs, gather.params
    numbers, rows = params["dimension_numbers"], table.shape[:-1]
    pairs = sorted(
        zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True)
    )
    return (
        numbers.start_index_map == (len(rows),)
        and all(size == 1 for size in params["slice_sizes"])
        and all(size == 1 or at in numbers.operand_batching_dims for at, size in enumerate(rows))
        and [own for _, own in pairs] == sorted(numbers.start_indices_batching_dims)
        and targets.size * table.shape[-1] == table.size
        and (params["mode"].name != "FILL_OR_DROP" or np.isnan(params["fill_value"]))
    )


def _summed_logits(total: View, rows: AxisLayout, columns: AxisLayout) -> Value:
    """Reads `logsumexp(x)` along the columns as x."""
    total, shift = total.origin(), None
    if total.value.made_by("add"):
        a, b = (operand.origin() for operand in total.operands())
        total, shift = (a, b) if a.value.made_by("log") else (b, a)
    node_of(total, "log")
    total = total.operands()[0].origin()
    total = total.operands()[0].origin() if total.value.made_by("abs") else total
    powers = View(node_of(total, "reduce_sum").inputs[0].source, atoms(rows, columns))
    node_of(powers, "exp")
    require(reduced_axes(total, "reduce_sum", powers) == atoms(columns))
    shifted = powers.operands()[0].origin(False, False)
    x, axes = unshifted(shifted, guarded=True)
    require(axes == atoms(columns))
    if shift is None:
        return shifted.value
    require(shift.value is shifted.operands()[1].origin().value and shift.axes == atoms(rows))
    return x.value.source


def _replace_log_prob(
    graph: Graph,
    last: Node,
    x: View,
    columns: AxisLayout,
    targets: Value,
    pick: Callable[..., Array],
) -> None:
    """`pick(log_prob, targets)` has a function from targets to their log-probabilities."""
    if x.value.source.made_by("sub"):  # A shift changes no log-softmax.
        x, axes = unshifted(x, guarded=True)
        require(axes == atoms(columns))

    def head(x: Array, product: Any, targets: Array) -> list[Array]:
        targets = checks.int32("targets", targets.reshape(x.shape[:-1]), x.shape[:-1])
        return [pick(functools.partial(apply_log_prob, x, product), targets)]

    width = math.prod(axis.size for axis in columns)
    _replace(graph, last, x.value, width, "log_prob", head, targets)


def _log_softmax_input(table: View, rows: AxisLayout, columns: AxisLayout) -> View:
    node_of(table, "sub")
    x, total = table.operands()
    require(x.axes == table.axes and _summed_logits(total, rows, columns) is x.value.source)
    return x


def fuse_log_prob(graph: Graph, gather: Node, backend: str) -> None:
    """`log_softmax(x)[target]`, or the difference of `x[target]` and `logsumexp(x)`."""
    require(gather.name == "gather" and gather.outputs[0].dtype == np.float32)
    require(gather.inputs[0].shape and _picks_one_in_each_row(gather))
    shape, clips = gather.inputs[0].shape, gather.params["mode"].name != "FILL_OR_DROP"
    rows, columns = new_axes(*shape[:-1]), new_axes(shape[-1])
    x, last, sign = View(gather.inputs[0].source, rows + columns), gather, 1
    if x.value.made_by("sub"):
        x = _log_softmax_input(x, rows, columns)
    else:
        picked = View(gather.outputs[0], rows).onward()
        require(len(picked.value.users) == 1 and picked.axes == atoms(rows))
        (last,) = picked.value.users
        require(last.name == "sub")
        sign = 1 if last.inputs[0] is picked.value else -1
        total = View(last.outputs[0], rows).operands()[sign > 0]
        require(_summed_logits(total, rows, columns) is x.value)

    def pick(log_prob: Callable[[Array], Array], targets: Array) -> Array:
        return sign * log_prob(jnp.clip(targets, 0, shape[-1] - 1) if clips else targets)

    _replace_log_prob(graph, last, x, columns, gather.inputs[1], pick)


def _hot_targets(labels: View, rows: AxisLayout, columns: AxisLayout) -> Value:
    """Reads `one_hot(targets)` as the targets."""
    known = two_valued(labels)
    if not (known and known[1:] == (0, 1) and known.condition.value.made_by("eq")):
        raise NoMatch
    targets, counted = (side.origin() for side in known.condition.operands())
    targets, counted = (counted, targets) if targets.value.made_by("iota") else (targets, counted)
    require(counted.dimensions[node_of(counted, "iota").params["dimension"]] == atoms(columns))
    require(targets.axes == atoms(rows) and targets.value.dtype in (np.int32, np.int64))
    return targets.value


def fuse_one_hot(graph: Graph, total: Node, backend: str) -> None:
    """`sum(one_hot(targets) * log_softmax(x))`."""
    require(total.name == "reduce_sum" and total.outputs[0].dtype == np.float32)
    shape, axes = total.inputs[0].shape, total.params["axes"]
    require(len(shape) - 1 in axes)
    rows, columns = new_axes(*shape[:-1]), new_axes(shape[-1])
    terms = View(total.inputs[0].source, rows + columns)
    node_of(terms, "mul")
    a, b = (operand.origin(False, False) for operand in terms.operands())
    table, labels = (a, b) if a.value.made_by("sub") else (b, a)
    require(table.axes == terms.axes)

    def pick(log_prob: Callable[[Array], Array], targets: Array) -> Array:
        # XLA turns a product with booleans into a choice, so a logit of -inf gives no NaN.
        picked = jnp.where((targets >= 0) & (targets < shape[-1]), log_prob(targets), 0)
        return picked.reshape(*shape[:-1], 1).sum(axes)

    x = _log_softmax_input(table, rows, columns)
    _replace_log_prob(graph, total, x, columns, _hot_targets(labels, rows, columns), pick)
