"""Lets transformers 4's Flax T5 and mT5 run on a JAX whose `jnp.clip` has no `a_max`.

Those models fail there in float too, in the one method that computes their position biases. Flax's
interceptors can stand in for that method, so nothing is patched:

    with nn.intercept_methods(t5_positions):
        model = FlaxT5ForConditionalGeneration.from_pretrained("google-t5/t5-small")

    def run(params, method=model, **inputs):
        with nn.intercept_methods(t5_positions):
            return method(params=params, **inputs)
"""

from collections.abc import Callable
from typing import Any

import numpy as np


def t5_positions(call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
    """Computes an attention layer's position biases, and passes every other call on."""
    if context.method_name != "compute_bias":
        return call(*args, **kwargs)
    layer, (queries, keys) = context.module, args
    behind = np.arange(queries)[:, None] - np.arange(keys)
    count = layer.relative_attention_num_buckets // (1 if layer.causal else 2)
    distance = np.maximum(behind, 0) if layer.causal else np.abs(behind)
    # Half of the buckets hold one distance each. The others widen geometrically.
    near = count // 2
    edges = np.geomspace(near, layer.relative_attention_max_distance, count - near + 1)[:-1]
    buckets = np.digitize(distance, [*range(1, near), *edges.round(6)])
    if not layer.causal:
        buckets += count * (behind < 0)
    return layer.relative_attention_bias(buckets).transpose(2, 0, 1)[None]
