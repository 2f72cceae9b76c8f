"""Versions of a model that differ in the forms of their products, in one compiled program."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxint8._layers.kind import LayerSpec
from jaxint8._layers.layer import HOOK
from jaxint8._models.host import Host
from jaxint8._ops.operation import Products
from jaxint8._ops.product import Product
from jaxint8._rounding.plan import ProductPlan
from jaxint8._running.runner import Candidate, Runner


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Switch:
    """Holds every form of a layer, so that trying another changes an index and not the program."""

    forms: tuple[Products, ...]
    index: Any

    def run(self, compute: Callable[[Products], Any], seen: Any) -> Any:
        branches = [functools.partial(compute, own) for own in itertools.product(*self.forms)]
        if not self.index.ndim:
            return jax.lax.switch(self.index, branches)
        # Each expert has an index, so each form that is in use computes the rows of its own.
        result = jnp.zeros_like(jax.eval_shape(branches[0]))
        by_row = jnp.take(self.index, seen(result).experts, mode="clip")[..., None]
        for at, branch in enumerate(branches):
            own = jax.lax.cond((by_row == at).any(), branch, lambda same=result: same)
            result = jnp.where(by_row == at, own, result)
        return result


def by_layer(plans: Sequence[ProductPlan]) -> dict[LayerSpec, list[ProductPlan]]:
    return {spec: list(own) for spec, own in itertools.groupby(plans, lambda plan: plan.spec)}


class Trials:
    """Versions of a model that share one compiled program."""

    def __init__(self, host: Host, method: Any, forms: Mapping[ProductPlan, Sequence[Product]]):
        self._forms, self._layers = forms, by_layer(list(forms))
        self._runner = Runner(host, list(self._layers), method)

    def model(self, levels: Mapping[ProductPlan, Any]) -> Candidate:
        """Returns the model with each product in the form that its level indexes.

        A level may differ between the slices of a stack.
        """
        states = {}
        for spec, plans in self._layers.items():
            forms = tuple(tuple(self._forms[plan]) for plan in plans)
            chosen = [np.broadcast_to(levels[plan], spec.stack) for plan in plans]
            index = np.ravel_multi_index(chosen, list(map(len, forms)))
            states[spec.name] = {HOOK: _Switch(forms, np.asarray(index, np.int32))}
        return Candidate(self._runner, states)
