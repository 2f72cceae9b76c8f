"""Finds out how a quantized model is fused, and leaves out the rules that are wrong on it."""

import warnings
from collections.abc import Sequence
from typing import Any

import jax

from jaxint8._calibration.findings import Findings
from jaxint8._fusion.precision import Permits
from jaxint8._fusion.rules import Rewritten, rewrite
from jaxint8._fusion.summary import Summary, summarise_fusion
from jaxint8._fusion.verify import faulty_rules, fused_without_fault
from jaxint8._layers.kind import LayerSpec
from jaxint8._models.api import Api, States
from jaxint8._models.function import QuantizedFunction
from jaxint8._models.host import Host
from jaxint8._models.hosts import api_of
from jaxint8._numerics.arrays import is_traced
from jaxint8._running.batches import Batch
from jaxint8._running.runner import Candidate, Runner
from jaxint8._runtime.backend import active_backend
from jaxint8._runtime.memory import release_freed_memory


def _users_call(built: Any, method: Any, batch: Batch) -> tuple[Any, list[Any]]:
    """Traces the call that the user will make, which may run unfused. Gives its inputs too."""
    model = built[0] if isinstance(built, tuple) else api_of(built)(built, None)
    variables = model.variables if isinstance(model, Api) else built[1]
    leaves, structure = jax.tree.flatten(variables)
    arrays = {at: leaf for at, leaf in enumerate(leaves) if isinstance(leaf, jax.Array)}

    def call(arrays: dict[int, Any], inputs: list[Any]) -> list[Any]:
        own = jax.tree.unflatten(structure, [arrays.get(*pair) for pair in enumerate(leaves)])
        args, kwargs = batch.with_arrays(inputs)
        if isinstance(model, Api):
            result = model.call(own, (), {}, method, args, kwargs)
        elif isinstance(model, QuantizedFunction):
            result = model(own, *args, **kwargs)
        else:
            result = model.apply(own, *args, method=method, **kwargs)
        return list(filter(is_traced, jax.tree.leaves(result)))

    with warnings.catch_warnings(action="ignore"):  # That call will give them.
        program = jax.make_jaxpr(call)(arrays, batch.arrays())
    return program, [*arrays.values(), *batch.arrays()]


class FusionCheck:
    """Makes the fused candidates of one quantization.

    Attributes:
        left_out: The rules that failed or disagreed with the unfused model, and why.
        summary: Of the latest candidate, with its work scaled to that of an average batch.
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
        program, arrays = _users_call(self._host.build(specs, states, ""), found.method, batch)
        release_freed_memory()
        fused = self._fused(program, arrays)
        release_freed_memory()
        scale = workload.examples / workload.batches / batch.examples() if workload.examples else 1
        self.summary = summarise_fusion(fused.graph).scaled(scale)
        return Candidate(Runner(self._host, specs, found.method).fused(self.permits), states)
