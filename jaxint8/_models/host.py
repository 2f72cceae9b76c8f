"""Gives calibration, reports and files one view of a model, whichever API it is written in."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from jax.experimental import checkify

from jaxint8._fusion.arguments import flatten
from jaxint8._layers.kind import LayerSpec, Params, Path
from jaxint8._layers.layer import State
from jaxint8._models.api import Api, States
from jaxint8._models.places import Arrays, Place
from jaxint8._numerics.arena import belongs_in_arena
from jaxint8._numerics.arrays import Array
from jaxint8._weights.call import call_with_weights
from jaxint8._weights.quantized import is_quantized


def _fresh(arguments: Any) -> Any:
    """Copies containers and Refs, so that every run starts alike and the user's are left alone."""
    leaves, rebuild = flatten(arguments)
    return rebuild(jax.new_ref(x[...]) if isinstance(x, jax.Ref) else x for x in leaves)


class Host:
    """A model, float or quantized: an adapter for its API, and layers that each have a `Place`.

    Attributes:
        traced: The `Place` of the layers that are not modules, which tracing found.
        frozen: The layers that are already quantized.
    """

    def __init__(self, api: Api) -> None:
        self.api, self.traced = api, Arrays(api)
        self.model_name, self.record, self.variables = api.model_name, api.record, api.variables
        self.frozen = (*api.frozen, *self.traced.frozen)
        self._has_checks: bool | None = None  # This is None until the first trace.

    def _place(self, spec: LayerSpec) -> Place:
        return self.api if spec.is_module else self.traced

    def _at(self, place: Place, specs: Sequence[LayerSpec]) -> list[LayerSpec]:
        return [spec for spec in specs if self._place(spec) is place]

    def arrays(self) -> dict[Path, Array]:
        return self.api.arrays()

    def float_params(self, spec: LayerSpec) -> Params:
        return self._place(spec).float_params(spec)

    def frozen_state(self, spec: LayerSpec) -> State:
        return self._place(spec).frozen_state(spec)

    def _for_api(
        self, variables: Any, specs: Sequence[LayerSpec], states: States
    ) -> tuple[Any, list[LayerSpec], States]:
        """Installs the traced layers. The API installs its modules, whose classes may change."""
        variables = self.traced.installed(variables, self._at(self.traced, specs), states)
        return variables, self._at(self.api, specs), states

    def call(
        self,
        variables: Any,
        specs: Sequence[LayerSpec],
        states: States,
        method: Any,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
    ) -> Any:
        """Runs the model, under a trace, with `states` in place of those layers' parameters."""
        variables, modules, _ = self._for_api(variables, specs, states)

        def call(variables: Any, *arguments: Any) -> Any:
            return self.api.call(variables, modules, states, method, *arguments)

        return self._run(call, variables, args, kwargs)

    def call_and_writes(
        self, variables: Any, method: Any, *arguments: Any
    ) -> tuple[Any, dict[Path, Array]]:
        """Runs `Api.call_and_writes`, keeping only writes to arrays that are not yet quantized."""

        def call(variables: Any, *arguments: Any) -> Any:
            result, writes = self.api.call_and_writes(variables, method, *arguments)
            leaves = self.traced.leaves
            return result, {at: x for at, x in writes.items() if not is_quantized(leaves.get(at))}

        def run() -> None:
            self._run(call, variables, *arguments)

        if self._has_checks is None:
            self.finds_checks(jax.make_jaxpr(run)())
        return self._run(call, variables, *arguments)

    def finds_checks(self, program: Any) -> bool:
        """Whether this is the first trace with a `checkify.check`. Later ones leave those out."""
        found = any(hasattr(effect, "error_type") for effect in program.effects)
        is_new, self._has_checks = found and not self._has_checks, found or bool(self._has_checks)
        return is_new

    def _run(self, call: Callable[..., Any], variables: Any, *arguments: Any) -> Any:
        def run() -> Any:
            return call_with_weights(lambda own: call(own, *_fresh(arguments)), variables, (), {})

        # `checkify.check` cannot be compiled as it is. Measuring a model leaves its checks out.
        return checkify.checkify(run, frozenset())()[1] if self._has_checks else run()

    def variables_with(self, specs: Sequence[LayerSpec], states: States) -> Any:
        """Returns the variables that `build` would give."""
        return self.api.installed(*self._for_api(self.variables, specs, states))

    def build(self, specs: Sequence[LayerSpec], states: States, record: str) -> Any:
        """Builds what `quantize` returns, which shares no array with the float model."""
        variables, modules, states = self._for_api(self.variables, specs, states)
        packed = set(map(id, filter(belongs_in_arena, jax.tree.leaves(states))))
        foreign = [leaf for leaf in jax.tree.leaves(variables) if id(leaf) not in packed]
        return self.api.build(variables, modules, states, record, foreign)

    def draft(self, specs: Sequence[LayerSpec], states: States) -> Any:
        """Builds a quantized model that has no report, and borrows the float model's arrays."""
        return self.api.build(*self._for_api(self.variables, specs, states), "", ())
