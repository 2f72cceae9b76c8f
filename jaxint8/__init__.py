"""Fast, trustworthy INT8 inference on CPUs for JAX and Flax."""

from jaxint8 import linen, nnx, observers, ops
from jaxint8._calibration.calibrate import calibrate
from jaxint8._calibration.calibration import Calibration
from jaxint8._files import exported as _exported
from jaxint8._files.models import load, save
from jaxint8._fusion.fuse import fuse
from jaxint8._quantize.quantize import quantize
from jaxint8._reports.compare import compare
from jaxint8._reports.report import report
from jaxint8._rounding.rules import Rule
from jaxint8._runtime import extension as _extension
from jaxint8._runtime.info import info
from jaxint8._runtime.warning import QuantizationWarning

__all__ = [
    "Calibration",
    "QuantizationWarning",
    "Rule",
    "calibrate",
    "compare",
    "fuse",
    "info",
    "linen",
    "load",
    "nnx",
    "observers",
    "ops",
    "quantize",
    "report",
    "save",
]

_extension.register_early()
_exported.register_pytrees()
