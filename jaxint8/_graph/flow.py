"""Follows a program's inputs: which are read, and which reach a layer unchanged."""

from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

from jax.extend.core import Jaxpr, Var

from jaxint8._graph.axes import COPIES, PLACEMENTS
from jaxint8._graph.bodies import bodies, passed, shape_of
from jaxint8._graph.marks import label_of

T = TypeVar("T")


def derived_labels(jaxpr: Jaxpr, kind: type[T], derived_inputs: Iterable[Var] = ()) -> Iterator[T]:
    """Yields the labels of class `kind` on arrays that are not the program's inputs unchanged."""
    derived = set(derived_inputs)

    def is_derived(atom: Any) -> bool:
        return isinstance(atom, Var) and atom in derived

    for equation in jaxpr.eqns:
        name, changed = equation.primitive.name, any(map(is_derived, equation.invars))
        if changed and (label := label_of(equation, kind)):
            yield label
        for body, operands in bodies(equation):
            inner = [own for atom, own in passed(body, operands) if is_derived(atom)]
            yield from derived_labels(body, kind, inner)
        # A vmap around a scan swaps the two leading axes of a stack.
        swaps_stack = name == "transpose" and len(shape_of(equation.outvars[0])) > 2
        if changed or not (name in (*COPIES, *PLACEMENTS) or swaps_stack):
            derived.update(equation.outvars)


def read_variables(jaxpr: Jaxpr) -> set[Var]:
    """Returns the variables that are used, and not merely passed to a body that ignores them."""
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
