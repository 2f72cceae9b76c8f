"""Flax's recurrent weights and sequences, as the peers lay them out.

They get sequences time-major, as their kernels prefer. Layouts change outside the timed call.
"""

from typing import Any

import numpy as np

from benchmarks.cases import Workload


def swap_time_and_batch(sequence: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(sequence.swapaxes(0, 1))


def cells(workload: Workload) -> list[Any]:
    params = workload.variables["params"]
    if workload.case.kind == "lstm_step":
        return [params]
    return [params[f"layer{index}"] for index in range(len(params))]


def join_gates(cell: Any, side: str, order: str) -> tuple[np.ndarray, np.ndarray]:
    """A linen cell's "i" or "h" side as a [gates x hidden, inputs] matrix and its bias."""
    gates = [cell[side + gate] for gate in order]
    zeros = np.zeros(gates[0]["kernel"].shape[1], np.float32)
    return (
        np.concatenate([gate["kernel"].T for gate in gates]),
        np.concatenate([gate.get("bias", zeros) for gate in gates]),
    )
