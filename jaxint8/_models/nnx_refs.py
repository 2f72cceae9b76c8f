"""Handles NNX variables that change in place: they hold a Ref, or have a high-level JAX type.

A model is quantized on plain arrays. Its state then goes back into such variables, so that a
cache or a counter is still updated under a plain `jax.jit`.
"""

from collections.abc import Mapping
from typing import Any

from flax import nnx

from jaxint8._weights.quantized import quantized_in

# The options of each such variable, by its path.
Holders = Mapping[Any, Mapping[str, bool]]
_PLAIN = {"ref": False, "hijax": False}


def with_holders(model: Any, holders: Holders) -> Any:
    """Returns the model with these variable options. Quantized weights, being fixed, get none."""
    if not holders:
        return model
    graph, state = nnx.split(model)

    def changed(path: Any, variable: Any) -> Any:
        if path not in holders or quantized_in(value := variable.get_raw_value()):
            return variable
        return variable.copy(value, **holders[path])

    return nnx.merge(graph, nnx.map_state(changed, state))


def with_arrays(model: Any) -> tuple[Any, Holders]:
    """Returns the model with plain variables, and what `with_holders` needs to undo that."""
    options = {
        path: {name: getattr(variable, name) for name in _PLAIN}
        for path, variable in nnx.to_flat_state(nnx.state(model))
        if isinstance(variable, nnx.Variable)
    }
    holders = {path: own for path, own in options.items() if own != _PLAIN}
    return with_holders(model, dict.fromkeys(holders, _PLAIN)), holders
