"""Keeps each device on its own rows. XLA would otherwise gather the batch around a custom call."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import NamedSharding, PartitionSpec


def _varying_axes(x: Any) -> frozenset[str]:
    return frozenset(jax.typeof(x).manual_axis_type.varying)


def vary_like(tree: Any, others: Any) -> Any:
    """Inside `shard_map`, marks `tree` as varying along every axis that one of `others` does."""
    axes = frozenset().union(*map(_varying_axes, jax.tree.leaves(others)))

    def mark(x: Any) -> Any:
        missing = tuple(axes - _varying_axes(x))
        return jax.lax.pcast(x, missing, to="varying") if missing else x

    return jax.tree.map(mark, tree) if axes else tree


def on_one_batch_axis(call: Callable[[Any], Any], rows: Any, axes: int) -> Any:
    """Merges the `axes` batch axes around `call`. Merging loses their sharding, so do it last."""
    batch = jax.tree.leaves(rows)[0].shape[:axes]
    out = call(jax.tree.map(lambda x: x.reshape(math.prod(batch), *x.shape[axes:]), rows))
    return jax.tree.map(lambda y: y.reshape((*batch, *y.shape[1:])), out)


def on_local_rows(call: Callable[[Any, Any], Any], rows: Any, shared: Any, axes: int) -> Any:
    """Handles the shardings that are part of an array's type: explicit and manual axes."""

    def local(rows: Any, shared: Any) -> Any:
        return call(vary_like(rows, (rows, shared)), shared)

    meshes = [jax.typeof(x).sharding.mesh for x in jax.tree.leaves((rows, shared))]
    mesh = next((mesh for mesh in meshes if mesh.explicit_axes), None)
    if mesh is None:
        return local(rows, shared)
    splits = (jax.typeof(x).sharding.spec[:axes] for x in jax.tree.leaves(rows))
    split = next(filter(any, splits), ())
    specs = (PartitionSpec(*split), PartitionSpec())
    rows, shared = (
        jax.reshard(tree, NamedSharding(mesh, spec))
        for tree, spec in zip((rows, shared), specs, strict=True)
    )
    names = frozenset(jax.tree.leaves(tuple(split)))
    if not names:
        return local(rows, shared)
    return jax.shard_map(local, mesh=mesh, in_specs=specs, out_specs=specs[0], axis_names=names)(
        rows, shared
    )


def has_several_cpus() -> bool:
    try:
        return jax.device_count("cpu") > 1
    except RuntimeError:  # JAX has no CPU backend.
        return False


@functools.cache
def device_request() -> dict[str, Any]:
    """Parameters for an equation that calls `partitioned` when it is lowered.

    JAX tells the lowering which devices there are only if it finds `custom_partitioning` somewhere
    in the program. This one is never run.
    """
    if not has_several_cpus():
        return {}
    marker: Any = custom_partitioning(lambda x: x)
    marker.def_partition(partition=lambda *_: None, sharding_rule="i -> i")
    return {"devices": jax.make_jaxpr(marker)(jax.ShapeDtypeStruct((1,), "float32"))}


def partitioned(
    call: Callable[..., Sequence[Any]], operands: Sequence[Any], by_row: Sequence[bool], axes: int
) -> Sequence[Any]:
    """Handles automatic sharding, which only the compiler knows. Operand 0 holds rows."""
    mesh = jax.typeof(operands[0]).sharding.mesh
    if (
        not has_several_cpus()
        or not (mesh.empty or mesh.auto_axes)
        # JAX can partition a custom call neither inside `shard_map` nor at an unknown size.
        or jax.sharding.get_abstract_mesh().manual_axes
        or any(jax.export.is_symbolic_dim(size) for size in operands[0].shape)
    ):
        return call(*operands)

    results = jax.eval_shape(call, *operands)
    batch = [f"m{axis}" for axis in range(axes)]

    def shardings(mesh: Any, shapes: Sequence[Any]) -> tuple[Any, Any]:
        spec = getattr(shapes[0].sharding, "spec", ())
        rows = NamedSharding(mesh, PartitionSpec(*spec[:axes]))
        whole = NamedSharding(mesh, PartitionSpec())
        return (rows,) * len(results), tuple(rows if flag else whole for flag in by_row)

    def factors(name: str, x: Any, has_rows: bool) -> list[str]:
        own = [f"{name}_{axis}" for axis in range(x.ndim)]
        return batch + own[axes:] if has_rows else own

    inputs = [factors(f"a{i}", *pair) for i, pair in enumerate(zip(operands, by_row, strict=True))]
    outputs = [factors(f"r{i}", result, True) for i, result in enumerate(results)]
    wrapped: Any = custom_partitioning(lambda *operands: call(*operands))
    wrapped.def_partition(
        partition=lambda mesh, shapes, _: (mesh, call, *shardings(mesh, shapes)),
        infer_sharding_from_operands=lambda mesh, shapes, _: shardings(mesh, shapes)[0],
        sharding_rule=" -> ".join(", ".join(map(" ".join, side)) for side in (inputs, outputs)),
        need_replication_factors=tuple(f for x in inputs + outputs for f in x if f not in batch),
    )
    return wrapped(*operands)
