"""The classes that NNX modules are turned into.

A user's model, or subclass of a layer, needs a new class. Its qualified name spells out its two
bases, and this module makes it again from that name, so that it can be pickled.
"""

import functools
import inspect
import pkgutil
import types
from typing import Any

from flax import nnx

from jaxint8._models.entry import call_quantized


class Fused:
    """Marks the class of a quantized model, or of a module that holds a quantized weight."""


def _fused(method: Any) -> Any:
    @functools.wraps(method, updated=())
    def call(model: Any, *args: Any, **kwargs: Any) -> Any:
        record, has_weights = getattr(model, "int8_report", None), hasattr(model, "int8_weights")
        return call_quantized(method, model, args, kwargs, record, has_weights)

    return call


def _fused_methods(cls: type) -> dict[str, Any]:
    names = [name for name in dir(cls) if name == "__call__" or not name.startswith("_")]
    found = {
        name: inspect.getattr_static(cls, name) for name in names if name not in dir(nnx.Module)
    }
    # `nnx.jit` and `jax.jit` make objects that bind as functions do.
    methods = {
        name: own for name, own in found.items() if callable(own) and hasattr(own, "__get__")
    }
    return {
        n: _fused(own) for n, own in methods.items() if not isinstance(own, staticmethod | type)
    }


def _spelt(cls: type) -> str:
    return f"{cls.__module__}:{cls.__qualname__}".replace(".", "/")  # Pickle splits at dots.


@functools.cache
def _combined(original: type, replacement: type) -> type:
    if issubclass(original, replacement):
        return original
    if issubclass(replacement, original):
        return replacement
    # A user's subclass comes first, so that it keeps its own methods.
    bases, options = (original, replacement), {}
    # Flax does not let a subclass inherit this.
    if not getattr(original, "_pytree__is_pytree", True):
        options["pytree"] = False
    if replacement is Fused:
        methods = _fused_methods(original) | {"__doc__": original.__doc__}
        combined = types.new_class(
            original.__name__, bases, options, lambda own: own.update(methods)
        )
    else:
        combined = types.new_class(f"Quant{original.__name__}", bases, options)
    combined.__module__ = __name__
    combined.__qualname__ = f"{_spelt(original)}+{_spelt(replacement)}"
    return combined


def __getattr__(name: str) -> type:
    if "+" not in name or "<locals>" in name:
        raise AttributeError(name)
    return _combined(*map(pkgutil.resolve_name, name.replace("/", ".").split("+")))


def convert(module: nnx.Module, replacement: type) -> None:
    object.__setattr__(module, "__class__", _combined(type(module), replacement))
