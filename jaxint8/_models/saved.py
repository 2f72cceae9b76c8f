"""What a model file holds, and the checks that a definition matches it."""

import contextlib
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from jaxint8._layers.kind import LayerSpec
from jaxint8._layers.layer import State
from jaxint8._models.arrays import abstract
from jaxint8._models.mismatch import Mismatch
from jaxint8._models.record import Record
from jaxint8._models.settings import Settings
from jaxint8._models.survey import Survey
from jaxint8._runtime.warning import warn
from jaxint8._weights.quantized import map_quantized

T = TypeVar("T")


class Saved(NamedTuple):
    """The contents of a model file, packed for this CPU."""

    model: Any  # The definition that it is loaded into.
    model_name: str
    specs: Sequence[LayerSpec]  # These are the modules. The other layers are in the variables.
    states: Mapping[str, State]
    variables: Any  # They come from `Api.other_variables`.
    settings: Settings | None  # This is None if the file's version has no settings.
    record: Record
    call: Any  # The record's `call`, decoded.

    def replay(self, function: Callable[..., T], variables: Any) -> T:
        """Runs `on_shapes` on the recorded call.

        A failure raises `Mismatch` only if the model alone fails on the file's variables too.
        """
        try:
            return on_shapes(function, variables, self.call)
        except Warning:
            raise
        except Exception as error:
            if self._runs_alone(variables):
                raise
            raise Mismatch(f"the model does not run on the file's variables: {error}") from error

    def _runs_alone(self, variables: Any) -> bool:
        """Whether a linen model runs on the variables without our code. False for other models.

        Only a linen model is replayed with code of ours inside it.
        """

        def apply(variables: Any, method: Any, args: Any, kwargs: Any) -> bool:
            self.model.apply(variables, *args, method=method, **kwargs)
            return True

        with contextlib.suppress(Exception):
            return isinstance(self.model, nn.Module) and on_shapes(apply, variables, self.call)
        return False

    def check_all_read(self, survey: Survey) -> None:
        ignored = sorted(set(survey.unread or ()) - set(self.record.unread or ()))
        if ignored and self.record.unread is not None:
            raise Mismatch(f"the model does not use the file's '{ignored[0]}'")
        if ignored:  # This file does not say what its own model used.
            warn(
                f"The model's call does not use the file's '{ignored[0]}'. Unless that belongs to "
                "another method, this is not the definition that was quantized."
            )


def _is_shape(leaf: Any) -> bool:
    return isinstance(leaf, jax.ShapeDtypeStruct)


def on_shapes(function: Callable[..., T], variables: Any, call: Any) -> T:
    """Traces `function(variables, method, args, kwargs)` on the shapes of a recorded call."""
    (method, arguments, _), results = call, []

    def traced(variables: Any, arrays: list[Any]) -> None:
        filled = iter(arrays)
        args, kwargs = jax.tree.map(lambda x: next(filled) if _is_shape(x) else x, arguments)
        results.append(function(variables, method, args, kwargs))

    arrays = list(filter(_is_shape, jax.tree.leaves(arguments)))
    jax.eval_shape(traced, map_quantized(abstract, variables), arrays)
    return results[0]


def _type_of(leaf: Any) -> str:
    """Names a leaf's kind of dtype, which a definition and a file must share. Widths may differ."""
    if not hasattr(leaf, "dtype"):
        return "a string" if isinstance(leaf, str) else "a number"
    kinds = {
        "floats": jnp.floating,
        "complex numbers": jnp.complexfloating,
        "keys": jax.dtypes.prng_key,
    }
    return next(
        (name for name, own in kinds.items() if jnp.issubdtype(leaf.dtype, own)), "integers"
    )


def check_shapes(held: Mapping[str, Any], defined: Mapping[str, Any]) -> None:
    for name in sorted(held.keys() | defined.keys()):
        theirs, ours = (np.shape(t[name]) if name in t else "absent" for t in (held, defined))
        if theirs != ours:
            raise Mismatch(f"'{name}' is {theirs} in the file and {ours} in the model")
        theirs, ours = _type_of(held[name]), _type_of(defined[name])
        # A Python number in a definition may have become an array, as under `jax.eval_shape`.
        if theirs != ours and not (np.ndim(held[name]) == 0 and "a number" in (theirs, ours)):
            raise Mismatch(f"'{name}' holds {theirs} in the file and {ours} in the model")


def check_layers(specs: Sequence[LayerSpec], survey: Survey) -> None:
    for spec in specs:
        found = survey.layers.get(spec.path)
        if found is None:
            raise Mismatch(f"the model has no supported layer '{spec.name}'")
        if dataclasses.replace(found, dtype=spec.dtype, only_looked_up=spec.only_looked_up) != spec:
            theirs, ours = (
                own.arrangement if own.filters else list(own.shapes) for own in (spec, found)
            )
            raise Mismatch(
                f"'{spec.name}' is {spec.kind} {theirs} in the file and {found.kind} {ours} in the "
                "model"
            )
