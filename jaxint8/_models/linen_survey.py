"""Finds a linen model's layers by tracing one call."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxint8._graph.bodies import opened
from jaxint8._graph.flow import derived_labels, read_variables
from jaxint8._graph.marks import marked
from jaxint8._layers.adapter import Adapter, Customised, NeedsConstants, Unsupported
from jaxint8._layers.kind import LayerSpec, Params, Path, path_name
from jaxint8._layers.registry import adapter_for
from jaxint8._models.arrays import abstract, key_path
from jaxint8._models.linen import MARK, Mark, mark_of, own_params, without_marks
from jaxint8._models.survey import Survey, Transformed, layer_spec
from jaxint8._numerics.arrays import is_traced

_NOT_RUN = "calibration did not run it"


class _StoredAt(NamedTuple):
    """Marks where a dictionary of parameters is stored."""

    survey: object  # This is new for each survey, so that an `nn.jit` inside must trace again.
    path: Path


def _placed(params: Any, survey: object, path: Path = ()) -> Any:
    if not isinstance(params, Mapping):
        return params
    children = {name: _placed(value, survey, (*path, name)) for name, value in params.items()}
    return children | {MARK: Mark(_StoredAt(survey, path))}


def params_at(variables: Any, path: Path, names: Sequence[str]) -> Params:
    params = functools.reduce(lambda tree, key: tree[key], path, variables["params"])
    return nn.unbox({name: params[name] for name in names if name in params})


def _trains(module: nn.Module, args: Any, kwargs: Any) -> bool:
    if isinstance(module, nn.Dropout) and module.rate > 0:
        mode = "deterministic"
    elif isinstance(module, nn.BatchNorm):
        mode = "use_running_average"
    else:
        return False
    given = None
    with contextlib.suppress(TypeError):
        given = inspect.signature(module.__call__).bind(*args, **kwargs).arguments.get(mode)
    return (getattr(module, mode) if given is None else given) is False


def _declared(module: nn.Module) -> Iterator[nn.Module]:
    """Yields the module and the submodules that `setup` and fields declare, run or not."""
    hasattr(module, "any_name")  # A failed look-up runs `setup`.
    yield module
    for child in jax.tree.leaves(list(vars(module).values())):
        if isinstance(child, nn.Module) and child.parent is module:
            yield from _declared(child)


class _ModuleSurveyor:
    def __init__(self, variables: Any) -> None:
        self._variables = variables
        self.survey, self.needs_constants = Survey(), False

    def _spec(self, module: nn.Module, path: Path, adapter: Adapter, *call: Any) -> LayerSpec:
        adapter.check_not_overridden(module)
        if any(map(jnp.iscomplexobj, filter(is_traced, jax.tree.leaves(call)))):
            raise Customised("its input is complex")
        arrangement = adapter.describe(module, *call[0], **call[1])
        params, names = without_marks(own_params(module)), adapter.kind.parameters
        params = {name: params[name] for name in names if name in params}
        marked(params, _StoredAt(self, path))
        inner, outer = abstract(params), without_marks(params_at(self._variables, path, names))
        if not inner or len({jax.tree.structure(inner), jax.tree.structure(outer)}) > 1:
            raise Unsupported("its parameters are not stored at its own path")
        return layer_spec(path, adapter, arrangement, inner, outer)

    def note(self, proceed: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        module, name, survey = context.module, context.method_name, self.survey
        adapter = adapter_for(module)
        if name == "__call__" and _trains(module, args, kwargs):
            survey.training.append(path_name(module.path))
        # A layer without a mark runs on parameters that were put together for a nested `apply`.
        if adapter and name in adapter.methods and name != "setup":
            place = mark_of(module)
            if isinstance(place, _StoredAt) and place.path not in survey.off_limits:
                # Noted before the call, so the plain class inside a lifted one has the last word.
                try:
                    spec = self._spec(module, place.path, adapter, args, kwargs)
                    survey.accept(survey.layers.get(place.path, spec), adapter)
                except (Unsupported, KeyError) as reason:
                    self.needs_constants |= isinstance(reason, NeedsConstants)
                    if isinstance(reason, Customised) or place.path not in survey.layers:
                        survey.refuse(place.path, adapter.kind.name, reason)
        return proceed(*args, **kwargs)

    def note_idle(self, model: nn.Module) -> None:
        for module in _declared(model):
            adapter, place = adapter_for(module), mark_of(module)
            known = self.survey.layers.keys() | self.survey.refused.keys()
            if adapter and isinstance(place, _StoredAt) and place.path not in known:
                self.survey.refuse(place.path, adapter.kind.name, _NOT_RUN)
                if adapter.on_the_fly:
                    self.survey.on_the_fly.add(place.path)


def survey_call(
    model: nn.Module, variables: Any, method: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Survey:
    surveyor = _ModuleSurveyor(variables)
    survey = _survey(surveyor, contextlib.nullcontext, model, variables, method, args, kwargs)
    if surveyor.needs_constants:
        # Work on constants, such as building a mask, is then done at once and not traced.
        with contextlib.suppress(Exception):
            eagerly = jax.ensure_compile_time_eval
            return _survey(
                _ModuleSurveyor(variables), eagerly, model, variables, method, args, kwargs
            )
    return survey


def _survey(
    surveyor: _ModuleSurveyor,
    mode: Callable[[], Any],
    model: nn.Module,
    variables: Any,
    method: Any,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
) -> Survey:
    def run(params: Any, others: Any) -> None:
        with nn.intercept_methods(surveyor.note), mode():
            model.apply(others | {"params": params}, *args, method=method, **kwargs)

    params = _placed(variables["params"], object())
    program = opened(jax.make_jaxpr(run)(params, variables | {"params": None}))
    survey = surveyor.survey
    for path in {own.path for own in derived_labels(program, _StoredAt)} & {*survey.layers}:
        survey.refuse(path, survey.layers[path].kind.name, Transformed())
    read = read_variables(program)
    leaves = zip(jax.tree.leaves_with_path(nn.unbox(params)), program.invars, strict=False)
    survey.unread = tuple(path_name(key_path(keys)) for (keys, _), own in leaves if own not in read)
    if survey.unread:
        # `setup` may need what only a real call has, such as rngs. Then the report says less.
        with contextlib.suppress(Exception):
            model.apply(variables | {"params": params}, method=surveyor.note_idle)
    return survey.outermost()
