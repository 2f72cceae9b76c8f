"""Keeps `Batch` importable for calibrations pickled by the release that wrote format version 1."""

from jaxint8._running.batches import Batch

__all__ = ["Batch"]
