"""The one table of what each primitive does to the axes of its operands.

Everything that follows an array through a program asks here: the views of the fusion rules, the
strides of weights and caches, the transposes that cancel, and the formulas of recurrent cells.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import jax

from jaxint8._graph.marks import mark_p
from jaxint8._numerics.window import POOL_PARAMETERS
from jaxint8._program.ops import OP_OF_PRIMITIVE

if TYPE_CHECKING:
    from jaxint8._graph.graph import Node

COPIES = ("copy", "stop_gradient", "name", "pvary", mark_p.name)
# Copies that set an array's device, sharding or layout.
PLACEMENTS = ("device_put", "sharding_constraint", "reshard", "layout_constraint")
# Operands are scalars or have the result's rank, and repeat along their axes of one.
ELEMENT_WISE = {
    *OP_OF_PRIMITIVE,
    *("neg", "square", "integer_pow", "clamp", "round", "convert_element_type", *COPIES),
}
# The parameters that have an entry for each axis, and those that name one.
_BY_AXIS = {
    "reduce_window_max": POOL_PARAMETERS,
    "reduce_window_sum": POOL_PARAMETERS,
    "pad": ("padding_config",),
    "slice": ("start_indices", "limit_indices", "strides"),
}
_AXIS = {"split": "axis", "concatenate": "dimension"}
REDUCTIONS = ("reduce_sum", "reduce_max")


class Cut(NamedTuple):
    """Keeps `count` elements of an axis. A traced `start` is a `Value`, not yet clamped."""

    axis: int
    start: Any
    count: Any
    step: int = 1


class Move(NamedTuple):
    """How one output is made of the elements of the first input.

    The input is cut and flipped. Its axes are then placed to give `shape`, and that array is
    reshaped to the output's shape. The last step is idle unless axes are merged or split.

    Attributes:
        axes: For each axis of `shape`, the input's axis. It is None for a new or a repeated one.
            An axis of the input that is not listed has a size of one.
    """

    axes: tuple[int | None, ...]
    shape: tuple[Any, ...]
    cuts: tuple[Cut, ...] = ()
    flips: tuple[int, ...] = ()

    @property
    def repeats(self) -> bool:
        return any(a is None and size != 1 for a, size in zip(self.axes, self.shape, strict=True))

    @property
    def reorders(self) -> bool:
        pairs = zip(self.axes, self.shape, strict=True)
        moved = [axis for axis, size in pairs if axis is not None and size != 1]
        return moved != sorted(moved)

    def placed(self, by_axis: Sequence[Any], new: Any = None) -> list[Any]:
        """Turns a list with an entry for each input axis into one for each axis of `shape`."""
        return [new if axis is None else by_axis[axis] for axis in self.axes]


def _transposed(shape: Sequence[Any], order: Iterable[int]) -> Move:
    order = tuple(order)
    return Move(order, tuple(shape[axis] for axis in order))


def _reshaped(move: Move, shape: Sequence[Any]) -> Move:
    """Appends a reshape to the move, if that only adds or drops size-1 axes."""
    kept = [(axis, size) for axis, size in zip(move.axes, move.shape, strict=True) if size != 1]
    if tuple(shape) == move.shape or [n for _, n in kept] != [n for n in shape if n != 1]:
        return move
    axes = tuple(None if size == 1 else kept.pop(0)[0] for size in shape)
    return move._replace(axes=axes, shape=tuple(shape))


def _cut(node: "Node", *cuts: Cut) -> Move:
    shape = list(node.inputs[0].shape)
    cuts = tuple(cut for cut in cuts if cut.count != shape[cut.axis])
    for cut in cuts:
        shape[cut.axis] = cut.count
    return Move(tuple(range(len(shape))), tuple(shape), cuts)


def _same(node: "Node") -> list[Move]:
    return [_cut(node)]


def _reshape(node: "Node") -> list[Move]:
    shape = node.inputs[0].shape
    return [_transposed(shape, node.params["dimensions"] or range(len(shape)))]


def _transpose(node: "Node") -> list[Move]:
    return [_transposed(node.inputs[0].shape, node.params["permutation"])]


def _reverse(node: "Node") -> list[Move]:
    return [_cut(node)._replace(flips=tuple(node.params["dimensions"]))]


def _broadcast(node: "Node") -> list[Move]:
    """Reads a broadcast, which also transposes if its `broadcast_dimensions` do not ascend."""
    given, shape = node.inputs[0].shape, node.outputs[0].shape
    places = enumerate(node.params["broadcast_dimensions"])
    kept = {place: axis for axis, place in places if given[axis] == shape[place]}
    return [Move(tuple(map(kept.get, range(len(shape)))), shape)]


def _tile(node: "Node") -> list[Move]:
    pairs = list(enumerate(zip(node.params["reps"], node.inputs[0].shape, strict=True)))
    axes = tuple(own for axis, _ in pairs for own in (None, axis))
    return [Move(axes, tuple(size for _, sizes in pairs for size in sizes))]


def _slice(node: "Node") -> list[Move]:
    shape, params = node.outputs[0].shape, node.params
    steps = params["strides"] or [1] * len(shape)
    return [_cut(node, *map(Cut, range(len(shape)), params["start_indices"], shape, steps))]


def _dynamic_slice(node: "Node") -> list[Move]:
    cuts = []
    for axis, (whole, count) in enumerate(
        zip(node.inputs[0].shape, node.outputs[0].shape, strict=True)
    ):
        start: Any = node.inputs[1 + axis]
        if start.scalar is not None and isinstance(whole - count, int):
            start = min(max(int(start.scalar), 0), whole - count)
        cuts.append(Cut(axis, start, count))
    return [_cut(node, *cuts)]


def _split(node: "Node") -> list[Move]:
    sizes = node.params.get("sizes") or [1] * len(node.outputs)
    return [_cut(node, Cut(node.params["axis"], sum(sizes[:at]), n)) for at, n in enumerate(sizes)]


def _gather(node: "Node") -> list[Move]:
    """Reads a gather that copies its operand, such as `take(x, 0)` along a size-1 axis."""
    table, indices = node.inputs
    is_whole = tuple(node.params["slice_sizes"]) == table.shape
    is_copy = is_whole and indices.scalar == 0 and node.outputs[0].size == table.size
    return _same(node) if is_copy else []


_MOVES: dict[str, Callable[["Node"], list[Move]]] = {
    **dict.fromkeys((*COPIES, *PLACEMENTS, "convert_element_type", "squeeze"), _same),
    "reshape": _reshape,
    "transpose": _transpose,
    "broadcast_in_dim": _broadcast,
    "tile": _tile,
    "rev": _reverse,
    "slice": _slice,
    "dynamic_slice": _dynamic_slice,
    "split": _split,
    "unstack": _split,
    "gather": _gather,
}


def is_array(value: Any) -> bool:
    """Whether the value is an array, and not a token or a Ref, which also has a shape."""
    return isinstance(value.aval, jax.core.ShapedArray)


def moves_of(node: "Node") -> list[Move]:
    """Returns a `Move` for each output of a node that only rearranges or casts, or else []."""
    if node.name not in _MOVES or not all(map(is_array, (*node.inputs, *node.outputs))):
        return []
    moves = _MOVES[node.name](node)
    if len(moves) != len(node.outputs):  # `device_put` may take several arrays.
        return []
    return [_reshaped(move, out.shape) for move, out in zip(moves, node.outputs, strict=True)]


def ranks(numbers: Sequence[int]) -> list[int]:
    """Returns each number's position in sorted order."""
    return list(map(sorted(numbers).index, numbers))


def inverse(order: Sequence[int]) -> list[int]:
    return list(map(list(order).index, range(len(order))))


def before_transpose(node: "Node", order: Sequence[int]) -> tuple[dict[str, Any], list[int]] | None:
    """Moves a node in front of the transpose by `order` that each of its operands went through.

    Returns its parameters there, and the transpose that its results then need. None if unknown.
    """
    name, params, result = node.name, dict(node.params), list(order)
    if name not in (*ELEMENT_WISE, *_BY_AXIS, *_AXIS, *REDUCTIONS):
        return None
    for key in _BY_AXIS.get(name, ()):
        params[key] = params[key] and tuple(params[key][axis] for axis in inverse(order))
    if name in _AXIS:
        params[_AXIS[name]] = order[params[_AXIS[name]]]
    if name in REDUCTIONS:
        params["axes"] = tuple(sorted(order[axis] for axis in params["axes"]))
        result = ranks([axis for axis in order if axis not in params["axes"]])
    return params, result
