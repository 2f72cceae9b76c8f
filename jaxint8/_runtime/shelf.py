"""Keeps the large arrays that `quantize` seldom reads in a temporary file, called a shelf.

The system reads them back on demand, and may drop them again whenever memory is short.
"""

import mmap
import tempfile
import weakref
from collections.abc import Sequence

import numpy as np

_FEWEST_BYTES = 1 << 27  # Fewer bytes are not worth a file.
_shelves = weakref.WeakSet[mmap.mmap]()


def shelved(arrays: Sequence[np.ndarray]) -> list[np.ndarray] | None:
    """Returns read-only copies in a temporary file, or None if they are small or writing fails.

    The file has no name, and is gone with the last of the copies.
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
    """Drops the temporary files' pages from this process's memory. They stay readable."""
    for shelf in list(_shelves) if hasattr(mmap, "MADV_DONTNEED") else ():
        shelf.madvise(mmap.MADV_DONTNEED)
