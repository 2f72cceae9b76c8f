"""Observers choose the static range of an input from the calibration data."""

from jaxint8._calibration.observers.entropy import Entropy
from jaxint8._calibration.observers.min_max import MinMax
from jaxint8._calibration.observers.mse import MSE
from jaxint8._calibration.observers.percentile import Percentile
from jaxint8._calibration.observers.protocol import Observer

__all__ = ["MSE", "Entropy", "MinMax", "Observer", "Percentile"]
