"""Runs a model with some layers replaced, compiling once for each shape of batch."""

import collections
import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxint8._fusion.fuse import call_fused
from jaxint8._fusion.precision import Permits
from jaxint8._graph.bodies import opened
from jaxint8._graph.work import multiply_adds
from jaxint8._layers.kind import LayerSpec
from jaxint8._models.api import States
from jaxint8._models.host import Host
from jaxint8._running.batches import Batch, is_number
from jaxint8._runtime.memory import compiled_in_little_memory
from jaxint8._runtime.warning import warn

_MOST_PROGRAMS = 64  # Ragged data must not keep a program for every shape.
_MANY_COMPILATIONS = 4


class Compiled(NamedTuple):
    call: Any
    jaxpr: Any
    other_multiply_adds: int  # The work outside our operations, such as attention scores.


class Shortcut(NamedTuple):
    """A fused model that is already rewritten for one kind of batch, which saves most of a trace.

    Attributes:
        signature: The `Batch.signature` that it serves.
        weights: The arrays that it runs on, in place of the runner's variables and the states.
        run: Takes the permits, those weights and a batch's arrays, and returns the outputs.
    """

    signature: Any
    weights: Sequence[Any]
    run: Callable[[Permits, Sequence[Any], Sequence[Any]], Any]


class Runner:
    """Compiles and caches the programs of a model in which the layers `specs` are replaced.

    `states` must have the same structure in every call. The programs return `around(model)`, where
    `model()` gives the model's outputs.
    """

    def __init__(
        self,
        host: Host,
        specs: Sequence[LayerSpec],
        method: Any,
        around: Callable[[Callable[[], Any]], Any] = lambda model: model(),
    ) -> None:
        self._host, self._specs, self._method, self._around = host, tuple(specs), method, around
        self._permits: Permits | None = None  # The model is fused unless this is None.
        self._shortcut: Shortcut | None = None
        self._variables = jax.tree.map(jnp.asarray, host.variables)
        self._traced: tuple[Any, Any] = None, None
        self._programs: dict[Any, Compiled] = {}
        self._compilations: collections.Counter[Any] = collections.Counter()
        # For each shape of batch: its first Python numbers, and whether the nth can be traced.
        self._numbers: dict[Any, tuple[dict[int, Any], dict[int, bool]]] = {}

    def _copy(
        self, specs: Sequence[LayerSpec], permits: Permits | None, shortcut: Shortcut | None = None
    ) -> "Runner":
        runner = copy.copy(self)
        runner._specs, runner._permits, runner._shortcut = tuple(specs), permits, shortcut
        runner._traced, runner._programs, runner._numbers = (None, None), {}, {}
        runner._compilations = collections.Counter()
        return runner

    def also_replacing(self, specs: Sequence[LayerSpec]) -> "Runner":
        return self._copy(list(dict.fromkeys((*self._specs, *specs))), self._permits)

    def fused(self, permits: Permits, shortcut: Shortcut | None = None) -> "Runner":
        return self._copy(self._specs, permits, shortcut or self._shortcut)

    def _shortcut_for(self, batch: Batch) -> Shortcut | None:
        is_served = self._shortcut and self._shortcut.signature == batch.signature()
        return self._shortcut if is_served else None

    def _arguments(self, states: States, batch: Batch) -> tuple[Any, ...]:
        if shortcut := self._shortcut_for(batch):
            return shortcut.weights, batch.arrays()
        return self._variables, states, batch.arrays()

    def trace(self, states: States, batch: Batch) -> Any:
        """Traces the model, caching the latest trace, as a batch is often tried, then compiled."""
        key = batch.signature()
        if self._traced[0] != key:
            self._traced = key, self._trace(states, batch)
        return self._traced[1]

    def _trace(self, states: States, batch: Batch) -> Any:
        def call(variables: Any, states: States, arrays: list[Any]) -> Any:
            args, kwargs = batch.with_arrays(arrays)

            def model() -> Any:
                return self._host.call(variables, self._specs, states, self._method, args, kwargs)

            permits = self._permits
            return self._around((lambda: call_fused(model, (), {}, permits)) if permits else model)

        shortcut = self._shortcut_for(batch)
        run = functools.partial(shortcut.run, self._permits) if shortcut and self._permits else call
        traced = jax.jit(run).trace(*self._arguments(states, batch))
        return self._trace(states, batch) if self._host.finds_checks(traced.jaxpr) else traced

    def fits(self, states: States, batch: Batch) -> bool:
        try:
            self.trace(states, batch)
        except Exception:
            return False
        return True

    def _with_traced_numbers(self, states: States, batch: Batch) -> Batch:
        """Turns Python numbers that change between batches into arrays, if the model allows it."""
        leaves, structure = jax.tree.flatten(batch)
        numbers = {at: leaf for at, leaf in enumerate(leaves) if is_number(leaf)}
        if not numbers:
            return batch
        first, traceable = self._numbers.setdefault(batch.shapes(), (numbers, {}))

        def traced(positions: Sequence[int]) -> Batch:
            arrays = {at: jnp.asarray(numbers[at]) for at in positions if abs(numbers[at]) < 2**31}
            return jax.tree.unflatten(structure, [arrays.get(*pair) for pair in enumerate(leaves)])

        changed = [at for at in numbers if at not in traceable and numbers[at] != first[at]]
        if changed:
            traceable |= dict.fromkeys(changed, self.fits(states, traced(changed)))
        return traced([at for at in traceable if traceable[at]])

    def _compile(self, states: States, batch: Batch) -> Compiled:
        traced = self.trace(states, batch)
        self._compilations[batch.shapes()] += 1
        if self._compilations[batch.shapes()] == _MANY_COMPILATIONS:
            warn(
                "The model is compiled again for batches of the same shapes, because they differ "
                f"in something that JAX cannot trace: ({batch.describe()}). Pass what varies as "
                "arrays in dicts, tuples or other pytrees, or pass fewer batches."
            )
        call = compiled_in_little_memory(traced)
        return Compiled(call, traced.jaxpr, multiply_adds(opened(traced.jaxpr)))

    def program(self, states: States, batch: Batch) -> tuple[Compiled, Callable[[], Any]]:
        """Returns the compiled program for the batch, and a function that runs it."""
        batch = self._with_traced_numbers(states, batch)
        key = batch.signature()
        if (program := self._programs.get(key)) is None:
            if len(self._programs) == _MOST_PROGRAMS:
                self._programs.clear()
                self._compilations.clear()
            program = self._programs[key] = self._compile(states, batch)
        return program, functools.partial(program.call, *self._arguments(states, batch))


class Candidate(NamedTuple):
    """One version of a model, as a function of a batch."""

    runner: Runner
    states: States

    def prepared(self, batch: Batch) -> Callable[[], Any]:
        return self.runner.program(self.states, batch)[1]

    def __call__(self, batch: Batch) -> Any:
        return self.prepared(batch)()
