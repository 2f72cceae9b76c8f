"""Counts the layers and steps in a fused program, by kind, for the report."""

import collections
import math

from jaxint8._program.ops import OPS, Reach, activation_number
from jaxint8._program.program import Head, Program, Storage

_IN_A_NETWORK = {"activation": "conv activation", "residual": "skip connection"}


def counts_of(program: Program) -> dict[str, int]:
    """Returns the report's counts. A program with a convolution is a "network", else a "chain"."""
    counts: collections.Counter[str] = collections.Counter()
    statistics: set[Storage] = set()  # Sums, and what is made of nothing else.
    activated: set[Storage] = set()
    layers = {stage.product.number: stage.head for stage in program.stages if stage.product}
    counts.update("product" if head is Head.PRODUCT else "convolution" for head in layers.values())
    for stage in program.stages:
        e = stage.epilogue
        counts["float product"] += stage.matrix is not None
        counts["pool"] += stage.head in (Head.MAX, Head.SUM)
        counts["batch norm"] += any(
            op == "mul" and own.storage.shared and own.width > 1 for op, own in e.affine
        )
        counts["residual"] += e.residual is not None
        counts["gate"] += any(op == "mul" and own.storage in activated for op, own in e.affine)
        if e.activation or e.low > -math.inf:
            counts["activation"] += 1
            activated.add(stage.final.storage)
        for op, out, operands, _ in stage.tail:
            varying = [own for own in operands if not own.storage.shared]
            are_whole = len({own for own in varying if own.shape == out.shape}) == 2
            if OPS[op].reach is not Reach.ELEMENT or (
                varying and statistics.issuperset(own.storage for own in varying)
            ):
                statistics.add(out.storage)
                counts["norm"] += op in ("sqrt", "rsqrt")
            elif activation_number(op) or (op == "max" and operands[1].constant == 0):
                counts["activation"] += 1
                activated.add(out.storage)
            elif are_whole:
                counts["residual"] += op == "add"
                counts["gate"] += op == "mul" and any(own.storage in activated for own in varying)
    if not counts["convolution"]:
        return {"chain": 1, **+counts}
    return {"network": 1, **{_IN_A_NETWORK.get(kind, kind): n for kind, n in (+counts).items()}}
