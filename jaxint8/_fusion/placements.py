"""Takes shardings out of a program before the rules read it, and puts them back at its edges.

Explicit mesh axes become automatic, so that no type names a sharding. Constraints, reshards and
`out_sharding` are dropped, and so is a `shard_map` that changes nothing. With several devices,
the batch stays split as the operands, the results and `splits.batch_splits` say.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import JaxprEqn
from jax.sharding import NamedSharding, PartitionSpec

from jaxint8._fusion.splits import constrained_as, splits_only_rows
from jaxint8._graph.axes import PLACEMENTS
from jaxint8._graph.bodies import all_equations, bodies, called_program, opened, shape_of
from jaxint8._graph.graph import FUSED_CALL, Graph, Node
from jaxint8._ops.sharding import automatic

_BODIES = {"scan": ("jaxpr",), "while": ("cond_jaxpr", "body_jaxpr"), "cond": ("branches",)}
_UNDERSTOOD = (*_BODIES, "jit", "shard_map", "remat2")
# On an axis with one device, these return their operands unchanged.
_IDLE_COLLECTIVES = ("pvary", "psum", "psum_invariant", "pmax", "pmin")


def _is_array(aval: Any) -> bool:
    return isinstance(aval, jax.core.ShapedArray)


def _array_types(program: Any) -> Iterator[Any]:
    jaxpr = opened(opened(program))
    made = (own for equation in all_equations(jaxpr) for own in equation.outvars)
    return filter(_is_array, (own.aval for own in (*jaxpr.constvars, *jaxpr.invars, *made)))


def is_unfinished_sum(aval: Any) -> bool:
    """Whether each device holds only a partial sum of the array, or of its derivative."""
    return bool(aval.sharding.spec.unreduced or aval.sharding.spec.reduced)


def has_unfinished_sums(program: Any) -> bool:
    return any(map(is_unfinished_sum, _array_types(program)))


def _is_placed(program: Any) -> bool:
    return any(aval.sharding.mesh.explicit_axes for aval in _array_types(program)) or any(
        own.primitive.name in (*PLACEMENTS, "shard_map")
        or (own.primitive.name == "jit" and called_program(own) is None)
        for own in all_equations(opened(opened(program)))
    )


def _fixes_its_types(equation: JaxprEqn) -> bool:
    """Whether the equation's parameters hold types, or programs that are not traced again here."""
    if equation.primitive.name in _UNDERSTOOD or called_program(equation) is not None:
        return False
    if equation.primitive.name == "device_put":  # To or from the host's memory.
        pairs: Any = zip(equation.invars, equation.outvars, strict=True)
        return any(
            _is_array(a.aval) and a.aval.memory_space != b.aval.memory_space for a, b in pairs
        )
    if any(map(_is_array, jax.tree.leaves(dict(equation.params)))):
        return True
    # A reduction's or a scatter's function of scalars suits any sharding.
    inputs = (own for body, _ in bodies(equation) for own in body.invars)
    return "mesh_request" not in equation.params and any(map(shape_of, inputs))


def _named_axes(params: Any) -> set[Any]:
    names = jax.tree.leaves([params.get("axes"), params.get("axis_name")])
    return {name for name in names if not isinstance(name, int)}


def _is_idle(node: Node) -> bool:
    """Whether a `shard_map` has one device on its axes, and a body that can run without them."""
    axes = node.params["newly_manual_axes"]

    def needs_them(equation: JaxprEqn) -> bool:
        name, used = equation.primitive.name, _named_axes(equation.params)
        if used & axes:
            return name not in _IDLE_COLLECTIVES or set(equation.params["axes"]) != used & axes
        return name == "shard_map" or _fixes_its_types(equation)

    is_single = all(node.params["mesh"].shape[axis] == 1 for axis in axes)
    return is_single and not any(map(needs_them, all_equations(opened(node.params["jaxpr"]))))


def _typed_as(aval: Any, x: Any) -> Any:
    """Reshards `x` to the type's sharding. Changing only the kinds of mesh axes is free."""
    own = jax.typeof(x)
    if not _is_array(own) or own.sharding == aval.sharding:
        return x
    mesh = aval.sharding.mesh
    if mesh.empty or (own.sharding.mesh.empty and not any(aval.sharding.spec)):
        return x
    if not (isinstance(x, jax.Array) or any(aval.sharding.spec)):
        return np.array(x, own.dtype)  # A literal names a mesh too, and must stay a literal.
    return jax.reshard(x, aval.sharding)


def bind_unsharded(node: Node, /, *arrays: Any, **changed: Any) -> Sequence[Any]:
    """Runs the node on the current mesh, without the sharding that it asks for its results."""
    primitive, params = node.equation.primitive, node.params | changed
    params |= {key: None for key, own in params.items() if isinstance(own, NamedSharding)}
    results = primitive.bind(*arrays, **primitive.get_bind_params(params))
    return results if primitive.multiple_results else [results]


@dataclasses.dataclass(frozen=True)
class _Unplacer:
    """Reruns a program without shardings. `freed` has the axes of the dropped `shard_map`s."""

    freed: frozenset[Any] = frozenset()

    def mesh(self, mesh: Any) -> Any:
        return automatic(mesh, self.freed)

    def type(self, aval: Any) -> Any:
        if hasattr(aval, "inner_aval"):  # A Ref.
            return aval.update(inner_aval=self.type(aval.inner_aval))
        if not _is_array(aval):
            return aval
        manual = aval.manual_axis_type
        return aval.update(
            sharding=NamedSharding(self.mesh(aval.sharding.mesh), PartitionSpec()),
            manual_axis_type=manual.update(varying=manual.varying - self.freed),
        )

    def array(self, x: Any) -> Any:
        return _typed_as(self.type(jax.typeof(x)), x)

    def context(self) -> contextlib.AbstractContextManager[Any]:
        return jax.sharding.use_abstract_mesh(self.mesh(jax.sharding.get_abstract_mesh()))

    def run(self, program: Any, *arrays: Any) -> list[Any]:
        results = Graph(program, enters_fused=False).run(*arrays, step=self._step)
        return list(map(self.array, results))

    def traced(self, program: Any) -> Any:
        types = [self.type(own.aval) for own in opened(program).invars]
        with self.context():
            return jax.make_jaxpr(lambda *arrays: self.run(program, *arrays))(*types)

    def _step(self, node: Node, arrays: Sequence[Any]) -> Sequence[Any]:
        with node.equation.ctx.manager:
            if _fixes_its_types(node.equation):
                arrays = node.run(*map(_typed_as, (own.aval for own in node.inputs), arrays))
                with self.context():
                    return list(map(self.array, arrays))
            with self.context():
                return self._unplaced(node, list(map(self.array, arrays)))

    def _unplaced(self, node: Node, arrays: Sequence[Any]) -> Sequence[Any]:
        name, params = node.name, dict(node.params)
        if name in PLACEMENTS or (name in _IDLE_COLLECTIVES and _named_axes(params) & self.freed):
            types = [self.type(own.aval) for own in node.outputs]  # They may name another mesh.
            return list(map(_typed_as, types, arrays))
        if name == "jit":
            return self.run(params["jaxpr"], *arrays)
        if name == "shard_map":
            return self._on_shards(node, arrays)
        if name in (FUSED_CALL, "remat2"):  # Their bodies have no constants.
            key = "call_jaxpr" if name == FUSED_CALL else "jaxpr"
            closed = self.traced(params[key])
            body, arrays = opened(closed), [*closed.consts, *arrays]
            params[key] = body.replace(constvars=[], invars=[*body.constvars, *body.invars])
            if isinstance(params.get("prevent_cse"), tuple):
                params["prevent_cse"] = (False,) * len(closed.consts) + params["prevent_cse"]
        params |= jax.tree.map(self.traced, {key: params[key] for key in _BODIES.get(name, ())})
        return bind_unsharded(node, *arrays, **params)

    def _on_shards(self, node: Node, arrays: Sequence[Any]) -> Sequence[Any]:
        params, axes = node.params, node.params["newly_manual_axes"]
        if _is_idle(node) or splits_only_rows(node):
            return _Unplacer(self.freed | axes).run(params["jaxpr"], *arrays)
        return jax.shard_map(
            lambda *local: tuple(self.run(params["jaxpr"], *local)),
            mesh=self.mesh(params["mesh"]),
            axis_names=axes,
            **{key: params[key] for key in ("in_specs", "out_specs", "check_vma")},
        )(*arrays)


def without_placements(
    program: Any, edit: Callable[[Any], Graph]
) -> tuple[Callable[..., list[Any]], Graph]:
    """Calls `edit` on the program without its shardings, to get a graph.

    Returns a function that runs this graph with the original's types and result shardings, and the
    graph itself.
    """
    if not _is_placed(program):
        graph = edit(program)
        return graph.run, graph
    unplacer, jaxpr = _Unplacer(), opened(program)
    with unplacer.context():
        graph = edit(unplacer.traced(program))

    def run(*arrays: Any) -> list[Any]:
        with unplacer.context():
            results = graph.run(*map(unplacer.array, arrays))
        types = (own.aval for own in jaxpr.outvars)
        return constrained_as(program, list(map(_typed_as, types, results)))

    return run, graph
