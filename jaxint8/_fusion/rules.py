"""Applies every rule to a program, and to the bodies of its loops and branches.

Fusion only saves time, so a fault in a rule must not stop a program that runs without it. A rule
that raises is logged, and the program is rewritten again without that rule.
"""

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import InconclusiveDimensionOperation

from jaxint8._fusion import activations, angles, attention, caches, heads, invariants, stacks
from jaxint8._fusion.complex_products import in_real_numbers
from jaxint8._fusion.derived import DERIVED
from jaxint8._fusion.loops import is_over_layers, with_stacks_in_place
from jaxint8._fusion.placements import has_unfinished_sums, without_placements
from jaxint8._fusion.precision import Permits, left_out_of, permitted_graph
from jaxint8._fusion.program import rule as program_rule
from jaxint8._fusion.trace import first_line
from jaxint8._fusion.transposes import without_transposes
from jaxint8._fusion.updates import with_updates_in_place
from jaxint8._graph.bodies import opened
from jaxint8._graph.graph import FUSED_CALL, Graph, Node, Value, bind, evaluate
from jaxint8._graph.views import NoMatch

# Each traces the whole program again, in a form that the rules can read.
_PASSES = (
    ("complex", in_real_numbers),
    ("transposes", without_transposes),
    ("updates", with_updates_in_place),
    ("loops", with_stacks_in_place),
)
# Each is tried on every node, in this order. A program takes whatever the others have left.
_RULES = (
    ("attention", attention.fuse),
    ("caches", caches.fuse),
    ("heads", heads.fuse_log_prob),
    ("heads", heads.fuse_one_hot),
    ("heads", heads.fuse_top_k),
    ("angles", angles.fuse),
    ("activations", activations.fuse),
    ("activations", activations.fuse_leaky_relu),
    ("program", program_rule.fuse),
    ("stacks", stacks.fuse),
)
RULE_NAMES = tuple(dict((*_PASSES, *_RULES)))
_BODIES = {
    "scan": ("jaxpr",),
    "while": ("cond_jaxpr", "body_jaxpr"),
    "cond": ("branches",),
    "jit": ("jaxpr",),
    "shard_map": ("jaxpr",),
    FUSED_CALL: ("call_jaxpr",),
}

# Takes a rule's name and one of its replacements, and returns the nodes that inspect it.
Inspector = Callable[[str, Node], Sequence[Node]]


class _Fault(Exception):
    """A rule raised. The argument is the rule's name, and `__cause__` is its error."""


@contextlib.contextmanager
def _blaming(rule: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise _Fault(rule) from error


@contextlib.contextmanager
def _usual_promotion() -> Iterator[None]:
    """The user's strictness about promotion is meant for their own code."""
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


def raising(error: Exception) -> str:
    return f"it raised {type(error).__name__} ({first_line(error)})"


def log_fault(rule: str, reason: str) -> None:
    logging.getLogger("jaxint8").warning("The fusion rule '%s' is left out: %s.", rule, reason)


def _run_replacement(rule: str, node: Node, run: Callable[..., Any], *arrays: Any) -> Any:
    with _blaming(rule):
        results = run(*arrays)
        found, wanted = ([(x.shape, x.dtype) for x in own] for own in (results, node.outputs))
        if found != wanted:
            raise TypeError(f"it gave {found} in place of {wanted}")
    return results


def _on_shards(node: Node, body: Callable[..., Any], out_specs: Any, *arrays: Any) -> Any:
    options = {name: node.params[name] for name in ("mesh", "in_specs", "check_vma")}
    options |= {"out_specs": out_specs, "axis_names": node.params["newly_manual_axes"]}
    with node.equation.ctx.manager:
        return jax.shard_map(lambda *local: tuple(body(*local)), **options)(*arrays)


def _run_with_bodies(node: Node, graphs: dict[str, Any], *arrays: Any) -> Sequence[Any]:
    params = node.params
    if node.name == FUSED_CALL:
        return graphs["call_jaxpr"].run(*arrays)
    if node.name == "shard_map":
        return _on_shards(node, graphs["jaxpr"].run, params["out_specs"], *arrays)
    if is_over_layers(node):
        return invariants.run_scan(node, graphs["jaxpr"].traced(), *arrays)
    # A body keeps its signature, so the equation's other parameters hold whatever they mean.
    return bind(node.equation, params | jax.tree.map(Graph.traced, graphs), *arrays)


def _inspect(needed: Sequence[Node], given: Sequence[Value], *arrays: Any) -> tuple[()]:
    evaluate(needed, dict(zip(given, arrays, strict=True)))
    return ()


def _beside(graph: Graph, original: Sequence[Node], inspections: Mapping[Node, Node]) -> list[Node]:
    """Returns nodes that run each inspection on the original equations of its replacement."""
    computed = {*graph.inputs, *(value for node in graph.nodes for value in node.outputs)}
    nodes = []
    for inspection, replacement in inspections.items():
        known, needed = computed - {*replacement.outputs}, [inspection]
        read = dict.fromkeys(inspection.inputs)
        for node in reversed(original):
            if any(value in read and value not in known for value in node.outputs):
                needed.append(node)
                read |= dict.fromkeys(node.inputs)
        given = [value for value in read if value in known]
        nodes.append(Node(inspection.name, given, functools.partial(_inspect, needed[::-1], given)))
    return nodes


@dataclasses.dataclass
class _Rewriter:
    backend: str
    left_out: set[str]
    inspector: Inspector | None
    unfused: bool
    changes: int = 0

    def _apply_rules(self, graph: Graph) -> Iterator[tuple[str, Node]]:
        for name, rule in (own for own in _RULES if own[0] not in self.left_out):
            with _blaming(name):
                for node in list(graph.nodes):
                    if graph.nodes[node.position : node.position + 1] == [node]:  # Not yet fused.
                        with contextlib.suppress(NoMatch, InconclusiveDimensionOperation):
                            rule(graph, node, self.backend)
                graph.prune()
            for node in graph.nodes:
                if not (node.equation or node.rule or node.name == "return"):
                    node.rule = name
                    node.run = functools.partial(_run_replacement, name, node, node.run)
                    yield name, node

    def graph(self, program: Any, is_fused: bool, permits: Permits | None) -> Graph:
        graph = permitted_graph(program, permits, enters_fused=is_fused)
        for name, change in (own for own in _PASSES if is_fused and own[0] not in self.left_out):
            with _blaming(name):
                graph, before = change(graph), graph
            self.changes += graph is not before
        *original, last = graph.nodes
        made = list(self._apply_rules(graph)) if is_fused else []
        self.changes += len(made)
        for node in graph.nodes:
            if node.name in _BODIES:
                self._enter(node, is_fused or node.name == FUSED_CALL)
        if self.inspector:
            inspections = {own: node for name, node in made for own in self.inspector(name, node)}
            operands = [node for _, node in made if node.name == DERIVED]
            if self.unfused:
                graph.nodes = [*original, *operands, *inspections, last]
            else:
                graph.nodes[-1:-1] = _beside(graph, [*original, *operands], inspections)
        return graph

    def _enter(self, node: Node, is_fused: bool) -> None:
        bodies, before = {name: node.params[name] for name in _BODIES[node.name]}, self.changes
        graphs: dict[str, Any] = {}

        def rewrite_bodies(*_: Any) -> tuple[()]:
            graphs.update(jax.tree.map(lambda own: self.graph(own, is_fused, node.permits), bodies))
            return ()

        if node.name == "shard_map":  # Rewriting traces the body, which needs the mesh's axes.
            mapped = functools.partial(_on_shards, node, rewrite_bodies, ())
            jax.make_jaxpr(mapped)(*(value.aval for value in node.inputs))
        else:
            rewrite_bodies()
        node.inner = jax.tree.leaves(graphs)
        self.changes += node.name == FUSED_CALL
        if self.changes > before:
            node.run = functools.partial(_run_with_bodies, node, graphs)


class Rewritten(NamedTuple):
    """A rewritten program.

    `faults` says why each rule that raised was left out. `graph` is None if nothing was rewritten.
    """

    program: Any
    graph: Graph | None
    faults: dict[str, str]
    run_graph: Callable[..., list[Any]] | None = None  # Unlike `run`, it follows edits to `graph`.

    def run(self, *operands: Any) -> list[Any]:
        constants = getattr(self.program, "consts", ())
        return jax.core.eval_jaxpr(opened(self.program), constants, *operands)


def rewrite(
    program: Any,
    backend: str,
    is_fused: bool = True,
    left_out: Sequence[str] = (),
    inspector: Inspector | None = None,
    permits: Permits | None = None,
    unfused: bool = False,
) -> Rewritten:
    """Applies the fusion rules to a program, leaving out any rule that raises.

    Without `is_fused`, only the fused calls inside the program are rewritten, as in lowering.

    An `inspector`'s nodes run at the program's end, and get the original's results for their
    replacement. With `unfused`, no replacement runs outside those nodes.
    """
    if has_unfinished_sums(program):
        return Rewritten(program, None, {})
    excluded, faults = {*left_out, *left_out_of(program)}, dict[str, str]()
    while remaining := [name for name in RULE_NAMES if name not in (*excluded, *faults)]:
        try:
            with _usual_promotion():
                rewriter = _Rewriter(backend, {*excluded, *faults}, inspector, unfused)
                edit = functools.partial(rewriter.graph, is_fused=is_fused, permits=permits)
                run, graph = without_placements(program, edit)
                traced = jax.make_jaxpr(run)(*(own.aval for own in opened(program).invars))
                return Rewritten(traced, graph, faults, _usual_promotion()(run))
        except Exception as error:
            blamed, cause = (error.args, error.__cause__) if type(error) is _Fault else ((), error)
            assert isinstance(cause, Exception)
            for name in blamed or remaining:
                faults[name] = raising(cause)
                if unfused or not inspector:  # Inspecting the fused program is only a first check.
                    log_fault(name, faults[name])
    return Rewritten(program, None, faults)
