import dataclasses
import json
import os
import subprocess
import sys

import numpy as np
import pytest

import jaxint8
from jaxint8 import ops


def run_module(**environment):
    command = [sys.executable, "-P", "-m", "jaxint8"]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)


def test_info_names_the_backend_and_is_plain_data(backend):
    info = jaxint8.info()
    assert info.backend == backend
    assert info.threads >= 1
    assert json.loads(json.dumps(dataclasses.asdict(info)))["cpu"] == info.cpu
    assert f"backend  {backend} " in str(info)
    engines = {work: kernel.split()[0] for work, kernel in info.kernels.items()}
    assert engines.pop("depthwise ones") == backend.replace("onednn", "native")
    assert set(engines.values()) == {backend}
    assert f"kernels  {info.kernels['large products']} for large products" in str(info)


def test_unknown_backend_lists_the_usable_ones(monkeypatch):
    usable = ", ".join(jaxint8.info().available_backends)
    weights = ops.quantize_weights(np.ones((4, 4)))
    monkeypatch.setenv("JAXINT8_BACKEND", "cuda")
    with pytest.raises(ValueError, match=f"'cuda' is unknown. Use one of: auto, {usable}"):
        ops.dense(np.ones(4), weights)


def test_command_line_prints_info():
    done = run_module()
    assert (done.returncode, done.stdout) == (0, f"{jaxint8.info()}\n")


@pytest.mark.slow
def test_command_line_explains_an_unavailable_backend():
    done = run_module(JAXINT8_BACKEND="onednn", ONEDNN_MAX_CPU_ISA="SSE41")
    assert done.returncode == 1
    assert "'onednn' is not available" in done.stderr and "Traceback" not in done.stderr
