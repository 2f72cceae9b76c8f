import pytest

import jaxint8


@pytest.fixture
def tuned():
    """Skips a test of the custom calls where there are none."""
    if jaxint8.info().backend == "xla":
        pytest.skip("needs the tuned kernels")


@pytest.fixture
def run_pytest(run_python):
    """Runs tests in a new process, for settings that are read once."""

    def run(*arguments, **environment):
        arguments = ["-q", "-x", "-p", "no:cacheprovider", *map(str, arguments)]
        code = f"import pytest; raise SystemExit(pytest.main({arguments!r}))"
        return run_python(code, **environment)

    return run


@pytest.fixture(params=["auto", "xla"])
def route(request, monkeypatch):
    """The custom call and plain XLA, for tests in which the engine of the product plays no part."""
    monkeypatch.setenv("JAXINT8_BACKEND", request.param)
