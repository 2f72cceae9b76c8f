"""Finds the line of a model's own code that made an equation."""

import functools
import re
from pathlib import PurePath
from typing import Any

_LIBRARIES = re.compile(
    r"/(jax|jaxlib|jaxint8|flax|haiku|equinox|keras/src/(backend|ops|utils|activations))/"
    r"|<frozen|contextlib\.py|functools\.py"
)
_PACKAGES = re.compile(r".*/(site|dist)-packages(?=/)")
_OWN_FOLDER = str(PurePath(__file__).parents[1])


@functools.cache
def _is_a_library(file: str) -> bool:
    """Whether a file is in jaxint8 or an installed framework, and not a user's like-named one."""
    inside = _PACKAGES.sub("", file) if _PACKAGES.match(file) else PurePath(file).name
    return bool(_LIBRARIES.match(inside)) or file.startswith(_OWN_FOLDER)


def has_own_line(traceback: Any) -> bool:
    codes = traceback.raw_frames()[0] if traceback else ()
    return not all(_is_a_library(code.co_filename) for code in codes)


def line_of(traceback: Any) -> str | None:
    """Returns the model's own line as "model.py:12", with no folder, as reports are saved."""
    frames = traceback.frames if traceback else ()
    own = next((frame for frame in frames if not _is_a_library(frame.file_name)), None)
    return own and f"{PurePath(own.file_name).name}:{own.line_num}"
