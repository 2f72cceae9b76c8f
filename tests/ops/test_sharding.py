import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent


@pytest.mark.slow
def test_two_devices(tuned, run_pytest):
    summary = run_pytest(HERE / "two_devices.py", JAX_NUM_CPU_DEVICES="2").splitlines()[-1]
    assert "passed" in summary and "skipped" not in summary


@pytest.mark.slow
def test_two_processes():
    example = HERE.parents[1] / "examples" / "two_processes.py"
    done = subprocess.run([sys.executable, example], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr
    for process, rows in enumerate(["0 to 3", "4 to 7"]):
        assert f"process {process}: rows {rows}, equal to a local run: True" in done.stdout
    assert done.stdout.count("all-gathers: 0") == 2
