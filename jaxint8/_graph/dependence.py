"""Follows marked arrays through a program, to its results and to the exit tests of its loops."""

import functools
import operator
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Var

from jaxint8._graph.bodies import bodies, called_program, carry_of_scan, opened, shape_of, size_of
from jaxint8._graph.marks import label_of

_CHOICES = ("argmax", "argmin", "top_k", "approx_top_k", "sort")
_ORDERINGS, _EQUALITIES = ("lt", "le", "gt", "ge"), ("eq", "ne")
_KEEP_ROWS = ("reshape", "convert_element_type", "copy", "squeeze", "sharding_constraint")


class _Flow(NamedTuple):
    """What an array depends on. The first four are sets of labels, with a bit for each."""

    upstream: int = 0
    unchosen: int = 0  # Those that reach it other than through a choice, such as `argmax`.
    latest: int = 0  # Those that reach it with no other mark in between.
    same: int = 0  # The label whose array this is, apart from a bias or a reshaped batch.
    follows_choice: bool = False
    is_limited: bool = False  # Whether it is a flag that depends on comparing counters.


def _joined(flows: Iterable[_Flow]) -> _Flow:
    fields = zip(_Flow(), *flows, strict=True)
    return _Flow(*(functools.reduce(operator.or_, own) for own in fields))


def _has_type(atom: Any, kind: Any) -> bool:
    return hasattr(atom.aval, "dtype") and jnp.issubdtype(atom.aval.dtype, kind)


def _same(equation: JaxprEqn, flows: Sequence[_Flow]) -> int:
    name, operands, out = equation.primitive.name, equation.invars, equation.outvars[0]
    if name in _KEEP_ROWS and shape_of(operands[0])[-1:] == shape_of(out)[-1:]:
        return flows[0].same * _has_type(out, jnp.floating)
    if name == "add" and not flows[1].upstream and size_of(operands[1]) < size_of(out):
        return flows[0].same
    return 0


def _after(equation: JaxprEqn, inputs: Sequence[_Flow]) -> list[_Flow]:
    """Returns the flows of the outputs of an equation that has no program inside."""
    name, flow = equation.primitive.name, _joined(inputs)
    integers = [_has_type(atom, jnp.integer) for atom in equation.invars]
    reads_choice = any(f.upstream and own for f, own in zip(inputs, integers, strict=True))
    counts = all(integers) and (name in _ORDERINGS or (name in _EQUALITIES and not flow.upstream))
    return [
        flow._replace(
            unchosen=0 if name in _CHOICES and _has_type(out, jnp.integer) else flow.unchosen,
            same=_same(equation, inputs),
            follows_choice=flow.follows_choice or reads_choice,
            is_limited=(flow.is_limited or counts) and _has_type(out, jnp.bool_),
        )
        for out in equation.outvars
    ]


class Last(NamedTuple):
    """A label that a result depends on, with no later one in between."""

    label: Any
    is_returned: bool  # If not, other work lies between it and the result.
    is_bypassed: bool  # Whether an earlier label also reaches the result around it.
    follows_choice: bool  # If so, a tiny change can send some of its rows another way.
    repeats: bool  # Whether it depends on itself, as in a loop.


class Dependence:
    """What a program does with its marked arrays.

    Attributes:
        in_tolerance_loops: The labels whose floats decide when the loop around them ends.
        in_endless_loops: The labels whose choices end their loop, if it has no step limit.
        last: The last labels before each of the program's results.
    """

    def __init__(self, program: Any) -> None:
        self._bits: dict[Hashable, int] = {}
        self._fed: dict[Hashable, _Flow] = {}  # In the order of their last marks.
        self._visited = self._tolerance = self._endless = 0
        results = self._run(program, [_Flow()] * len(opened(program).invars))
        self.in_tolerance_loops = self._labels(self._tolerance)
        self.in_endless_loops = self._labels(self._endless)
        returned = _joined(results).same
        self.last = [own for result in results for own in self._last_in(result.latest, returned)]

    def _last_in(self, latest: int, returned: int) -> Iterator[Last]:
        covered = 0
        for label in reversed(self._labels(latest)):
            bit, fed = self._bits[label], self._fed[label]
            repeats = bool(bit & fed.upstream)
            if not bit & covered:
                is_bypassed = bool(latest & fed.upstream & ~bit)
                yield Last(label, bool(bit & returned), is_bypassed, fed.follows_choice, repeats)
            covered |= fed.upstream

    def _labels(self, bits: int) -> list[Any]:
        return [label for label in self._fed if self._bits[label] & bits]

    def _run(self, program: Any, inputs: Sequence[_Flow]) -> list[_Flow]:
        jaxpr = opened(program)
        flows = dict(zip(jaxpr.invars, inputs, strict=True))

        def read(atoms: Sequence[Any]) -> list[_Flow]:
            return [flows.get(own, _Flow()) if isinstance(own, Var) else _Flow() for own in atoms]

        for equation in jaxpr.eqns:
            outputs = self._step(equation, read(equation.invars))
            flows.update(zip(equation.outvars, outputs, strict=True))
        return read(jaxpr.outvars)

    def _step(self, equation: JaxprEqn, inputs: list[_Flow]) -> list[_Flow]:
        name, params = equation.primitive.name, equation.params
        if label := label_of(equation, str):
            return [self._mark(label, inputs[0])]
        if name == "while":
            return self._while(params, inputs)
        if name == "scan":
            return self._scan(equation, inputs)
        if name == "cond":
            branches = [self._run(branch, inputs[1:]) for branch in params["branches"]]
            return [_joined([inputs[0], *own]) for own in zip(*branches, strict=True)]
        called = params["jaxpr"] if name in ("jit", "shard_map") else called_program(equation)
        if called is not None:
            return self._run(called, inputs)
        # Of any other program inside, everything is taken to depend on everything.
        inner = [self._run(own, [_joined(inputs)] * len(own.invars)) for own, _ in bodies(equation)]
        found = _joined(flow for flows in inner for flow in flows)._replace(same=0)
        return [_joined([own, found]) for own in _after(equation, inputs)]

    def _mark(self, label: Hashable, flow: _Flow) -> _Flow:
        bit = self._bits.setdefault(label, 1 << len(self._bits))
        self._fed[label] = _joined([self._fed.pop(label, _Flow()), flow])
        self._visited |= bit
        return _Flow(flow.upstream | bit, flow.unchosen | bit, bit, bit, flow.follows_choice)

    def _settled(self, body: Any, inputs: list[_Flow], carry: slice) -> list[_Flow]:
        """Runs the body to a fixed point and returns its results. It updates `inputs[carry]`."""
        while True:
            results, before = self._run(body, inputs), inputs[carry]
            inputs[carry] = map(_joined, zip(before, results, strict=False))
            if inputs[carry] == before:
                return results

    def _scan(self, equation: JaxprEqn, inputs: list[_Flow]) -> list[_Flow]:
        body = opened(equation.params["jaxpr"])
        return self._settled(body, inputs, carry_of_scan(equation.invars, equation.outvars, body))

    def _while(self, params: Any, inputs: list[_Flow]) -> list[_Flow]:
        outside, self._visited = self._visited, 0
        of_test, of_body = inputs[: params["cond_nconsts"]], inputs[params["cond_nconsts"] :]
        carry = slice(params["body_nconsts"], None)
        self._settled(params["body_jaxpr"], of_body, carry)
        (goes_on,) = self._run(params["cond_jaxpr"], of_test + of_body[carry])
        self._tolerance |= goes_on.unchosen & self._visited
        self._endless |= 0 if goes_on.is_limited else goes_on.upstream & self._visited
        self._visited |= outside
        return of_body[carry]
