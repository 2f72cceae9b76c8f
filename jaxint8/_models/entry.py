"""The entry point for every call of a quantized model, whatever its API."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from flax import nnx

from jaxint8._fusion.fuse import call_fused
from jaxint8._models.record import permits_in
from jaxint8._weights.call import call_with_weights


def call_quantized(
    function: Callable[..., Any],
    params: Any,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    record: str | None,
    has_weights: bool,
) -> Any:
    """Calls `function(params, *args, **kwargs)`, fused as the model's record permits.

    `has_weights` says whether `params`, a pytree or an NNX module, may hold weights that tracing
    found. Knowing that it does not saves a walk over it.
    """

    def call(params: Any, /, *args: Any, **kwargs: Any) -> Any:
        if has_weights:
            return call_with_weights(function, params, args, kwargs)
        return function(params, *args, **kwargs)

    fused: Any = call
    if isinstance(params, nnx.Module):  # The trace copies it, to carry its changes out.
        args = (params, *args)
    else:
        fused = functools.partial(call, params)
    fused.__name__ = getattr(function, "__name__", "The function")
    return call_fused(fused, args, kwargs, permits_in(record))
