"""Linen models, converted by intercepting the calls of their layers."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import flax.linen as nn
import jax
from flax.core import FrozenDict, freeze, unfreeze

from jaxint8._layers.kind import Adapter, LayerSpec, Params, Path, Unsupported, path_name
from jaxint8._layers.layer import Layer, State, no_weights, state_keys
from jaxint8._layers.recurrent.linen import call_rnn, fused_cell
from jaxint8._layers.registry import adapter_for
from jaxint8._models.derived import derived_layers, tag
from jaxint8._models.host import (
    TRANSFORMED,
    Mismatch,
    Saved,
    States,
    Survey,
    abstract,
    check_layers,
    key_path,
    layer_spec,
)
from jaxint8._numerics.arrays import Array

_surveys = itertools.count()


def _own_params(module: nn.Module) -> Params:
    return nn.unbox(unfreeze(dict(module.variables.get("params", {}))))


def _intercepting(specs: Sequence[LayerSpec]) -> contextlib.AbstractContextManager[None]:
    by_path = {spec.path: spec for spec in specs}

    def intercept(proceed: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        module, name = context.module, context.method_name
        owner = (name == "__call__" and fused_cell(module)) or module
        adapter = adapter_for(owner)
        if not (adapter and name in adapter.methods and owner.scope and owner.path in by_path):
            return proceed(*args, **kwargs)
        try:
            adapter.check_not_overridden(owner)
        except Unsupported:  # A lifted class such as nn.remat's: the plain one is called next.
            return proceed(*args, **kwargs)
        layer = Layer.frozen(by_path[owner.path], _own_params(owner))
        call = (
            adapter.methods[name] if owner is module else functools.partial(call_rnn, adapter.kind)
        )
        return call(module, layer, *args, **kwargs)

    return nn.intercept_methods(intercept)


class QuantizedModel:
    """A linen model whose quantized layers run in INT8. Other attributes are the model's own."""

    def __init__(self, model: nn.Module, specs: Sequence[LayerSpec], record: str) -> None:
        self._model, self._specs, self._record = model, tuple(specs), record

    def apply(self, variables: Any, *args: Any, **kwargs: Any) -> Any:
        """As `nn.Module.apply`, on the variables that came with this model."""
        self._check_not_float(variables)
        with _intercepting(self._specs):
            return self._model.apply(variables, *args, **kwargs)

    def bind(self, variables: Any, **options: Any) -> Any:
        """As `nn.Module.bind`. Methods and submodules of the result run in INT8."""
        self._check_not_float(variables)
        return _Bound(self._model.bind(variables, **options), self._specs)

    def clone(self, **updates: Any) -> "QuantizedModel":
        """As `nn.Module.clone`, for fields that leave the parameters alone, such as `decode`."""
        return QuantizedModel(self._model.clone(**updates), self._specs, self._record)

    copy = clone

    def _check_not_float(self, variables: Any) -> None:
        # On float variables, an nn.jit inside the model would reuse the float model's trace.
        for spec in self._specs:
            params = variables
            for key in ("params", *spec.path):
                params = params.get(key, {}) if isinstance(params, Mapping) else {}
            if any(name in params for name in spec.kind.parameters):
                raise no_weights(spec)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._model, name)

    def __repr__(self) -> str:
        return f"Quantized({type(self._model).__name__}, {len(self._specs)} layers)"


class _Bound:
    """A bound module, or one of its methods, whose calls are intercepted."""

    def __init__(self, target: Any, specs: Sequence[LayerSpec]) -> None:
        self._target, self._specs = target, specs

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with _intercepting(self._specs):
            return self._target(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        def wrap(value: Any) -> Any:
            owner = getattr(value, "__self__", value)
            return _Bound(value, self._specs) if isinstance(owner, nn.Module) else value

        if name.startswith("_"):
            raise AttributeError(name)
        with _intercepting(self._specs):  # Reading an attribute may run `setup`.
            return jax.tree.map(wrap, getattr(self._target, name))


def _marked(params: Any, mark: str) -> Any:
    """With an empty entry in every dictionary, so that an `nn.jit` inside must trace again."""
    if not isinstance(params, Mapping):
        return params
    return {mark: None} | {name: _marked(value, mark) for name, value in params.items()}


def _without_marks(params: Any) -> Any:
    if not isinstance(params, Mapping):
        return params
    return {name: _without_marks(value) for name, value in params.items() if value is not None}


def _is_shape(leaf: Any) -> bool:
    return isinstance(leaf, jax.ShapeDtypeStruct)


class LinenHost:
    api: ClassVar[str] = "linen"

    def __init__(self, model: nn.Module | QuantizedModel, variables: Any) -> None:
        if not isinstance(variables, Mapping) or "params" not in variables:
            raise TypeError(
                "A linen model needs its variables as the next argument: the whole dictionary "
                "that init returns, with a 'params' entry."
            )
        self.frozen: tuple[LayerSpec, ...] = ()
        self.record: str | None = None
        if isinstance(model, QuantizedModel):
            model, self.frozen, self.record = model._model, model._specs, model._record
        self.model = model
        self.model_name = type(self.model).__name__
        self._is_frozen_dict = isinstance(variables, FrozenDict)
        self.variables = unfreeze(dict(variables))

    @staticmethod
    def accepts(model: Any) -> bool:
        return isinstance(model, nn.Module | QuantizedModel)

    @staticmethod
    def record_of(model: Any) -> str | None:
        return model._record if isinstance(model, QuantizedModel) else None

    @classmethod
    def restore(cls, model: Any, saved: Saved) -> Any:
        # A linen model has no structure until it is called, so the calibration's call is replayed.
        if saved.call is None:
            if type(model).__name__ != saved.model_name:
                raise Mismatch("the classes differ")
        else:
            method, arguments, parameters = saved.call
            surveys = []

            def replay(variables: Any, arrays: list[Any]) -> None:
                filled = iter(arrays)
                args, kwargs = jax.tree.map(
                    lambda x: next(filled) if _is_shape(x) else x, arguments
                )
                surveys.append(cls(model, variables).survey(method, args, kwargs))

            try:
                arrays = [leaf for leaf in jax.tree.leaves(arguments) if _is_shape(leaf)]
                jax.eval_shape(
                    replay, with_states(saved.variables, saved.specs, parameters), arrays
                )
            except Exception as error:
                raise Mismatch(
                    f"the model does not run on the file's variables: {error}"
                ) from error
            check_layers(saved.specs, surveys[0])
        return cls(model, saved.variables).build(saved.specs, saved.states, saved.record.dumps())

    def other_variables(self) -> Any:
        return with_states(self.variables, self.frozen, {spec.name: {} for spec in self.frozen})

    def _params_at(self, path: Path, names: Sequence[str]) -> Params:
        params = functools.reduce(lambda tree, key: tree[key], path, self.variables["params"])
        return nn.unbox({name: params[name] for name in names if name in params})

    def float_params(self, spec: LayerSpec) -> Params:
        return self._params_at(spec.path, spec.kind.parameters)

    def frozen_state(self, spec: LayerSpec) -> State:
        return self._params_at(spec.path, state_keys(spec.kind))

    def arrays(self) -> dict[Path, Array]:
        leaves = jax.tree.leaves_with_path(nn.unbox(self.variables))
        paths = [key_path(keys) for keys, _ in leaves]
        return {
            path[1:] if path[0] == "params" else path: leaf
            for path, (_, leaf) in zip(paths, leaves, strict=True)
        }

    def _spec(self, module: nn.Module, adapter: Adapter, args: Any, kwargs: Any) -> LayerSpec:
        adapter.check_not_overridden(module)
        arrangement = adapter.describe(module, *args, **kwargs)
        params, names = _without_marks(_own_params(module)), adapter.kind.parameters
        params = {name: params[name] for name in names if name in params}
        tag(params, path_name(module.path))
        inner = abstract(params)
        try:
            outer = self._params_at(module.path, names)
        except KeyError:
            outer = {}
        if not inner or len({jax.tree.structure(inner), jax.tree.structure(outer)}) > 1:
            raise Unsupported("its parameters are not stored at its own path")
        return layer_spec(module.path, adapter, arrangement, inner, outer)

    def survey(self, method: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Survey:
        survey = Survey()

        def note(proceed: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
            module, name = context.module, context.method_name
            adapter = adapter_for(module)
            if not (adapter and name in adapter.methods and name != "setup"):
                return proceed(*args, **kwargs)
            # Noted before the call, so that the plain class inside a lifted one has the last word.
            if module.path not in survey.layers:
                try:
                    survey.accept(self._spec(module, adapter, args, kwargs), adapter)
                except (Unsupported, KeyError) as reason:
                    survey.refuse(module.path, adapter.kind.name, str(reason))
            return proceed(*args, **kwargs)

        def run(variables: Any) -> None:
            with nn.intercept_methods(note):
                self.model.apply(variables, *args, method=method, **kwargs)

        params = _marked(self.variables["params"], f"survey{next(_surveys)}")
        program = jax.make_jaxpr(run)(self.variables | {"params": params})
        derived = set(derived_layers(program.jaxpr))
        for spec in [spec for spec in survey.layers.values() if spec.name in derived]:
            survey.refuse(spec.path, spec.kind.name, TRANSFORMED)
        return survey.outermost()

    def call(
        self,
        variables: Any,
        specs: Sequence[LayerSpec],
        states: States,
        method: Any,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
    ) -> Any:
        with _intercepting((*self.frozen, *specs)):
            variables = with_states(variables, specs, states)
            return self.model.apply(variables, *args, method=method, **kwargs)

    def build(self, specs: Sequence[LayerSpec], states: States, record: str) -> Any:
        # NumPy weights would be copied to the device on every call.
        variables = jax.tree.map(jax.numpy.asarray, with_states(self.variables, specs, states))
        model = QuantizedModel(self.model, specs, record)
        return model, freeze(variables) if self._is_frozen_dict else variables


def with_states(variables: Any, specs: Sequence[LayerSpec], states: States) -> Any:
    """A copy in which each state stands in place of its layer's parameters."""
    variables = unfreeze(variables)
    for spec in specs:
        params = functools.reduce(lambda tree, key: tree[key], spec.path, variables["params"])
        for name in (*spec.kind.parameters, *state_keys(spec.kind)):
            params.pop(name, None)
        params.update(states[spec.name])
    return variables
