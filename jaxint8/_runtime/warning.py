"""The one warning category of the package."""

import sys
import warnings
from pathlib import Path

_PACKAGE = str(Path(__file__).parent.parent)


class QuantizationWarning(UserWarning):
    """The result is correct, but slower, larger or less accurate than you may expect."""


def warn(message: str) -> None:
    """Warns at the first frame outside this package."""
    level, frame = 1, sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith(_PACKAGE):
        level, frame = level + 1, frame.f_back
    warnings.warn(message, QuantizationWarning, stacklevel=level)
