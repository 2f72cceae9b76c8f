"""Calls a function whose parameters hold quantized weights."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
from flax import nnx

from jaxint8._fusion.arguments import Copies
from jaxint8._fusion.trace import Trace, first_line, is_compiling
from jaxint8._numerics.arrays import Array, is_traced
from jaxint8._weights.in_int8 import Eagerly, InInt8
from jaxint8._weights.quantized import QuantizedWeight, map_quantized, quantized_in
from jaxint8._weights.reference import Reference, is_reference


def _replaced(arrays: Iterable[Array], tree: Any) -> Any:
    given = iter(arrays)
    return map_quantized(lambda weight: next(given, weight), tree)


def _stand_in(weight: QuantizedWeight) -> Any:
    """The type of the float array. Inside `shard_map`, it varies as the packed ones do."""
    for array in filter(is_traced, jax.tree.leaves(weight)):
        if (own := jax.typeof(array)).manual_axis_type.varying:
            whole = own.sharding.update(spec=jax.sharding.PartitionSpec())
            return own.update(shape=weight.shape, dtype=weight.dtype, sharding=whole)
    return jax.ShapeDtypeStruct(weight.shape, weight.dtype)


def _finish(trace: Trace, weights: Sequence[QuantizedWeight]) -> Any:
    interpreter = InInt8() if is_compiling() else Eagerly()
    outputs = interpreter.run(trace.program, list(map(Reference.to, weights)))
    # NNX's transformations write every variable back, changed or not.
    return trace.finish(
        None
        if at >= trace.results and is_reference(own) and own.is_whole
        else interpreter.values(own, "the results")
        for at, own in enumerate(outputs)
    )


def call_with_weights(
    function: Callable[..., Any], params: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    """`function(params, *args, **kwargs)`, where `params` is a pytree or an NNX module.

    The function is traced on float arrays, and that program is run on the quantized weights.
    """
    is_module = isinstance(params, nnx.Module)
    weights = quantized_in(nnx.state(params) if is_module else params)
    if not weights:
        return function(params, *args, **kwargs)

    def prepare(*stand_ins: Array) -> tuple[Callable[..., Any], Copies]:
        swap = functools.partial(_replaced, stand_ins)
        if is_module:
            return function, Copies(((params, *args), dict(kwargs)), swap)
        return functools.partial(function, swap(params)), Copies((tuple(args), dict(kwargs)))

    try:
        trace = Trace(prepare, list(map(_stand_in, weights)))
    except Warning:
        raise
    except Exception as error:
        reason = first_line(error)
    else:
        if trace.obstacle is None:
            return _finish(trace, weights)
        reason = str(trace.obstacle)
    if is_module:  # The methods that this one calls try again, each for its own weights.
        return function(params, *args, **kwargs)
    # A fault of the function's own is raised here.
    result = function(map_quantized(QuantizedWeight.unpacked, params), *args, **kwargs)
    weights[0].warn_of_unpacking(f"by a call that cannot be traced ({reason})")
    return result
