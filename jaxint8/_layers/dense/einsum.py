"""Reads an einsum equation as a plain matrix product, where it is one."""

from collections.abc import Sequence

from jaxint8._layers.adapter import Unsupported
from jaxint8._layers.dense.kind import Contraction
from jaxint8._layers.kind import Arrangement


def einsum_contraction(
    equation: str, kernel_shape: Sequence[int], x_rank: int | None = None
) -> Contraction:
    """Returns the equation as a `Contraction`, or raises `Unsupported` if it is no plain matmul.

    Without `x_rank`, only the result's `arrangement` is meaningful.
    """
    operands, arrow, result = equation.replace(" ", "").partition("->")
    left, comma, kernel = operands.partition(",")
    spread = 1 if x_rank is None else x_rank - len(left.replace("...", ""))
    unnamed = "".join(chr(0x100 + i) for i in range(spread if "..." in left else 0))
    x, output = left.replace("...", unnamed), result.replace("...", unnamed)

    contracted = [axis for axis in kernel if axis in x]
    features = [axis for axis in output if axis in kernel]
    natural = [axis for axis in x if axis not in kernel] + features
    if not (
        arrow
        and comma
        and contracted
        and len(kernel) == len(kernel_shape) == len(set(kernel))
        and len(x) == len(set(x))
        and sorted(contracted + features) == sorted(kernel)
        and sorted(natural) == sorted(output)
    ):
        raise Unsupported(f"'{equation}' is not a plain matrix product")
    if x_rank not in (None, len(x)):
        raise ValueError(f"'{equation}' does not fit an input with {x_rank} axes.")
    return Contraction(
        tuple(map(x.index, contracted)),
        Arrangement(
            tuple(kernel_shape),
            tuple(map(kernel.index, contracted)),
            tuple(map(kernel.index, features)),
        ),
        tuple(map(natural.index, output)),
    )
