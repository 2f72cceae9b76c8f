"""Says which operation makes XLA copy a cache on each call, and why, for the report."""

from jaxint8._fusion.attention_handler import Cache
from jaxint8._fusion.attention_operands import Axes, is_cache
from jaxint8._graph.axes import ELEMENT_WISE
from jaxint8._graph.casts import uncast
from jaxint8._graph.graph import Node, Value
from jaxint8._graph.located import holder
from jaxint8._graph.views import NoMatch, View

Copies = list[tuple[Node, str]]
_DEEPEST = 8
_REWRITES = ("select_n", "add", "concatenate", "scatter-add")


def readers(value: Value) -> set[Node]:
    """Returns the nodes that use the value, looking through reshapes."""
    return {
        reader
        for user in value.users
        for reader in (readers(user.outputs[0]) if user.passes is value else [user])
    }


def _is_returned(value: Value) -> bool:
    return any(own.name == "return" for own in readers(value))


def _is_made_of_a_cache(value: Value, depth: int = _DEEPEST) -> bool:
    node = holder(value).node
    if not (node and depth):
        return False
    is_light = bool(node.moves) or node.name in (*ELEMENT_WISE, "concatenate", "gather")
    return is_light and any(is_cache(v) or _is_made_of_a_cache(v, depth - 1) for v in node.inputs)


def _is_rewritten(array: Value) -> bool:
    """Whether the array is returned, and is rebuilt from an argument of the same rank."""
    node = array.made_by(*_REWRITES)
    given = [uncast(own) for own in node.inputs] if node and _is_returned(array) else []
    return any(not holder(own).node and len(own.shape) == len(array.shape) for own in given)


def copies_to_read(view: View, axes: Axes) -> Copies:
    """Returns why XLA copies a cache, if these keys or values cannot be read from it in place."""
    whole = holder(view.value)
    if not (whole.node and view.value.node):
        return []
    if is_cache(whole):
        try:
            axes.in_place(view)
        except NoMatch as error:
            return [(view.value.node, (*error.args, "no strides describe how it is read")[0])]
    elif _is_made_of_a_cache(whole):
        return [(whole.node, "attention reads an array that is computed from the whole of it")]
    elif _is_rewritten(whole):
        return [(whole.node, "only `dynamic_update_slice` and `.at[].set` update it in place")]
    return []


def copies_to_update(cache: Cache) -> Copies:
    """Returns why XLA still copies a cache that the attention call updates, if it does."""
    array, update = cache.before.array, cache.versions[0].node
    if array.node and holder(array) is not array:
        return [(array.node, "it is sliced or transposed before it is updated")]
    if update and _is_returned(array):
        return [(update, "the array before its update is returned too")]
    return []
