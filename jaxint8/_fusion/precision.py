"""Lets long attention multiply in bfloat16, inside a model whose guard allowed it.

The permission is a named scope, so it follows the model's equations into any larger program.
"""

import contextlib
import re
from typing import Any

import jax

from jaxint8._runtime.backend import tuned_extension

# Attention over fewer keys is too small a part of a model to be worth any loss.
LONG_ATTENTION = 128
_SCOPE = "bfloat16_from_"
NEVER = 2**31 - 1


def bfloat16_is_faster() -> bool:
    native = tuned_extension()
    return bool(native and native.fast_bfloat16())


def rounding_attention(from_keys: int | None) -> contextlib.AbstractContextManager[Any]:
    return (
        contextlib.nullcontext() if from_keys is None else jax.named_scope(f"{_SCOPE}{from_keys}")
    )


def rounded_from(scope: Any) -> int:
    return min(map(int, re.findall(rf"{_SCOPE}(\d+)", str(scope))), default=NEVER)


def without_permission(scope: Any) -> str:
    return re.sub(rf"{_SCOPE}\d+/?", "", str(scope))
