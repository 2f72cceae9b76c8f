"""Gets arrays out of the layers of a running model, from inside scans and remat too.

A layer at the top level of the program adds them to the program's results. Any other uses a host
callback, which stops all of XLA's threads for about half a millisecond.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, get_opaque_trace_state

from jaxint8._graph.marks import label_of, marked
from jaxint8._layers.kind import LayerSpec
from jaxint8._layers.layer import Hook, Seen
from jaxint8._numerics.arrays import Array, is_float
from jaxint8._numerics.window import Window
from jaxint8._ops.dense import as_matrix
from jaxint8._ops.experts import Routing
from jaxint8._ops.operation import Products
from jaxint8._ops.sharding import replicated

_MOST_RESULT_VALUES, _FEWEST_RESULT_ROWS = 1 << 17, 64
_ROWS_OF_AN_EXPERT = 8
# A program's results hold a copy of an input for each layer that reads it. Beyond this size
# callbacks are used, and cost little in comparison.
_MOST_BYTES_RETURNED = 192 << 20

Returned = dict[int, tuple[Any, Any]]  # Maps a call site to its stack position and inputs.


class Call(NamedTuple):
    """One call of a layer."""

    spec: LayerSpec
    position: int  # The flat index of its slice in the stack.
    rows: int
    steps: int
    inputs: tuple[np.ndarray, ...]  # For each product, the rows that count. A look-up has none.
    window: Window | None
    site: int  # Numbers the places in the traced programs that call a layer.
    shard: int = 0  # The device's index inside `shard_map`, whose devices send in any order.


class _CallMark(NamedTuple):
    """Marks the place in a traced program that sends a `Call`."""

    number: int


def result_stride(rows: int, width: int) -> int:
    """Returns the stride by which to sample a layer's result rows.

    It is odd, so that it lines up with few sequences and images.
    """
    return max(rows // max(_MOST_RESULT_VALUES // width, _FEWEST_RESULT_ROWS), 1) | 1


def _result_rows(result: Any) -> Array:
    y = max(filter(is_float, jax.tree.leaves(result)), key=jnp.size)
    rows = as_matrix(jnp.atleast_1d(y))
    return rows[:: result_stride(len(rows), max(rows.shape[1], 1))]


def _first_rows(y: Array, routing: Routing) -> Array:
    """Returns each expert's first few rows.

    They get fixed places, since in rows sorted by expert one changed choice shifts many others.
    """
    y = as_matrix(y)
    kept = jnp.zeros((len(routing.sizes), _ROWS_OF_AN_EXPERT, y.shape[1]), y.dtype)
    return as_matrix(kept.at[routing.experts, routing.ranks].set(y, mode="drop"))


class Log:
    """Receives what the probes send.

    Attributes:
        pure: Whether they send without a side effect, which newer Flax refuses inside `nn.scan`.
        of_results: Whether they send some rows of their results, in place of their inputs.
    """

    def __init__(self, pure: bool = False, of_results: bool = False) -> None:
        self.pure, self.of_results = pure, of_results
        self.sites: list[Call] = []  # The calls as they were traced, without values.
        self._calls: list[Call] = []
        self._top_level: Any = None
        self._returned: Returned = {}
        self._room = 0

    @contextlib.contextmanager
    def returning(self) -> Iterator[Returned]:
        """Collects what the probes of the current trace send, for the program to return."""
        self._top_level, self._room = get_opaque_trace_state(), _MOST_BYTES_RETURNED
        try:
            yield self._returned
        finally:
            self._top_level, self._returned = None, {}

    def add_site(self, call: Call) -> Call:
        self.sites.append(call._replace(site=len(self.sites)))
        return self.sites[-1]

    def try_to_return(self, call: Call, position: Any, inputs: Any) -> bool:
        """Adds a call's arrays to the program's results if it can, and says whether it did."""
        size = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(inputs))
        if (
            not (self._top_level and self._top_level == get_opaque_trace_state())
            or size > self._room
        ):
            return False
        site, self._room = self.add_site(call).site, self._room - size
        self._returned[site] = marked(position, _CallMark(site)), inputs
        return True

    def _kept(self, x: np.ndarray, copy: bool) -> np.ndarray:
        """Returns one array for all the layers that have the same input."""
        recent = (own for call in self._calls[-4:] for own in call.inputs if own.shape == x.shape)
        same = (own for own in recent if np.array_equal(own[:1], x[:1]) and np.array_equal(own, x))
        found = next(same, None)
        return np.asarray(x, copy=copy) if found is None else found

    def receive(self, call: Call, position: Any, inputs: Any, shard: Any, copy: bool = True) -> Any:
        """Records one call. A callback's arrays need a `copy`, as XLA reuses their buffers."""
        call = call._replace(shard=int(np.asarray(shard)))
        if inputs and (m := inputs[0][1]) is not None and m.dtype != bool:
            return self._receive_experts(call, np.asarray(inputs[0][0]), np.asarray(m))
        kept = [
            self._kept(np.asarray(x), copy) if m is None else np.asarray(x)[np.asarray(m)]
            for x, m in inputs
        ]
        self._calls.append(call._replace(position=int(np.asarray(position)), inputs=tuple(kept)))
        return np.True_

    def _receive_experts(self, call: Call, x: np.ndarray, positions: np.ndarray) -> Any:
        """Records one call for each expert that has rows."""
        for position in np.unique(positions[positions >= 0]).tolist():
            own = x[positions == position]
            self._calls.append(call._replace(position=position, rows=len(own), inputs=(own,)))
        return np.True_

    def take(self, outputs: Any, returned: Returned | None = None) -> list[Call]:
        """Returns the calls of the run that gave these outputs, in the order of the program."""
        jax.block_until_ready(outputs)
        jax.effects_barrier()
        for site in sorted(returned := returned or {}):
            self.receive(self.sites[site], *returned.pop(site), 0, copy=False)
        calls, self._calls = self._calls, []
        return sorted(calls, key=lambda call: (call.site, call.shard))

    def site_of(self, equation: JaxprEqn) -> Call | None:
        """Returns the call, without values, that this equation marks, or None."""
        site = label_of(equation, _CallMark)
        return self.sites[site.number] if site else None


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=["products", "position"],
    meta_fields=["spec", "log"],
)
@dataclasses.dataclass(frozen=True)
class Probe:
    """A `Hook` that computes with `products`, and tells the log of each call."""

    products: Products | Hook
    position: Any
    spec: LayerSpec
    log: Log

    @classmethod
    def of(cls, spec: LayerSpec, products: Products | Hook, log: Log) -> "Probe":
        positions = np.arange(np.prod(spec.stack, dtype=int), dtype=np.int32)
        return cls(products, positions.reshape(spec.stack), spec, log)

    def run(self, compute: Callable[[Products], Any], seen: Callable[[Any], Seen] | None) -> Any:
        own = self.products
        result = compute(own) if isinstance(own, tuple) else own.run(compute, seen)
        if not seen:
            return result
        (inputs, rows, steps, window, experts, is_sorted), position = seen(result), self.position
        # Otherwise XLA would log that it has to gather sharded arrays for the callback.
        inputs, experts, whole = jax.tree.map(replicated, (inputs, experts, result))
        routing = None if experts is None else Routing.of(experts.ravel(), len(position))
        if inputs and self.log.of_results:
            some = _first_rows(whole, routing) if routing and is_sorted else _result_rows(whole)
            inputs = ((some, None),)
        elif routing:  # Each row's expert position is sent in place of a mask.
            inputs = ((inputs[0][0], jnp.append(position, -1)[routing.experts]),)
        position = position[0] if routing else position
        operands = jax.lax.stop_gradient((position, inputs))
        empty = tuple(np.zeros((0, x.shape[1]), np.float32) for x, _ in inputs)
        call = Call(self.spec, 0, rows, steps, empty, window, 0)
        if self.log.try_to_return(call, *operands):
            return result
        done = self._sender(call)(*operands)
        # A pure callback runs only if something depends on it.
        return jax.tree.map(lambda y: jnp.where(done, y, 0), result) if self.log.pure else result

    def _sender(self, call: Call) -> Callable[[Any, Any], Any]:
        """Returns a function that sends this call's inputs to the log by a host callback.

        Under `vmap`, the mapped rows go as one call, as they do through the operation.
        """
        call = self.log.add_site(call)
        receive = functools.partial(self.log.receive, call)

        @jax.custom_batching.custom_vmap
        def send(position: Any, inputs: Any) -> Any:
            position = marked(position, _CallMark(call.site))
            manual = jax.sharding.get_abstract_mesh().manual_axes
            shard = jax.lax.axis_index(manual) if manual else np.int32(0)
            if self.log.pure:
                return jax.pure_callback(receive, np.True_, position, inputs, shard)
            jax.debug.callback(receive, position, inputs, shard)
            return jnp.array(True)

        @send.def_vmap
        def _(size: int, mapped: Any, position: Any, inputs: Any) -> tuple[Any, bool]:
            inputs = jax.tree.map(
                lambda x, is_mapped: x if is_mapped else jnp.broadcast_to(x, (size, *x.shape)),
                inputs,
                mapped[1],
            )
            if mapped[0]:
                return jax.lax.map(lambda own: send(*own), (position, inputs)).all(), False
            folded = jax.tree.map(lambda x: x.reshape(size * x.shape[1], *x.shape[2:]), inputs)
            return self._sender(call._replace(rows=size * call.rows))(position, folded), False

        return send
