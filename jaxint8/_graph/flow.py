"""Follows a program's inputs: which are read, and which reach a layer unchanged."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

import jax
from jax.extend.core import Var

from jaxint8._graph.axes import COPIES, PLACEMENTS
from jaxint8._graph.bodies import bodies, passed

_TAG = "jaxint8_parameter_"


def tag(arrays: Any, number: int) -> None:
    """Notes these arrays in the program being traced, for `derived_tags`."""
    with jax.named_scope(f"{_TAG}{number}"):
        jax.lax.stop_gradient(arrays)


def derived_tags(jaxpr: Any, derived_inputs: Iterable[Any] = ()) -> Iterator[int]:
    """The tags on arrays that do not come unchanged from the program's inputs."""
    derived = set(derived_inputs)

    def is_derived(atom: Any) -> bool:
        return isinstance(atom, Var) and atom in derived

    for equation in jaxpr.eqns:
        name, changed = equation.primitive.name, any(map(is_derived, equation.invars))
        if changed and (found := re.search(rf"{_TAG}(\d+)", str(equation.source_info.name_stack))):
            yield int(found[1])
        for body, operands in bodies(equation):
            inner = [own for atom, own in passed(body, operands) if is_derived(atom)]
            yield from derived_tags(body, inner)
        # A vmap around a scan swaps the two leading axes of a stack.
        swaps_stack = name == "transpose" and equation.outvars[0].aval.ndim > 2
        if changed or not (name in (*COPIES, *PLACEMENTS) or swaps_stack):
            derived.update(equation.outvars)


def read_variables(jaxpr: Any) -> set[Any]:
    """Those that some equation computes with. Passing one to a body that ignores it is no use."""
    read = {atom for atom in jaxpr.outvars if isinstance(atom, Var)}
    for equation in jaxpr.eqns:
        inner = list(bodies(equation))
        own_operands = len(equation.invars) - max((len(given) for _, given in inner), default=0)
        atoms = list(equation.invars[:own_operands])
        for body, operands in inner:
            used = read_variables(body)
            atoms += [atom for atom, own in passed(body, operands) if own in used]
        read.update(atom for atom in atoms if isinstance(atom, Var))
    return read
