import os
import shutil
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest

import jaxint8
from jaxint8 import ops
from jaxint8._runtime import threads

# Each call is large enough to be shared among threads.
OVERLAPPING_CALLS = """
    import concurrent.futures, hashlib, jax, numpy as np, jaxint8
    from jaxint8 import ops

    rng = np.random.default_rng(0)
    cell = ops.quantize_weights(rng.standard_normal((512, 2048)) / 20, gates=4)
    head = ops.quantize_weights(rng.standard_normal((512, 3000)))

    @jax.jit
    def model(x, cell, head):
        y = ops.lstm(x, cell, cell)[1]
        targets = np.zeros(x.shape[:2], np.int32)
        return ops.dense(y, head), ops.dense_top_k(y, head, 4), ops.dense_log_prob(y, head, targets)

    def digest(x):
        in_flight = [model(x, cell, head) for _ in range(3)]
        return hashlib.sha256(b"".join(y.tobytes() for y in jax.tree.leaves(in_flight))).digest()

    inputs = [rng.standard_normal((rows, 4, 512), np.float32) for rows in (1, 16) * 4]
    serial = list(map(digest, inputs))
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        assert list(pool.map(digest, inputs * 4)) == serial * 4
    native = jaxint8._runtime.backend.tuned_extension()
    # The check at first use builds no cached primitive, so any is from a real call.
    print(native.helped_loops() > 0, native.primitive_counts()[1] > 0)
    print(jaxint8.info().threads, hashlib.sha256(b"".join(serial)).hexdigest())
"""


@pytest.mark.skipif(not shutil.which("taskset"), reason="needs taskset")
@pytest.mark.skipif(bool(threads.limit()), reason="the threads are limited here")
@pytest.mark.slow
def test_overlapping_calls_give_the_same_bits_on_any_threads_and_engine(native, run_python):
    one_core = ["taskset", "-c", str(min(os.sched_getaffinity(0)))]
    engine = "onednn" if native.onednn_kernel() else "native"
    runs = [
        run_python(OVERLAPPING_CALLS, prefix=one_core, PJRT_NPROC="1"),
        run_python(OVERLAPPING_CALLS, prefix=one_core, PJRT_NPROC="3", JAXINT8_BACKEND="native"),
        run_python(OVERLAPPING_CALLS, PJRT_NPROC="7", JAXINT8_BACKEND=engine),
    ]
    helped, used_onednn, counts, digests = zip(*(run.split() for run in runs), strict=True)
    assert helped == ("False", "True", "True")
    assert used_onednn[1:] == ("False", str(engine == "onednn"))
    assert len(set(counts)) == 3
    assert len(set(digests)) == 1


def test_the_setting_limits_the_threads(native, monkeypatch):
    weights, x = ops.quantize_weights(np.eye(1024)), np.ones((512, 1024), np.float32)
    with monkeypatch.context() as patch:
        patch.setenv("JAXINT8_THREADS", "1")
        info, before = jaxint8.info(), native.helped_loops()
        for _ in range(5):
            ops.dense(x, weights).block_until_ready()
        assert native.helped_loops() == before
        assert info.threads == 1 and f"limited by {info.thread_limit}" in str(info)
        for bad in ("0", "two", "-1", "1.5"):
            patch.setenv("JAXINT8_THREADS", bad)
            with pytest.raises(ValueError, match=r"JAXINT8_THREADS.* must be a whole number"):
                ops.dense(x, weights)
    assert jaxint8.info().thread_limit != "JAXINT8_THREADS"


@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        ("0::/", {"cpu.max": "max 100000"}, None),
        ("0::/", {"cpu.max": "150000 100000"}, 2),
        ("0::/pod/app", {"pod/cpu.max": "300000 100000", "pod/app/cpu.max": "800000 100000"}, 3),
        ("0::/unseen", {"cpu.max": "20000 100000"}, 1),
        (
            "2:cpuset:/\n1:cpu:/",
            {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "10"},
            None,
        ),
        ("1:cpu,cpuacct:/a", {"cpu/a/cpu.cfs_quota_us": "40", "cpu/a/cpu.cfs_period_us": "10"}, 4),
        (None, {}, None),
    ],
)
def test_a_quota_is_read(tmp_path, groups, files, expected):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | ({"proc/self/cgroup": groups} if groups else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    limit = threads.quota_limit(tmp_path)
    assert (limit and limit.threads) == expected


@pytest.mark.parametrize(
    ("group", "mount", "folder"),
    [
        ("3:cpu,cpuacct:/box/job", "/box /c\\040g rw - cgroup x rw,cpu,cpuacct", "c g/job"),
        ("3:cpu:/box/job/task", "/box /cg/cpu rw shared:9 - cgroup x rw,cpu", "cg/cpu/job"),
        ("0::/box/job", "/box /unified rw - cgroup2 x rw", "unified/job"),
    ],
)
def test_a_quota_is_found_under_its_mount(tmp_path, group, mount, folder):
    quota = {"cpu.cfs_quota_us": "30", "cpu.cfs_period_us": "10", "cpu.max": "30 10"}
    mounts = f"1 0 0:1 / /set rw - cgroup x rw,cpuset\n2 0 0:2 {mount}"
    files = {"proc/self/cgroup": group, "proc/self/mountinfo": mounts}
    for name, text in (files | {f"{folder}/{name}": own for name, own in quota.items()}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert threads.quota_limit(tmp_path).threads == 3


@pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="needs Linux")
def test_more_devices_than_cores_add_no_threads(native, run_python):
    code = """
        import os
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        import numpy as np, jaxint8
        weights = jaxint8.ops.quantize_weights(np.eye(1024))
        jaxint8.ops.dense(np.ones((512, 1024)), weights).block_until_ready()
        print(jaxint8.info().threads, jaxint8._runtime.backend.tuned_extension().helped_loops())
    """
    assert run_python(code, JAX_NUM_CPU_DEVICES="4").split() == ["1", "0"]


def test_an_idle_process_uses_no_cpu(native):
    weights, x = ops.quantize_weights(np.eye(1024)), np.ones((64, 1024), np.float32)
    for _ in range(3):
        ops.dense(x, weights).block_until_ready()

    def is_idle():
        before = time.process_time()
        time.sleep(0.1)
        return time.process_time() - before < 0.02

    assert any(is_idle() for _ in range(50))


def test_no_pool_can_hang_the_team(tmp_path):
    root = Path(__file__).parents[2]
    sources = [root / "tests/native/test_base.cc", *(root / "xla_ffi/base").glob("*.cc")]
    compiler = [os.environ.get("CXX", "c++"), "-std=c++17", "-pthread", f"-I{root / 'xla_ffi'}"]
    subprocess.run([*compiler, *sources, "-o", tmp_path / "test"], check=True)
    subprocess.run([tmp_path / "test"], check=True, timeout=120)


def test_small_calls_finish_while_long_ones_fill_the_pool(native, run_python):
    # The loop's helpers overflow the pool's queue, and XLA then runs them on the caller.
    code = """
        import threading, jax, numpy as np
        from jaxint8 import ops
        small, large = (ops.quantize_weights(np.eye(512, n)) for n in (512, 16384))
        def loop(x, w):
            return jax.lax.fori_loop(0, 3000, lambda _, x: ops.dense(x, w), x)
        long = (ops.dense_log_prob, np.ones((8192, 512), "f"), large, np.zeros(8192, "i"))
        calls = [
            (jax.jit(f).lower(*args).compile(), jax.device_put(args))
            for f, *args in (long, long, (loop, np.ones((20, 512), "f"), small))
        ]
        def run(f, args):
            print(f(*args).shape[0], flush=True)
        for call in calls:
            thread = threading.Thread(target=run, args=call)
            thread.start()
            thread.join(0.05)
    """
    assert sorted(run_python(code).split()) == ["20", "8192", "8192"]


@pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="needs Linux")
@pytest.mark.parametrize(
    "setting", [{"OMP_PROC_BIND": "true"}, {"OMP_PLACES": "cores"}, {"GOMP_CPU_AFFINITY": "0"}]
)
@pytest.mark.slow
def test_no_thread_is_bound_to_a_core(native, run_python, setting):
    code = """
        import os, numpy as np
        before = os.sched_getaffinity(0)
        from jaxint8 import ops
        ops.dense(np.ones((256, 512)), ops.quantize_weights(np.eye(512))).block_until_ready()
        print({os.sched_getaffinity(int(t)) == before for t in os.listdir("/proc/self/task")})
    """
    engine = "onednn" if native.onednn_kernel() else "native"
    assert run_python(code, JAXINT8_BACKEND=engine, **setting) == "{True}\n"
