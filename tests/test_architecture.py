"""Imports and includes go one way, and the public names are the promised ones."""

import ast
import re
from pathlib import Path

import pytest

import jaxint8

ROOT = Path(__file__).parent.parent
PYTHON_ORDER = [
    "_table",
    "_runtime",
    "_numerics",
    "_program",
    "_ops",
    "_graph",
    "_fusion",
    "_layers",
    "_weights",
    "_models",
    "_files",
    "_running",
    "_calibration",
    "_rounding",
    "_guard",
    "_quantize",
    "_reports",
]
NATIVE_ORDER = ["base", "kernels", "gemm", "operators", "program", "handlers", "module"]


def sources(folder, *suffixes):
    """Each file, with the part of the folder that it belongs to."""
    found = [path for suffix in suffixes for path in (ROOT / folder).rglob(f"*{suffix}")]
    assert found
    return [(path, Path(path.relative_to(ROOT / folder).parts[0]).stem) for path in found]


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_python_imports_go_one_way():
    for path, part in sources("jaxint8", ".py"):
        for name in imports(path):
            assert "._src" not in name, f"{path} imports {name}"
            if part not in PYTHON_ORDER:
                continue
            if name.startswith("jaxint8."):
                allowed = PYTHON_ORDER[: PYTHON_ORDER.index(part) + 1]
                assert name.split(".")[1] in allowed, f"{path} imports {name}"
            if name.startswith("flax"):
                assert PYTHON_ORDER.index(part) > PYTHON_ORDER.index("_ops"), f"{path} uses Flax"
                assert "observers" not in path.parts, f"{path} uses Flax"


def test_native_includes_go_one_way():
    only_users = {"xla": "handlers", "nanobind": "module", "oneapi": "gemm", "immintrin": "kernels"}
    for path, part in sources("xla_ffi", ".cc", ".h"):
        for top in re.findall(r'#include ["<](\w+)', path.read_text()):
            if top in NATIVE_ORDER:
                assert NATIVE_ORDER.index(top) <= NATIVE_ORDER.index(part), f"{path} includes {top}"
            assert only_users.get(top, part) == part, f"{path} includes {top}"


@pytest.mark.parametrize("name", ["", "ops", "linen", "nnx", "observers"])
def test_public_names_are_listed_and_documented(name):
    module = getattr(jaxint8, name) if name else jaxint8
    assert {n for n in vars(module) if not n.startswith("_")} == set(module.__all__)
    reference = (ROOT / "docs" / "api.md").read_text()
    assert [n for n in module.__all__ if not re.search(rf"[`.]{n}\b", reference)] == []
