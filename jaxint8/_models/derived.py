"""Finds the layers whose parameters are not the stored ones, as under `nn.WeightNorm`."""

from collections.abc import Iterator, Sequence
from typing import Any

import jax
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import Var, jaxprs_in_params

from jaxint8._layers.kind import Params

_PREFIX = "jaxint8 parameter of "
_IDENTITIES = ("name", "copy", "stop_gradient", "sharding_constraint", "reshard", "pvary")


def tag(params: Params, layer: str) -> None:
    """Notes, in the program being traced, that the layer sees these parameters."""
    for leaf in jax.tree.leaves(params):
        checkpoint_name(leaf, _PREFIX + layer)


def derived_layers(jaxpr: Any, stored: Sequence[bool] | None = None) -> Iterator[str]:
    """The tagged layers whose parameters do not come unchanged from the `stored` inputs."""
    flags = [True] * len(jaxpr.invars) if stored is None else stored
    # A loop's or a branch's own operands come before those of its body.
    derived = {v for v, flag in zip(jaxpr.invars[::-1], flags[::-1], strict=False) if not flag}
    for equation in jaxpr.eqns:
        name = equation.primitive.name
        unchanged = [not (isinstance(v, Var) and v in derived) for v in equation.invars]
        if name == "name" and not all(unchanged) and equation.params["name"].startswith(_PREFIX):
            yield equation.params["name"].removeprefix(_PREFIX)
        for body in jaxprs_in_params(equation.params):
            yield from derived_layers(body, _operands_of(body, equation, unchanged))
        # A vmap around a scan swaps the two leading axes of a stack.
        swaps_stack = name == "transpose" and equation.outvars[0].aval.ndim > 2
        if not ((name in _IDENTITIES or swaps_stack) and all(unchanged)):
            derived.update(equation.outvars)


def _operands_of(body: Any, equation: Any, operands: list[bool]) -> list[bool]:
    params = equation.params
    if equation.primitive.name == "while" and body is params["cond_jaxpr"].jaxpr:
        constants = params["cond_nconsts"]
        return operands[:constants] + operands[constants + params["body_nconsts"] :]
    return operands
