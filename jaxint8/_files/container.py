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

from jaxint8._files.atomic import replace_file
from jaxint8._files.classes import UnknownClass
from jaxint8._files.schema import COUNT, SHAPE, TEXT, ByName, Is, Malformed, check, one_of, require

NEWEST_VERSION = 3
FilePath = str | os.PathLike[str]
_MOST_HEADER_BYTES = 100_000_000  # The safetensors format's own limit.
_WORTH_OVERLAPPING = 1 << 20
_BLANK_CHECKSUM = b"0" * 64
_DTYPES = {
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
_TENSOR = {
    "dtype": one_of(_DTYPES),
    "shape": Is("of at most 64 axes", lambda shape: len(shape) <= 64, SHAPE),
    "data_offsets": (COUNT, COUNT),
}


class FileError(ValueError):
    """A file that cannot be used. The message says why."""


def _checksum(content: bytes, at: int) -> bytes:
    """Of the whole file, with zeros in place of the checksum's own digits."""
    view, digest = memoryview(content), hashlib.sha256()
    for part in (view[:at], _BLANK_CHECKSUM, view[at + len(_BLANK_CHECKSUM) :]):
        digest.update(part)
    return digest.hexdigest().encode()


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
    data = safetensors.numpy.save(contiguous, metadata)
    at = data.index(b'"sha256":"' + _BLANK_CHECKSUM) + len(b'"sha256":"')
    view = memoryview(data)
    replace_file(Path(path), view[:at], _checksum(data, at), view[at + len(_BLANK_CHECKSUM) :])


def _read_metadata(path: Path) -> dict[str, Any]:
    """Checks every size against the file's own before anything is allocated."""
    size = path.stat().st_size
    if not path.is_file():
        raise FileError(f"{path} is not a regular file. Pass the file that was saved.")
    if size == 0:
        raise FileError(f"{path} is empty. Save it again.")
    cut = FileError(f"{path} is cut short, at {size} bytes. Copy or save it again.")
    foreign = FileError(f"{path} is not a safetensors file, or its header was altered.")
    with open(path, "rb") as file:
        header_bytes = int.from_bytes(file.read(8), "little")
        if size < 9:
            raise cut
        if header_bytes > _MOST_HEADER_BYTES or file.peek(1)[:1] != b"{":
            raise foreign
        if 8 + header_bytes > size:
            raise cut
        try:
            header = json.loads(file.read(header_bytes))
            metadata = dict(header.pop("__metadata__", {}))
            end = max((int(tensor["data_offsets"][1]) for tensor in header.values()), default=0)
        except (ValueError, TypeError, LookupError, OverflowError, RecursionError) as error:
            raise foreign from error
    if 8 + header_bytes + end > size:
        raise cut
    return metadata


class Tensors(Mapping[str, np.ndarray]):
    """Each is read when it is asked for, so that the file is never held whole."""

    def __init__(self, file: io.BufferedReader, header: bytes) -> None:
        self._file, self._start, self._fields = file, 8 + len(header), json.loads(header)
        del self._fields["__metadata__"]
        check(self._fields, ByName(_TENSOR), "tensors")
        self._unread, self.nbytes = set(self._fields), 0
        for name, own in sorted(self._fields.items(), key=lambda item: item[1]["data_offsets"]):
            end = self.nbytes + math.prod(own["shape"]) * np.dtype(_DTYPES[own["dtype"]]).itemsize
            require(
                own["data_offsets"] == [self.nbytes, end],
                f"the offsets of '{name}' do not fit its shape or its neighbours",
            )
            self.nbytes = end
        require(self._start + self.nbytes == _revision(file)[0], "bytes follow its last tensor")

    def check_all_read(self, *folders: str) -> None:
        """Tensors in other folders may belong to keys that this reader does not know."""
        for name in sorted(self._unread):
            require(name.partition("/")[0] not in folders, f"nothing uses the tensor '{name}'")

    def __contains__(self, name: object) -> bool:
        return name in self._fields

    def __getitem__(self, name: str) -> np.ndarray:
        own = self._fields[name]
        require(name in self._unread, f"the tensor '{name}' is used twice")
        self._unread.remove(name)
        tensor = np.empty(own["shape"], _DTYPES[own["dtype"]])
        self._file.seek(self._start + own["data_offsets"][0])
        self._file.readinto(tensor.reshape(-1).view(np.uint8).data)
        return tensor

    def __iter__(self) -> Iterator[str]:
        return iter(self._fields)

    def __len__(self) -> int:
        return len(self._fields)


def _revision(file: io.BufferedReader) -> tuple[int, int]:
    status = os.fstat(file.fileno())
    return status.st_size, status.st_mtime_ns


def _verify(path: Path, file: io.BufferedReader, head: bytes, recorded: bytes) -> None:
    digest = hashlib.sha256(head.replace(recorded, _BLANK_CHECKSUM, 1))
    file.seek(len(head))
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
    metadata = _read_metadata(path)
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
        revision, start = _revision(file), file.read(8)
        header = file.read(int.from_bytes(start, "little"))
        # A large file is hashed while it is decoded, which is safe on any contents.
        verdict = pool.submit(_verify, path, again, start + header, recorded)
        try:
            try:
                if revision[0] < _WORTH_OVERLAPPING:
                    verdict.result()
                yield _document(metadata), Tensors(file, header), int(version)
            finally:
                verdict.result()
        except Malformed as error:
            raise FileError(f"{path} is malformed: {error}. Save it again.") from error
        except UnknownClass as error:
            raise FileError(
                f"{path} holds a {error}, but no class of that name with the same fields is "
                "defined. Import or define it before loading."
            ) from error
        # The name may have passed to a new file between the two opens.
        if _revision(file) != revision or not os.path.sameopenfile(file.fileno(), again.fileno()):
            raise FileError(f"{path} was written to while it was read. Load it again.")
