"""Stores a layer in an NNX module, as float parameters or as quantized arrays with a spec."""

from typing import Any

from flax import nnx

from jaxint8._layers.kind import Description, Kind, LayerSpec, Params
from jaxint8._layers.layer import Layer, State, check_no_float_weights, state_keys


def float_params(module: nnx.Module, kind: Kind) -> Params:
    def read(node: Any, names: tuple[str, ...]) -> dict[str, Any]:
        found = {name: getattr(node, name, None) for name in names}
        return {
            name: read(value, ("kernel", "bias"))
            if isinstance(value, nnx.Module)
            else value.get_value()
            for name, value in found.items()
            if value is not None
        }

    return read(module, kind.parameters)


def frozen_spec(module: Any) -> LayerSpec | None:
    return getattr(module, "int8_spec", None)


def frozen_state(module: nnx.Module, spec: LayerSpec) -> State:
    check_no_float_weights(spec, vars(module))
    # `nnx.update` with a pure dictionary adds bare arrays.
    found = {key: getattr(module, key) for key in state_keys(spec.kind) if hasattr(module, key)}
    return {k: v.get_value() if isinstance(v, nnx.Variable) else v for k, v in found.items()}


def layer_of(module: nnx.Module, kind: Kind, arrangement: Description = None) -> Layer:
    if spec := frozen_spec(module):
        return Layer.frozen(spec, frozen_state(module, spec))
    return Layer.on_the_fly(kind, float_params(module, kind), arrangement)


def freeze(module: nnx.Module, spec: LayerSpec, state: State) -> None:
    for name in (*spec.kind.parameters, *state_keys(spec.kind)):
        if name in vars(module):
            delattr(module, name)
    # They are `Param`s so that a scan over layers slices them as it sliced the kernel.
    for key, value in state.items():
        setattr(module, key, nnx.Param(value, ref=False, hijax=False))
    module.int8_spec = spec  # type: ignore[attr-defined]
