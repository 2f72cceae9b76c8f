"""NNX models, converted by changing the classes of a copy's layers, so shared ones stay shared."""

import functools
import inspect
import types
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from flax import nnx

from jaxint8._layers import nnx_layer
from jaxint8._layers.kind import Arrangement, LayerSpec, Params, Path, Unsupported
from jaxint8._layers.layer import State, state_keys
from jaxint8._layers.recurrent.nnx import QuantRNN, is_plain_rnn
from jaxint8._layers.registry import adapter_for
from jaxint8._models.host import (
    RESHAPED,
    TRANSFORMED,
    Mismatch,
    Saved,
    States,
    Survey,
    check_layers,
    key_path,
    layer_spec,
)
from jaxint8._numerics.arrays import Array


def _modules(model: nnx.Module) -> dict[Path, nnx.Module]:
    return {tuple(map(str, path)): module for path, module in nnx.iter_modules(model)}


@functools.cache
def _quantized_class(original: type, replacement: type) -> type:
    if issubclass(original, replacement):
        return original
    if issubclass(replacement, original):
        return replacement
    # A user's subclass comes first, so that it keeps its own methods.
    return types.new_class(f"Quant{original.__name__}", (original, replacement))


def _convert(module: nnx.Module, replacement: type) -> None:
    object.__setattr__(module, "__class__", _quantized_class(type(module), replacement))


def _freeze_layers(model: nnx.Module, specs: Sequence[LayerSpec], states: States) -> None:
    modules = _modules(model)
    for spec in specs:
        module = modules[spec.path]
        adapter = adapter_for(module)
        assert adapter and adapter.replacement
        _convert(module, adapter.replacement)
        nnx_layer.freeze(module, spec, states[spec.name])
    for module in modules.values():
        if is_plain_rnn(module) and nnx_layer.frozen_spec(module.cell):  # type: ignore[attr-defined]
            _convert(module, QuantRNN)


def _unstacked(module: Any, params: Params, arrangement: Arrangement | None) -> Params:
    """The shapes that a layer sees inside a scan or a map over layers."""
    if arrangement:
        kernel, expected = params.get("kernel", params.get("embedding")), arrangement.shape
    else:
        kernel = params.get("dense_i", params.get("ii"))["kernel"]
        width = kernel.shape[-1] // module.hidden_features * module.hidden_features
        expected = (module.in_features, width)
    stack = jnp.ndim(kernel) - len(expected)
    if stack < 0 or kernel.shape[stack:] != expected:
        raise Unsupported(RESHAPED)
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[stack:], x.dtype), params)


def _array_path(keys: Sequence[Any]) -> Path:
    """The path of a leaf of `nnx.State`, without the attribute that holds a variable's value."""
    return key_path([key for key in keys if not isinstance(key, jax.tree_util.GetAttrKey)])


class NnxHost:
    api: ClassVar[str] = "nnx"

    def __init__(self, model: nnx.Module, variables: Any = None) -> None:
        if variables is not None:
            raise TypeError("An NNX model holds its own variables. Pass the batches as data=...")
        self.model_name = type(model).__name__
        self.graph, self.variables = nnx.split(model)
        self._modules = _modules(model)
        self.frozen = tuple(filter(None, map(nnx_layer.frozen_spec, self._modules.values())))
        self.record = self.record_of(model)

    @staticmethod
    def accepts(model: Any) -> bool:
        return isinstance(model, nnx.Module)

    @staticmethod
    def record_of(model: Any) -> str | None:
        return getattr(model, "int8_report", None)

    @classmethod
    def restore(cls, model: Any, saved: Saved) -> Any:
        check_layers(saved.specs, cls(model).survey(None, (), {}))
        host = cls(cls(model).build(saved.specs, saved.states, saved.record.dumps()))
        arrays, own = saved.variables, host.other_variables()
        for name in sorted(own.keys() | arrays.keys()):
            held, defined = (jnp.shape(t[name]) if name in t else "absent" for t in (arrays, own))
            if held != defined:
                raise Mismatch(f"'{name}' is {held} in the file and {defined} in the model")
        variables = jax.tree.map_with_path(
            lambda keys, leaf: jnp.asarray(arrays.get("/".join(_array_path(keys)), leaf)),
            host.variables,
        )
        return nnx.merge(host.graph, variables)

    def other_variables(self) -> Any:
        frozen = {(*spec.path, key) for spec in self.frozen for key in state_keys(spec.kind)}
        return {"/".join(at): array for at, array in self.arrays().items() if at not in frozen}

    def float_params(self, spec: LayerSpec) -> Params:
        return nnx_layer.float_params(self._modules[spec.path], spec.kind)

    def frozen_state(self, spec: LayerSpec) -> State:
        return nnx_layer.frozen_state(self._modules[spec.path], spec.kind)

    def arrays(self) -> dict[Path, Array]:
        return {_array_path(keys): leaf for keys, leaf in jax.tree.leaves_with_path(self.variables)}

    def survey(self, method: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Survey:
        survey = Survey()
        normalized = {
            id(inner)
            for module in self._modules.values()
            if isinstance(module, nnx.WeightNorm | nnx.SpectralNorm)
            for inner in _modules(module).values()
        }
        for path, module in self._modules.items():
            if not (adapter := adapter_for(module)):
                continue
            try:
                if id(module) in normalized:
                    raise Unsupported(TRANSFORMED)
                adapter.check_not_overridden(module)
                arrangement = adapter.describe(module)
                params = nnx_layer.float_params(module, adapter.kind)
                inner = _unstacked(module, params, arrangement)
                spec = layer_spec(path, adapter, arrangement, inner, params)
                survey.accept(spec, adapter)
            except Unsupported as reason:
                survey.refuse(path, adapter.kind.name, str(reason))
        return survey.outermost()

    def _copy(self, variables: Any, specs: Sequence[LayerSpec], states: States) -> Any:
        model = nnx.merge(self.graph, variables, copy=True)
        _freeze_layers(model, specs, states)
        return model

    def call(
        self,
        variables: Any,
        specs: Sequence[LayerSpec],
        states: States,
        method: Any,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
    ) -> Any:
        model = self._copy(variables, specs, states)
        if method is None or isinstance(method, str):
            return getattr(model, method or "__call__")(*args, **kwargs)
        return (method.__func__ if inspect.ismethod(method) else method)(model, *args, **kwargs)

    def build(self, specs: Sequence[LayerSpec], states: States, record: str) -> Any:
        model = self._copy(self.variables, specs, states)
        model.int8_report = record
        return model
