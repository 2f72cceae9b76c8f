"""Quantizes NNX models by changing the classes of a copy's layers, so shared ones stay shared."""

import dataclasses
import inspect
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxint8._graph.bodies import all_equations, opened
from jaxint8._layers import nnx_layer
from jaxint8._layers.adapter import Unsupported
from jaxint8._layers.kind import Description, LayerSpec, Params, Path, path_name
from jaxint8._layers.layer import State, state_keys
from jaxint8._layers.recurrent.nnx import QuantRNN, is_plain_rnn
from jaxint8._layers.registry import adapter_for
from jaxint8._models.api import Api, States
from jaxint8._models.arrays import key_path, unshared
from jaxint8._models.nnx_classes import Fused, convert
from jaxint8._models.nnx_refs import with_arrays, with_holders
from jaxint8._models.saved import Saved, check_layers, check_shapes
from jaxint8._models.settings import Settings, restore_settings, settings_of, trains
from jaxint8._models.survey import RESHAPED, Survey, Transformed, by_name, layer_spec
from jaxint8._numerics.arrays import Array, is_traced
from jaxint8._runtime.warning import warn
from jaxint8._weights.attributes import attributes_in, with_attributes
from jaxint8._weights.quantized import is_quantized, quantized_in


def _modules(model: nnx.Module) -> dict[Path, nnx.Module]:
    return {tuple(map(str, path)): module for path, module in nnx.iter_modules(model)}


def _freeze_layers(model: nnx.Module, specs: Sequence[LayerSpec], states: States) -> None:
    modules = _modules(model)
    for spec in specs:
        module = modules[spec.path]
        adapter = adapter_for(module)
        assert adapter and adapter.replacement
        convert(module, adapter.replacement)
        nnx_layer.freeze(module, spec, states[spec.name])
    for module in modules.values():
        if is_plain_rnn(module) and nnx_layer.frozen_spec(module.cell):  # type: ignore[attr-defined]
            convert(module, QuantRNN)


def _finish(model: Any, variables: Any, record: str) -> None:
    model.int8_report = record
    if not (adapter_for(model) or isinstance(model, nnx.RNN)):  # One layer has nothing to fuse.
        convert(model, Fused)
    if not quantized_in(variables):
        return
    for module in _modules(model).values():
        if not isinstance(module, nnx.List | nnx.Dict) and quantized_in(nnx.state(module)):
            module.int8_weights = True  # type: ignore[attr-defined]
            convert(module, Fused)


def _unstacked(module: Any, params: Params, arrangement: Description) -> Params:
    """Returns the parameters' shapes as a layer sees them inside a scan or a map over layers."""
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
    """Returns the path of a leaf of `nnx.State`, less the attribute that holds its value."""
    return key_path([key for key in keys if not isinstance(key, jax.tree_util.GetAttrKey)])


def _arrays(state: Any) -> dict[Path, Array]:
    return {_array_path(keys): x for keys, x in jax.tree.leaves_with_path(state, is_quantized)}


def _is_abstract(leaf: Any) -> bool:
    """Whether it is what `nnx.eval_shape` leaves of a plain array, which is then no state."""
    return isinstance(leaf, jax.ShapeDtypeStruct) or is_traced(leaf)


def _split(model: nnx.Module) -> tuple[Any, Any]:
    """Splits as `nnx.split` does, but the state also gets quantized weights outside variables."""
    bare = attributes_in(model, is_quantized)
    graph, state = nnx.split(with_attributes(model, is_quantized, {at: np.zeros(0) for at in bare}))
    if bare:
        state = jax.tree.map_with_path(lambda keys, x: bare.get(_array_path(keys), x), state)
    return graph, state


def _call(model: nnx.Module, method: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    if method is None or isinstance(method, str):
        return getattr(model, method or "__call__")(*args, **kwargs)
    return (method.__func__ if inspect.ismethod(method) else method)(model, *args, **kwargs)


class NnxApi(Api):
    name, holds_variables = "nnx", True

    def __init__(self, model: nnx.Module, variables: Any = None) -> None:
        if variables is not None:
            raise TypeError("An NNX model holds its own variables. Pass the batches as data=...")
        self.model_name = type(model).__name__
        model, self._holders = with_arrays(model)
        self.graph, self.variables = _split(model)
        self._modules = _modules(model)
        # A layer may have moved since it was quantized: into a larger model, or under an adapter.
        self.frozen = tuple(
            dataclasses.replace(spec, path=path)
            for path, module in self._modules.items()
            if (spec := nnx_layer.frozen_spec(module))
        )
        self.record = self.record_of(model)

    @staticmethod
    def accepts(model: Any) -> bool:
        return isinstance(model, nnx.Module)

    @staticmethod
    def record_of(model: Any) -> str | None:
        return getattr(model, "int8_report", None)

    @classmethod
    def restore(cls, model: Any, saved: Saved, like: Any) -> Any:
        shapes = attributes_in(model, _is_abstract)
        arrays = {
            path: np.broadcast_to(np.zeros((), own.dtype), own.shape)
            for path, own in shapes.items()
            if path_name(path) in saved.variables
        }
        definition = cls(with_attributes(model, _is_abstract, arrays))
        check_layers(saved.specs, definition._layers(definition.frozen))
        api = cls(definition._copy(definition.variables, saved.specs, saved.states))
        check_shapes(saved.variables, api.other_variables())
        variables = jax.tree.map_with_path(
            lambda keys, leaf: saved.variables.get(path_name(_array_path(keys)), leaf),
            api.variables,
            is_leaf=is_quantized,
        )
        variables = jax.tree.map(jnp.asarray, variables)
        loaded: Any = nnx.merge(api.graph, variables)
        _finish(loaded, variables, saved.record.dumps())
        modules = by_name(_modules(loaded))
        restore_settings(modules, saved.settings)
        # A file with no settings cannot say whether its model was in evaluation mode.
        if not saved.settings and (training := [n for n, own in modules.items() if trains(own)]):
            warn(f"'{training[0]}' of the loaded model is in training mode. Call eval() on it.")
        return with_holders(loaded, definition._holders)

    def other_variables(self) -> Any:
        frozen = {(*spec.path, key) for spec in self.frozen for key in state_keys(spec.kind)}
        return by_name({at: array for at, array in self.arrays().items() if at not in frozen})

    def settings(self) -> Settings:
        return settings_of(by_name(self._modules))

    def float_params(self, spec: LayerSpec) -> Params:
        return nnx_layer.float_params(self._modules[spec.path], spec.kind)

    def frozen_state(self, spec: LayerSpec) -> State:
        return nnx_layer.frozen_state(self._modules[spec.path], spec)

    def arrays(self) -> dict[Path, Array]:
        return _arrays(self.variables)

    def map_arrays(self, function: Callable[[Path, Any], Any], variables: Any) -> Any:
        return jax.tree.map_with_path(
            lambda keys, leaf: function(_array_path(keys), leaf), variables, is_leaf=is_quantized
        )

    def parameters(self) -> set[Path]:
        # An adapter's own parameters stay trainable.
        trained = nnx.All(nnx.Param, nnx.Not(nnx.LoRAParam))
        return set(_arrays(nnx.filter_state(self.variables, trained)))

    def state(self) -> set[Path]:
        return _arrays(nnx.filter_state(self.variables, nnx.Variable)).keys() - self.parameters()

    def survey(self, method: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Survey:
        survey = self._layers()
        if suspects := [path for path, module in self._modules.items() if trains(module)]:
            survey.training = self._really_training(suspects, method, args, kwargs)
        return survey

    def _really_training(self, suspects: Sequence[Path], *call: Any) -> list[str]:
        """Returns the names of the suspect modules that this call does run in training mode.

        The call's own arguments can switch training off, so this looks at what it does.
        """
        updated: list[Path] = []

        def run(variables: Any) -> None:
            model = self._copy(variables, (), {})
            modules = _modules(model)

            def averages(path: Path) -> list[Any]:
                return jax.tree.leaves(nnx.state(modules[path], nnx.BatchStat))

            before = {path: averages(path) for path in suspects}
            _call(model, *call)
            updated.extend(p for p in suspects if any(map(operator.is_not, before[p], averages(p))))

        equations = all_equations(opened(jax.make_jaxpr(run)(self.variables)))
        if any(equation.primitive.name == "random_bits" for equation in equations):
            updated += [path for path in suspects if hasattr(self._modules[path], "deterministic")]
        return list(map(path_name, updated))

    def _layers(self, also: Sequence[LayerSpec] = ()) -> Survey:
        survey = Survey({spec.path: spec for spec in also})
        normalized = {
            id(inner)
            for module in self._modules.values()
            if isinstance(module, nnx.WeightNorm | nnx.SpectralNorm)
            for inner in _modules(module).values()
        }
        for path, module in self._modules.items():
            if not (adapter := adapter_for(module)) or nnx_layer.frozen_spec(module):
                continue
            try:
                if id(module) in normalized:
                    raise Transformed()
                adapter.check_not_overridden(module)
                arrangement = adapter.describe(module)
                params = nnx_layer.float_params(module, adapter.kind)
                inner = _unstacked(module, params, arrangement)
                spec = layer_spec(path, adapter, arrangement, inner, params)
                survey.accept(spec, adapter)
            except Unsupported as reason:
                survey.refuse(path, adapter.kind.name, reason)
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
        return _call(self._copy(variables, specs, states), method, args, kwargs)

    def call_and_writes(self, variables: Any, *call: Any) -> tuple[Any, dict[Path, Array]]:
        model = self._copy(variables, (), {})
        graph, state = nnx.split(model)
        before, result = _arrays(state), _call(model, *call)
        after = _arrays(nnx.state(model))
        writes = {at: x for at, x in after.items() if x is not before.get(at) and is_traced(x)}
        held = _arrays(nnx.state(model, nnx.Variable))
        is_intact = nnx.graphdef(model) == graph and writes.keys() <= held.keys()
        return result, writes if is_intact else writes | {(): jnp.zeros(())}

    def installed(self, variables: Any, specs: Sequence[LayerSpec], states: States) -> Any:
        return nnx.state(self._copy(variables, specs, states))

    def build(
        self, variables: Any, specs: Sequence[LayerSpec], states: States, record: str, foreign: Any
    ) -> Any:
        graph, state = nnx.split(self._copy(variables, specs, states))
        model = nnx.merge(graph, unshared(state, foreign))
        _finish(model, state, record)
        return with_holders(model, self._holders)
