"""`ops.attention`: plain JAX, which the attention rule turns into the custom call."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxint8._fusion.primitive import run_fused
from jaxint8._numerics.arrays import Array
from jaxint8._ops import checks
from jaxint8._runtime.backend import active_backend


def _in_lax(
    arrays: tuple[Array, ...], lengths: tuple[Array, Array], scale: Any, is_causal: bool
) -> Array:
    (query, key, value), (bias, mask) = (x.astype(np.float32) for x in arrays[:3]), arrays[3:]
    *batch, queries, heads, depth = query.shape
    keys, groups = key.shape[-3:-1]
    shape = (*batch, heads, queries, keys)
    if not isinstance(scale, float):
        query, scale = query * scale, 1.0
    grouped = query.reshape(*batch, queries, groups, heads // groups, depth)
    scores = jnp.einsum("...tgrd,...sgd->...grts", grouped, key).reshape(shape) * scale
    if bias is not None:
        scores += jnp.broadcast_to(bias, shape).astype(np.float32)

    def within(length: Array, size: Any) -> Array:
        return jax.lax.broadcasted_iota(np.int32, (*batch, size), len(batch)) < length[..., None]

    masks = [] if mask is None else [mask]
    if is_causal:
        masks.append(
            jnp.arange(queries, dtype=np.int32)[:, None] >= jnp.arange(keys, dtype=np.int32)[None]
        )
    if lengths[1] is not None:
        masks.append(within(lengths[1], keys)[..., None, None, :])
    for allowed in masks:
        scores = jnp.where(jnp.broadcast_to(allowed, shape), scores, np.finfo(np.float32).min)
    weights = jax.nn.softmax(scores).reshape(*batch, groups, heads // groups, queries, keys)
    out = jnp.einsum("...grts,...sgd->...tgrd", weights, value)
    out = out.reshape(*batch, queries, heads, value.shape[-1])
    return (
        out
        if lengths[0] is None
        else jnp.where(within(lengths[0], queries)[..., None, None], out, 0)
    )


@functools.partial(jax.jit, static_argnums=(0, 1, 2), inline=True)
def _run(
    backend: str, is_causal: bool, known_scale: float | None, scale: Any, arrays: Any, lengths: Any
) -> Array:
    scale = known_scale if scale is None else scale
    call = functools.partial(_in_lax, arrays, lengths, scale, is_causal)
    with jax.named_scope("jaxint8.attention"):
        return call() if backend == "xla" else run_fused(jax.make_jaxpr(call)(), backend)[0]


def _check_shapes(query: Array, key: Array, value: Array) -> None:
    shapes = f"query, key and value have shapes {query.shape}, {key.shape} and {value.shape}"
    if (
        min(query.ndim, key.ndim) < 3
        or key.shape[:-1] != value.shape[:-1]
        or (query.shape[:-3], query.shape[-1]) != (key.shape[:-3], key.shape[-1])
    ):
        raise ValueError(
            f"{shapes}, but must be [..., T, N, D], [..., S, G, D] and [..., S, G, E]."
        )
    if 0 in key.shape[-3:] or query.shape[-2] % key.shape[-2]:
        raise ValueError(f"{shapes}. The keys must not be empty, and their heads must divide N.")


def _over_scores(name: str, array: Array, shape: tuple[int, ...]) -> Array:
    sizes = zip(array.shape[::-1], shape[::-1], strict=False)
    if array.ndim > len(shape) or any(size not in (1, wanted) for size, wanted in sizes):
        raise ValueError(f"{name} has shape {array.shape}, but must broadcast to {shape}.")
    return array


def attention(
    query: Any,
    key: Any,
    value: Any,
    bias: Any = None,
    mask: Any = None,
    *,
    scale: Any = None,
    is_causal: bool = False,
    query_seq_lengths: Any = None,
    key_value_seq_lengths: Any = None,
) -> jax.Array:
    """Computes `jax.nn.dot_product_attention` in one float32 call, without storing the scores.

    Args:
        query: `[..., T, N, D]`.
        key: `[..., S, G, D]`, where G divides N.
        value: `[..., S, G, E]`.
        bias: Added to the scores. It broadcasts to `[..., N, T, S]`.
        mask: True where a query may see a key. It broadcasts to `[..., N, T, S]`. A query that may
            see nothing gets the mean of the values.
        scale: The factor on the scores, `D ** -0.5` by default.
        is_causal: Query t sees keys 0 to t.
        query_seq_lengths: `[...]`. Queries past these lengths give zeros.
        key_value_seq_lengths: `[...]`. Keys past these lengths are masked.

    Returns:
        `[..., T, N, E]` in float32, or in the dtype of a half-precision `query`.

    >>> x = np.ones((2, 5, 4, 8), np.float32)
    >>> attention(x, x[:, :, :2], x[:, :, :2], is_causal=True).shape
    (2, 5, 4, 8)
    """
    query, key, value = map(checks.float_array, ("query", "key", "value"), (query, key, value))
    _check_shapes(query, key, value)
    batch = query.shape[:-3]
    scores = (*batch, query.shape[-2], query.shape[-3], key.shape[-3])
    if bias is not None:
        bias = _over_scores("bias", checks.float_array("bias", bias), scores)
    if mask is not None:
        mask = _over_scores("mask", checks.as_array("mask", mask), scores)
        if mask.dtype != np.bool_:
            raise TypeError(
                f"mask must be boolean, but is {mask.dtype}. Pass an additive one as bias."
            )
    named = {"query_seq_lengths": query_seq_lengths, "key_value_seq_lengths": key_value_seq_lengths}
    lengths = tuple(
        None if v is None else checks.int32(name, v, batch) for name, v in named.items()
    )
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    if isinstance(scale, int) and abs(scale) >= 2**127:
        raise ValueError("scale is too large for float32. Pass a smaller number.")
    known = isinstance(scale, int | float | np.generic) and 0 < float(scale) < np.inf
    scales = (float(scale), None) if known else (None, checks.float32("scale", 1.0 * scale, ()))
    out = _run(active_backend(), bool(is_causal), *scales, (query, key, value, bias, mask), lengths)
    return out.astype(checks.result_dtype(query))
