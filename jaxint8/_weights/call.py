"""Calls a function whose parameters hold quantized weights."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
from flax import nnx

from jaxint8._fusion.arguments import Copies
from jaxint8._fusion.trace import Trace, first_line, is_compiling
from jaxint8._numerics.arrays import Array, is_traced
from jaxint8._ops.typed import struct_of
from jaxint8._weights.attributes import attributes_in, with_attributes
from jaxint8._weights.in_int8 import Eagerly, InInt8
from jaxint8._weights.quantized import (
    FloatsGone,
    QuantizedWeight,
    is_quantized,
    map_quantized,
    quantized_in,
)
from jaxint8._weights.reference import Reference, is_reference


def _replaced(arrays: Iterable[Array], tree: Any) -> Any:
    given = iter(arrays)
    return map_quantized(lambda weight: next(given, weight), tree)


def _stand_in(weight: QuantizedWeight) -> Any:
    """Returns the abstract type of the float array that the weight replaced.

    Inside `shard_map`, it varies over the same mesh axes as the packed arrays.
    """
    for array in filter(is_traced, jax.tree.leaves(weight)):
        if (own := jax.typeof(array)).manual_axis_type.varying:
            whole = own.sharding.update(spec=jax.sharding.PartitionSpec())
            return own.update(shape=weight.shape, dtype=weight.dtype, sharding=whole)
    return struct_of(weight)


def _is_held_by(variable: nnx.Variable, value: Any) -> bool:
    """Returns whether the value is the variable's own weight, or the folded weight stored in it."""
    if not (is_reference(value) and is_quantized(value.leaf) and value.is_in_order):
        return False
    return value.leaf.path == getattr(variable.get_raw_value(), "path", None)


def _finish(trace: Trace, weights: Sequence[QuantizedWeight]) -> Any:
    interpreter = (InInt8 if is_compiling() else Eagerly)(weights)

    def finished(output: Any, variable: nnx.Variable | None) -> Any:
        # NNX's transformations write every variable back, and its norms write their result.
        if variable is not None and _is_held_by(variable, interpreter.settled(output)):
            return None
        is_leaf = is_reference(output) and is_quantized(output.leaf) and output.is_whole
        if is_leaf and not output.leaf.has_values:  # Linen returns a mutable collection whole.
            return output.leaf
        return interpreter.values(output, "the results")

    outputs = interpreter.run(trace.program, list(map(Reference.to, weights)))
    return trace.finish(map(finished, outputs, trace.targets))


def call_with_weights(
    function: Callable[..., Any], params: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    """Returns `function(params, *args, **kwargs)`, where `params` is a pytree or an NNX module.

    The function is traced on float arrays, and that program is run on the quantized weights.
    """
    is_module = isinstance(params, nnx.Module)
    weights = quantized_in(nnx.state(params) if is_module else params)
    bare = attributes_in(params, is_quantized) if is_module else {}
    weights += bare.values()
    if not weights:
        return function(params, *args, **kwargs)

    def prepare(*stand_ins: Array) -> tuple[Callable[..., Any], Copies]:
        swap = functools.partial(_replaced, stand_ins)
        if is_module:
            module = with_attributes(
                params, is_quantized, dict(zip(reversed(bare), reversed(stand_ins), strict=False))
            )
            return function, Copies(((module, *args), dict(kwargs)), swap)
        return functools.partial(function, swap(params)), Copies((tuple(args), dict(kwargs)))

    try:
        trace = Trace(prepare, list(map(_stand_in, weights)))
    except Warning:
        raise
    except Exception as error:
        failure = error
    else:
        if trace.obstacle is None:
            return _finish(trace, weights)
        failure = trace.obstacle
    try:  # A fault of the function's own is raised here.
        if is_module:  # The methods that this one calls try again, each for its own weights.
            return function(params, *args, **kwargs)
        result = function(map_quantized(QuantizedWeight.unpacked, params), *args, **kwargs)
    except FloatsGone:
        failure.add_note("A call with folded weights must be one that jax.jit could trace.")
        raise failure from None
    weights[0].warn_of_unpacking(f"by a call that cannot be traced ({first_line(failure)})")
    return result
