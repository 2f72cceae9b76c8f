"""`save` and `load`. docs/file-format.md describes the file."""

from typing import Any

from jaxint8._files import container, layers, trees
from jaxint8._files.container import FileError, FilePath
from jaxint8._models.host import Mismatch, Saved
from jaxint8._models.hosts import host_class, host_of, record_of
from jaxint8._models.record import decode_record, encode_record
from jaxint8._models.settings import holds_evaluation_mode
from jaxint8._runtime.modes import in_default_modes


@in_default_modes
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
        "variables": trees.encode(host.other_variables(), "variables", tensors),
        "settings": host.settings(),
        **encode_record(record),
    }
    # A reader of version 1 would drop these, and give other results.
    float_slices = any("in_float" in arrays for own in weights.values() for arrays in own.values())
    convolves = any(spec.filters for spec in host.frozen)
    version = 2 if float_slices or convolves or holds_evaluation_mode(document["settings"]) else 1
    container.write(path, "model", version, document, tensors)


def _decode(document: Any, tensors: Any) -> Saved:
    specs = [layers.decode_spec(fields) for fields in document["layers"]]
    weights, record = trees.decode(document["weights"], tensors), decode_record(document)
    return Saved(
        document["model"],
        specs,
        {spec.name: layers.packed(spec, weights[spec.name]) for spec in specs},
        trees.decode(document["variables"], tensors),
        document.get("settings", {}),
        record,
        trees.decode(record.call, {}),
    )


@in_default_modes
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
    host = host_class(model)
    if host.record_of(model):
        raise TypeError("load needs the float model's definition, but this one is quantized.")
    document, tensors = container.read(path, "model")
    try:
        api, saved = document["api"], _decode(document, tensors)
    except (LookupError, TypeError, ValueError) as error:
        raise container.malformed(path, error) from error
    try:
        if api != host.api:
            raise Mismatch(f"it holds a model written in {api}")
        return host.restore(model, saved)
    except Mismatch as mismatch:
        raise FileError(
            f"{path} is for another model: {mismatch}. It was saved from a {saved.model_name}. "
            "Pass the definition that was quantized."
        ) from mismatch
