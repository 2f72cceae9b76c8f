import pytest

from jaxint8._runtime.backend import tuned_extension


@pytest.fixture
def native(monkeypatch):
    """The extension. The test is skipped where it has no kernels."""
    monkeypatch.delenv("JAXINT8_BACKEND", raising=False)
    return tuned_extension() or pytest.skip("needs the tuned kernels")
