"""Keeps each device on its own rows. XLA would otherwise gather the batch around a custom call."""

import contextvars
import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
from jax.experimental.custom_partitioning import custom_partitioning
from jax.interpreters import mlir
from jax.sharding import AxisType, NamedSharding, PartitionSpec

Runnable = Callable[..., Sequence[Any]]
# How the program that is being lowered shares a call among its devices, if it has several.
_split: contextvars.ContextVar[Runnable | None] = contextvars.ContextVar("split", default=None)


class Split(NamedTuple):
    """A sharding seen in a program: an array's shape, its `PartitionSpec` entries and its mesh."""

    shape: tuple[Any, ...]
    spec: tuple[Any, ...]
    mesh: Any


# The shardings of the fused call that is being lowered, whose constraints fusion has removed.
_known: contextvars.ContextVar[Sequence[Split]] = contextvars.ContextVar("splits", default=())


def _varying_axes(x: Any) -> frozenset[str]:
    return frozenset(jax.typeof(x).manual_axis_type.varying)


def vary_like(tree: Any, others: Any) -> Any:
    """Inside `shard_map`, marks `tree` as varying along every axis that one of `others` does."""
    axes = frozenset().union(*map(_varying_axes, jax.tree.leaves(others)))

    def mark(x: Any) -> Any:
        missing = tuple(axes - _varying_axes(x))
        return jax.lax.pcast(x, missing, to="varying") if missing else x

    return jax.tree.map(mark, tree) if axes else tree


def unsharded(x: Any, axes: Iterable[int]) -> Any:
    """Returns `x` without explicit sharding on `axes`, so they can be merged or looped over."""
    sharding = jax.typeof(x).sharding
    whole = {axis % x.ndim for axis in axes}
    spec = tuple(None if axis in whole else own for axis, own in enumerate(sharding.spec))
    if spec == tuple(sharding.spec):
        return x
    return jax.reshard(x, sharding.update(spec=PartitionSpec(*spec)))


def replicated(x: Any) -> Any:
    """Replicates `x` on every device of its mesh, unless it is one shard of a `shard_map`."""
    mesh = jax.typeof(x).sharding.mesh
    if mesh.empty or mesh.manual_axes:
        return x
    x, whole = unsharded(x, range(x.ndim)), NamedSharding(mesh, PartitionSpec())
    return jax.lax.with_sharding_constraint(x, whole) if mesh.auto_axes else x


def placed_like(aval: Any, x: Any) -> Any:
    """Gives `x` the explicit sharding of `aval`, and marks it varying along its manual axes."""
    if tuple(jax.typeof(x).sharding.spec) != tuple(aval.sharding.spec):
        x = jax.reshard(x, aval.sharding)
    missing = tuple(aval.manual_axis_type.varying - _varying_axes(x))
    return jax.lax.pcast(x, missing, to="varying") if missing else x


def automatic(mesh: Any, also: Iterable[Any] = ()) -> Any:
    """Returns the abstract mesh with its explicit axes, and those in `also`, made automatic."""
    kinds = dict.fromkeys((*mesh.explicit_axes, *also), AxisType.Auto)
    return mesh.abstract_mesh.update_axis_types(kinds)


def on_current_mesh(tree: Any) -> Any:
    """Inside `auto_axes` or `explicit_axes`, replicates the arrays that came from outside."""
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.empty or mesh.manual_axes:
        return tree

    def moved(x: Any) -> Any:
        own = jax.typeof(x).sharding.mesh
        return (
            x if own.empty or own == mesh else jax.reshard(x, NamedSharding(mesh, PartitionSpec()))
        )

    return jax.tree.map(moved, tree)


def on_one_batch_axis(call: Callable[[Any], Any], rows: Any, axes: int) -> Any:
    """Merges the `axes` batch axes around `call`. Merging loses their sharding, so do it last."""
    batch = jax.tree.leaves(rows)[0].shape[:axes]
    out = call(jax.tree.map(lambda x: x.reshape(math.prod(batch), *x.shape[axes:]), rows))
    return jax.tree.map(lambda y: y.reshape((*batch, *y.shape[1:])), out)


def on_local_rows(call: Callable[[Any, Any], Any], rows: Any, shared: Any, axes: int) -> Any:
    """Runs `call` on each device's own rows, where explicit or manual axes shard them."""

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


def _cpus(count: int) -> tuple[Any, ...]:
    """Returns `count` CPU devices, or () if there are fewer."""
    try:
        devices = jax.devices("cpu")
    except RuntimeError:  # JAX has no CPU backend.
        return ()
    return tuple(devices[:count]) if len(devices) >= count else ()


def _mesh_of(avals: Iterable[Any]) -> Any:
    return next((aval.sharding.mesh for aval in avals if not aval.sharding.mesh.empty), None)


@functools.cache
def _marker() -> Any:
    marker: Any = custom_partitioning(lambda x: x)
    marker.def_partition(partition=lambda *_: None, sharding_rule="i -> i")
    return jax.make_jaxpr(marker)(jax.ShapeDtypeStruct((1,), "float32"))


def mesh_request(operands: Sequence[Any]) -> dict[str, Any]:
    """Returns the extra parameters for an equation that calls `partitioned` when it is lowered.

    If the operands' types name no mesh, only JAX knows it. It tells the lowering only if it finds
    `custom_partitioning` somewhere in the program. This one is never run.
    """
    is_needed = _cpus(2) and _mesh_of(map(jax.typeof, operands)) is None
    return {"mesh_request": _marker()} if is_needed else {}


def _splitting(context: Any) -> tuple[Any, Runnable | None]:
    """Returns the module context with a mesh, and the function that splits a call over devices.

    The function is None if there is nothing to split over.
    """
    module = context.module_context
    axes = module.axis_context
    if not isinstance(axes, mlir.ShardingContext) or axes.num_devices == 1:
        return module, None
    mesh = axes.abstract_mesh or _mesh_of(context.avals_in)
    # The partitioner needs the devices only to make a mesh, so any will do.
    devices = axes.device_assignment or _cpus(axes.num_devices)
    # It is a Python callback, which cannot be exported.
    if module.lowering_parameters.for_export or not (mesh and mesh.size == len(devices)):
        return module, _split_evenly
    axes = mlir.ShardingContext(axes.num_devices, devices, mesh)
    return module.replace(axis_context=axes), _split_as_sharded


def lowering(
    function: Callable[..., Any], splits: Callable[..., Sequence[Split]] | None = None
) -> Callable[..., Any]:
    """Makes a lowering rule for a function that may call `partitioned`.

    `splits` takes the equation's parameters, and returns the shardings known to be in the program.
    """
    rule = mlir.lower_fun(function)

    def lower(context: Any, *operands: Any, **params: Any) -> Any:
        module, split = _splitting(context)
        inner, token = context.replace(module_context=module), _split.set(split)
        known = _known.set(splits(**params) if split and splits else _known.get())
        try:
            results = rule(inner, *operands, **params)
        finally:
            _known.reset(known)
            _split.reset(token)
        context.set_tokens_out(inner.tokens_out)
        return results

    return lower


def is_split() -> bool:
    """Whether several devices may share the rows of a call that is traced now."""
    # JAX cannot partition a custom call inside `shard_map`.
    return _split.get() is not None and not jax.sharding.get_abstract_mesh().manual_axes


def _known_split(batch: tuple[Any, ...]) -> Split | None:
    """Returns the known sharding whose array shares the most leading axes with `batch`, if any."""
    for count in range(len(batch), 0, -1):
        for shape, spec, mesh in _known.get():
            parts = [math.prod(map(mesh.shape.get, jax.tree.leaves(own))) for own in spec[:count]]
            is_even = all(size % own == 0 for size, own in zip(batch, parts, strict=False))
            if shape[:count] == batch[:count] and math.prod(parts) > 1 and is_even:
                return Split(batch, spec[:count], automatic(mesh))
    return None


class Batches(NamedTuple):
    """Where the `axes` batch axes of a call begin in each operand, or None in one without rows.

    Operand 0 holds rows. So does every result, from its first axis unless `results` says otherwise.
    """

    operands: Sequence[int | None]
    axes: int
    results: Sequence[int] = ()

    def of_first(self, by_axis: Sequence[Any]) -> tuple[Any, ...]:
        return tuple(by_axis)[self.operands[0] :][: self.axes]


def partitioned(call: Runnable, operands: Sequence[Any], batches: Batches) -> Any:
    """Runs `call` on each device's rows under automatic sharding, which only the compiler knows."""
    mesh, split = jax.typeof(operands[0]).sharding.mesh, _split.get()
    if not (split and is_split() and (mesh.empty or mesh.auto_axes)):
        return call(*operands)
    known = _known_split(batches.of_first(operands[0].shape))
    if known and (mesh.empty or mesh == known.mesh):
        return _on_shards(call, operands, batches, known.mesh, known.spec)
    # JAX cannot partition a custom call at an unknown size.
    if any(jax.export.is_symbolic_dim(size) for size in operands[0].shape):
        return call(*operands)
    return split(call, operands, batches)


def _specs(starts: Iterable[int | None], batch: Sequence[Any]) -> tuple[PartitionSpec, ...]:
    return tuple(PartitionSpec(*() if at is None else (*[None] * at, *batch)) for at in starts)


def _on_shards(
    call: Runnable, operands: Sequence[Any], batches: Batches, mesh: Any, spec: Sequence[Any]
) -> Any:
    specs: dict[str, Any] = {
        "in_specs": _specs(batches.operands, spec),
        "out_specs": _specs(batches.results, spec) or PartitionSpec(*spec),
    }
    return jax.shard_map(call, mesh=mesh, check_vma=False, **specs)(*operands)


def _split_evenly(call: Runnable, operands: Sequence[Any], batches: Batches) -> Any:
    """Shards the first batch axis whose size is a multiple of the number of devices."""
    mesh, batch = jax.typeof(operands[0]).sharding.mesh, batches.of_first(operands[0].shape)
    divided = [] if mesh.empty else [at for at, size in enumerate(batch) if size % mesh.size == 0]
    if mesh.explicit_axes or not divided:
        return call(*operands)
    return _on_shards(call, operands, batches, mesh, (*[None] * divided[0], mesh.axis_names))


def _split_as_sharded(call: Runnable, operands: Sequence[Any], batches: Batches) -> Any:
    results = jax.eval_shape(call, *operands)
    batch = [f"m{axis}" for axis in range(batches.axes)]
    starts = batches.results or [0] * len(results), batches.operands

    def shardings(mesh: Any, shapes: Sequence[Any]) -> list[Any]:
        """Returns the shardings of the results and those of the operands."""
        spec = batches.of_first(getattr(shapes[0].sharding, "spec", ()))
        return [tuple(NamedSharding(mesh, own) for own in _specs(side, spec)) for side in starts]

    def factors(name: str, x: Any, at: int | None) -> list[str]:
        own = [f"{name}_{axis}" for axis in range(x.ndim)]
        return own if at is None else own[:at] + batch + own[at + batches.axes :]

    outputs, inputs = (
        [factors(f"{name}{i}", *pair) for i, pair in enumerate(zip(arrays, side, strict=True))]
        for name, arrays, side in zip("ra", (results, operands), starts, strict=True)
    )

    def local(*operands: Any) -> Any:
        """Runs `call` with automatic axes, as the user's explicit ones would add constraints."""
        with jax.sharding.use_abstract_mesh(automatic(jax.sharding.get_abstract_mesh())):
            return call(*on_current_mesh(operands))

    wrapped: Any = custom_partitioning(lambda *operands: call(*operands))
    wrapped.def_partition(
        partition=lambda mesh, shapes, _: (mesh, local, *shardings(mesh, shapes)),
        infer_sharding_from_operands=lambda mesh, shapes, _: shardings(mesh, shapes)[0],
        sharding_rule=" -> ".join(", ".join(map(" ".join, side)) for side in (inputs, outputs)),
        need_replication_factors=tuple(f for x in inputs + outputs for f in x if f not in batch),
    )
    return wrapped(*operands)
