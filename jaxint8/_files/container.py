"""A safetensors file with a JSON document, a format version and a checksum."""

import contextlib
import hashlib
import io
import json
import math
import os
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
import safetensors.numpy
from numpy.typing import DTypeLike

from jaxint8._files.atomic import replacing
from jaxint8._files.classes import UnknownClass
from jaxint8._files.schema import SHAPE, TEXT, Is, Malformed, check, one_of, require

NEWEST_VERSION = 3
FilePath = str | os.PathLike[str]
_WORTH_OVERLAPPING = 1 << 20
_BLANK_CHECKSUM = b"0" * 64
_DTYPES: dict[str, DTypeLike] = {
    "BOOL": np.bool_,
    "BF16": jnp.bfloat16,
    "C64": np.complex64,
    "F8_E4M3": jnp.float8_e4m3fn,
    "F8_E5M2": jnp.float8_e5m2,
    **{f"F{bits}": np.dtype(f"f{bits // 8}") for bits in (16, 32, 64)},
    **{f"{s}{bits}": np.dtype(f"{s.lower()}{bits // 8}") for s in "IU" for bits in (8, 16, 32, 64)},
}
_METADATA = {
    "format_version": one_of([str(version + 1) for version in range(NEWEST_VERSION)]),
    "document": TEXT,
}
_TENSOR = (one_of(_DTYPES), Is("of at most 64 axes", lambda shape: len(shape) <= 64, SHAPE))
# What the library's complaints about a header mean.
_FAULTS = {
    "too small": "is cut short",
    "header length": "is cut short",
    "not fully covered": "is cut short, or was altered to be longer",
    "offset": "was altered or is malformed: a tensor's offsets do not fit its shape or neighbours",
}


class FileError(ValueError):
    """A file that cannot be used. The message says why."""


def write(
    path: FilePath, content: str, version: int, document: Any, tensors: Mapping[str, np.ndarray]
) -> None:
    for name, array in tensors.items():
        if array.dtype not in _DTYPES.values():
            raise TypeError(f"Cannot save '{name}': files do not hold {array.dtype}. Cast it.")
    metadata = {
        "format": f"jaxint8 {content}",
        "format_version": str(version),
        "sha256": _BLANK_CHECKSUM.decode(),
        "document": json.dumps(document),
    }
    contiguous = {name: np.asarray(array, order="C") for name, array in tensors.items()}
    with replacing(Path(path)) as draft:
        try:  # Serializing to bytes instead would hold two more copies of the weights.
            safetensors.numpy.save_file(contiguous, draft, metadata)
        except safetensors.SafetensorError as error:
            raise OSError(f"Cannot save {path}: {error}") from error
        _fill_in_checksum(draft)


def _fill_in_checksum(path: Path) -> None:
    key = b'"sha256":"'
    with open(path, "r+b") as file:
        checksum = hashlib.file_digest(file, "sha256").hexdigest().encode()
        file.seek(0)
        header = file.read(int.from_bytes(file.read(8), "little"))
        file.seek(8 + header.index(key + _BLANK_CHECKSUM) + len(key))
        file.write(checksum)


def _read_header(path: Path) -> tuple[dict[str, str], dict[str, tuple[str, list[int]]]]:
    """The metadata, and each tensor's dtype and shape, in the order of their bytes.

    The library checks that the tensors fill the rest of the file, with no gaps.
    """
    try:
        with safetensors.safe_open(path, "numpy") as file:
            views = {name: file.get_slice(name) for name in file.offset_keys()}
            types = {name: (own.get_dtype(), own.get_shape()) for name, own in views.items()}
            return file.metadata() or {}, types
    except safetensors.SafetensorError as error:
        known = (fault for words, fault in _FAULTS.items() if words in str(error))
        fault = next(known, "is not a safetensors file, or its header was altered")
        raise FileError(f"{path} {fault}. Copy or save it again.") from error


class Tensors(Mapping[str, np.ndarray]):
    """Each is read when it is asked for, so that the file is never held whole.

    The library's `get_tensor` cannot give float8, and keeps the pages that it has read mapped.
    """

    def __init__(self, file: io.BufferedReader, start: int, types: Mapping[str, Any]) -> None:
        self._file, self._types, self._unread = file, types, set(types)
        self._offsets, self.nbytes = dict[str, int](), 0
        for name, (dtype, shape) in types.items():
            check((dtype, shape), _TENSOR, f"tensors/{name}")
            self._offsets[name] = start + self.nbytes
            self.nbytes += math.prod(shape) * np.dtype(_DTYPES[dtype]).itemsize

    def check_all_read(self, *folders: str) -> None:
        """Tensors in other folders may belong to keys that this reader does not know."""
        for name in sorted(self._unread):
            require(name.partition("/")[0] not in folders, f"nothing uses the tensor '{name}'")

    def __contains__(self, name: object) -> bool:
        return name in self._types

    def __getitem__(self, name: str) -> np.ndarray:
        dtype, shape = self._types[name]
        require(name in self._unread, f"the tensor '{name}' is used twice")
        self._unread.remove(name)
        tensor = np.empty(shape, _DTYPES[dtype])
        self._file.seek(self._offsets[name])
        self._file.readinto(tensor.reshape(-1).view(np.uint8).data)
        return tensor

    def __iter__(self) -> Iterator[str]:
        return iter(self._types)

    def __len__(self) -> int:
        return len(self._types)


def _revision(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_ino, status.st_size, status.st_mtime_ns


def _verify(path: Path, file: io.BufferedReader, start: int, recorded: bytes) -> None:
    """The checksum is of the whole file, with zeros in place of its own digits."""
    digest = hashlib.sha256(file.read(start).replace(recorded, _BLANK_CHECKSUM, 1))
    while block := file.read(1 << 22):  # Each block must wait for the interpreter's lock.
        digest.update(block)
    if digest.hexdigest().encode() != recorded:
        raise FileError(f"{path} was altered: its checksum does not match. Copy or save it again.")


def _document(metadata: Mapping[str, Any]) -> Any:
    check(metadata, _METADATA, "metadata")
    try:
        return json.loads(metadata["document"])
    except (ValueError, RecursionError) as error:
        raise Malformed(f"its document is not JSON that can be read: {error}") from error


@contextlib.contextmanager
def reading(path: FilePath, content: str) -> Iterator[tuple[Any, Tensors, int]]:
    """The document, the tensors and the version. Inside, `Malformed` is put down to the file."""
    path = Path(path).expanduser()
    status = path.stat()
    if not path.is_file():
        raise FileError(f"{path} is not a regular file. Pass the file that was saved.")
    if not status.st_size:
        raise FileError(f"{path} is empty. Save it again.")
    path.open("rb").close()  # The library calls a file that it may not read missing.
    metadata, types = _read_header(path)
    found, version = metadata.get("format"), str(metadata.get("format_version"))
    if found != f"jaxint8 {content}":
        raise FileError(f"{path} is not a jaxint8 {content} file: its format is {found!r}.")
    if version.isdecimal() and len(version) < 10 and int(version) > NEWEST_VERSION:
        raise FileError(
            f"{path} has format version {version}, which is newer than this jaxint8 reads "
            f"({NEWEST_VERSION}). Upgrade jaxint8."
        )
    recorded = str(metadata.get("sha256")).encode(errors="replace")
    with open(path, "rb") as file, open(path, "rb") as again, ThreadPoolExecutor(1) as pool:
        start = 8 + int.from_bytes(file.read(8), "little")
        # A large file is hashed while it is decoded, which is safe on any contents.
        verdict = pool.submit(_verify, path, again, start, recorded)
        try:
            try:
                if status.st_size < _WORTH_OVERLAPPING:
                    verdict.result()
                yield _document(metadata), Tensors(file, start, types), int(version)
            finally:
                verdict.result()
        except Malformed as error:
            raise FileError(f"{path} is malformed: {error}. Save it again.") from error
        except UnknownClass as error:
            raise FileError(
                f"{path} holds a {error}, but no class of that name with the same fields is "
                "defined. Import or define it before loading."
            ) from error
        # The name may have passed to a new file between the opens.
        if any(_revision(os.fstat(own.fileno())) != _revision(status) for own in (file, again)):
            raise FileError(f"{path} was written to while it was read. Load it again.")
