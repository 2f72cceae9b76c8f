"""Other CPUs, by way of `JAXINT8_ISA` for our kernels, and `ONEDNN_MAX_CPU_ISA` for both."""

import pickle
import platform
from pathlib import Path

import numpy as np
import pytest

import jaxint8
from jaxint8 import ops

HERE = Path(__file__).parent
# The flag that each needs, our kernels, and the end of the name of oneDNN's kernel.
LOWER_ISAS = {
    "AVX2": ("avx2", "avx2", "avx2"),
    "AVX2_VNNI": ("avx_vnni", "avx2", "avx2_vnni"),
    "AVX512_CORE": ("avx512bw", "avx512_bw", "avx512_core"),
}


needs_onednn = pytest.mark.skipif(not jaxint8.info().onednn_kernel, reason="needs oneDNN")


@pytest.fixture(autouse=True)
def no_settings(monkeypatch):
    for name in ("JAXINT8_BACKEND", "JAXINT8_ISA"):
        monkeypatch.delenv(name, raising=False)


@needs_onednn
@pytest.mark.parametrize("isa", LOWER_ISAS)
def test_operations(run_pytest, run_python, isa):
    flag, our_kernels, kernel = LOWER_ISAS[isa]
    if flag not in Path("/proc/cpuinfo").read_text().split():
        pytest.skip(f"this CPU has no {flag}")
    code = "import jaxint8; info = jaxint8.info(); print(info.isa, info.onednn_kernel)"
    ours, theirs = run_python(code, ONEDNN_MAX_CPU_ISA=isa).split()
    assert ours == our_kernels and theirs.endswith(kernel)
    if (ours, theirs) == (jaxint8.info().isa, jaxint8.info().onednn_kernel):
        return  # Every other test runs on these.
    tests = [
        "test_matmul.py",
        "test_int4.py::test_products_are_exact",
        "test_dense.py::test_random_shapes_and_options",
        "test_conv.py::test_integers_are_exact[onednn-0]",
        "test_conv.py::test_integers_are_exact[native-12]",
        "test_heads.py::test_log_prob",
        "test_heads.py::test_top_k",
        "test_recurrent.py::test_random_shapes_and_options",
    ]
    if isa != "AVX2_VNNI":  # That has the kernels of AVX2.
        tests.append("test_winograd.py")
    if isa == "AVX2":  # The others have the float kernels of this one or of the best.
        tests += [
            "../fusion/test_caches.py::test_unused_slots_may_hold_anything",
            "../fusion/test_programs_of_images.py::test_random_networks",
            "../program/test_ops.py",
            "test_conv.py::test_bands_of_rows_are_exact",
            "test_dense.py::test_activation_accuracy",
            "test_heads.py::test_log_prob_with_masked_and_huge_logits",
            "test_rows.py::test_nan_and_infinity_stay_in_their_rows",
        ]
    output = run_pytest(*(HERE / test for test in tests), "-k", "not xla", ONEDNN_MAX_CPU_ISA=isa)
    assert "passed" in output and "skipped" not in output


@pytest.mark.skipif(platform.machine() != "x86_64", reason="names x86 instruction sets")
@pytest.mark.parametrize("cap", ["avx512", "avx512_bw", "avx2", "none", "sse"])
def test_our_own_cap_leaves_onednn_alone(run_python, cap):
    code = """
        import numpy as np, jaxint8
        from jaxint8 import ops
        try:
            info = jaxint8.info()
        except ValueError as error:
            raise SystemExit(print(error))
        rng = np.random.default_rng(0)
        a, b = rng.integers(0, 256, (9, 200), np.uint8), rng.integers(-128, 128, (200, 90), np.int8)
        assert (ops.matmul(a, ops.pack(b, np.ones(90))) == a.astype(int) @ b).all()
        print(info.isa, info.onednn_kernel)
    """
    info = jaxint8.info()
    backend = "native" if cap.startswith("avx") else "auto"
    assert (
        run_python(code, JAXINT8_ISA=cap, JAXINT8_BACKEND=backend).strip()
        == {
            "avx512": f"{info.isa} {info.onednn_kernel}",
            "avx512_bw": f"{info.isa.replace('vnni', 'bw')} {info.onednn_kernel}",
            "avx2": f"avx2 {info.onednn_kernel}",
            "none": "None None",
            "sse": "JAXINT8_ISA='sse' is unknown here. "
            "Use one of: avx512_vnni, avx512_bw, avx2, none.",
        }[cap]
    )


@needs_onednn
@pytest.mark.parametrize("isa", ["ALL", *LOWER_ISAS])
@pytest.mark.slow
def test_onednn_runs_real_kernels_on_one_set_of_packed_weights(run_python, isa):
    code = """
        import numpy as np
        from jaxint8 import ops
        weights = ops.quantize_weights(np.ones((200, 130)))
        for rows in (1, 2, 17, 256):
            print("batch", flush=True)
            ops.matmul(np.ones((rows, 200), np.uint8), weights).block_until_ready()
    """
    output = run_python(code, ONEDNN_VERBOSE="1", ONEDNN_MAX_CPU_ISA=isa, JAXINT8_BACKEND="onednn")
    batches = output.split("batch\n")[1:]
    assert len(batches) == 4
    for batch in batches:
        runs = [line.partition(",exec,")[2].split(",") for line in batch.splitlines()]
        assert runs
        for _, primitive, implementation, *_ in runs:
            assert primitive in ("matmul", "convolution")
            assert "ref" not in implementation and "avx" in implementation


@needs_onednn
def test_without_avx2_there_is_one_warning_and_an_exact_result(run_python):
    code = """
        import warnings, numpy as np, jaxint8
        from jaxint8 import ops
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            weights = ops.pack(np.full((64, 4), 127, np.int8), np.ones(4))
            for rows in (1, 2):
                assert (ops.matmul(np.full((rows, 64), 255, np.uint8), weights) == 2072640).all()
            info = jaxint8.info()
        assert (info.backend, info.available_backends) == ("xla", ("xla",))
        print(*(f"{w.category.__name__}: {w.message}" for w in caught), sep="\\n")
    """
    (warning,) = run_python(code, ONEDNN_MAX_CPU_ISA="SSE41").splitlines()
    assert warning.startswith("QuantizationWarning") and "needs x86 AVX2" in warning


@needs_onednn
def test_weights_packed_for_another_cpu(run_python, rng, tmp_path):
    values, path = rng.integers(-128, 128, (70, 70), np.int8), tmp_path / "weights"
    path.write_bytes(pickle.dumps((values, ops.pack(values, np.ones(70)))))
    code = f"""
        import pathlib, pickle, warnings, numpy as np
        from jaxint8 import ops
        values, weights = pickle.loads(pathlib.Path({str(path)!r}).read_bytes())
        foreign = weights.packed.shape != ops.pack(values, np.ones(70)).packed.shape
        with warnings.catch_warnings(record=True) as caught:
            a = np.arange(140, dtype=np.uint8).reshape(2, 70)
            print((ops.matmul(a, weights) == a.astype(int) @ values).all())
        print([w.category.__name__ for w in caught] == ["QuantizationWarning"] * foreign)
    """
    assert run_python(code, ONEDNN_MAX_CPU_ISA="AVX2").split() == ["True", "True"]
