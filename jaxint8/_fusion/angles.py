"""Rule: sines and cosines that are repeated, as a rotary embedding's are, are computed once.

XLA takes them for cheap, and would compute them again for every head of every layer.
"""

from jaxint8._graph.axes import is_array
from jaxint8._graph.graph import Graph, Node, Value
from jaxint8._graph.identities import is_unsharded
from jaxint8._graph.views import require
from jaxint8._numerics.arrays import Array
from jaxint8._ops.custom_call import held
from jaxint8._ops.sharding import has_several_cpus


def _is_repeated(value: Value, depth: int = 6) -> bool:
    """Whether it soon becomes part of something larger."""
    onward = (out for user in value.users if not user.fused for out in user.outputs)
    return any(
        out.size > value.size or (depth > 0 and _is_repeated(out, depth - 1))
        for out in onward
        if is_array(out)
    )


def fuse(graph: Graph, node: Node, backend: str) -> None:
    # Devices would have to gather the operand of that call.
    require(node.name in ("sin", "cos") and not has_several_cpus())
    require(is_unsharded(node.outputs[0]))
    require(not node.outputs[0].aval.manual_axis_type.varying and _is_repeated(node.outputs[0]))

    def run(angles: Array) -> list[Array]:
        return [held(node.run(angles)[0], backend)]

    graph.replace(node, Node("angles", node.inputs, run))
