"""Rule: convolutions and the work between them become one call, in which activations stay uint8."""

import functools
import math
from typing import Any

import jax
import numpy as np

from jaxint8._fusion.activations import activation_of
from jaxint8._fusion.chain_steps import Shared
from jaxint8._fusion.network_call import Piece, network_node
from jaxint8._fusion.region import Member, Region
from jaxint8._graph.graph import Graph, Node, Value
from jaxint8._graph.identities import is_unsharded
from jaxint8._graph.views import Layout, NoMatch, View, arranged, atoms, new_axes, require
from jaxint8._numerics.window import MOST_AXES, POOL_PARAMETERS, Window
from jaxint8._ops.conv import Conv
from jaxint8._ops.network import Affine
from jaxint8._ops.operation import operation_p

_POOLS = {"reduce_window_max": "max", "reduce_window_sum": "sum"}
_GLOBAL_POOLS = {"reduce_max": "max", "reduce_sum": "sum"}


def _conv(node: Node) -> tuple[tuple[Any, ...], list[Piece]]:
    """Its batch, and its pieces."""
    require(node.name == operation_p.name)
    use, (out,) = node.params["use"], node.outputs[:1]
    require(isinstance(use.operation, Conv) and use.backend != "xla" and out.dtype == np.float32)
    (x, residual), (product,) = use.unflatten(node.inputs)
    require(product.in_float is None and out.size != 0 and is_unsharded(out))
    conv, width = use.operation, out.shape[-1]
    pieces = [Piece("conv", out, width, x.source, (conv.window, product._replace(source=None)))]
    if conv.activation:
        pieces.append(Piece("activate", out, width, out, conv.activation))
    if residual:
        pieces.append(Piece("residual", out, width, out, residual.source))
    return x.shape[: use.axes], pieces


def _pixels(value: Value, images: Any) -> int:
    require(value.shape and value.dtype == np.float32 and is_unsharded(value) and value.size != 0)
    pixels, rest = divmod(value.size, images * value.shape[-1])
    require(rest == 0 and isinstance(pixels, int) and isinstance(value.shape[-1], int))
    return pixels


def _pool(node: Node, images: Any) -> Piece:
    (x,), (out,), params = node.inputs, node.outputs, node.params
    _pixels(x, images)
    lead = next((n for n in range(len(x.shape)) if math.prod(x.shape[:n]) == images), None)
    require(lead is not None and all(isinstance(size, int) for size in x.shape[lead:]))
    spatial = list(range(lead or 0, len(x.shape) - 1))
    if node.name in _GLOBAL_POOLS:
        taps = [size if axis in params["axes"] else 1 for axis, size in enumerate(x.shape)]
        ones = [1] * len(taps)
        axes = list(zip(taps, ones, ones, ones, [(0, 0)] * len(taps), strict=True))
    else:
        axes = list(zip(*(params[name] for name in POOL_PARAMETERS), strict=True))
    idle = (1, 1, 1, 1, (0, 0))
    spatial = [axis for axis in spatial if x.shape[axis] != 1 or axes[axis] != idle]
    require(1 <= len(spatial) <= MOST_AXES and out.size != 0)
    require(all(own == idle for axis, own in enumerate(axes) if axis not in spatial))
    window = Window(*zip(*((x.shape[axis], *axes[axis]) for axis in spatial), strict=True))
    return Piece((_POOLS | _GLOBAL_POOLS)[node.name], out, x.shape[-1], x.source, window)


def _follows_a_product(value: Value, depth: int = 6) -> bool:
    node = value.source.node
    if not (node and depth):
        return False
    return node.name == operation_p.name or any(
        _follows_a_product(v, depth - 1) for v in node.inputs
    )


def _affine(name: str, operand: View, channels: Layout, width: int) -> list[Affine]:
    """BatchNorm's factor is taken apart, so that XLA has nothing to compute for the layer."""
    if (number := operand.value.scalar) is not None:
        return [Affine(name, None, float(number))]

    def inputs(view: View, maker: str) -> list[View]:
        made = view.value.made_by(maker) and name == "mul"
        return [own.unrepeated() for own in view.operands()] if made else []

    def shared(view: View) -> Shared:
        return Shared(view.value, width, lambda x: arranged(x, view.layout, channels).ravel())

    if factors := inputs(operand, "mul"):
        return [own for factor in factors for own in _affine(name, factor, channels, width)]
    terms = [term for total in inputs(operand, "rsqrt") for term in inputs(total, "add")]
    if terms and terms[1].value.scalar is not None:
        return [Affine("rsqrt", shared(terms[0]), float(terms[1].value.scalar))]
    return [Affine(name, shared(operand))]


def _element_wise(node: Node, images: Any) -> Piece:
    (out,), name = node.outputs, node.name
    batch, pixels = new_axes(images), new_axes(_pixels(out, images))
    width, channels = out.shape[-1], new_axes(out.shape[-1])
    whole = View(out, batch + pixels + channels)
    views = [view.unrepeated() for view in whole.operands()]
    is_image = [view.axes == whole.axes and view.value.scalar is None for view in views]
    require(any(is_image) and all(view.value.dtype == np.float32 for view in views))
    piece = functools.partial(
        Piece, out=out, channels=width, image=views[is_image.index(True)].value
    )
    if activation := activation_of(node):
        return piece("activate", operand=activation)
    other = views[1 - is_image.index(True)]
    number = other.value.scalar
    if name in ("max", "min"):
        require(number is not None and not np.isnan(number))
        return piece("low" if name == "max" else "high", operand=float(number))
    require(is_image[0] or name in ("add", "mul"))
    if all(is_image) and name == "add":
        return piece("residual", operand=other.value)
    # With one image a weight has the axes of a gate.
    is_weight = not batch and not _follows_a_product(other.value)
    if name == "mul" and number is None and other.axes == atoms(batch, channels) and not is_weight:
        return piece("gate", operand=other.value)
    if number is not None:
        require(np.isfinite(number) and (number != 0 or name != "div"))
        return piece("affine", operand=[Affine(name, None, float(number))])
    require(set(other.axes) <= set(atoms(channels)))
    return piece("affine", operand=_affine(name, other, channels, width))


def _member(images: Any, node: Node) -> Member:
    require(not node.passes)
    if node.name == operation_p.name:
        batch, pieces = _conv(node)
        require(math.prod(batch) == images)
    elif node.name in _POOLS | _GLOBAL_POOLS:
        pieces = [_pool(node, images)]
    elif node.name in ("add", "sub", "mul", "div", "max", "min") or activation_of(node):
        pieces = [_element_wise(node, images)]
    else:
        raise NoMatch
    first = pieces[0]
    others = [piece.operand for piece in pieces if piece.kind in ("residual", "gate")]
    shared = jax.tree.leaves(first.operand[1]) if first.kind == "conv" else []
    if first.kind == "affine":
        shared = [own.vector.value for own in first.operand if own.vector]
    return Member(pieces, [first.image, *others], shared, first.kind == "conv")


def fuse(graph: Graph, seed: Node, backend: str) -> None:
    batch = _conv(seed)[0]
    network = Region(graph, seed, functools.partial(_member, math.prod(batch))).grow({seed})
    require(len(network.members) > 1)
    network.replace(lambda pieces, results: network_node(pieces, results, batch, backend))
