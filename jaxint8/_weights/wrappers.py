"""Runs the calls that cannot simply be inlined, keeping what they add to their bodies.

They are `remat`, `jit` with shardings, `shard_map`, and calls with custom derivatives.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.sharding import PartitionSpec, Sharding

from jaxint8._fusion.placements import bind_unsharded
from jaxint8._graph.axes import PLACEMENTS
from jaxint8._graph.bodies import opened
from jaxint8._graph.graph import Graph, Node
from jaxint8._graph.views import require
from jaxint8._numerics.arrays import Array
from jaxint8._ops.sharding import placed_like
from jaxint8._weights.crossing import Parcel, packed
from jaxint8._weights.deferred import is_deferred
from jaxint8._weights.gathered import is_gathered
from jaxint8._weights.loops import Evaluator, merged
from jaxint8._weights.reference import Reference, follow, is_reference


def run_remat(evaluator: Evaluator, node: Node, inputs: Sequence[Any]) -> list[Any]:
    params, leaves = node.params, list[Any]()

    def is_indexed(result: Any) -> bool:
        return is_gathered(result) or (is_deferred(result) and bool(result.leaf.work.picks))

    def body() -> Parcel:
        results = evaluator.run(params["jaxpr"], inputs, node.wanted)
        # Leaves go round the parcel, so they must hold no index that was traced in here.
        parcel, leaves[:] = packed([evaluator.values(y) if is_indexed(y) else y for y in results])
        return parcel

    prevent_cse = any(jax.tree.leaves(params["prevent_cse"]))  # It may be given for each operand.
    return jax.checkpoint(body, prevent_cse=prevent_cse, policy=params["policy"])().opened(leaves)


def _placed(values: Sequence[Any], shardings: Sequence[Any], side: str) -> list[Any]:
    """Applies the shardings to the values. Packed weights have other axes, and are skipped."""
    return [
        jax.jit(lambda x: x, **{side: sharding})(own)  # type: ignore[call-overload]
        if isinstance(sharding, Sharding) and own is not None and not is_reference(own)
        else own
        for own, sharding in zip(values, shardings, strict=True)
    ]


def run_jit(evaluator: Evaluator, node: Node, inputs: Sequence[Any]) -> list[Any]:
    """Inlines the body of a `jit`, and keeps the shardings of its operands and its results."""
    params = node.params
    inputs = _placed(inputs, params["in_shardings"], "in_shardings")
    results = evaluator.run(params["jaxpr"], inputs, node.wanted)
    return _placed(results, params["out_shardings"], "out_shardings")


@dataclasses.dataclass(frozen=True)
class _OnOneShard:
    """Repeats inside a `shard_map` a rearrangement that was applied to a weight outside it."""

    node: Node

    @property
    def name(self) -> str:
        return self.node.name

    def run(self, *arrays: Array) -> Sequence[Array]:
        return arrays if self.name in PLACEMENTS else bind_unsharded(self.node, *arrays)


def _on_one_shard(weight: Reference) -> Reference:
    steps = (
        step._replace(node=_OnOneShard(step.node)) if isinstance(step.node, Node) else step
        for step in weight.steps
    )
    return dataclasses.replace(weight, steps=tuple(steps))


def run_shard_map(evaluator: Evaluator, node: Node, inputs: Sequence[Any]) -> Sequence[Any]:
    """Runs a `shard_map`. A weight stays quantized inside it if every device gets all of it."""
    params, reader = node.params, "'shard_map'"

    def is_whole(spec: PartitionSpec) -> bool:
        return all(params["mesh"].shape[axis] == 1 for axis in jax.tree.leaves(tuple(spec)))

    pairs = zip(inputs, params["in_specs"], strict=True)
    held = [_on_one_shard(x) if is_reference(x) and is_whole(spec) else None for x, spec in pairs]
    arrays = tuple(
        None if weight else placed_like(value.aval, evaluator.values(own, reader))
        for weight, value, own in zip(held, node.inputs, inputs, strict=True)
    )

    def local(arrays: Sequence[Any], weights: tuple[Parcel, list[Any]]) -> tuple[Array, ...]:
        operands = merged(weights[0].opened(weights[1]), arrays)
        return tuple(evaluator.values(y, reader) for y in evaluator.run(params["jaxpr"], operands))

    return jax.shard_map(
        local,
        in_specs=(tuple(params["in_specs"]), PartitionSpec()),
        axis_names=params["newly_manual_axes"],
        **{name: params[name] for name in ("mesh", "out_specs", "check_vma")},
    )(arrays, packed(held))


def followed_through(node: Node, program: Any, inputs: Sequence[Any]) -> list[Any]:
    """Returns the results of a call that only passes weights on, such as a gradient clip.

    Quantized weights have no gradient, so its rule is not needed. Any other call raises `NoMatch`.
    """
    pairs = zip(inputs, node.inputs, strict=True)
    require(all(is_reference(own) or value.scalar is not None for own, value in pairs))
    results = Graph(program).run(*inputs, step=follow)
    require(all(map(is_reference, results)))
    return results


def with_derivative_of(
    node: Node, inputs: Sequence[Any], replacement: Callable[[], Sequence[Any]]
) -> list[Any]:
    """Returns the results of `replacement`, differentiated as the node is on unpacked weights."""

    def original() -> Sequence[Array]:
        return node.run(*(own.values() if is_reference(own) else own for own in inputs))

    def traced(function: Callable[[], Sequence[Any]]) -> Any:
        return jax.make_jaxpr(
            lambda: [y for y, wanted in zip(function(), node.wanted, strict=True) if wanted]
        )()

    programs = traced(replacement), traced(original)

    def evaluate(at: int, constants: Sequence[Array]) -> list[Array]:
        return jax.core.eval_jaxpr(opened(programs[at]), constants)

    call = jax.custom_jvp(lambda own, _: evaluate(0, own))

    @call.defjvp
    def _(operands: Any, tangents: Any) -> Any:
        results, changes = jax.jvp(lambda own: evaluate(1, own), operands[1:], tangents[1:])
        # Running both programs would carry out their effects twice.
        return results if node.has_effects else call(*operands), changes

    results = iter(call(*(list(program.consts) for program in programs)))
    return [next(results) if wanted else None for wanted in node.wanted]
