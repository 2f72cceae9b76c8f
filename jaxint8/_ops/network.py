"""The custom call for one or more convolutions. See xla_ffi/operators/network.h."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxint8._numerics.arrays import Array
from jaxint8._numerics.window import Window
from jaxint8._ops.custom_call import Result, Shared, custom_call, float_bits
from jaxint8._ops.dense import ACTIVATIONS
from jaxint8._ops.product import Product
from jaxint8._ops.weights import filters_of

# In the order of `NetworkStep::Source`.
_SOURCES = ("pixels", "conv", "depthwise", "max", "sum")
_GIVES = (None, np.float32, np.int32)
_OPERATIONS = ("add", "sub", "mul", "div", "rsqrt")


class Affine(NamedTuple):
    """An operation with `vector + number` on each channel. "rsqrt" divides by its root."""

    name: str
    vector: Any = None
    number: float = 0.0


@dataclasses.dataclass(frozen=True)
class Step:
    """Arrays are numbered: first the inputs, then what each step makes. -1 is none.

    Attributes:
        source: "conv" for any convolution, "max" or "sum" for pooling, or "pixels".
        gives: The dtype of its result, if that leaves the call. int32 gives the exact sums.
    """

    source: str
    input: int
    features: int
    window: Window
    product: Product | None = None
    affine: tuple[Affine, ...] = ()
    gates: int = -1
    residual: int = -1
    residual_last: bool = False
    activation: str | None = None
    low: float = -math.inf
    high: float = math.inf
    gives: Any = None

    def encoded(self) -> list[int]:
        source, channels, groups = self.source, self.features, 1
        if filters := self.product and filters_of(self.product.weights):
            channels = filters.channels
            source, groups = ("depthwise", 1) if filters.is_depthwise else (source, filters.groups)
        return [
            *(_SOURCES.index(source), self.input, self.gates, self.residual),
            *(channels, self.features, groups, self.residual_last),
            *(list(ACTIVATIONS).index(self.activation), *map(float_bits, (self.low, self.high))),
            *(*self.window.encoded(), len(self.affine)),
            *(n for a in self.affine for n in (_OPERATIONS.index(a.name), float_bits(a.number))),
            _GIVES.index(self.gives),
        ]


def run_network(inputs: Sequence[Array], steps: Sequence[Step], backend: str) -> Sequence[Array]:
    """Inputs and results are `[*batch, size]`, with an image in each row."""
    operands = list(inputs)
    for step in steps:
        if step.product is not None:
            operands += [step.product, Shared(step.product.usual_range)]
        operands += [Shared(operation.vector) for operation in step.affine]
    results = [
        Result((math.prod(step.window.outputs) * step.features,), step.gives)
        for step in steps
        if step.gives
    ]
    program = [len(inputs), *(number for step in steps for number in step.encoded())]
    return custom_call("network", operands, results, backend, program=np.array(program, np.int32))
