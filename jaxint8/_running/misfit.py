"""Words the failure of a model's call on a batch, with the remedy that suits its cause."""

import re

from flax import errors

from jaxint8._running.batches import Batch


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
    return "Check that the float model runs on it under jax.jit, with these variables."


def misfit(index: int, batch: Batch, error: Exception) -> ValueError:
    return ValueError(
        f"The batch at index {index} ({batch.describe()}) does not fit the model's call: "
        f"{type(error).__name__}: {error}\n{_remedy(batch, error)}"
    )
