"""Replaces a file in one step, and keeps its owner and permissions."""

import contextlib
import os
import stat
import tempfile
from collections.abc import Iterator
from pathlib import Path


def _replaceable(path: Path) -> os.stat_result | None:
    """Returns the status of the file at `path`, or None. Raises if it cannot be written."""
    if not path.parent.is_dir():
        raise FileNotFoundError(f"Cannot save {path}: create the folder {path.parent} first.")
    if not path.exists():
        return None
    status = path.stat()
    if not stat.S_ISREG(status.st_mode):
        error = IsADirectoryError if path.is_dir() else FileExistsError
        raise error(f"Cannot save {path}: it is not a regular file. Choose another name.")
    # A rename would ignore these permissions, and so would root.
    if not (status.st_mode & 0o222 and os.access(path, os.W_OK)):
        raise PermissionError(f"Cannot save {path}: it is read-only. Choose another name.")
    return status


def _take_permissions(path: Path, old: os.stat_result) -> None:
    for owner, group in ((-1, old.st_gid), (old.st_uid, -1)):
        with contextlib.suppress(PermissionError):
            os.chown(path, owner, group)
    group_bits = 0 if path.stat().st_gid == old.st_gid else stat.S_IRWXG
    path.chmod(stat.S_IMODE(old.st_mode) & ~group_bits)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a draft to write, which then replaces the file atomically.

    A crash or a full disk leaves the old file intact. Nobody else can read the draft.
    """
    path = path.expanduser().resolve()  # Writes through a symlink, and does not replace it.
    old = _replaceable(path)
    with tempfile.TemporaryDirectory(".tmp", ".jaxint8.", path.parent) as folder:
        (draft := Path(folder, "draft")).touch()
        usual_mode = stat.S_IMODE(draft.stat().st_mode)  # The writer may put in a file of its own.
        yield draft
        with open(draft, "r+b") as file:
            if old:
                _take_permissions(draft, old)
            else:
                draft.chmod(usual_mode)
            os.fsync(file.fileno())
        os.replace(draft, path)
