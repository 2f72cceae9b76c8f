"""A quantized linen model, which intercepts the calls of its layers.

Each quantized layer is marked in the variables, for the length of a call. So a layer is known by
its parameters, wherever a nested `apply` takes them, and an `nn.jit` never reuses a float trace.
"""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.core import FrozenDict, freeze, unfreeze

from jaxint8._fusion.trace import is_compiling
from jaxint8._layers.adapter import Unsupported
from jaxint8._layers.kind import LayerSpec, Params, Path
from jaxint8._layers.layer import Layer, no_weights
from jaxint8._layers.recurrent.linen import call_rnn, fused_cell
from jaxint8._layers.registry import adapter_for
from jaxint8._models.entry import call_quantized
from jaxint8._numerics.arrays import is_float
from jaxint8._weights.quantized import QuantizedWeight, check_quantized, map_quantized, quantized_in

MARK = "jaxint8 mark"
_STOCK_METHODS = {name for name in dir(nn.Module) if not name.startswith("_")}


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Mark:
    """A marker among a layer's parameters. It has no leaves, so every transform passes it on."""

    value: Any


def own_params(module: nn.Module) -> Params:
    return nn.unbox(dict(module.variables.get("params", {}))) if module.scope else {}


def mark_of(module: nn.Module) -> Any:
    mark = module.scope and module.scope.get_variable("params", MARK)
    return mark and mark.value


def edited(tree: Mapping[str, Any], path: Path, edit: Callable[[Params], Params]) -> Any:
    """Returns a copy of the tree with `edit` applied at the path. It shares the rest."""
    return {**tree, path[0]: edited(tree[path[0]], path[1:], edit)} if path else edit(tree)


def with_marks(variables: Any, specs: Sequence[LayerSpec]) -> Any:
    found = False
    for spec in specs:

        def mark(params: Params, spec: LayerSpec = spec) -> Params:
            if any(name in params for name in spec.kind.parameters):
                raise no_weights(spec)
            return {**params, MARK: Mark(spec)}

        # A method may be given only the variables that it needs.
        with contextlib.suppress(KeyError, TypeError):
            variables, found = edited(variables, ("params", *spec.path), mark), True
    if specs and not found:
        raise no_weights(specs[0])
    return variables


def without_marks(tree: Any) -> Any:
    if not isinstance(tree, dict | FrozenDict):
        return tree
    kept = {name: without_marks(value) for name, value in tree.items() if name != MARK}
    return freeze(kept) if isinstance(tree, FrozenDict) else kept


def _intercept(proceed: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
    module, name = context.module, context.method_name
    owner = (name == "__call__" and fused_cell(module)) or module
    adapter = adapter_for(owner)
    spec = mark_of(owner) if adapter and name in adapter.methods else None
    if not (adapter and isinstance(spec, LayerSpec)):
        return proceed(*args, **kwargs)
    try:
        adapter.check_not_overridden(owner)
    except Unsupported:  # A lifted class such as nn.remat's: the plain one is called next.
        return proceed(*args, **kwargs)
    call = adapter.methods[name] if owner is module else functools.partial(call_rnn, adapter.kind)
    return call(module, Layer.frozen(spec, own_params(owner)), *args, **kwargs)


def apply_quantized(
    model: nn.Module, specs: Sequence[LayerSpec], variables: Any, /, *args: Any, **kwargs: Any
) -> Any:
    with nn.intercept_methods(_intercept):
        result = model.apply(with_marks(variables, specs), *args, **kwargs)
    if kwargs.get("mutable", False) is False:
        return result
    return result[0], without_marks(result[1])


class QuantizedModel:
    """A linen model whose quantized layers run in INT8. Other attributes are the model's own."""

    # Whether any quantized weights lie outside its modules. Older pickles do not say.
    _has_weights = False

    def __init__(
        self, model: nn.Module, specs: Sequence[LayerSpec], record: str, has_weights: bool
    ) -> None:
        self._model, self._specs, self._record = model, tuple(specs), record
        self._has_weights = has_weights

    def apply(self, variables: Any, *args: Any, **kwargs: Any) -> Any:
        """Runs the model as `nn.Module.apply` does, on the variables that came with it."""
        if self._has_weights and not self._specs:
            check_quantized(variables)

        def apply(variables: Any, /, *args: Any, **kwargs: Any) -> Any:
            return apply_quantized(self._model, self._specs, variables, *args, **kwargs)

        return call_quantized(apply, variables, args, kwargs, self._record, self._has_weights)

    def bind(self, variables: Any, **options: Any) -> Any:
        """Binds variables as `nn.Module.bind` does. The layers of the result run in INT8."""
        binding = _Binding(self._model, with_marks(variables, self._specs), options, self._record)
        return _Bound(binding, lambda module: module)

    def clone(self, **updates: Any) -> "QuantizedModel":
        """Clones the model with new fields that leave its parameters alone, such as `decode`."""
        model = self._model.clone(**updates)
        return QuantizedModel(model, self._specs, self._record, self._has_weights)

    copy = clone

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(
            "A quantized linen model cannot be called as a submodule. Inside another module, call "
            "qmodel.apply(qvariables, ...), or pass qmodel.bind(qvariables) in its place. Or "
            "quantize the outer model, with rules to skip the other layers."
        )

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._model, name)

    def __repr__(self) -> str:
        return f"Quantized({type(self._model).__name__})"


def _for_setup(weight: QuantizedWeight) -> Any:
    """Returns a weight's values for `setup`, or placeholders for a folded one, which has none.

    Calls do not use what `setup` makes of those NaNs.
    """
    if weight.has_values:
        return weight.unpacked()
    return jnp.full(weight.shape, jnp.nan if is_float(weight) else 0, weight.dtype)


class _Binding:
    """A model with its variables, and the state that its calls leave behind."""

    def __init__(
        self, model: nn.Module, variables: Any, options: Mapping[str, Any], record: str
    ) -> None:
        self._model, self._variables, self._options = model, variables, options
        self._record, self._has_weights = record, bool(quantized_in(variables))
        # This binding holds the state and the attributes. `setup` may need the weights' values.
        params = map_quantized(_for_setup, variables["params"]) if self._has_weights else None
        arrays = variables if params is None else {**variables, "params": params}
        self.module: Any = model.bind(arrays, **options)

    def call(self, find: Callable[[Any], Any], args: Any, kwargs: Any) -> Any:
        """Calls what `find` finds in the bound model."""
        target = find(self.module)
        name = getattr(target, "__name__", "__call__")
        if name in _STOCK_METHODS or not (self._has_weights or is_compiling()):
            return target(*args, **kwargs)
        scope, counters = self.module.scope, list[Any]()

        # A scope refuses changes from inside a trace, so the trace has a binding of its own.
        def traced(variables: Any, /, *args: Any, **kwargs: Any) -> Any:
            own: Any = self._model.bind(variables, **self._options)
            own.scope.rng_counters = {}
            _merge_into(own.scope.rng_counters, scope.rng_counters)
            counters.append(own.scope.rng_counters)
            result, state = find(own)(*args, **kwargs), own.scope.mutable_variables()
            return result, {key: unfreeze(state[key]) for key in state if key != "params"}

        variables = {**scope.variables(), "params": self._variables["params"]}
        traced.__name__ = name
        result, state = call_quantized(
            traced, variables, args, kwargs, self._record, self._has_weights
        )
        _merge_into(scope.rng_counters, counters[-1])
        for collection, values in state.items():
            for key, value in values.items():
                scope.put_variable(collection, key, value)
        return result


def _merge_into(counters: dict[Any, Any], new: Mapping[Any, Any]) -> None:
    """Merges RNG counters in place, since submodules' scopes share the inner dictionaries."""
    for key, value in new.items():
        if isinstance(value, dict):
            _merge_into(counters.setdefault(key, {}), value)
        else:
            counters[key] = value


class _Bound:
    """A bound module, or one of its submodules or methods, whose calls run in INT8."""

    def __init__(self, binding: _Binding, find: Callable[[Any], Any]) -> None:
        self._binding, self._find = binding, find

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with nn.intercept_methods(_intercept):
            return self._binding.call(self._find, args, kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)

        def read(module: Any) -> tuple[list[Any], Any]:
            return jax.tree.flatten(without_marks(getattr(self._find(module), name)))

        def wrap(at: int, value: Any) -> Any:
            if not isinstance(getattr(value, "__self__", value), nn.Module):
                return value
            return _Bound(self._binding, lambda module: read(module)[0][at])

        with nn.intercept_methods(_intercept):  # Reading an attribute may run `setup`.
            leaves, structure = read(self._binding.module)
        return structure.unflatten(itertools.starmap(wrap, enumerate(leaves)))
