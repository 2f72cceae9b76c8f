"""Folds a network's pieces into the epilogues of its steps, and makes the call."""

import collections
import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxint8._fusion.replacement import typed_as
from jaxint8._graph.graph import Node, Value
from jaxint8._numerics.arrays import Array
from jaxint8._numerics.window import pointwise
from jaxint8._ops.network import Affine, Step, run_network

_SOURCES = ("conv", "max", "sum")
# The order in which an epilogue works. A residual may come at either place.
_STAGES = ("affine", "gate", "residual", "activate", "low", "high", "last residual")


class Piece(NamedTuple):
    """One operation on an image. `kind` is a source or a stage."""

    kind: str
    out: Value
    channels: int
    image: Value
    operand: Any


@dataclasses.dataclass
class _Draft:
    step: Step
    reached: int = -1  # The last stage that it has.
    affine: list[Affine] = dataclasses.field(default_factory=list)

    def take(self, kind: str, operand: Any) -> bool:
        """Adds a stage, if the epilogue has not gone past it."""
        if kind == "residual" and self.reached >= _STAGES.index(kind):
            kind = "last residual" if self.step.residual < 0 else kind
        stage = _STAGES.index(kind)
        if stage < self.reached or (stage == self.reached and kind != "affine"):
            return False
        self.reached = stage
        if kind == "affine":
            self.affine += operand
        else:
            field = {"gate": "gates", "activate": "activation", "last residual": "residual"}
            changes = {field.get(kind, kind): operand, "residual_last": kind == "last residual"}
            self.step = dataclasses.replace(self.step, **changes)
        return True


def _arrays_read(piece: Piece) -> list[Value]:
    return [piece.image, *([piece.operand] if piece.kind in ("residual", "gate") else [])]


class _Program:
    def __init__(self, pieces: Sequence[Piece], results: Sequence[Value], images: Any) -> None:
        made = {piece.out for piece in pieces}
        # The pieces of one node all have its output, and each but the first reads that.
        read = [
            value for piece in pieces for value in _arrays_read(piece) if value is not piece.out
        ]
        self.inputs = list(dict.fromkeys(value for value in read if value not in made))
        self.arrays = {value: number for number, value in enumerate(self.inputs)}
        self.drafts: list[_Draft] = []
        self._uses = collections.Counter([*read, *results])
        for piece in pieces:
            if piece.kind in _SOURCES:
                window, product = piece.operand if piece.kind == "conv" else (piece.operand, None)
                self._begin(
                    piece,
                    Step(piece.kind, self.arrays[piece.image], piece.channels, window, product),
                )
            elif not self._fold(piece):
                window = pointwise(int(piece.out.size // (images * piece.channels)))
                step = Step("pixels", self.arrays[piece.image], piece.channels, window)
                operand = self._operand(piece)
                self._begin(piece, step).take(piece.kind, operand)

    def _begin(self, piece: Piece, step: Step) -> _Draft:
        self.arrays[piece.out] = len(self.inputs) + len(self.drafts)
        self.drafts.append(_Draft(step))
        return self.drafts[-1]

    def _operand(self, piece: Piece) -> Any:
        return self.arrays[piece.operand] if piece.kind in ("residual", "gate") else piece.operand

    def _fold(self, piece: Piece) -> bool:
        """Into the step that made its image, if nothing else reads that."""
        if piece.kind == "residual" and self.arrays[piece.operand] > self.arrays[piece.image]:
            piece = piece._replace(image=piece.operand, operand=piece.image)
        number = self.arrays[piece.image]
        if number < len(self.inputs) or (
            self._uses[piece.image] > 1 and piece.image is not piece.out
        ):
            return False
        draft, operand = self.drafts[number - len(self.inputs)], self._operand(piece)
        is_ready = piece.kind != "gate" or operand < number
        if not (
            is_ready and draft.step.features == piece.channels and draft.take(piece.kind, operand)
        ):
            return False
        self.arrays[piece.out] = number
        return True


def _counts(drafts: Sequence[_Draft]) -> dict[str, int]:
    steps = [draft.step for draft in drafts]
    return {
        "network": 1,
        "convolution": sum(step.source == "conv" for step in steps),
        "batch norm": sum(any(a.vector and a.name != "add" for a in own.affine) for own in drafts),
        "conv activation": sum(bool(step.activation) or step.low > -math.inf for step in steps),
        "skip connection": sum(step.residual >= 0 for step in steps),
        "pool": sum(step.source in ("max", "sum") for step in steps),
    }


def network_node(
    pieces: Sequence[Piece], results: Sequence[Value], batch: tuple[Any, ...], backend: str
) -> Node:
    images = math.prod(batch)
    program = _Program(pieces, results, images)
    drafts, first = program.drafts, len(program.inputs)
    given = sorted({program.arrays[value] - first for value in results})
    shared = [a.vector.value for draft in drafts for a in draft.affine if a.vector]
    products = jax.tree.leaves([draft.step.product for draft in drafts])
    values = list(dict.fromkeys([*program.inputs, *shared, *products]))

    def run(*operands: Array) -> list[Array]:
        arrays = dict(zip(values, map(jnp.asarray, operands), strict=True))
        steps = [
            dataclasses.replace(
                draft.step,
                product=jax.tree.map(arrays.get, draft.step.product),
                affine=tuple(
                    a._replace(vector=a.vector and a.vector.expand(arrays[a.vector.value]))
                    for a in draft.affine
                ),
                gives=np.float32 if at in given else None,
            )
            for at, draft in enumerate(drafts)
        ]
        inputs = [arrays[value].reshape(*batch, value.size // images) for value in program.inputs]
        outputs = dict(zip(given, run_network(inputs, steps, backend), strict=True))
        return [typed_as(value, outputs[program.arrays[value] - first]) for value in results]

    return Node("network", values, run, fused=_counts(drafts))
