import os
import shutil

import pytest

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
    print(jaxint8.info().threads, hashlib.sha256(b"".join(serial)).hexdigest())
"""


@pytest.mark.skipif(not shutil.which("taskset"), reason="needs taskset")
def test_overlapping_calls_give_the_same_bits_on_any_threads_and_engine(native, run_python):
    one_core = ["taskset", "-c", str(min(os.sched_getaffinity(0)))]
    engine = "onednn" if native.onednn_kernel() else "native"
    runs = [
        run_python(OVERLAPPING_CALLS, prefix=one_core, PJRT_NPROC="1"),
        run_python(OVERLAPPING_CALLS, prefix=one_core, PJRT_NPROC="3", JAXINT8_BACKEND="native"),
        run_python(OVERLAPPING_CALLS, PJRT_NPROC="7", JAXINT8_BACKEND=engine),
    ]
    threads, digests = zip(*(run.split() for run in runs), strict=True)
    assert len(set(threads)) == 3
    assert len(set(digests)) == 1
