"""Rules that fuse an output matmul with the top-k, argmax or log-probability of its logits."""

import contextlib
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxint8._fusion.logits import Logits, Step, steps_behind
from jaxint8._fusion.masks import two_valued
from jaxint8._fusion.replacement import dense_operands, typed_as
from jaxint8._fusion.softmax import log_softmax_input, logsumexp_input, without_shift
from jaxint8._fusion.steps import followers, maker_behind, node_of
from jaxint8._graph.casts import FLOATS, uncast
from jaxint8._graph.graph import Graph, Node, Value, feeds_only
from jaxint8._graph.views import AxisLayout, NoMatch, View, atoms, new_axes, require
from jaxint8._numerics.arrays import Array
from jaxint8._ops import checks
from jaxint8._ops.heads import Adjustment, LogProb, TopK, adjusted_head
from jaxint8._ops.operation import operation_p

_MOST_CANDIDATES = 256  # The streaming head keeps a heap, which loses to a sort beyond this.


class _Head(NamedTuple):
    """A reduction of logits, whose results are `compute(call, *others)`.

    `call(operation, *targets)` runs the fused matmul and reduction.
    """

    kind: str
    compute: Callable[..., Sequence[Array]]
    others: tuple[Value, ...] = ()


def _product_behind(logits: Value) -> Node:
    dense = maker_behind(logits, operation_p.name)
    if not (dense and (operands := dense_operands(dense))):
        raise NoMatch
    require(operands[1] is None and dense.params["use"].operation.activation is None)
    return dense


def _replace(
    graph: Graph, last: Node, logits: Value, width: Any, head: _Head, later: Sequence[Step] = ()
) -> None:
    """Replaces everything from the matmul to `last` with the fused head.

    `later` are the steps that select rows after a log-softmax of the logits, last first.
    """
    dense = _product_behind(logits)
    require(feeds_only(dense, last))
    require(not any(own.node in followers(dense, last) for own in head.others))
    steps = [*later, *(step for step, _ in steps_behind(logits, width, dense, last))][::-1]
    # A row that a gather fills is NaN throughout, and an earlier mask would not leave it so.
    names = [step.node.name for step in steps]
    require("gather" not in itertools.dropwhile("select_n".__ne__, names))
    (x, _, product), backend = dense_operands(dense), dense.params["use"].backend
    values, structure = jax.tree.flatten((x, product, [s.values for s in steps], head.others))

    def run(*arrays: Array) -> list[Array]:
        x, product, operands, others = jax.tree.unflatten(structure, arrays)
        own = Logits(jnp.asarray(x), Adjustment(range(product.weights.shape[1])))
        for step, given in zip(steps, operands, strict=True):
            own = step.apply(own, *given)

        def call(operation: LogProb | TopK, *targets: Array) -> Sequence[Array]:
            return adjusted_head(operation, own.x, product, own.adjustment, backend, *targets)

        return list(map(typed_as, last.outputs, head.compute(call, *others)))

    params = {"steps": names}
    graph.replace(last, Node(head.kind, values, run, params, fused={head.kind: 1}))


def fuse_top_k(graph: Graph, node: Node, backend: str) -> None:
    require(node.name in ("top_k", "argmax"))
    (logits,), k = node.inputs, node.params.get("k", 1)
    (axis,) = node.params.get("axes") or (node.params["axis"],)
    require(isinstance(k, int) and 1 <= k <= _MOST_CANDIDATES)
    require(all(size == 1 for size in logits.shape[axis:][1:]))
    head = _Head(node.name, lambda call: call(TopK(k))[-len(node.outputs) :])
    _replace(graph, node, logits, logits.shape[axis], head)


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
        and (params["mode"].name != "FILL_OR_DROP" or np.isnan(float(params["fill_value"])))
    )


def _log_prob(targets: Value, pick: Callable[..., Array]) -> _Head:
    """Returns a head that computes `pick(log_prob, targets)`, where `log_prob` is a function."""

    def compute(call: Callable[..., Sequence[Array]], targets: Array) -> list[Array]:
        def log_prob(own: Array) -> Array:
            return call(LogProb(), own)[0].reshape(own.shape)

        return [pick(log_prob, checks.int32("targets", targets, targets.shape))]

    return _Head("log_prob", compute, (targets,))


def _logits(x: View, axes: AxisLayout, rows: AxisLayout, columns: AxisLayout) -> Value:
    """Returns the logits that a log-softmax along `axes` reads. Those must be the columns."""
    x = without_shift(x, axes)
    require(atoms(axes) == atoms(columns) and x.axes == atoms(rows, columns))
    return x.value


def _before_selections(table: Value, last: Node) -> tuple[Value, list[Step]]:
    """Walks back over row selections, as in `log_softmax(x)[:, :-1]`, and lists them last first."""
    dense, steps = _product_behind(table), list[Step]()
    with contextlib.suppress(NoMatch):
        for step, earlier in steps_behind(uncast(table), table.shape[-1], dense, last):
            require(step.selects_rows)
            table, steps = earlier, [*steps, step]
    return uncast(table), steps


def fuse_log_prob(graph: Graph, gather: Node, backend: str) -> None:
    """Fuses `log_softmax(x)[target]`, or the difference of `x[target]` and `logsumexp(x)`."""
    require(gather.name == "gather" and gather.outputs[0].dtype in FLOATS)
    require(gather.inputs[0].shape and _picks_one_in_each_row(gather))
    shape, clips = gather.inputs[0].shape, gather.params["mode"].name != "FILL_OR_DROP"
    table, later = _before_selections(gather.inputs[0], gather)
    last, sign, columns = gather, 1, new_axes(shape[-1])
    try:
        rows = new_axes(table.size // shape[-1])
        x, axes, _ = log_softmax_input(View(table, rows + columns))
    except NoMatch:
        rows, later = new_axes(*shape[:-1]), []
        picked = View(gather.outputs[0], rows).onward()
        require(len(picked.value.users) == 1 and picked.axes == atoms(rows))
        (last,) = picked.value.users
        require(last.name == "sub")
        sign = 1 if last.inputs[0] is picked.value else -1
        total = View(last.outputs[0], rows).operands()[sign > 0]
        x, axes, _ = logsumexp_input(total, View(gather.inputs[0], rows + columns))

    def pick(log_prob: Callable[[Array], Array], targets: Array) -> Array:
        return sign * log_prob(jnp.clip(targets, 0, shape[-1] - 1) if clips else targets)

    head = _log_prob(gather.inputs[1], pick)
    _replace(graph, last, _logits(x, axes, rows, columns), shape[-1], head, later)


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
    """Fuses `sum(one_hot(targets) * log_softmax(x))`."""
    require(total.name == "reduce_sum" and total.outputs[0].dtype in FLOATS)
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

    x, along, _ = log_softmax_input(table)
    head = _log_prob(_hot_targets(labels, rows, columns), pick)
    _replace(graph, total, _logits(x, along, rows, columns), shape[-1], head)
