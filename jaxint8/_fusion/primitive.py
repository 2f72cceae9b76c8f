"""A whole traced function as one equation, which is rewritten when it is lowered for a CPU.

Until then it is the original program, which is therefore its derivative, its form on other
platforms, and what `vmap` transforms.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax.extend.core import Primitive, Var
from jax.interpreters import ad, batching, mlir

from jaxint8._fusion.rules import rewrite
from jaxint8._graph.bodies import opened
from jaxint8._numerics.arrays import Array
from jaxint8._ops.operation import jvp_of
from jaxint8._ops.sharding import device_request

fused_p = Primitive("jaxint8_fused")
fused_p.multiple_results = True


def run_fused(program: Any, backend: str) -> list[Array]:
    """Runs a closed jaxpr that has only constants for inputs, which may be traced."""
    jaxpr, constants = opened(program), program.consts
    # References and JAX's high-level types need rules of their own for every equation.
    if jaxpr.is_high or not all(type(v.aval) is jax.core.ShapedArray for v in jaxpr.constvars):
        return jax.core.eval_jaxpr(jaxpr, constants)
    # An input that is merely returned stays outside, where `jit` and `scan` can see that.
    given = dict(zip(jaxpr.constvars, constants, strict=True))
    returned = [isinstance(atom, Var) and atom in given for atom in jaxpr.outvars]
    computed = [atom for atom, same in zip(jaxpr.outvars, returned, strict=True) if not same]
    inner = jaxpr.replace(constvars=[], invars=list(jaxpr.constvars), outvars=computed)
    results = iter(fused_p.bind(*constants, jaxpr=inner, backend=backend, **device_request()))
    return [
        given[a] if same else next(results) for a, same in zip(jaxpr.outvars, returned, strict=True)
    ]


def _unfused(*operands: Array, jaxpr: Any, **_: Any) -> list[Array]:
    return jax.core.eval_jaxpr(jaxpr, (), *operands)


def _rewritten(*operands: Array, jaxpr: Any, backend: str, **_: Any) -> list[Array]:
    return rewrite(jaxpr, backend).run(*operands)


def _derivative(operands: Sequence[Array], tangents: Sequence[Any], **params: Any) -> Any:
    return jvp_of(functools.partial(_unfused, **params), operands, tangents)


def _mapped(axis: Any, operands: Sequence[Array], axes: Sequence[int | None], **params: Any) -> Any:
    named = any(getattr(effect, "name", None) == axis.name for effect in params["jaxpr"].effects)
    if not named and all(own is None for own in axes):
        results = fused_p.bind(*operands, **params)
        return results, [None] * len(results)
    mapped = jax.vmap(
        functools.partial(_unfused, **params),
        in_axes=tuple(axes),
        axis_size=axis.size,
        axis_name=axis.name,
        spmd_axis_name=axis.spmd_name,
    )
    results = run_fused(jax.make_jaxpr(lambda: mapped(*operands))(), params["backend"])
    return results, [0] * len(results)


fused_p.def_impl(_unfused)
fused_p.def_effectful_abstract_eval(
    lambda *_, jaxpr, **__: ([atom.aval for atom in jaxpr.outvars], jaxpr.effects)
)
mlir.register_lowering(fused_p, mlir.lower_fun(_unfused))
mlir.register_lowering(fused_p, mlir.lower_fun(_rewritten), platform="cpu")
ad.primitive_jvps[fused_p] = _derivative
batching.fancy_primitive_batchers[fused_p] = _mapped
