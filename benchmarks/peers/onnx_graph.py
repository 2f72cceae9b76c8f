"""Writes float ONNX models, so that the peers need no exporter."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

Shape = Sequence[int | str | None]


class Graph:
    """A graph under construction. Values are names, and anything else becomes a constant."""

    def __init__(self) -> None:
        self.inputs: list[Any] = []
        self.nodes: list[Any] = []
        self.constants: list[Any] = []

    def input(self, name: str, dtype: Any, shape: Shape) -> str:
        self.inputs.append(_declare(name, dtype, shape))
        return name

    def op(self, kind: str, *inputs: Any, outputs: Sequence[str] = (), **attributes: Any) -> str:
        """Append a node and return its first output."""
        from onnx import helper

        name = f"{kind}_{len(self.nodes)}"
        names = [value if isinstance(value, str) else self._constant(value) for value in inputs]
        outputs = outputs or [f"{name}_output"]
        self.nodes.append(helper.make_node(kind, names, outputs, name, **attributes))
        return outputs[0]

    def model(self, outputs: Mapping[str, Shape]) -> Any:
        from onnx import helper

        declared = [_declare(name, np.float32, shape) for name, shape in outputs.items()]
        graph = helper.make_graph(self.nodes, "model", self.inputs, declared, self.constants)
        # Pinned, because onnx's newest versions are often ahead of what the runtimes read.
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)

    def _constant(self, value: Any) -> str:
        from onnx import numpy_helper

        name = f"constant_{len(self.constants)}"
        array = np.asarray(value, np.float32 if isinstance(value, float) else None)
        self.constants.append(numpy_helper.from_array(array, name))
        return name


def _declare(name: str, dtype: Any, shape: Shape) -> Any:
    from onnx import helper

    element = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    return helper.make_tensor_value_info(name, element, shape)
