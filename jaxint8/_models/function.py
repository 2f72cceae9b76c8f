"""Treats any function whose first argument is a pytree of parameters as a model."""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxint8._graph.bodies import opened
from jaxint8._graph.flow import read_variables
from jaxint8._layers.kind import LayerSpec, Path, path_name
from jaxint8._models.api import Api, States
from jaxint8._models.arrays import abstract, key_path, unshared
from jaxint8._models.entry import call_quantized
from jaxint8._models.flat import is_flat
from jaxint8._models.saved import Saved, check_shapes
from jaxint8._models.survey import Survey, by_name
from jaxint8._numerics.arrays import Array
from jaxint8._weights.quantized import check_quantized, is_quantized, quantized_in

_PLAIN = bool | int | float | str
_CONTAINERS = (dict, list, tuple, type(None))
_TRANSFORMERS_RECIPE = """\
    def run(params, method=model, **inputs):
        return method(params=params, **inputs)

    qrun, qparams = jaxint8.quantize(run, model.params, data=batches)  # Dicts from the tokenizer.
    outputs = jax.jit(qrun)(qparams, **batch)
    generate = jax.jit(functools.partial(qrun, method=model.generate, max_new_tokens=20))
    tokens = generate(qparams, **batch).sequences"""


class QuantizedFunction:
    """A function whose matmuls run in INT8. Call it with the parameters that came with it."""

    def __init__(self, function: Callable[..., Any], record: str, has_weights: bool) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function, self._record, self._has_weights = function, record, has_weights

    def __call__(self, params: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self._has_weights:
            check_quantized(params)
        return call_quantized(self._function, params, args, kwargs, self._record, self._has_weights)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._function, self._record, self._has_weights)

    def __repr__(self) -> str:
        return f"Quantized({_name(self._function)})"


def _name(function: Any) -> str:
    return getattr(function, "__name__", type(function).__name__)


def _check_arguments(function: Any, params: Any) -> None:
    owner = type(getattr(function, "__self__", function))
    if any(base.__name__ == "FlaxPreTrainedModel" for base in owner.__mro__):
        raise TypeError(
            f"{owner.__name__} is a transformers model, which takes its weights by keyword. Pass "
            f"jaxint8 a function that takes them first:\n\n{_TRANSFORMERS_RECIPE}"
        )
    if params is None:
        raise TypeError(
            f"{_name(function)} is not a Flax or Keras model, nor a pytree of arrays as an Equinox "
            "model is. So it is taken as a function whose first argument is a pytree of its "
            "weights. Pass those next, as in quantize(function, params, data=...). Weights that a "
            "function closes over cannot be replaced."
        )
    # Its arrays are packed for this CPU, and would be taken for ordinary parameters.
    if inner := next(filter(is_flat, jax.tree.leaves(params, is_flat)), None):
        raise TypeError(
            f"{inner} is only a part of this model or of another. Pass the very model that "
            "jaxint8.quantize or jaxint8.load returned, or quantize the float model as a whole."
        )


def as_array(leaf: Any) -> Any:
    """Returns the leaf as an array, or None if it is not one. A Keras variable gives its value."""
    if is_quantized(leaf) or isinstance(leaf, jax.Array | jax.ShapeDtypeStruct):
        return leaf
    if isinstance(leaf, jax.Ref):  # Each call gets a new one, so calibration changes no state.
        return leaf[...]
    if not hasattr(leaf, "__array__") or isinstance(leaf, type | str):
        return None
    return array if (array := np.asarray(leaf)).dtype.kind not in "OUSMm" else None


def _in_place_of(array: Any, leaf: Any) -> Any:
    if array is None:
        return leaf
    return jax.new_ref(array) if isinstance(leaf, jax.Ref) else array


def _is_plain(structure: Any) -> bool:
    """Returns whether the pytree has only built-in containers, which a file can store."""
    kind, keys = structure.node_data() or (tuple, None)
    has_plain_keys = kind is not dict or all(isinstance(key, str | int) for key in keys or ())
    return kind in _CONTAINERS and has_plain_keys and all(map(_is_plain, structure.children()))


class FunctionApi(Api):
    """A function together with its parameters.

    `variables` is a list with one entry for each leaf of the parameters. The entry is None if the
    leaf is not an array.
    """

    name = "function"

    def __init__(self, function: Any, params: Any) -> None:
        _check_arguments(function, params)
        self.record = self.record_of(function)
        self._function = function._function if self.record else function
        self.model_name = _name(self._function)
        self._structure: Any
        leaves, self._structure = jax.tree.flatten_with_path(params, is_quantized)
        self._paths = [key_path(keys) for keys, _ in leaves]
        self.variables = [as_array(leaf) for _, leaf in leaves]
        self._leaves = [leaf for _, leaf in leaves]

    @staticmethod
    def accepts(model: Any) -> bool:
        return callable(model) and not isinstance(model, type)

    @staticmethod
    def record_of(model: Any) -> str | None:
        return model._record if isinstance(model, QuantizedFunction) else None

    def _params(self, variables: Sequence[Any]) -> Any:
        pairs = zip(variables, self._leaves, strict=True)
        return self._structure.unflatten(itertools.starmap(_in_place_of, pairs))

    def _by_name(self) -> dict[str, Any]:
        """Returns the leaves that a file stores, by name.

        They are the arrays, and plain values such as the flag that turns Equinox's dropout off.
        """
        entries = zip(self._paths, self.variables, self._leaves, strict=True)
        held = {path: leaf if own is None else own for path, own, leaf in entries}
        arrays = self.arrays()
        return by_name({at: x for at, x in held.items() if at in arrays or isinstance(x, _PLAIN)})

    def other_variables(self) -> Any:
        named = self._by_name()
        has_refs = any(isinstance(leaf, jax.Ref) for leaf in self._leaves)
        if len(named) == len(self._leaves) and _is_plain(self._structure) and not has_refs:
            return {"params": self._params(self.variables)}
        return {"leaves": named}

    @classmethod
    def restore(cls, model: Any, saved: Saved, like: Any) -> Any:
        if like is None and "leaves" in saved.variables:
            raise TypeError(
                "These parameters are a pytree of custom classes, which a file cannot hold. Pass "
                "like=params, or their shapes from jax.eval_shape or eqx.filter_eval_shape."
            )
        params = saved.variables.get("params")
        if like is not None:
            held = saved.variables.get("leaves") or cls(model, params)._by_name()
            params = cls(model, like)._filled(held)
        return cls(model, params)._restored(saved)

    def _filled(self, held: Mapping[str, Any]) -> Any:
        """Returns the parameters with a file's leaves in place of their own."""
        check_shapes(held, self._by_name())
        return self._params([held.get(path_name(path)) for path in self._paths])

    def _restored(self, saved: Saved) -> Any:
        if saved.call is not None:
            saved.check_all_read(saved.replay(self._survey, self.variables))
        return self.build(self.variables, (), {}, saved.record.dumps(), ())

    def arrays(self) -> dict[Path, Array]:
        pairs = zip(self._paths, self.variables, strict=True)
        return {path: array for path, array in pairs if array is not None}

    def map_arrays(self, function: Callable[[Path, Any], Any], variables: Any) -> Any:
        pairs = zip(self._paths, variables, strict=True)
        return [None if array is None else function(path, array) for path, array in pairs]

    def _survey(self, variables: Any, method: Any, *arguments: Any) -> Survey:
        def call(variables: Any) -> Any:
            return self.call(variables, (), {}, method, *arguments)

        program = opened(jax.make_jaxpr(call)(abstract(variables)))
        read, inputs = read_variables(program), zip(self.arrays(), program.invars, strict=True)
        return Survey(unread=tuple(path_name(path) for path, own in inputs if own not in read))

    def survey(self, method: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Survey:
        return self._survey(self.variables, method, args, kwargs)

    def call(
        self,
        variables: Any,
        specs: Sequence[LayerSpec],
        states: States,
        method: Any,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
    ) -> Any:
        return self._function(self._params(variables), *args, **kwargs)

    def build(
        self, variables: Any, specs: Sequence[LayerSpec], states: States, record: str, foreign: Any
    ) -> Any:
        function = QuantizedFunction(self._function, record, bool(quantized_in(variables)))
        return function, self._params(unshared(variables, foreign))
