"""Two processes share a batch of an INT8 LSTM model, and each computes only its own rows.

    python examples/two_processes.py

This starts both on this machine. On a cluster, call `serve` once on each machine.
"""

import multiprocessing
import socket
import sys

import flax.linen as nn
import jax
import numpy as np
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import jaxint8

PROCESSES = 2
ROWS_EACH = 4


class Tagger(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        return nn.Dense(32)(nn.RNN(nn.OptimizedLSTMCell(64))(x))


def serve(coordinator: str, process: int) -> None:
    jax.distributed.initialize(
        coordinator, PROCESSES, process, coordinator_bind_address=coordinator
    )

    # Every process needs the same model. A real one would come from `jaxint8.load`.
    model = Tagger()
    sample = np.random.default_rng(0).standard_normal((16, 10, 32), np.float32)
    variables = jax.jit(model.init)(jax.random.key(0), sample)
    qmodel, qvariables = jaxint8.quantize(model, variables, data=sample)
    apply = jax.jit(qmodel.apply)

    # From here on it is ordinary JAX: the batch is split and the weights are replicated.
    mesh = jax.make_mesh((jax.device_count(),), ("batch",), (AxisType.Auto,))
    own = np.random.default_rng(1 + process).standard_normal((ROWS_EACH, 10, 32), np.float32)
    batch = jax.make_array_from_process_local_data(NamedSharding(mesh, PartitionSpec("batch")), own)
    compiled = apply.lower(qvariables, batch).compile()
    (shard,) = compiled(qvariables, batch).addressable_shards

    rows = shard.index[0]
    equal = np.allclose(shard.data, apply(qvariables, own), atol=1e-5)
    gathers = (compiled.as_text() or "").count("all-gather")
    print(
        f"process {process}: rows {rows.start} to {rows.stop - 1}, "
        f"equal to a local run: {equal}, all-gathers: {gathers}"
    )
    jax.distributed.shutdown()


def main() -> None:
    with socket.create_server(("127.0.0.1", 0)) as unused:
        coordinator = f"127.0.0.1:{unused.getsockname()[1]}"
    spawn = multiprocessing.get_context("spawn")
    workers = [spawn.Process(target=serve, args=(coordinator, i)) for i in range(PROCESSES)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    sys.exit(any(worker.exitcode for worker in workers))


if __name__ == "__main__":
    main()
