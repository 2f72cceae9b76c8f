"""Where the calibrations that were pickled beside format version 1 look for `Batch`."""

from jaxint8._running.batches import Batch

__all__ = ["Batch"]
