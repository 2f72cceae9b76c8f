"""Keeps each device on its own rows. XLA would otherwise gather the batch around a custom call."""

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


def on_local_rows(call: Callable[[Any, Any], Any], rows: Any, shared: Any) -> Any:
    """Handles the shardings that are part of an array's type: explicit and manual axes."""

    def local(rows: Any, shared: Any) -> Any:
        return call(vary_like(rows, (rows, shared)), shared)

    meshes = [jax.typeof(x).sharding.mesh for x in jax.tree.leaves((rows, shared))]
    mesh = next((mesh for mesh in meshes if mesh.explicit_axes), None)
    if mesh is None:
        return local(rows, shared)
    by_row = PartitionSpec(*jax.typeof(jax.tree.leaves(rows)[0]).sharding.spec[:1])
    specs = (by_row, PartitionSpec())
    rows, shared = (
        jax.reshard(tree, NamedSharding(mesh, spec))
        for tree, spec in zip((rows, shared), specs, strict=True)
    )
    axes = frozenset(mesh.explicit_axes)
    return jax.shard_map(local, mesh=mesh, in_specs=specs, out_specs=by_row, axis_names=axes)(
        rows, shared
    )


def partitioned(
    call: Callable[..., Sequence[Any]], operands: Sequence[Any], by_row: Sequence[bool]
) -> Sequence[Any]:
    """Handles automatic sharding, which only the compiler knows. Operand 0 holds rows."""
    mesh = jax.sharding.get_abstract_mesh()
    if (
        jax.device_count("cpu") == 1
        or (mesh.manual_axes and not mesh.auto_axes)
        or jax.export.is_symbolic_dim(operands[0].shape[0])
    ):
        return call(*operands)

    results = jax.eval_shape(call, *operands)

    def shardings(mesh: Any, shapes: Sequence[Any]) -> tuple[Any, Any]:
        spec = getattr(shapes[0].sharding, "spec", ())
        rows = NamedSharding(mesh, PartitionSpec(*spec[:1]))
        whole = NamedSharding(mesh, PartitionSpec())
        return (rows,) * len(results), tuple(rows if flag else whole for flag in by_row)

    def factors(name: str, x: Any, has_rows: bool) -> list[str]:
        return ["m" if has_rows and axis == 0 else f"{name}_{axis}" for axis in range(x.ndim)]

    inputs = [factors(f"a{i}", *pair) for i, pair in enumerate(zip(operands, by_row, strict=True))]
    outputs = [factors(f"r{i}", result, True) for i, result in enumerate(results)]
    wrapped = custom_partitioning(lambda *operands: call(*operands))
    wrapped.def_partition(
        partition=lambda mesh, shapes, _: (mesh, call, *shardings(mesh, shapes)),
        infer_sharding_from_operands=lambda mesh, shapes, _: shardings(mesh, shapes)[0],
        sharding_rule=" -> ".join(", ".join(map(" ".join, side)) for side in (inputs, outputs)),
        need_replication_factors=tuple(f for x in inputs + outputs for f in x if f != "m"),
    )
    return wrapped(*operands)
