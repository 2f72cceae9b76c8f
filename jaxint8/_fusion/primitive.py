"""A whole traced function as one equation, which is rewritten when it is lowered for a CPU.

Until then it is the original program, which is therefore its derivative, its form on other
platforms, and what `vmap` and checkify transform.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn, Primitive, Var
from jax.interpreters import ad, batching, mlir

from jaxint8._fusion.placements import is_unfinished_sum
from jaxint8._fusion.precision import Permits, keeping
from jaxint8._fusion.rules import rewrite
from jaxint8._fusion.splits import batch_splits
from jaxint8._graph.bodies import opened
from jaxint8._graph.graph import bind
from jaxint8._numerics.arrays import Array
from jaxint8._ops import sharding
from jaxint8._ops.operation import jvp_of

_BODIES = {
    "jit": ("jaxpr",),
    "scan": ("jaxpr",),
    "while": ("body_jaxpr",),
    "cond": ("branches",),
}


class _FusedPrimitive(Primitive):
    multiple_results = True

    def bind(self, *operands: Any, **params: Any) -> Any:
        # checkify gives any primitive that has a `call_jaxpr` the checked program in its place.
        if checked := params.get("subfuns"):
            return _fuse_call(lambda: checked[0].call_wrapped(*operands), params)
        return super().bind(*operands, **params)

    def is_high(self, *_: Any, **__: Any) -> bool:
        """JAX's high-level primitives inside it are expanded when it is lowered."""
        return False


fused_p = _FusedPrimitive("jaxint8_fused")


def _fuse_call(function: Callable[[], Any], params: Any) -> list[Array]:
    return run_fused(jax.make_jaxpr(function)(), params["backend"], params["permits"])


def _variables(atoms: Sequence[Any]) -> list[Var]:
    return [atom for atom in atoms if isinstance(atom, Var)]


def _takes_arrays(equation: JaxprEqn) -> bool:
    """Whether all its values are plain arrays. JAX passes no Ref to a third-party primitive."""
    types = (atom.aval for atom in (*equation.invars, *equation.outvars))
    return all(
        isinstance(own, jax.core.ShapedArray) and not is_unfinished_sum(own) for own in types
    )


class _Stretch:
    """Equations that wait to be run as one fused equation."""

    def __init__(self) -> None:
        self.equations: list[Any] = []
        self.made: dict[Var, None] = {}
        self.effects: set[Any] = set()

    def add(self, equation: JaxprEqn) -> None:
        self.equations.append(equation)
        self.made |= dict.fromkeys(equation.outvars)
        self.effects |= equation.effects

    def must_precede(self, equation: JaxprEqn) -> bool:
        return bool(self.effects) or any(own in self.made for own in _variables(equation.invars))

    def run(self, jaxpr: Any, values: dict[Var, Any], later: Sequence[Any], options: Any) -> None:
        """Runs the equations as one fused call, and adds the results read `later` to `values`."""
        if not self.equations:
            return
        read = {own for equation in self.equations for own in _variables(equation.invars)}
        inputs = [own for own in values if own in read]
        outputs = [own for own in dict.fromkeys(_variables(later)) if own in self.made]
        inner = jaxpr.replace(
            constvars=[], invars=inputs, outvars=outputs, eqns=self.equations, effects=self.effects
        )
        operands = [values[own] for own in inputs]
        request = sharding.mesh_request(operands)
        results = fused_p.bind(*operands, call_jaxpr=inner, **options, **request)
        values.update(zip(outputs, results, strict=True))


def _run_outside(equation: JaxprEqn, operands: Sequence[Any], options: Any) -> Sequence[Any]:
    """Runs an equation outside any fused call. Its bodies, if any, are fused separately."""

    def fused(body: Any) -> Any:
        return jax.make_jaxpr(lambda *own: run_fused(body, **options, inputs=own))(*body.in_avals)

    bodies = {name: equation.params[name] for name in _BODIES.get(equation.primitive.name, ())}
    source = equation.source_info
    scope = source_info_util.current_name_stack() + source.name_stack
    with equation.ctx.manager, source_info_util.user_context(source.traceback, name_stack=scope):
        return bind(equation, equation.params | jax.tree.map(fused, bodies), *operands)


def run_fused(
    program: Any, backend: str, permits: Permits | None = None, inputs: Sequence[Any] = ()
) -> list[Array]:
    """Runs a closed jaxpr, whose constants may be traced, as a fused call.

    It is one fused equation, unless it uses Refs. Then each stretch between those uses is one.
    An input that is merely returned stays outside, where `jit` and `scan` can see that.
    """
    jaxpr, stretch = opened(opened(program)), _Stretch()
    options = {"backend": backend, "permits": permits}
    values = dict(zip(jaxpr.constvars, program.consts, strict=True))
    values.update(zip(jaxpr.invars, inputs, strict=True))

    def read(atoms: Sequence[Any]) -> list[Any]:
        return [values[atom] if isinstance(atom, Var) else atom.val for atom in atoms]

    for at, equation in enumerate(jaxpr.eqns):
        if _takes_arrays(equation):
            stretch.add(equation)
            continue
        if stretch.must_precede(equation):
            later = [atom for own in jaxpr.eqns[at:] for atom in own.invars]
            stretch.run(jaxpr, values, [*later, *jaxpr.outvars], options)
            stretch = _Stretch()
        results = _run_outside(equation, read(equation.invars), options)
        values.update(zip(equation.outvars, results, strict=True))
    stretch.run(jaxpr, values, jaxpr.outvars, options)
    return read(jaxpr.outvars)


@functools.cache
def _effects_of_own_refs() -> frozenset[Any]:
    return frozenset(jax.make_jaxpr(lambda x: jax.freeze(jax.new_ref(x)))(0).effects)


def _types(*_: Any, call_jaxpr: Any, **__: Any) -> Any:
    """Returns the result types and effects, less those of internal Refs, which lowering removes."""
    effects = set(call_jaxpr.effects)
    return [atom.aval for atom in call_jaxpr.outvars], effects and effects - _effects_of_own_refs()


def _unfused(*operands: Array, call_jaxpr: Any, **_: Any) -> list[Array]:
    return jax.core.eval_jaxpr(call_jaxpr, (), *operands)


def _rewritten(*operands: Array, call_jaxpr: Any, backend: str, permits: Any, **_: Any) -> Any:
    left_out = permits.left_out if permits else ()
    return rewrite(call_jaxpr, backend, True, left_out, permits=permits).run(*operands)


def _splits(*, call_jaxpr: Any, **_: Any) -> Sequence[sharding.Split]:
    return batch_splits(call_jaxpr)


def _derivative(operands: Sequence[Array], tangents: Sequence[Any], **params: Any) -> Any:
    results, changes = jvp_of(functools.partial(_unfused, **params), operands, tangents)
    return keeping(params["permits"], results), changes


def _mapped(axis: Any, operands: Sequence[Array], axes: Sequence[int | None], **params: Any) -> Any:
    effects = params["call_jaxpr"].effects
    named = any(getattr(effect, "name", None) == axis.name for effect in effects)
    if not named and all(own is None for own in axes):
        results = fused_p.bind(*operands, **params)
        return results, [None] * len(results)
    result_axes: list[int | None] = []

    def call(*operands: Array) -> Any:
        """Returns the mapped results, and separately those that are the same for every example."""
        results = _unfused(*operands, **params)
        result_axes.extend(None if getattr(y, "batch_dim", None) is None else 0 for y in results)
        pairs = list(zip(results, result_axes, strict=True))
        return tuple([y if own == side else None for y, own in pairs] for side in (0, None))

    def mapped() -> list[Array]:
        options = {"axis_size": axis.size, "axis_name": axis.name, "spmd_axis_name": axis.spmd_name}
        sides = jax.vmap(call, tuple(axes), (0, None), **options)(*operands)
        return [same if own is None else own for own, same in zip(*sides, strict=True)]

    return _fuse_call(mapped, params), result_axes


fused_p.def_impl(_unfused)
fused_p.def_effectful_abstract_eval(_types)
mlir.register_lowering(fused_p, mlir.lower_fun(_unfused))
mlir.register_lowering(fused_p, sharding.lowering(_rewritten, _splits), platform="cpu")
ad.primitive_jvps[fused_p] = _derivative
batching.fancy_primitive_batchers[fused_p] = _mapped
