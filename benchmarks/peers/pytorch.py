"""A single-layer case in PyTorch, quantized by its `quantize_dynamic`."""

import warnings
from functools import partial
from typing import Any

import numpy as np

from benchmarks.cases import Workload
from benchmarks.peers import Entry, require, usable_cores
from benchmarks.peers.layouts import cells, join_gates, swap_time_and_batch


def layer_entry(workload: Workload) -> Entry:
    require("torch")
    import torch

    torch.set_num_threads(usable_cores())
    kind = workload.case.kind
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # PyTorch has deprecated its eager quantization.
        layers = list(
            torch.ao.quantization.quantize_dynamic(
                torch.nn.Sequential(*_torch_layers(workload)), dtype=torch.qint8
            )
        )
    if kind == "dense":
        project = partial(layers[0], torch.tensor(workload.inputs[0]))
        return Entry(project, project().numpy())
    if kind == "lstm_step":
        (c, h), x = workload.inputs
        step = partial(layers[0], torch.tensor(x), (torch.tensor(h), torch.tensor(c)))
        h, c = (value.numpy() for value in step())
        return Entry(step, ((c, h), h))
    sequence = torch.tensor(swap_time_and_batch(workload.inputs[0]))

    def call() -> Any:
        y = sequence
        for layer in layers:
            y = layer(y)[0]
        return y

    return Entry(call, swap_time_and_batch(call().numpy()))


def _torch_layers(workload: Workload) -> list[Any]:
    import torch

    def load(layer: Any, **arrays: np.ndarray) -> Any:
        layer.load_state_dict({name: torch.tensor(array) for name, array in arrays.items()})
        return layer

    case = workload.case
    if case.kind == "dense":
        params = workload.variables["params"]
        linear = torch.nn.Linear(case.sizes[0], case.sizes[1])
        return [load(linear, weight=params["kernel"].T, bias=params["bias"])]
    layer_type, order, suffix = {
        "lstm": (torch.nn.LSTM, "ifgo", "_l0"),
        "lstm_step": (torch.nn.LSTMCell, "ifgo", ""),
        "gru": (torch.nn.GRU, "rzn", "_l0"),
    }[case.kind]
    layers = []
    for index, cell in enumerate(cells(workload)):
        arrays: dict[str, np.ndarray] = {}
        for side in "ih":
            weight, bias = join_gates(cell, side, order)
            arrays |= {f"weight_{side}h{suffix}": weight, f"bias_{side}h{suffix}": bias}
        layers.append(load(layer_type(*case.sizes[index : index + 2]), **arrays))
    return layers
