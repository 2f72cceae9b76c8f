import dataclasses

import flax.linen as nn
import jax
import numpy as np
import pytest

import jaxint8
from jaxint8._models.hosts import record_of
from jaxint8._models.record import Record
from jaxint8._reports.kernels import kernels_of

pytestmark = pytest.mark.skipif(not jaxint8.info().onednn_kernel, reason="needs oneDNN")


class Net(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.relu(nn.Conv(64, (3, 3), name="dense")(x))
        x = nn.relu(nn.Conv(64, (3, 3), feature_group_count=64, name="depthwise")(x))
        return nn.Conv(32, (1, 1), padding=(-1, 0), name="pointwise")(x)


@pytest.fixture(scope="module")
def quantized():
    x = np.random.default_rng(0).random((4, 12, 12, 8), np.float32)
    variables = jax.jit(Net().init)(jax.random.key(0), x)
    options = {"tolerance": None, "remedies": False}
    return *jaxint8.quantize(Net(), variables, data=[x], **options), x


@pytest.fixture
def onednn(monkeypatch):
    monkeypatch.setenv("JAXINT8_BACKEND", "onednn")


def test_the_report_gives_each_engines_share(quantized, onednn, monkeypatch):
    report = jaxint8.report(quantized[0])
    depthwise, others = 144 * 9 * 64, 144 * 72 * 64 + 120 * 64 * 32
    shares = {"onednn": others / (others + depthwise), "native": depthwise / (others + depthwise)}
    assert report.engine_shares == pytest.approx(shares)
    assert report.to_dict()["engine_shares"] == report.engine_shares
    assert "Engines: onednn 91.6%, native 8.4% of those" in str(report)
    monkeypatch.setenv("JAXINT8_BACKEND", "native")
    assert jaxint8.report(quantized[0]).engine_shares == {"native": 1}


def test_a_saved_model_names_the_kernels_that_ran(quantized, onednn, run_python, tmp_path):
    qmodel, qvariables, _ = quantized
    jaxint8.save(tmp_path / "model", qmodel, qvariables)
    loaded, _ = jaxint8.load(tmp_path / "model", Net())
    named = [row.kernel.split() for row in jaxint8.report(loaded).layers]
    code = """
        import numpy as np
        from jaxint8 import ops
        for kernel in (3, 3, 8, 64), (1, 1, 64, 32):
            x, weights = np.ones((12, 12, kernel[2])), ops.quantize_weights(np.ones(kernel))
            for _ in range(2):  # The first call of all checks some other kernels too.
                print("layer", flush=True)
                ops.conv(x, weights, input_range=(0, 1)).block_until_ready()
    """
    runs = run_python(code, ONEDNN_VERBOSE="1", JAXINT8_BACKEND="onednn").split("layer\n")[2::2]
    first, last = (run.partition(",exec,")[2].split(",")[2] for run in runs)
    assert named == [["onednn", first], ["native", jaxint8.info().isa], ["onednn", last]]


@pytest.mark.parametrize("window", [(), (0,), (1, 0, 3), (1, *[0] * 28), (1, *[2**40] * 28)])
def test_without_a_usable_window_a_convolution_counts_as_a_product(quantized, onednn, window):
    record = dataclasses.replace(record_of(quantized[0]), windows={"dense": window})
    stored = Record.loads(record.dumps())
    assert stored.windows == record.windows
    assert next(kernels_of(stored)) == f"onednn {jaxint8.info().onednn_kernel}"


def test_info_does_not_pass_auto_off_as_one_engine(monkeypatch):
    monkeypatch.delenv("JAXINT8_BACKEND", raising=False)
    info = jaxint8.info()
    assert info.backend_setting == "auto" and "backend  auto (" in str(info)
    assert info.kernels["large products"].startswith(info.backend)


def test_under_auto_the_named_engine_is_the_one_that_runs(run_python):
    """The shallower two are multiplied inside our epilogue on most CPUs, whatever the costs say."""
    code = """
        import numpy as np
        from jaxint8 import ops
        from jaxint8._runtime.backend import tuned_extension
        from jaxint8._runtime.info import convolution_kernel
        window = (0, 1, 1, 1, 1, 1, 1, 0, 0, 0, *(64, 64, 1, 1, 1, 1, 0, 0, 0) * 2)
        for channels in 16, 192, 512:
            weights = ops.quantize_weights(np.ones((1, 1, channels, 256)))
            before = tuned_extension().primitive_counts()
            ops.conv(np.ones((64, 64, channels)), weights, input_range=(0, 1)).block_until_ready()
            ran = "native" if tuned_extension().primitive_counts() == before else "onednn"
            print(ran == convolution_kernel(window, channels, 256, 1, True).split()[0])
    """
    assert run_python(code, JAXINT8_BACKEND="auto").split() == ["True"] * 3
