import hashlib
import os
import re
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

import jaxint8

GOOD = (Path(__file__).parent / "version1" / "linen.safetensors").read_bytes()


@pytest.fixture
def load(nets, tmp_path):
    def from_bytes(content):
        (tmp_path / "model").write_bytes(content)
        return jaxint8.load(tmp_path / "model", nets["linen"]())

    return from_bytes


@pytest.mark.parametrize(
    ("content", "message"),
    [
        pytest.param(b"", "is empty", id="empty"),
        *(pytest.param(GOOD[:n], "cut short", id=f"cut{n}") for n in (3, 8, 500, -1)),
        pytest.param(GOOD[:-1] + bytes([GOOD[-1] ^ 1]), "altered", id="weights"),
        pytest.param(GOOD.replace(b"LinenNet", b"LinenNot"), "altered", id="header"),
        pytest.param(GOOD + b"more", "altered", id="longer"),
        pytest.param(
            GOOD.replace(b'"format_version":"1"', b'"format_version":"4"'), "newer", id="newer"
        ),
        pytest.param(b"\xff" * 8 + GOOD[8:], "not a safetensors file", id="huge header"),
        pytest.param(b"plain text, and nothing else", "not a safetensors file", id="text"),
        pytest.param(
            safetensors.numpy.save({"a": np.ones(2)}), "not a jaxint8 model", id="foreign"
        ),
    ],
)
def test_each_fault_is_named(load, content, message):
    with pytest.raises(ValueError, match=message):
        load(content)


def test_a_shape_that_belies_its_offsets_is_refused_under_a_valid_checksum(load):
    content = re.sub(rb'"shape":\[12\]', b'"shape":[99]', GOOD, count=1)
    blank = re.sub(rb'(?<="sha256":")\w{64}', b"0" * 64, content)
    with pytest.raises(ValueError, match=r"malformed.*offsets"):
        load(blank.replace(b"0" * 64, hashlib.sha256(blank).hexdigest().encode(), 1))


def test_no_mutation_is_accepted(load, rng):
    header_end = 8 + int.from_bytes(GOOD[:8], "little")
    for limit in [16, header_end, header_end, len(GOOD)] * 200:
        content = bytearray(GOOD)
        at = rng.integers(limit)
        content[at : at + rng.integers(3)] = rng.bytes(rng.integers(3))
        if content != GOOD:
            with pytest.raises(ValueError, match=r"cut short|altered|newer|not a"):
                load(bytes(content))


@pytest.mark.parametrize("at", [40, 3000, -1])
def test_a_large_file_is_hashed_while_it_is_read(quantized, load, tmp_path, at):
    qmodel, qvariables = quantized["linen"]
    jaxint8.save(tmp_path / "large", qmodel, qvariables | {"extra": {"x": np.ones(1 << 20, "f")}})
    content = bytearray((tmp_path / "large").read_bytes())
    assert load(content)[1]["extra"]["x"].sum() == 1 << 20
    content[at] ^= 1
    with pytest.raises(ValueError, match=r"altered|not a"):
        load(content)


def test_a_full_disk_leaves_the_old_file(quantized, tmp_path):
    resource = pytest.importorskip("resource")
    path = tmp_path / "model"
    path.write_bytes(b"old")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2000, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            jaxint8.save(path, *quantized["linen"])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == b"old"


def test_saving_keeps_a_link_and_the_permissions(quantized, tmp_path):
    real, link = tmp_path / "real", tmp_path / "link"
    real.touch(0o600)
    link.symlink_to(real)
    jaxint8.save(link, *quantized["linen"])
    assert link.is_symlink() and real.stat().st_size > 1000 and real.stat().st_mode & 0o777 == 0o600


def test_a_new_file_gets_the_usual_permissions(quantized, tmp_path):
    (tmp_path / "other").touch()
    jaxint8.save(tmp_path / "model", *quantized["linen"])
    assert (tmp_path / "model").stat().st_mode == (tmp_path / "other").stat().st_mode


def test_a_private_file_is_never_written_more_openly(quantized, tmp_path, monkeypatch):
    path, modes, fsync = tmp_path / "model", [], os.fsync
    path.touch(0o600)
    monkeypatch.setattr(os, "fsync", lambda fd: modes.append(os.fstat(fd).st_mode) or fsync(fd))
    jaxint8.save(path, *quantized["linen"])
    assert [mode & 0o777 for mode in modes] == [0o600]


@pytest.mark.parametrize("name", ["~/model", "~/" + "\u6a21" * 80])
def test_paths_as_people_write_them(quantized, nets, tmp_path, monkeypatch, name):
    monkeypatch.setenv("HOME", str(tmp_path))
    jaxint8.save(name, *quantized["linen"])
    assert os.listdir(tmp_path) == [name[2:]] and len(jaxint8.load(name, nets["linen"]())) == 2


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (os.mkfifo, "regular file"),
        (os.mkdir, "regular file"),
        (lambda p: p.touch(0o444), "read-only"),
    ],
)
def test_what_must_not_be_replaced(quantized, tmp_path, make, message):
    make(path := tmp_path / "target")
    before = path.stat()
    with pytest.raises(OSError, match=message):
        jaxint8.save(path, *quantized["linen"])
    assert path.stat() == before and len(os.listdir(tmp_path)) == 1


def test_arrays_of_every_width_come_back(quantized, nets, tmp_path):
    dtypes = [jnp.float8_e4m3fn, jnp.float8_e5m2, jnp.bfloat16, np.bool_, np.complex64, np.int16]
    extra = {np.dtype(own).name: np.arange(3).astype(own) for own in dtypes}
    extra |= {"empty": np.ones((0, 2), np.float32), "scalar": np.array(7, np.float32)}
    qmodel, qvariables = quantized["linen"]
    jaxint8.save(tmp_path / "model", qmodel, qvariables | {"extra": extra})
    loaded = jaxint8.load(tmp_path / "model", nets["linen"]())[1]["extra"]
    for name, array in extra.items():
        np.testing.assert_array_equal(loaded[name], array, strict=True)


@pytest.mark.parametrize("dtype", [jnp.float8_e4m3fnuz, jnp.int4, np.complex128])
def test_an_array_that_could_not_be_loaded_is_not_saved(quantized, tmp_path, dtype):
    qmodel, qvariables = quantized["linen"]
    with pytest.raises(TypeError, match=r"extra/odd.*Cast it"):
        jaxint8.save(tmp_path / "model", qmodel, qvariables | {"extra": {"odd": np.ones(2, dtype)}})
    assert not os.listdir(tmp_path)
