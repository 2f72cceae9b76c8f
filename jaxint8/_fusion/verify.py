"""Compares each replacement that the rules make with the equations that it stands for.

Both get the same inputs, so rounding does not add up over a deep model, and a token or an expert
that it changes misleads no later comparison. Inside one call, rounding may still move
activations to their next code. So a replacement may differ from the original by as much as it
differs from itself on inputs that were moved by about one code.

The inputs first come from the fused program, which compiles far faster. Only if something is wrong
there do they come from the unfused one, where a faulty rule cannot spoil another's inputs.
"""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxint8._fusion.rules import RULE_NAMES, Rewritten, log_fault, raising, rewrite
from jaxint8._graph.graph import Graph, Node
from jaxint8._numerics.arrays import Array, is_float
from jaxint8._numerics.formats import integer_format
from jaxint8._runtime.memory import compiled_in_little_memory

_FLOOR, _MARGIN = 0.005, 2.0
_COMPARISON = "comparison"


def _nudged(x: Array) -> Array:
    share = max(2**-7, 8 * float(jnp.finfo(x.dtype).eps))
    steps = (jnp.arange(x.size, dtype=np.uint32) * np.uint32(2654435761)).astype(np.float32)
    return x * (1 + share * (steps.reshape(x.shape) * 2**-31 - 1)).astype(x.dtype)


def _distance(actual: Array, expected: Array) -> Array:
    """The relative error of floats where the original is finite, or the share of other integers."""
    if not is_float(expected):
        return jnp.mean(actual != expected, dtype=np.float32)
    a, b = (jnp.where(jnp.isfinite(expected), x, 0).astype(np.float32) for x in (actual, expected))
    return jnp.abs(a - b).sum() / jnp.maximum(jnp.abs(b).sum(), 1e-6 * b.size)


class _Checker:
    """An inspector for `rewrite`. It compares one of the replacements that differ only in size."""

    def __init__(self, rules: Sequence[str]) -> None:
        self.differences: dict[str, float] = {}
        self._rules, self.seen = rules, set[Any]()

    def __call__(self, rule: str, node: Node) -> list[Node]:
        values = [*node.inputs, *node.outputs]
        types = [(len(own.shape), own.dtype) for own in values]
        looks = node.name, str(node.params), *node.fused.items(), *types
        # The shape of packed weights says which remedies are bundled with them.
        packed = [(at, x.shape) for at, x in enumerate(node.inputs) if integer_format(x.dtype)]
        traits = {(looks, own) for own in (None, *packed)}
        if rule not in self._rules or traits <= self.seen or not node.outputs[0].size:
            return []
        self.seen |= traits
        return [Node(_COMPARISON, values, functools.partial(self._compare, rule, node))]

    def _compare(self, rule: str, node: Node, *arrays: Array) -> Sequence[Array]:
        inputs, expected = arrays[: len(node.inputs)], arrays[len(node.inputs) :]
        nudged = [
            _nudged(jnp.asarray(x)) if is_float(own) and own.size >= node.inputs[0].size else x
            for x, own in zip(inputs, node.inputs, strict=True)
        ]
        actual = node.run(*inputs)
        noise = list(map(_distance, node.run(*nudged), actual))
        errors = list(map(_distance, actual, expected))
        jax.debug.callback(functools.partial(self._note, rule), jnp.array([errors, noise]))
        return ()

    def _note(self, rule: str, distances: Any) -> None:
        for error, noise in np.nan_to_num(distances, nan=np.inf, posinf=np.inf).T:
            if error > _FLOOR + _MARGIN * noise:
                self.differences[rule] = float(error)


def graphs_in(graph: Graph | None) -> Iterator[Graph]:
    """Yields a rewritten graph, and the graphs of its bodies at any depth."""
    if graph:
        yield graph
        for node in graph.nodes:
            for body in node.inner:
                yield from graphs_in(body)


def _run(inspected: Rewritten, arrays: Sequence[Array]) -> None:
    # Its results are dropped, so XLA computes only what the comparisons read.
    traced = jax.jit(lambda *arrays: (inspected.run(*arrays), 0)[1]).trace(*arrays)
    compiled_in_little_memory(traced, runs_once=True)(*arrays).block_until_ready()
    jax.effects_barrier()


def fused_without_fault(
    program: Any, arrays: Sequence[Array], backend: str, left_out: Sequence[str]
) -> Rewritten | None:
    """Returns the rewritten program, if no rule fails or disagrees when it runs on `arrays`.

    Its graph no longer holds the comparisons, so `run_graph` runs what the user's call will.
    """
    comparison = _Checker(RULE_NAMES)
    inspected = rewrite(program, backend, False, left_out, comparison)
    with contextlib.suppress(Exception):
        if comparison.seen and not inspected.faults:
            _run(inspected, arrays)
        if not (inspected.faults or comparison.differences):
            for graph in graphs_in(inspected.graph):
                graph.nodes = [node for node in graph.nodes if node.name != _COMPARISON]
            return inspected
    return None


def _fault_among(
    program: Any, arrays: Sequence[Array], backend: str, left_out: Sequence[str], rules: Any
) -> tuple[str, str] | None:
    """A later rule may only have taken in an earlier one's fault, so the first is blamed."""
    comparison = _Checker(rules)
    _run(rewrite(program, backend, False, left_out, comparison, unfused=True), arrays)
    found = comparison.differences
    return next(((n, f"it changed a result by {found[n]:.1%}") for n in rules if n in found), None)


def _first_fault(
    program: Any, arrays: Sequence[Array], backend: str, left_out: Sequence[str]
) -> tuple[str, str] | None:
    among = functools.partial(_fault_among, program, arrays, backend, left_out)
    with contextlib.suppress(Exception):
        return among(RULE_NAMES)
    # The compiler or a kernel refused something. If it does so with no rule, none is to blame.
    for rules in [[], *([name] for name in RULE_NAMES if name not in left_out)]:
        try:
            if fault := among(rules):
                return fault
        except Exception as error:
            return (rules[0], raising(error)) if rules else None
    return None


def faulty_rules(
    program: Any, arrays: Sequence[Array], backend: str, left_out: Sequence[str]
) -> dict[str, str]:
    """Runs the program on `arrays`, and says why each rule that fails or disagrees must go."""
    faults: dict[str, str] = {}
    while fault := _first_fault(program, arrays, backend, [*left_out, *faults]):
        faults[fault[0]] = fault[1]
        log_fault(*fault)
    return faults
