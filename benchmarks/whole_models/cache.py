"""Keeps what is slow to make, such as the peers' models, under build/, named by its inputs."""

import hashlib
import inspect
import sys
import tempfile
from collections.abc import Callable, Sequence
from importlib import metadata
from pathlib import Path

from benchmarks.peers import products_saturate

_ROOT = Path(__file__).resolve().parents[2] / "build" / "peers"


def cached(
    name: str,
    write: Callable[[Path], object],
    data: Sequence[bytes],
    code: Sequence[Callable[..., object]],
    packages: Sequence[str],
) -> Path:
    """Returns a folder that `write` filled, keyed by `data`, `code` and `packages`' versions."""
    sources = map(inspect.getsource, code)
    settings = [products_saturate(), *map(metadata.version, packages), *sources]
    digest = hashlib.sha256(repr(settings).encode())
    for piece in data:
        digest.update(piece)
    folder = _ROOT / f"{name}-{digest.hexdigest()[:12]}"
    if not folder.exists():
        print(f"Making {name}, once", file=sys.stderr)
        _ROOT.mkdir(parents=True, exist_ok=True)
        # Renamed when complete, so that an interrupted run leaves nothing to be trusted.
        with tempfile.TemporaryDirectory(dir=_ROOT) as scratch:
            draft = Path(scratch, name)
            draft.mkdir()
            write(draft)
            draft.rename(folder)
    return folder
