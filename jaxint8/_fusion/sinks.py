"""Reads an attention sink: a score that joins those of the keys, and whose weight is dropped."""

from typing import NamedTuple

from jaxint8._fusion.steps import Refusal, in_any_float
from jaxint8._graph.graph import Node
from jaxint8._graph.views import Axis, AxisLayout, View, atoms


class Sink(NamedTuple):
    """An attention sink. `axis` covers the keys and the sink, and `node` slices out the keys."""

    node: Node
    axis: Axis
    keys: AxisLayout
    is_first: bool

    @staticmethod
    def dropped_by(weights: View, keys: AxisLayout) -> tuple["Sink", View]:
        """Reads the slice that made `weights` as dropping a sink. Returns it and that input."""
        node = weights.value.node
        assert node
        move, whole = node.moves[node.outputs.index(weights.value)], node.inputs[0]
        if len(move.cuts) == 1 and move.shape == weights.value.shape:
            ((at, start, count, step),), own = move.cuts, weights.dimensions
            is_keys = set(atoms(own[at])) == set(atoms(keys))
            if is_keys and start in (0, 1) and (count + 1, step) == (whole.shape[at], 1):
                sink = Sink(node, Axis(count + 1), own[at], start == 1)
                return sink, View(whole, atoms(*own[:at], [sink.axis], *own[at + 1 :]))
        raise Refusal(node, "it uses only a part of the weights")

    def parts(self, joined: View) -> tuple[View, View]:
        """Splits the concatenated scores into those of the keys and that of the sink."""
        node = (joined := in_any_float(joined)).value.made_by("concatenate")
        if node and len(node.inputs) == 2:
            at, own = node.params["dimension"], joined.dimensions
            scores, logit = node.inputs[:: -1 if self.is_first else 1]
            if own[at] == [self.axis] and logit.shape[at] == 1:
                before, after = atoms(*own[:at]), atoms(*own[at + 1 :])
                return View(scores, atoms(before, self.keys, after)), View(
                    logit, before + after
                ).origin()
        raise Refusal(self.node, "it uses only a part of the weights")
