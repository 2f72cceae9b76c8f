"""The classes that the layers of a quantized Keras model are turned into."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import keras
from keras.src.backend.common.masking import get_keras_mask, set_keras_mask
from keras.src.backend.common.symbolic_scope import in_symbolic_scope

from jaxint8._fusion.arguments import flatten
from jaxint8._models.entry import call_quantized
from jaxint8._models.keras.variables import Recording, is_quantized_variable, standing_in
from jaxint8._numerics.arrays import is_traced

_USE_OUR_FILES = (
    "Its weights are packed for this CPU. Use jaxint8.save(path, model) and "
    "jaxint8.load(path, float_model)."
)
_USE_THE_FLOAT_MODEL = "Do that with the float model, and then call jaxint8.quantize."
_FILE_METHODS = ("save", "load", "export", "__reduce__")


def _quantized_variables(layer: Any) -> list[Any]:
    return list(filter(is_quantized_variable, layer.weights))


def _is_being_traced(layer: Any) -> bool:
    variables = _quantized_variables(layer)
    return bool(variables) and all(variable.has_stand_in for variable in variables)


def _taken_losses(layer: Any, scope: Recording) -> list[tuple[Any, Any]]:
    """Returns the scope's losses, each with its layer, which no longer claims it."""
    layers = layer._flatten_layers() if scope.losses else ()
    pairs = [(own, x) for x in scope.losses for own in layers if id(x) in own._loss_ids]
    for own, loss in pairs:
        own._loss_ids.discard(id(loss))
    return pairs


def _call(method: Callable[..., Any], layer: Any, args: Any, kwargs: Any) -> Any:
    """Runs a method in INT8, and carries its masks, writes and losses out of the trace."""
    variables = _quantized_variables(layer)
    written: list[Any] = []
    owners: list[Any] = []

    @functools.wraps(method, updated=())
    def traced(arrays: list[Any], /, *args: Any, **kwargs: Any) -> Any:
        leaves, rebuild = flatten((args, kwargs))  # The method may edit a dict of inputs.
        args, kwargs = rebuild(iter(leaves))
        stand_ins = dict(zip(map(id, variables), arrays, strict=True))
        with standing_in(stand_ins), Recording(stand_ins) as scope:
            result = method(layer, *args, **kwargs)
        writes, losses = list(scope.writes.values()), _taken_losses(layer, scope)
        written[:], owners[:] = [own for own, _ in writes], [own for own, _ in losses]
        masks = list(map(get_keras_mask, flatten(result)[0]))
        return result, masks, [value for _, value in writes], [value for _, value in losses]

    weights = [variable.quantized for variable in variables]
    result, masks, values, losses = call_quantized(
        traced, weights, args, kwargs, layer._int8_record, bool(weights)
    )
    for output, mask in zip(flatten(result)[0], masks, strict=True):
        if mask is not None:
            set_keras_mask(output, mask)
    for variable, value in zip(written, values, strict=True):
        variable.assign(value)
    for owner, loss in zip(owners, losses, strict=True):
        keras.Layer.add_loss(owner, loss)
    return result


def _in_int8(method: Callable[..., Any], is_call: bool) -> Callable[..., Any]:
    """Methods other than `call` may work on text, so they are traced only on traced arguments.

    Otherwise they run as Python, and each layer that they call is in INT8 by itself.
    """

    @functools.wraps(method, updated=())
    def wrapper(layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        is_traceable = is_call or any(map(is_traced, flatten((args, kwargs))[0]))
        if not is_traceable or in_symbolic_scope() or _is_being_traced(layer):
            return method(layer, *args, **kwargs)
        return _call(method, layer, args, kwargs)

    return wrapper


def _keeping_weights(method: Callable[..., Any]) -> Callable[..., Any]:
    """Keras empties the variables during its loops, and leaves them so if a batch fails."""

    @functools.wraps(method)
    def wrapper(model: Any, /, *args: Any, **kwargs: Any) -> Any:
        before = [(own, own._value) for own in model.variables + model.metrics_variables]
        model._jax_state = None
        try:
            return method(model, *args, **kwargs)
        except BaseException:
            model.jax_state_sync()
            for variable, value in before:
                variable._value = value if variable._value is None else variable._value
            raise

    return wrapper


def _refusing(name: str, remedy: str) -> Callable[..., Any]:
    action = {"__reduce__": "pickling or copying", "get_config": "Keras's serialization"}

    def refuse(layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        raise TypeError(
            f"'{layer.name}' was quantized by jaxint8, and does not support "
            f"{action.get(name, name + '()')}. {remedy}"
        )

    return refuse


def _refusals(original: type) -> dict[str, Any]:
    library = [
        own for own in original.__mro__ if own.__module__.startswith(("keras.", "keras_hub."))
    ]
    names = {name for own in library for name in vars(own)}
    remedies = {name: _USE_OUR_FILES for name in names if name.startswith(_FILE_METHODS)}
    remedies |= dict.fromkeys(names & {"fit", "train_on_batch"}, _USE_THE_FLOAT_MODEL)
    remedies["quantize"] = "Use Keras's quantization or jaxint8's, on the float model."
    if issubclass(original, keras.Model):
        remedies["get_config"] = _USE_OUR_FILES
    return {name: _refusing(name, remedy) for name, remedy in remedies.items()}


def _variables(layer: Any) -> list[Any]:
    """The variables that Keras passes through `jax.jit`: packed arrays for a quantized weight."""
    found: list[Any] = []
    for own in keras.Layer.variables.fget(layer):
        found += own.packed if is_quantized_variable(own) and not own.has_stand_in else [own]
    return list({id(own): own for own in found}.values())


@functools.cache
def _quantized_class(original: type) -> type:
    names = set(dir(original)) - set(dir(keras.Sequential))
    found = {name: inspect.getattr_static(original, name) for name in {"call", *names}}
    methods = {
        name: _in_int8(own, name == "call")
        for name, own in found.items()
        if inspect.isfunction(own) and not name.startswith("_")
    }
    if issubclass(original, keras.Model):
        methods |= {
            own: _keeping_weights(getattr(original, own)) for own in ("predict", "evaluate")
        }
    members = {"variables": property(_variables), "__doc__": original.__doc__}
    return type(original.__name__, (original,), methods | _refusals(original) | members)


def convert(model: Any, record: str | None) -> None:
    """Changes the class of a copied model, and of each layer of it that has a quantized weight."""
    for layer in model._flatten_layers():
        if layer is model or _quantized_variables(layer):
            if "_int8_record" not in vars(layer):
                object.__setattr__(layer, "__class__", _quantized_class(layer.__class__))
            vars(layer)["_int8_record"] = record
            vars(layer).pop("quantize", None)  # Keras binds it to each instance.
    vars(model)["int8_report"] = record
