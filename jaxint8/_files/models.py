"""Defines `save` and `load`. docs/file-format.md describes the file."""

from typing import Any

from jaxint8._files import container, products, trees
from jaxint8._files.container import FileError, FilePath
from jaxint8._files.document import decode_model
from jaxint8._files.layers import encode_spec
from jaxint8._files.sources import check_views
from jaxint8._models.hosts import api_of, host_of, record_of
from jaxint8._models.record import encode_record
from jaxint8._models.saved import Mismatch
from jaxint8._runtime.modes import in_default_modes
from jaxint8._weights.quantized import check_quantized, quantized_in


@in_default_modes
def save(path: FilePath, model: Any, variables: Any = None) -> None:
    """Saves a quantized model as one safetensors file that loads on any CPU.

    The file is replaced atomically. A linen model or a function comes with its quantized
    variables.
    """
    record = record_of(model)
    host = host_of(model, variables)
    if not host.frozen and record.int8_share:
        check_quantized(host.variables)
    tensors: dict[str, Any] = {}
    try:
        weights = {s.name: products.portable(s, host.frozen_state(s)) for s in host.frozen}
    except KeyError as absent:
        raise ValueError(
            f"These variables have no quantized weights under {absent}. Pass the ones that came "
            "with this model."
        ) from absent
    document = {
        "api": host.api.name,
        "model": host.model_name,
        "layers": [encode_spec(spec) for spec in host.frozen],
        "weights": trees.encode(weights, "layers", tensors),
        "bundled": [products.bundled_in(spec, host.frozen_state(spec)) for spec in host.frozen],
        "variables": trees.encode(host.api.other_variables(), "variables", tensors),
        "settings": host.api.settings(),
        **encode_record(record),
    }
    container.write(path, "model", container.NEWEST_VERSION, document, tensors)


@in_default_modes
def load(path: FilePath, model: Any, *, like: Any = None) -> Any:
    """Loads a saved model and packs its weights for this CPU.

    Args:
        path: A file from `save`.
        model: The float model's definition. An NNX model may be abstract, from `nnx.eval_shape`,
            and so may an Equinox model, from `eqx.filter_eval_shape`.
            A Keras model must be built. The values of its weights are not read.
        like: A function's float parameters or their shapes, if they are not plain dictionaries,
            lists and tuples.

    Returns:
        `(qmodel, qvariables)` for linen or a function, and `qmodel` for NNX, Keras or Equinox.

    Raises:
        ValueError: If the file is empty, cut, altered, malformed, newer or for another model.
    """
    api = api_of(model, like)
    if api.record_of(model):
        raise TypeError("load needs the float model's definition, but this one is quantized.")
    if like is not None and api.name != "function":
        raise TypeError("like is for a function's parameters. Other models need none.")
    with container.reading(path, "model") as (document, tensors, version):
        saved, written_in = decode_model(model, document, tensors, version), document["api"]
    if written_in == "function":
        api = api_of(model, saved.variables.get("params", like))
    try:
        if written_in != api.name:
            raise Mismatch(
                "it holds a function"
                if written_in == "function"
                else f"it holds a model written in {written_in}"
            )
        loaded = api.restore(model, saved, like)
        if saved.call is not None and quantized_in(saved.variables):
            check_views(api(*((loaded, None) if api.holds_variables else loaded)), saved.call)
        return loaded
    except Mismatch as mismatch:
        remedy = f"It was saved from a {saved.model_name}. Pass the definition that was quantized."
        if written_in == "function":
            remedy = (
                f"Pass the function that was quantized, {saved.model_name}. To use its weights in "
                "a second way, such as generating, give it an argument that chooses."
            )
        raise FileError(f"{path} is for another model: {mismatch}. {remedy}") from mismatch
