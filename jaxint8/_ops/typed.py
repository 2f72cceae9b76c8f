"""Remembers the explicit sharding in an array's type, for code that stands in for the array.

A model may depend on it: the result of a product is sharded as its weight's columns are. Only the
names of the axes are kept, and they apply to the mesh that is current when the model is traced.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec

MeshAxes = tuple[tuple[str, ...], ...]  # For each axis of an array. Empty if none is sharded.


def mesh_axes_of(x: Any) -> MeshAxes:
    """Returns the mesh axes of an array, a `ShapeDtypeStruct` or anything with `mesh_axes`."""
    if not isinstance(x, jax.Array | jax.ShapeDtypeStruct):
        return getattr(x, "mesh_axes", ())
    entries = map(jax.tree.leaves, tuple(jax.typeof(x).sharding.spec))
    axes = tuple(tuple(name for name in own if isinstance(name, str)) for own in entries)
    return axes if any(axes) else ()


def struct(shape: Sequence[int], dtype: Any, axes: MeshAxes) -> jax.ShapeDtypeStruct:
    """Returns a struct that is sharded on those `axes` that are explicit now and divide evenly."""
    mesh, spec = jax.sharding.get_abstract_mesh(), []
    for size, names in zip(shape, axes, strict=False):
        known = tuple(name for name in names if name in mesh.explicit_axes)
        spec.append(known if known and size % math.prod(map(mesh.shape.get, known)) == 0 else None)
    sharding = NamedSharding(mesh, PartitionSpec(*spec)) if any(spec) else None
    return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding)


def struct_of(x: Any) -> jax.ShapeDtypeStruct:
    return struct(x.shape, x.dtype, mesh_axes_of(x))
