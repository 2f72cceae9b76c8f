"""The interface that hides the differences between the APIs that a model may be written in."""

import abc
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

from jaxint8._layers.kind import LayerSpec, Params, Path
from jaxint8._layers.layer import State
from jaxint8._models.saved import Saved
from jaxint8._models.settings import Settings
from jaxint8._models.survey import Survey
from jaxint8._numerics.arrays import Array

# A pytree of some layers' states, by name. Their specs are passed beside it.
States = Mapping[str, State]
# The positional and the keyword arguments of a call.
Arguments = tuple[Sequence[Any], Mapping[str, Any]]


class Api(abc.ABC):
    """A model and its variables, behind the interface that linen, NNX, Keras and functions share.

    It knows only the layers that are modules, and is their `Place`. Every `specs` here holds only
    those. An API with no modules of its own gets its layers from the traced program alone.

    Attributes:
        name: What files call the API.
        holds_variables: Whether the model comes without separate variables.
        variables: A pytree, which is passed back to the methods, perhaps with other leaves.
        frozen: The modules that are already quantized.
        record: The report of a quantized model, as JSON.
        method: The method that was calibrated, if the model holds on to it.
    """

    name: ClassVar[str]
    holds_variables: ClassVar[bool] = False
    model_name: str
    variables: Any
    frozen: tuple[LayerSpec, ...] = ()
    record: str | None = None
    method: Any = None

    @abc.abstractmethod
    def __init__(self, model: Any, variables: Any) -> None: ...

    @staticmethod
    @abc.abstractmethod
    def accepts(model: Any) -> bool: ...

    @staticmethod
    @abc.abstractmethod
    def record_of(model: Any) -> str | None:
        """Returns a quantized model's record, which can be read without its variables."""

    @classmethod
    @abc.abstractmethod
    def restore(cls, model: Any, saved: Saved, like: Any) -> Any:
        """Builds what `load` returns from the float definition. It may raise `Mismatch`."""

    @abc.abstractmethod
    def other_variables(self) -> Any:
        """Returns the variables outside the quantized modules, as a file holds them."""

    def take_names_of(self, other: "Api") -> None:  # noqa: B027
        """Names the arrays as another instance of the model does, where instances may differ."""

    def settings(self) -> Settings:
        """Returns what the model holds that is neither a variable nor part of its definition."""
        return {}

    @abc.abstractmethod
    def arrays(self) -> dict[Path, Array]:
        """Returns every array of the model, by the path of its module and then its own name."""

    @abc.abstractmethod
    def map_arrays(self, function: Callable[[Path, Any], Any], variables: Any) -> Any:
        """Maps the arrays, each with its path. A quantized one is a leaf."""

    def parameters(self) -> set[Path]:
        """Returns the paths of the arrays that may be weights."""
        return set(self.arrays())

    def state(self) -> set[Path]:
        """Returns the paths of the arrays that the API sets apart as changing between calls."""
        return set()

    def readings(self, method: Any, batch: Any) -> Sequence[Arguments]:
        """Returns the calls that a batch may stand for, if the API has conventions of its own.

        The first that the model accepts is used, or else the last.
        """
        return ()

    @abc.abstractmethod
    def survey(self, method: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Survey: ...

    @abc.abstractmethod
    def call(
        self,
        variables: Any,
        specs: Sequence[LayerSpec],
        states: States,
        method: Any,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
    ) -> Any:
        """Runs the model, under a trace, with `states` in place of those modules' parameters."""

    def call_and_writes(self, variables: Any, *call: Any) -> tuple[Any, dict[Path, Array]]:
        """Returns the float model's results, and the new values of the arrays it sets in place.

        The empty path is among them if the call changes more of the model than its variables.
        """
        return self.call(variables, (), {}, *call), {}

    @abc.abstractmethod
    def build(
        self, variables: Any, specs: Sequence[LayerSpec], states: States, record: str, foreign: Any
    ) -> Any:
        """Builds what `quantize` returns, with copies of any arrays that are in `foreign`."""

    def float_params(self, spec: LayerSpec) -> Params:
        raise KeyError(spec.name)

    def frozen_state(self, spec: LayerSpec) -> State:
        raise KeyError(spec.name)

    def installed(self, variables: Any, specs: Sequence[LayerSpec], states: States) -> Any:
        return variables
