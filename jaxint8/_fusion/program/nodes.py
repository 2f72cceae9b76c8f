"""Reads each node that a program can hold as stages. Any other raises `NoMatch` with the reason."""

import functools
import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxint8._fusion.program.elements import element_steps, is_element_wise
from jaxint8._fusion.program.float_layers import float_layer
from jaxint8._fusion.program.operands import Operands, Shape
from jaxint8._fusion.program.rearranging import WIDEST, channels_in_rows, joined_channels
from jaxint8._graph.casts import FLOATS, is_idle_cast, uncast
from jaxint8._graph.graph import Node, Value
from jaxint8._graph.strided import Strided
from jaxint8._graph.views import NoMatch, View, atoms, new_axes, require
from jaxint8._numerics.window import MOST_AXES, POOL_PARAMETERS, Window
from jaxint8._ops.conv import Conv
from jaxint8._ops.dense import Dense
from jaxint8._ops.operation import operation_p
from jaxint8._ops.product import Product, is_foreign
from jaxint8._ops.program_call import multiplication
from jaxint8._ops.weights import Unpacked
from jaxint8._program.program import PLACE, Buffer, Head, Stage, constant, new_buffer, one_step

_POOLS = {"reduce_window_max": Head.MAX, "reduce_window_sum": Head.SUM}
_REDUCTIONS = {"reduce_max": Head.MAX, "reduce_sum": Head.SUM}
_OTHER_AXES = "it does not work along the pixels or channels of one image or row"


class LayerNode(NamedTuple):
    """A product or a convolution on floats, whose arrays are values of the graph."""

    x: Value
    residual: Value | None
    product: Product
    activation: str | None
    window: Window | None
    batch: tuple[Any, ...]


def layer_of(node: Node) -> LayerNode:
    require(node.name == operation_p.name)
    use, out = node.params["use"], node.outputs[0]
    require(isinstance(use.operation, Conv | Dense), "it runs as a separate call")
    (x, residual), (product,) = use.unflatten(node.inputs)
    require(use.backend != "xla" and out.dtype == np.float32 and out.size != 0)
    require(not isinstance(product.weights, Unpacked))
    window = getattr(use.operation, "window", None)
    if product.in_float is not None:  # Repacking would drop the stamp that says which.
        require(
            not (window or is_foreign(product.weights)), "one of its stacked layers is in float"
        )
    if not window:
        require(x.scale is None and x.values.size != 0, "its input is already quantized")
        x = x.values
    own = product._replace(source=None, in_float=None)
    return LayerNode(x, residual, own, use.operation.activation, window, x.shape[: use.axes])


def _layer(p: Operands, node: Node) -> Buffer:
    x, residual, product, activation, window, batch = layer_of(node)
    out, (rows, rest) = node.outputs[0], divmod(math.prod(batch), p.items)
    require(
        rest == 0 and isinstance(rows, int) and (rows == 1 or not window),
        "its batch differs from the fused call's",
    )
    pixels = (math.prod(window.sizes), math.prod(window.outputs)) if window else (rows, rows)
    shape = pixels[1], out.shape[-1]
    image, y = p.whole(x, (pixels[0], x.shape[-1])), new_buffer(p.numbers, *shape)
    p.needed += jax.tree.leaves(product)
    p.stages.append(multiplication(node.position, product, image, y, window))
    y = p.step(activation, shape, y) if activation else y
    return p.step("add", shape, y, p.whole(residual, shape)) if residual else y


def _first_fit(p: Operands, read: Callable[[Shape], Buffer], shapes: Iterable[Shape]) -> Buffer:
    marks, refusal = [(own, len(own)) for own in (p.stages, p.read, p.needed)], None
    for shape in dict.fromkeys(shapes):
        try:
            return read(shape)
        except NoMatch as error:
            refusal = refusal or error
            for own, length in marks:
                del own[length:]
    raise refusal or NoMatch


def _unbroadcast(value: Value) -> Value:
    node = (value := uncast(value)).node
    return _unbroadcast(node.inputs[0]) if node and node.move else value


def _element_wise(p: Operands, node: Node) -> Buffer:
    out = node.outputs[0]
    size, origins = p.item_size(out), list(map(_unbroadcast, node.inputs))
    made = sorted((p.made[own].shape for own in origins if own in p.made), key=math.prod)[::-1]
    whole = [own for own in origins if own.size == out.size and own.scalar is None]
    if made and math.prod(made[0]) == size:
        shapes = [own for own in made if math.prod(own) == size]
    else:
        shapes = [shape for own in whole for shape in p.shapes_of(own)]
        shapes += [(pixels, size // pixels) for pixels, _ in made if size % pixels == 0]
    shapes += p.shapes_of(out)

    def read(shape: Shape) -> Buffer:
        split = p.split(shape)
        operands = [p.operand(view, split) for view in split.view(out).operands()]
        require(p.read)
        return element_steps(node, operands, lambda op, *own: p.step(op, shape, *own))

    return _first_fit(p, read, shapes)


def _cast(p: Operands, node: Node) -> Buffer:
    """Reads a cast as a copy. Other steps look through it, so it runs only as a result."""
    source = uncast(node.inputs[0])
    require(source in p.made)
    return p.step("copy", p.made[source].shape, p.floats(source, p.made[source].shape))


def _pool(p: Operands, node: Node) -> Buffer:
    (x,), params = node.inputs, node.params
    require(x.dtype in FLOATS, "its arrays are not floats")
    leads = [n for n in range(len(x.shape)) if math.prod(x.shape[:n]) == p.items]
    require(leads and all(isinstance(size, int) for size in x.shape[leads[0] :]), _OTHER_AXES)
    if node.name in _REDUCTIONS:
        taps = [size if axis in params["axes"] else 1 for axis, size in enumerate(x.shape)]
        axes = [(own, 1, 1, 1, (0, 0)) for own in taps]
    else:
        axes = list(zip(*(params[name] for name in POOL_PARAMETERS), strict=True))
    idle = (1, 1, 1, 1, (0, 0))
    spatial = [n for n in range(leads[0], len(x.shape) - 1) if x.shape[n] != 1 or axes[n] != idle]
    require(1 <= len(spatial) <= MOST_AXES and p.item_size(node.outputs[0]), _OTHER_AXES)
    require(all(own == idle for axis, own in enumerate(axes) if axis not in spatial), _OTHER_AXES)
    window = Window(*zip(*((x.shape[axis], *axes[axis]) for axis in spatial), strict=True))
    image, head = (
        p.whole(x, (math.prod(window.sizes), x.shape[-1])),
        (_POOLS | _REDUCTIONS)[node.name],
    )
    out = new_buffer(p.numbers, math.prod(window.outputs), image.width)
    p.stages.append(Stage(head, image, out, window, fill=-math.inf if head is Head.MAX else 0.0))
    return out


def _reduce_as(p: Operands, node: Node, shape: Shape) -> Buffer:
    """Reads a reduction over all of an item's pixels or none, and over runs of channels."""
    (x,), kind, split = node.inputs, _REDUCTIONS[node.name].name.lower(), p.split(shape)
    dimensions = split.view(x).dimensions
    reduced = atoms(*(dimensions[axis] for axis in sorted(node.params["axes"])))
    pixels, channels = atoms(split.pixels), atoms(split.channels)
    kept = [axis for axis in channels if axis not in reduced]
    over_pixels = bool(pixels) and pixels[0] in reduced
    require(reduced == pixels * over_pixels + channels[len(kept) :], _OTHER_AXES)
    y = p.whole(x, shape)
    y = p.step(f"{kind}_pixels", (1, y.width), y) if over_pixels else y
    width = math.prod(axis.size for axis in kept)
    return p.step(f"{kind}_channels" if width < y.width else "copy", (y.pixels, width), y)


def _reduction(p: Operands, node: Node) -> Buffer:
    require(node.outputs[0].dtype in FLOATS, "its arrays are not floats")
    try:
        return _first_fit(p, functools.partial(_reduce_as, p, node), p.shapes_of(node.inputs[0]))
    except NoMatch:
        return _pool(p, node)


def _groups(p: Operands, out: Value, width: int, parts: Iterable[Any]) -> int:
    """Counts the runs of `width` channels, such as heads, in a row that the program made."""
    made = (p.made.get(uncast(part)) for part in parts if isinstance(part, Value))
    pixels = next((own.pixels for own in made if own), None)
    groups, rest = divmod(p.item_size(out), width * pixels) if pixels else (1, 0)
    return groups if rest == 0 and groups * width <= WIDEST else 1


def _joined(p: Operands, out: Value, axis: int, parts: list[tuple[Value | Buffer, int]]) -> Buffer:
    """Concatenates `(part, size)` pairs along `axis`. All later axes count as channels."""
    inner = math.prod(out.shape[axis + 1 :])
    require(isinstance(width := out.shape[axis] * inner, int), _OTHER_AXES)
    require(p.item_size(out) % width == 0, _OTHER_AXES)
    groups, widths = _groups(p, out, width, dict(parts)), [size * inner for _, size in parts]
    whole, first = new_buffer(p.numbers, p.item_size(out) // width // groups, groups * width), 0
    sources = [
        (part if isinstance(part, Buffer) else p.whole(part, (whole.pixels, count)), count)
        for (part, _), own in zip(parts, widths, strict=True)
        if (count := groups * own)
    ]
    for source, count in sources:
        p.stages.append(one_step(PLACE, whole.channels(first, count), source))
        first += count
    return whole if groups == 1 else p.take(whole, joined_channels(widths, groups))


def _are_cuts_of_channels(p: Operands, parts: Iterable[Value]) -> bool:
    return all(own in p.made and own.node and own.node.moves for own in map(uncast, parts))


def _concatenation(p: Operands, node: Node) -> Buffer:
    (out,), stacks = node.outputs, node.name == "stack"
    axis = node.params["axis" if stacks else "dimension"]
    ours = sum(p.item_size(own) for own in node.inputs if uncast(own) in p.made)
    # Slices of pixels are not made until a step reads them, and so are put together as samples.
    require(not p.resamplings.of(out) or _are_cuts_of_channels(p, node.inputs))
    if axis < len(out.shape) - 1:  # Such as a class token. A cache is better left to XLA.
        require(2 * ours >= p.item_size(out), _OTHER_AXES)
    return _joined(p, out, axis, [(own, 1 if stacks else own.shape[axis]) for own in node.inputs])


def _cuts(p: Operands, node: Node) -> list[Buffer]:
    """Reads slices and flips of channels. A transpose in front of them is never computed."""
    parts = [p.rearranged(value, resamples=False) for value in node.outputs]
    require(all(parts))
    return list(filter(None, parts))


def _padded_channels(p: Operands, node: Node) -> Buffer:
    require(node.outputs[0].shape)
    (x, fill), (*others, (before, after, between)) = node.inputs, node.params["padding_config"]
    require(not np.any(others) and between == 0 and min(before, after) >= 0)
    require(fill.scalar is not None, "its padding is not a constant")
    padding = constant(fill.scalar)
    parts: list[Any] = [(padding, int(before)), (x, x.shape[-1]), (padding, int(after))]
    return _joined(p, node.outputs[0], len(others), parts)


def _flattened(p: Operands, node: Node) -> Buffer:
    """Reads a transpose that flattens an image, channels first, into one row for a dense layer."""
    (x,), (out,) = node.inputs, node.outputs
    size, row = p.item_size(out), View(out, new_axes(out.size)).onward().value
    require(row.shape[-1] == size and any(own.name == operation_p.name for own in row.users))
    view = Strided.whole(x.shape).moved(node.moves[0])
    return p.take(p.whole(x, (1, size)), channels_in_rows(view, p.items, size, size))


_READERS = {
    "transpose": _flattened,
    operation_p.name: _layer,
    "dot_general": float_layer,
    "concatenate": _concatenation,
    "stack": _concatenation,
    "pad": _padded_channels,
    **dict.fromkeys(_POOLS, _pool),
    **dict.fromkeys(_REDUCTIONS, _reduction),
}


def read_node(p: Operands, node: Node) -> list[Buffer]:
    """Reads a node as stages, which it leaves in `p`, and returns the buffer of each result."""
    p.begin()
    require(node.outputs and not (node.passes or node.leaves or node.outputs[0].is_static))
    if any(move.cuts or move.flips for move in node.moves):
        return _cuts(p, node)
    require(len(node.outputs) == 1)
    if is_idle_cast(node):
        return [_cast(p, node)]
    if is_element_wise(node):
        return [_element_wise(p, node)]
    require(node.name in _READERS)
    return [_READERS[node.name](p, node)]
