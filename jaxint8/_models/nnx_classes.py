"""The classes that NNX modules are turned into.

A user's subclass needs a new class. Its qualified name spells out its two bases, and this module
makes it again from that name, so that it can be pickled.
"""

import functools
import pkgutil
import types

from flax import nnx


def _spelt(cls: type) -> str:
    return f"{cls.__module__}:{cls.__qualname__}".replace(".", "/")  # Pickle splits at dots.


@functools.cache
def _combined(original: type, replacement: type) -> type:
    if issubclass(original, replacement):
        return original
    if issubclass(replacement, original):
        return replacement
    # A user's subclass comes first, so that it keeps its own methods.
    combined = types.new_class(f"Quant{original.__name__}", (original, replacement))
    combined.__module__ = __name__
    combined.__qualname__ = f"{_spelt(original)}+{_spelt(replacement)}"
    return combined


def __getattr__(name: str) -> type:
    if "+" not in name or "<locals>" in name:
        raise AttributeError(name)
    return _combined(*map(pkgutil.resolve_name, name.replace("/", ".").split("+")))


def convert(module: nnx.Module, replacement: type) -> None:
    object.__setattr__(module, "__class__", _combined(type(module), replacement))
