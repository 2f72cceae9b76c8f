"""Calls a function whose parameters hold quantized weights."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
from flax import nnx

from jaxint8._fusion.arguments import Copies
from jaxint8._fusion.trace import Trace, first_line
from jaxint8._graph.graph import Node
from jaxint8._graph.views import NoMatch
from jaxint8._numerics.arrays import Array
from jaxint8._weights.interpreter import Interpreter
from jaxint8._weights.quantized import QuantizedWeight, map_quantized, quantized_in
from jaxint8._weights.reference import Reference, is_reference
from jaxint8._weights.uses import Use


class _InInt8(Interpreter):
    def apply(self, use: Use, node: Node) -> Sequence[Array]:
        held = [
            {
                spec: state
                for (spec, own), state in zip(weight.leaf.parts, weight.leaf.states, strict=True)
                if own == number and spec.sources[number].blocks == blocks
            }
            for number, (weight, blocks) in enumerate(use.matrices)
        ]
        for spec in held[0]:
            fits = (spec.arrangement, spec.kind.gates) == (use.arrangement, use.kind.gates)
            if fits and all(spec in own for own in held):
                state = {key: value for own in held for key, value in own[spec].items()}
                for _, index in use.matrices[0].weight.picks:
                    state = jax.tree.map(functools.partial(_slice_at, index), state)
                return use.compute(spec, state)
        raise NoMatch

    def note_read(self, weight: Reference, reader: str) -> None:
        weight.leaf.warn_of_unpacking(f"as values, by {reader}")


def _slice_at(index: Array, stack: Array) -> Array:
    return jax.lax.dynamic_index_in_dim(stack, index, 0, False, allow_negative_indices=False)


def _replaced(arrays: Iterable[Array], tree: Any) -> Any:
    given = iter(arrays)
    return map_quantized(lambda weight: next(given, weight), tree)


def _finish(trace: Trace, weights: Sequence[QuantizedWeight]) -> Any:
    interpreter = _InInt8()
    outputs = interpreter.run(trace.program, [Reference.to(own, own.unpacked) for own in weights])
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
        trace = Trace(prepare, [jax.ShapeDtypeStruct(own.shape, own.dtype) for own in weights])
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
