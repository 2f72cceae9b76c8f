"""Finding the extension, and what happens when it or jaxlib does not fit."""

import shutil
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path

import pytest

import jaxint8
from jaxint8._runtime import extension

pytestmark = pytest.mark.skipif(
    jaxint8.info().available_backends == ("xla",), reason="no tuned path here"
)

_USE = """
import os, warnings
import jax, numpy as np
import jaxint8
from jaxint8 import ops

def multiply():
    weights = ops.pack(np.ones((8, 3), np.int8), np.ones(3, np.float32))
    assert (ops.matmul(np.ones((2, 8), np.uint8), weights) == 8).all()
"""

_FAIL_THEN_RECOVER = """
try:
    multiply()
except RuntimeError as error:
    print(error)
assert jax.jit(lambda x: x + 1)(1) == 2
os.environ["JAXINT8_BACKEND"] = "xla"
multiply()
assert "cannot use jaxlib" in jaxint8.info().note
"""


def _jaxlib_with_ffi(folder, minor):
    header = folder / "xla/ffi/api/c_api.h"
    header.parent.mkdir(parents=True)
    header.write_text(f"#define XLA_FFI_API_MAJOR 0\n#define XLA_FFI_API_MINOR {minor}\n")
    return f"import jax\njax.ffi.include_dir = lambda: {str(folder)!r}\n"


def test_an_older_jaxlib_is_refused_and_jax_still_works(run_python, tmp_path):
    code = _jaxlib_with_ffi(tmp_path, 1) + _USE + _FAIL_THEN_RECOVER
    output = run_python(code, JAXINT8_BACKEND="auto")
    assert "it is older than the headers of this build" in output


def test_a_newer_jaxlib_that_refuses_the_handlers_leaves_jax_working(run_python, tmp_path):
    refuse = """
def refuse(*args, **kwargs):
    raise jax.errors.JaxRuntimeError("incompatible API version")
jax.ffi.register_ffi_target = refuse
"""
    code = _jaxlib_with_ffi(tmp_path, 99) + refuse + _USE + _FAIL_THEN_RECOVER
    output = run_python(code, JAXINT8_BACKEND="auto")
    assert "it refused the handlers (incompatible API version)" in output
    assert "JAXINT8_BACKEND=xla" in output


def test_a_newer_jaxlib_that_accepts_the_handlers_is_used(run_python, tmp_path):
    code = _jaxlib_with_ffi(tmp_path, 99) + _USE + "multiply()\nprint(jaxint8.info().backend)"
    assert run_python(code, JAXINT8_BACKEND="native").strip() == "native"


def test_a_newer_jaxlib_has_the_handlers_at_import_and_can_still_be_configured(
    run_python, tmp_path
):
    code = f"""{_jaxlib_with_ffi(tmp_path, 99)}
import numpy as np, jaxint8
jax.config.update("jax_num_cpu_devices", 3)
call = jax.ffi.ffi_call({extension.target("threads")!r}, jax.ShapeDtypeStruct((), np.int32))
print(int(call(backend=np.int32(0))) > 0, jax.device_count())
"""
    assert run_python(code).split() == ["True", "3"]


@pytest.fixture
def run_in_checkout(run_python, tmp_path):
    """Runs in an unbuilt copy of the sources, with `tmp_path / "site"` as the only install."""
    shutil.copytree(
        Path(jaxint8.__file__).parent,
        tmp_path / "checkout/jaxint8",
        ignore=shutil.ignore_patterns("*.so", "__pycache__"),
    )
    isolate = f"""
import sys
from importlib.machinery import PathFinder
anywhere = PathFinder.find_spec
def find_spec(name, path=None, target=None):
    if name.startswith("jaxint8"):
        path = [p for p in path or sys.path if p.startswith({str(tmp_path)!r})]
    return anywhere(name, path, target)
PathFinder.find_spec = find_spec
# An editable install has a finder of its own.
sys.meta_path = [f for f in sys.meta_path if "jaxint8" not in f.__module__]
sys.path[:0] = [{str(tmp_path / "checkout")!r}, {str(tmp_path / "site")!r}]
"""
    report = """
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    multiply()
    multiply()
assert "checkout" in jaxint8.__file__
print(jaxint8.info().backend, *(warning.message for warning in caught), sep="\\n")
"""
    return lambda: run_python(isolate + _USE + report, JAXINT8_BACKEND="auto").splitlines()


def test_a_checkout_uses_the_installed_extension(run_in_checkout, tmp_path):
    shutil.copytree(Path(extension.load().__file__).parent, tmp_path / "site/jaxint8/_runtime")
    assert run_in_checkout()[0] in ("onednn", "native")


def test_an_unbuilt_checkout_warns_once_and_works(run_in_checkout):
    backend, warning = run_in_checkout()
    assert backend == "xla"
    assert "Run `pip install .`" in warning


def test_a_broken_extension_warns_once_and_works(run_in_checkout, tmp_path):
    folder = tmp_path / "site/jaxint8/_runtime"
    folder.mkdir(parents=True)
    (folder / f"_native{EXTENSION_SUFFIXES[0]}").touch()
    backend, warning = run_in_checkout()
    assert backend == "xla"
    assert "did not load" in warning and "Reinstall" in warning
