"""Keeps the arrays that `quantize` seldom reads of a large model in a temporary file.

The system reads them back on demand, and may drop them again whenever memory is short.
"""

import mmap
import tempfile
import weakref
from collections.abc import Sequence

import numpy as np

_FEWEST_BYTES = 1 << 27  # Fewer are not worth a file.
_shelves = weakref.WeakSet[mmap.mmap]()


def shelved(arrays: Sequence[np.ndarray]) -> list[np.ndarray] | None:
    """Read-only copies, or None if the arrays are few or no file can be written.

    The file has no name, and is gone with the last of them.
    """
    if sum(array.nbytes for array in arrays) < _FEWEST_BYTES:
        return None
    try:
        with tempfile.TemporaryFile(prefix="jaxint8-") as file:
            offsets = []
            for array in arrays:
                offsets.append(file.tell())
                file.write(array.ravel().view(np.uint8).data)
                file.write(bytes(-file.tell() % mmap.PAGESIZE))
            file.flush()
            shelf = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except OSError:
        return None
    _shelves.add(shelf)
    return [
        np.frombuffer(shelf, array.dtype, array.size, offset).reshape(array.shape)
        for array, offset in zip(arrays, offsets, strict=True)
    ]


def unload_shelves() -> None:
    """Takes what was read of them out of this process's memory. They stay readable."""
    for shelf in list(_shelves) if hasattr(mmap, "MADV_DONTNEED") else ():
        shelf.madvise(mmap.MADV_DONTNEED)
