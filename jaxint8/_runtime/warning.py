"""The one warning category of the package."""

import contextlib
import os
import sys
import warnings
from pathlib import Path

_OURS = (f"{Path(__file__).parent.parent}{os.sep}", contextlib.__file__)


class QuantizationWarning(UserWarning):
    """The result is correct, but slower, larger or less accurate than you may expect."""


def warn(message: str) -> None:
    """Warns at the first frame outside this package and the decorators of `contextlib`."""
    level, frame = 1, sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith(_OURS):
        level, frame = level + 1, frame.f_back
    warnings.warn(message, QuantizationWarning, stacklevel=level)
