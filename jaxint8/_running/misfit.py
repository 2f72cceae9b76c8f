"""Explains why a model's call failed on a batch, with advice that suits the cause."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any

import jax
from flax import errors

from jaxint8._models.host import Host
from jaxint8._running.batches import Batch
from jaxint8._running.runner import Runner

_MAP_IT = (
    " If the model takes one example at a time, as Equinox's layers do, pass "
    "method=lambda net, x: jax.vmap(net)(x)."
)


def _remedy(batch: Batch, error: Exception) -> str:
    text = str(error)
    if isinstance(error, errors.InvalidRngError) or "`rngs`" in text:
        return (
            "The call draws random numbers. Calibrate in evaluation mode, or put them in a dict "
            'batch: {"x": x, "rngs": {"dropout": key}}.'
        )
    if isinstance(error, errors.ModifyScopeVariableError):
        return (
            "The call updates variables. Calibrate in evaluation mode, or name them in a dict "
            'batch: {"x": x, "mutable": ["cache"]}.'
        )
    missing = errors.ScopeCollectionNotFound | errors.ScopeVariableNotFoundError
    if isinstance(error, missing | errors.ScopeParamNotFoundError):
        return "Pass all the model's variables, with collections such as 'batch_stats'."
    if isinstance(error, TypeError) and re.search(r"keyword argument|missing \d+ required", text):
        if batch.kwargs and not batch.args:
            return (
                "A dict batch is passed as keyword arguments, so its keys must be the call's own. "
                "For a model that takes one dict, wrap each batch in a tuple: (batch,)."
            )
        return "A batch must hold every argument of the call, as a tuple or a dict of keywords."
    if isinstance(error, TypeError) and re.search(r"positional arguments? but", text):
        return (
            "A tuple or list is passed as positional arguments. Leave labels out. For a model that "
            "takes one tuple, wrap each batch in another: (batch,)."
        )
    if isinstance(error, jax.errors.JAXTypeError):
        return "The model needs values that jax.jit traces. Pass those as Python numbers or flags."
    return "Check that the float model runs on it under jax.jit, with these variables."


def misfit(index: int, batch: Batch, error: Exception, hint: str = "") -> ValueError:
    return ValueError(
        f"The batch at index {index} ({batch.describe()}) does not fit the model's call: "
        f"{type(error).__name__}: {error}\n{_remedy(batch, error)}{hint}"
    )


@contextlib.contextmanager
def explaining_failure(host: Host, method: Any, index: int, batch: Batch) -> Iterator[None]:
    """Blames the batch for an exception only if the user's own model fails on it too."""
    try:
        yield
    except Warning:
        raise
    except Exception as error:
        try:
            Runner(host, (), method).trace({}, batch).lower()
        except Exception as own:
            is_unmapped = host.api.name == "pytree" and not callable(method)
            raise misfit(index, batch, own, _MAP_IT * is_unmapped) from own
        error.add_note(
            f"The float model accepts the batch at index {index}, so your data did not cause this."
        )
        raise
