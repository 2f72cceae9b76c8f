"""Finds out how a quantized model is fused, and leaves out the rules that are wrong on it."""

import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax

from jaxint8._calibration.findings import Findings
from jaxint8._fusion.attention_call import set_rounding
from jaxint8._fusion.precision import Permits
from jaxint8._fusion.rules import Rewritten, rewrite
from jaxint8._fusion.summary import Summary, summarise_fusion
from jaxint8._fusion.verify import faulty_rules, fused_without_fault, graphs_in
from jaxint8._layers.kind import LayerSpec
from jaxint8._models.api import Api, States
from jaxint8._models.function import QuantizedFunction
from jaxint8._models.host import Host
from jaxint8._models.hosts import api_of
from jaxint8._numerics.arrays import is_traced
from jaxint8._running.batches import Batch
from jaxint8._running.runner import Candidate, Runner, Shortcut
from jaxint8._runtime.backend import active_backend
from jaxint8._runtime.memory import release_freed_memory

_TRACED = object()


class _UsersCall(NamedTuple):
    """The traced call that the user will make.

    The program takes the weights, then a batch's arrays. `rebuild` nests its outputs.
    """

    program: Any
    weights: list[Any]
    rebuild: Callable[[Iterable[Any]], Any]


def _users_call(built: Any, method: Any, batch: Batch) -> _UsersCall:
    """Traces the call that the user will make, which may run unfused."""
    model = built[0] if isinstance(built, tuple) else api_of(built)(built, None)
    variables = model.variables if isinstance(model, Api) else built[1]
    leaves, structure = jax.tree.flatten(variables)
    arrays = {at: leaf for at, leaf in enumerate(leaves) if isinstance(leaf, jax.Array)}
    results: list[Any] = []

    def call(arrays: dict[int, Any], inputs: list[Any]) -> list[Any]:
        own = jax.tree.unflatten(structure, [arrays.get(*pair) for pair in enumerate(leaves)])
        args, kwargs = batch.with_arrays(inputs)
        if isinstance(model, Api):
            result = model.call(own, (), {}, method, args, kwargs)
        elif isinstance(model, QuantizedFunction):
            result = model(own, *args, **kwargs)
        else:
            result = model.apply(own, *args, method=method, **kwargs)
        results.append(jax.tree.map(lambda y: _TRACED if is_traced(y) else y, result))
        return list(filter(is_traced, jax.tree.leaves(result)))

    def rebuild(outputs: Iterable[Any]) -> Any:
        given = iter(outputs)
        return jax.tree.map(lambda y: next(given) if y is _TRACED else y, results[0])

    with warnings.catch_warnings(action="ignore"):  # The user's own call will give these warnings.
        program = jax.make_jaxpr(call)(arrays, batch.arrays())
    return _UsersCall(program, list(arrays.values()), rebuild)


def _shortcut(call: _UsersCall, fused: Rewritten, batch: Batch) -> Shortcut | None:
    """Lets the accuracy guard run the program that was checked, without rewriting it again."""
    run_graph = fused.run_graph
    # A run must not change what the next one sees, and checkify's checks cannot be compiled.
    if not run_graph or call.program.effects:
        return None
    nodes = [node for own in graphs_in(fused.graph) for node in own.nodes]

    def run(permits: Permits, weights: Sequence[Any], arrays: Sequence[Any]) -> Any:
        for node in nodes:
            if node.name == "attention":
                set_rounding(node, permits.rounded_from)
        return call.rebuild(run_graph(*weights, *arrays))

    return Shortcut(batch.signature(), call.weights, run)


class FusionCheck:
    """Makes the fused candidates of one quantization.

    Attributes:
        left_out: The rules that failed or disagreed with the unfused model, and why.
        summary: How the latest candidate is fused, with its work scaled to an average batch.
    """

    summary: Summary

    def __init__(self, host: Host, found: Findings) -> None:
        self._host, self._found = host, found
        self.left_out: dict[str, str] = {}

    @property
    def permits(self) -> Permits:
        return Permits(left_out=tuple(self.left_out))

    def _fused(self, program: Any, arrays: Sequence[Any]) -> Rewritten:
        backend, can_run = active_backend(), bool(self._found.sample)
        if can_run and (sound := fused_without_fault(program, arrays, backend, [*self.left_out])):
            return sound
        fused = rewrite(program, backend, False, list(self.left_out))
        self.left_out |= fused.faults
        if can_run and fused.graph and summarise_fusion(fused.graph).replacements:
            wrong = faulty_rules(program, arrays, backend, list(self.left_out))
            self.left_out |= wrong
            fused = rewrite(program, backend, False, list(self.left_out)) if wrong else fused
        return fused

    def candidate(self, specs: Sequence[LayerSpec], states: States) -> Candidate:
        found, workload = self._found, self._found.workload
        batch = (*found.sample, found.first_shapes)[0]
        call = _users_call(self._host.draft(specs, states), found.method, batch)
        release_freed_memory()
        fused = self._fused(call.program, [*call.weights, *batch.arrays()])
        release_freed_memory()
        scale = workload.examples / workload.batches / batch.examples() if workload.examples else 1
        self.summary = summarise_fusion(fused.graph).scaled(scale)
        runner = Runner(self._host, specs, found.method)
        return Candidate(runner.fused(self.permits, _shortcut(call, fused, batch)), states)
