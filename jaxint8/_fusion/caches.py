"""Rule: an attention takes in the updates of the caches that it reads, and does them in place.

XLA runs a kernel for each update, and widens the whole of a cache in half precision around it.
"""

import dataclasses
from collections.abc import Iterable, Sequence

from jaxint8._fusion.attention_handler import AttentionCall, Cache, Fields
from jaxint8._fusion.attention_operands import Tensor
from jaxint8._fusion.cache_copies import copies_to_update, readers
from jaxint8._fusion.cache_writes import Write
from jaxint8._graph.graph import Graph, Node, Value
from jaxint8._graph.parts import UPDATES
from jaxint8._graph.views import NoMatch, require


def _read_in_place(call: AttentionCall) -> list[Tensor]:
    return [own for own in call.operands if isinstance(own, Tensor) and not own.is_copy]


def _cache(node: Node, last: Tensor) -> Cache:
    """Collects the updates that lead to `last`'s array, as far back as nothing else reads them."""
    call: AttentionCall = node.params["call"]
    rows = None if call.axes.lead is None else call.axes.shape([call.axes.lead])[0]
    require(rows is None or last.period, "several devices may share the rows that read it")
    versions, writes, array = list[Value](), list[Write](), last.array
    fields: Fields = []
    while update := array.made_by(*UPDATES):
        try:
            reads = [own for own in _read_in_place(call) if own.array is array]
            require(not writes or readers(array) <= {node, versions[0].node})
            require(all(write.misses(own) for write in writes for own in reads))
            require(
                all((own.period, own.row_axis) == (last.period, last.row_axis) for own in reads)
            )
            write = Write(update)
            fields = [*write.fields(rows, last), *fields]
        except NoMatch:
            if not writes:
                raise
            break
        versions.insert(0, array)
        writes.append(write)
        array = write.array
    before = Tensor(array, (), prepare=last.prepare, row_axis=last.row_axis)
    return Cache(before, tuple(versions), [len(writes), *fields])


def _updates(caches: Iterable[Cache]) -> set[Node]:
    return {version.node for cache in caches for version in cache.versions if version.node}


def _waiting(caches: Sequence[Cache], node: Node) -> set[Node]:
    """Returns the nodes before the attention that read an updated cache, and must move after it."""
    found, pending = set[Node](), [cache.versions[-1] for cache in caches]
    while pending:
        fresh = {user for user in pending.pop().users if user.position < node.position} - found
        found |= fresh
        pending += [value for user in fresh for value in user.outputs]
    return found - _updates(caches)


def _check(call: AttentionCall, node: Node) -> None:
    waiting, reason = _waiting(call.caches, node), "something reads it before attention does"
    require(not any(own.has_effects for own in waiting), reason)
    require(_updates(call.caches).isdisjoint(value.node for value in call.inputs), reason)
    require(waiting.isdisjoint(value.node for value in call.inputs), reason)
    written = [own for cache in call.caches for own in cache.writes if isinstance(own, Tensor)]
    arrays = {own for cache in call.caches for own in (cache.before.array, *cache.versions)}
    old = {cache.before.array for cache in call.caches}
    require(arrays.isdisjoint(own.array for own in written), "its new entries are a part of it")
    is_unread = old.isdisjoint(own.array for own in call.operands if isinstance(own, Tensor))
    require(is_unread, "attention also reads it as it was before")


def fuse(graph: Graph, node: Node, backend: str) -> None:
    require(node.name == "attention")
    call: AttentionCall = node.params["call"]
    reads = {own.array.node: own for own in _read_in_place(call) if own.array.made_by(*UPDATES)}
    copies = node.params["copies"]
    for update in sorted(filter(None, reads), key=lambda update: -update.position):
        if update in _updates(call.caches):
            continue
        try:
            cache = _cache(node, reads[update])
            _check(larger := dataclasses.replace(call, caches=(*call.caches, cache)), node)
        except NoMatch as error:
            if update.outputs[0].dtype.itemsize == 2:
                reason = (*error.args, "it is not a plain write of new entries")[0]
                copies.append((update, f"XLA widens it to update it, as {reason}"))
        else:
            call = larger
            copies += copies_to_update(cache)
    require(call.caches)

    new, updates, waiting = (
        call.node(node.params),
        _updates(call.caches),
        _waiting(call.caches, node),
    )
    new.scope, new.traceback = node.scope, node.traceback
    begin = min(update.position for update in updates)
    between = [own for own in graph.nodes[begin : node.position] if own not in updates]
    for own in (*updates, node):
        own.unlink()
    new.link([*node.outputs, *(cache.versions[-1] for cache in call.caches)])
    earlier, later = ([own for own in between if (own in waiting) == side] for side in (0, 1))
    graph.splice(begin, node.position + 1, [*earlier, new, *later])
