"""Saves and restores NNX modules' plain attributes, such as those that `eval()` changes."""

from collections.abc import Mapping
from typing import Any

from flax import nnx

from jaxint8._models.mismatch import Mismatch
from jaxint8._runtime.warning import warn

# Settings are keyed by module, then by attribute.
Settings = Mapping[str, Mapping[str, Any]]
# `eval()` sets these attributes to True.
_MODES = ("deterministic", "use_running_average")


def settings_of(modules: Mapping[str, nnx.Module]) -> Settings:
    found = {
        name: {
            key: value
            for key, value in vars(module).items()
            if type(value) in (bool, int, float, str) and not key.startswith(("_", "int8_"))
        }
        for name, module in modules.items()
    }
    return {name: own for name, own in found.items() if own}


def restore_settings(modules: Mapping[str, nnx.Module], saved: Settings | None) -> None:
    """Restores evaluation mode, and only warns of other differences, which may be deliberate."""
    if saved is None:
        return
    for name in (name for name, module in modules.items() if trains(module)):
        modes = [mode for mode in _MODES if vars(modules[name]).get(mode) is False]
        if any(type(saved.get(name, {}).get(mode)) is not bool for mode in modes):
            raise Mismatch(
                f"'{name}' is in training mode, and the file does not give its mode. If it is the "
                "right model, call eval() on it first"
            )
    differences = []
    for name, own in saved.items():
        for key, value in own.items():
            defined = getattr(modules.get(name), key, value)
            if key in _MODES and value is True and name in modules:
                setattr(modules[name], key, True)
            elif type(defined) is type(value) and repr(defined) != repr(value):
                differences.append(f"{name}.{key} was {value!r} and is now {defined!r}")
    if differences:
        warn(
            f"The definition differs from the model that was saved: {'; '.join(differences[:5])}. "
            "The definition's values are used. If that is not meant, set the saved ones."
        )


def trains(module: nnx.Module) -> bool:
    """Whether it would drop values or use the batch's statistics, unless its call says not to."""
    if isinstance(module, nnx.SpectralNorm):  # Its outputs hardly depend on the mode.
        return False
    drops = getattr(module, "rate", 0) if isinstance(module, nnx.Dropout) else 0
    drops = drops or getattr(module, "dropout_rate", 0)
    return getattr(module, "use_running_average", None) is False or (
        getattr(module, "deterministic", None) is False and bool(drops)
    )
