"""Replaces a file in one step, and keeps its owner and permissions."""

import contextlib
import functools
import os
import secrets
import stat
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


def replace_file(path: Path, *parts: bytes | memoryview) -> None:
    """Writes the file atomically, so that a crash or a full disk leaves the old one intact."""
    path = path.expanduser().resolve()  # Writes through a symlink, and does not replace it.
    old = _replaceable(path)
    temporary = path.with_name(f".jaxint8.{secrets.token_hex(8)}.tmp")
    opener = functools.partial(os.open, mode=old.st_mode & 0o600 if old else 0o666)
    try:
        with open(temporary, "xb", opener=opener) as file:
            file.writelines(parts)
            file.flush()
            os.fsync(file.fileno())
        if old:
            _take_permissions(temporary, old)
        os.replace(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)
