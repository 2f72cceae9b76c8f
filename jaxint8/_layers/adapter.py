"""Connects a Flax class to a kind of layer, or refuses an instance and says why."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax

from jaxint8._layers.kind import (
    Description,
    Kind,
)


class Unsupported(ValueError):
    """A layer does something that its INT8 form would not reproduce."""


class Customised(Unsupported):
    """A layer has custom arithmetic, so its weights are not quantized by tracing either."""


class NeedsConstants(Unsupported):
    """A layer would be supported if one of its options were a constant, and not traced."""


@dataclasses.dataclass(frozen=True)
class Adapter:
    """Connects a Flax class to a kind.

    Attributes:
        methods: For each method that is reproduced, `function(module, layer, *args, **kwargs)`.
        describe: Gives the arrangement, if the kind has one, or raises `Unsupported`. Linen passes
            it the arguments of the call after the module.
        replacement: NNX only: the class that the module is turned into.
        on_the_fly: Whether the class computes in INT8 even on float parameters.
    """

    base: type
    kind: Kind
    methods: Mapping[str, Callable[..., Any]]
    describe: Callable[..., Description]
    replacement: type | None = None
    on_the_fly: bool = False

    @classmethod
    def replacing(
        cls, base: type, replacement: type, kind: Kind, describe: Callable[..., Any]
    ) -> "Adapter":
        """Makes an NNX adapter, which takes its methods from the `replacement` class."""
        names = ("__call__", "attend", "log_prob", "top_k")
        methods = {name: getattr(replacement, name) for name in names if hasattr(base, name)}
        return cls(base, kind, methods, describe, replacement, on_the_fly=base is replacement)

    def check_not_overridden(self, module: Any) -> None:
        for name in self.methods:
            if getattr(type(module), name) is not getattr(self.base, name):
                raise Unsupported(f"{type(module).__name__} overrides {self.base.__name__}.{name}")


@contextlib.contextmanager
def supported_by(drop_in: Any) -> Iterator[None]:
    """Rewords `Unsupported` for a drop-in INT8 module, which cannot fall back to float."""
    try:
        yield
    except Unsupported as reason:
        raise Unsupported(
            f"{type(drop_in).__name__} cannot run in INT8: {reason}. Use Flax's own layer here."
        ) from None


def _is_same(value: Any, default: Any) -> bool:
    """Compares by identity, but treats a deep copy of a jitted function as the same function."""
    if isinstance(default, jax.stages.Wrapped) and type(value) is type(default):
        states: Any = value.__getstate__(), default.__getstate__()
        return states[0]["fun"] is states[1]["fun"]
    return value is default


def require_defaults(module: Any, **defaults: tuple[Any, ...]) -> None:
    """Raises `Unsupported` if the module has one of these options set to something else."""
    for name, accepted in defaults.items():
        if hasattr(module, name) and not any(_is_same(getattr(module, name), a) for a in accepted):
            raise Customised(f"it has a custom {name}")
