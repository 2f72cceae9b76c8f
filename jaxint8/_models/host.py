"""What calibration, reports and files need from a model, whichever API it is written in."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Protocol

from jaxint8._layers.kind import LayerSpec, Params, Path
from jaxint8._layers.layer import State
from jaxint8._models.saved import Saved
from jaxint8._models.settings import Settings
from jaxint8._models.survey import Survey
from jaxint8._numerics.arrays import Array

# The states of some layers, by name, and a pytree. Their specs travel beside them.
States = Mapping[str, State]


class Host(Protocol):
    """A model with its variables, which may be float or already quantized."""

    api: ClassVar[str]
    holds_variables: ClassVar[bool]  # Whether the model comes without separate variables.
    model_name: str
    variables: Any  # A pytree, passed back to `call`.
    frozen: tuple[LayerSpec, ...]  # The layers that are already quantized.
    record: str | None  # The report of a quantized model, as JSON.

    def __init__(self, model: Any, variables: Any) -> None: ...

    @staticmethod
    def accepts(model: Any) -> bool: ...

    @staticmethod
    def record_of(model: Any) -> str | None:
        """Needs no variables."""

    @classmethod
    def restore(cls, model: Any, saved: Saved, like: Any) -> Any:
        """What `load` returns, given the float definition. It may raise `Mismatch`."""

    def other_variables(self) -> Any:
        """Those outside the quantized layers, as a file holds them."""

    def settings(self) -> Settings:
        """What the model holds that is neither a variable nor part of its definition."""

    def survey(self, method: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Survey: ...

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

    def float_params(self, spec: LayerSpec) -> Params: ...

    def frozen_state(self, spec: LayerSpec) -> State: ...

    def arrays(self) -> dict[Path, Array]:
        """Every array of the model, by the path of its module and then its own name."""

    def map_parameters(self, function: Callable[[Path, Any], Any], variables: Any) -> Any:
        """Over the arrays that may be weights, each with its path. A quantized one is a leaf."""

    def variables_with(self, specs: Sequence[LayerSpec], states: States) -> Any:
        """The variables that `build` would give."""

    def build(self, specs: Sequence[LayerSpec], states: States, record: str) -> Any:
        """What `quantize` returns."""
