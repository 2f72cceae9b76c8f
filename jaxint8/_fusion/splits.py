"""Reads what a program says about how its batch and its results are split among devices."""

from collections.abc import Iterator, Sequence
from typing import Any

import jax
from jax.extend.core import JaxprEqn
from jax.sharding import NamedSharding, PartitionSpec

from jaxint8._graph.axes import ELEMENT_WISE
from jaxint8._graph.bodies import all_equations
from jaxint8._graph.graph import Graph, Node, Value
from jaxint8._numerics.arrays import Array
from jaxint8._ops.operation import operation_p
from jaxint8._ops.sharding import Split

_RETYPING = ("pvary", "reshard")


def _constraints(equation: JaxprEqn) -> list[NamedSharding | None]:
    """Returns, for each result, the sharding on automatic axes that the equation asks for."""
    name, params = equation.primitive.name, equation.params
    asked = (
        [params["sharding"]] if name == "sharding_constraint" else [None] * len(equation.outvars)
    )
    asked = params["out_shardings"] if name == "jit" else asked
    return [
        own if isinstance(own, NamedSharding) and not _names_explicit_axes(own) else None
        for own in asked
    ]


def _names_explicit_axes(sharding: NamedSharding) -> bool:
    mesh = sharding.mesh
    return not mesh.auto_axes or any(own in mesh.explicit_axes for own in _axes(sharding.spec))


def _axes(spec: Any) -> list[Any]:
    return jax.tree.leaves([own for own in spec if own is not PartitionSpec.UNCONSTRAINED])


def _of_a_loop(node: Node) -> list[NamedSharding | None]:
    inner = _last_constraints(node.params["jaxpr" if node.name == "scan" else "body_jaxpr"])
    return [
        own.update(spec=PartitionSpec(None, *own.spec)) if own and len(out.shape) > rank else own
        for out, (own, rank) in zip(node.outputs, inner, strict=True)
    ]


def _last_constraints(program: Any) -> list[tuple[NamedSharding | None, int]]:
    """Returns each result's last constraint that only element-wise steps follow, and its rank."""
    graph, found = Graph(program), dict[Value, Any]()
    for node in graph.nodes[:-1]:
        asked = _of_a_loop(node) if node.name in ("scan", "while") else _constraints(node.equation)
        if node.name in ELEMENT_WISE:
            alike = (own for own in node.inputs if own.shape == node.outputs[0].shape)
            asked = [next(filter(None, map(found.get, alike)), None)]
        found.update(zip(node.outputs, asked, strict=True))
    return [(found.get(own), getattr(own.aval, "ndim", 0)) for own in graph.results]


def constrained_as(program: Any, results: Sequence[Array]) -> list[Array]:
    """Applies the original program's output constraints to the rewritten one's results."""
    return [
        y if sharding is None else jax.lax.with_sharding_constraint(y, sharding)
        for y, (sharding, _) in zip(results, _last_constraints(program), strict=True)
    ]


def _shardings(jaxpr: Any) -> Iterator[tuple[Any, Any]]:
    yield from ((own.aval, None) for own in jaxpr.invars)
    for equation in all_equations(jaxpr):
        yield from zip((own.aval for own in equation.outvars), _constraints(equation), strict=True)
        if equation.primitive.name == "jit":
            given = zip(equation.invars, equation.params["in_shardings"], strict=True)
            yield from ((x.aval, own) for x, own in given if isinstance(own, NamedSharding))


def batch_splits(jaxpr: Any) -> list[Split]:
    """Returns each distinct sharding in the program's types and constraints, in order."""
    found: dict[Split, None] = {}
    for aval, asked in _shardings(jaxpr):
        if isinstance(aval, jax.core.ShapedArray):
            sharding = asked or aval.sharding
            if not sharding.mesh.manual_axes and _axes(sharding.spec):
                spec = (
                    None if own is PartitionSpec.UNCONSTRAINED else own for own in sharding.spec
                )
                found[Split(aval.shape, tuple(spec), sharding.mesh.abstract_mesh)] = None
    return list(found)


def _trimmed(spec: Any) -> tuple[Any, ...]:
    entries = tuple(spec)
    return entries[: max((at + 1 for at, own in enumerate(entries) if own), default=0)]


def _before_retyping(value: Value) -> Value:
    node = value.made_by(*_RETYPING)
    return _before_retyping(node.inputs[0]) if node else value


def splits_only_rows(node: Node) -> bool:
    """Whether a `shard_map` merely gives each device its rows of one operation."""
    params = node.params
    graph = Graph(params["jaxpr"])
    steps = [own for own in graph.nodes[:-1] if own.name not in _RETYPING]
    # Within another `shard_map`, a custom call cannot be split again when it is lowered.
    if [own.name for own in steps] != [operation_p.name] or params["mesh"].manual_axes:
        return False
    (step,), specs = steps, dict(zip(graph.inputs, params["in_specs"], strict=True))
    use = step.params["use"]
    rows, shared = (
        {_trimmed(specs.get(_before_retyping(own), ())) for own in jax.tree.leaves(side)}
        for side in use.unflatten(step.inputs)
    )
    rows |= set(map(_trimmed, params["out_specs"]))
    is_whole = all(_before_retyping(own).node is step for own in graph.results) and shared <= {()}
    return is_whole and len(rows) == 1 and len(rows.pop()) <= use.axes
