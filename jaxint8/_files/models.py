"""`save` and `load`. docs/file-format.md describes the file."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import nnx

from jaxint8._files import container, layers, trees
from jaxint8._files.container import FileError, FilePath
from jaxint8._layers.kind import LayerSpec
from jaxint8._layers.layer import state_keys
from jaxint8._models.host import Host, States, Survey
from jaxint8._models.hosts import host_of, record_of
from jaxint8._models.linen import LinenHost, with_states
from jaxint8._models.nnx import NnxHost, array_path
from jaxint8._models.record import decode_record, encode_record


def _remaining_variables(host: Host) -> Any:
    """Linen's nested variables, or NNX's arrays by path, without those of the quantized layers."""
    if isinstance(host, LinenHost):
        return with_states(host.variables, host.frozen, {spec.name: {} for spec in host.frozen})
    frozen = {(*spec.path, key) for spec in host.frozen for key in state_keys(spec.kind)}
    return {"/".join(path): array for path, array in host.arrays().items() if path not in frozen}


def save(path: FilePath, model: Any, variables: Any = None) -> None:
    """Saves a quantized model as one safetensors file that loads on any CPU.

    The file is replaced atomically. Linen models pass their quantized variables too.
    """
    record = record_of(model)
    host = host_of(model, variables)
    tensors: dict[str, Any] = {}
    try:
        weights = {s.name: layers.portable(s, host.frozen_state(s)) for s in host.frozen}
    except KeyError as absent:
        raise ValueError(
            f"These variables have no quantized weights under {absent}. Pass the ones that came "
            "with this model."
        ) from absent
    document = {
        "api": host.api,
        "model": host.model_name,
        "layers": [layers.encode_spec(spec) for spec in host.frozen],
        "weights": trees.encode(weights, "layers", tensors),
        "variables": trees.encode(_remaining_variables(host), "variables", tensors),
        **encode_record(record),
    }
    container.write(path, "model", document, tensors)


class _Mismatch(Exception):
    """How the model differs from the file's."""


def _check_layers(specs: Sequence[LayerSpec], survey: Survey) -> None:
    for spec in specs:
        found = survey.layers.get(spec.path)
        if found is None:
            raise _Mismatch(f"the model has no supported layer '{spec.name}'")
        if dataclasses.replace(found, dtype=spec.dtype) != spec:
            raise _Mismatch(
                f"'{spec.name}' is {spec.kind} {list(spec.shapes)} in the file and {found.kind} "
                f"{list(found.shapes)} in the model"
            )


def _load_linen(
    model: nn.Module, document: Any, specs: Sequence[LayerSpec], states: States, variables: Any
) -> Any:
    # A linen model has no structure until it is called, so the calibration's call is replayed.
    if (call := document["record"]["call"]) is None:
        if type(model).__name__ != document["model"]:
            raise _Mismatch("the classes differ")
    else:
        method, arguments, parameters = trees.decode(call, {})
        surveys = []

        def replay(variables: Any, arrays: list[Any]) -> None:
            filled = iter(arrays)
            args, kwargs = jax.tree.map(lambda x: next(filled) if _is_shape(x) else x, arguments)
            surveys.append(LinenHost(model, variables).survey(method, args, kwargs))

        try:
            arrays = [leaf for leaf in jax.tree.leaves(arguments) if _is_shape(leaf)]
            jax.eval_shape(replay, with_states(variables, specs, parameters), arrays)
        except Exception as error:
            raise _Mismatch(f"the model does not run on the file's variables: {error}") from error
        _check_layers(specs, surveys[0])
    return LinenHost(model, variables).build(specs, states, decode_record(document).dumps())


def _is_shape(leaf: Any) -> bool:
    return isinstance(leaf, jax.ShapeDtypeStruct)


def _load_nnx(
    model: nnx.Module, document: Any, specs: Sequence[LayerSpec], states: States, arrays: Any
) -> nnx.Module:
    host = NnxHost(model)
    if host.record:
        raise TypeError("load needs the float model's definition, but this one is quantized.")
    _check_layers(specs, host.survey(None, (), {}))
    host = NnxHost(host.build(specs, states, decode_record(document).dumps()))
    own = _remaining_variables(host)
    for name in sorted(own.keys() | arrays.keys()):
        saved, defined = (jnp.shape(t[name]) if name in t else "absent" for t in (arrays, own))
        if saved != defined:
            raise _Mismatch(f"'{name}' is {saved} in the file and {defined} in the model")
    variables = jax.tree.map_with_path(
        lambda keys, leaf: jnp.asarray(arrays.get("/".join(array_path(keys)), leaf)), host.variables
    )
    return nnx.merge(host.graph, variables)


def load(path: FilePath, model: Any) -> Any:
    """Loads a saved model and packs its weights for this CPU.

    Args:
        path: A file from `save`.
        model: The float model's definition. An NNX model may be abstract, from `nnx.eval_shape`.

    Returns:
        `(qmodel, qvariables)` for linen, and `qmodel` for NNX.

    Raises:
        ValueError: If the file is empty, cut, altered, newer or for another model.
    """
    if not isinstance(model, nn.Module | nnx.Module):
        raise TypeError(f"load needs the float Flax model, but got {type(model).__name__}.")
    document, tensors = container.read(path, "model")
    try:
        specs = [layers.decode_spec(fields) for fields in document["layers"]]
        weights = trees.decode(document["weights"], tensors)
        states = {spec.name: layers.packed(spec, weights[spec.name]) for spec in specs}
        variables = trees.decode(document["variables"], tensors)
        api, saved_name, _ = document["api"], document["model"], decode_record(document)
    except (LookupError, TypeError, ValueError) as error:
        raise container.malformed(path, error) from error
    try:
        if api != ("linen" if isinstance(model, nn.Module) else "nnx"):
            raise _Mismatch(f"it holds a model written in {api}")
        if isinstance(model, nn.Module):
            return _load_linen(model, document, specs, states, variables)
        return _load_nnx(model, document, specs, states, variables)
    except _Mismatch as mismatch:
        raise FileError(
            f"{path} is for another model: {mismatch}. It was saved from a {saved_name}. Pass the "
            "definition that was quantized."
        ) from mismatch
