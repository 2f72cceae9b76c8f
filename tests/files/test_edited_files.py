"""Files as a faulty writer would leave them: edited, under a valid checksum.

Each is refused with a ValueError of ours, or else works as the original does.
"""

import base64
import copy
import functools
import hashlib
import json
import operator
import random
import warnings
import zlib
from pathlib import Path

import jax
import numpy as np
import pytest
import safetensors
import safetensors.numpy
from flax import nnx

import jaxint8

FOLDER = Path(__file__).parent
X = np.linspace(-2, 2, 128, dtype="f").reshape(8, 16)
MODELS = ["1/linen", "1/nnx", "2/linen", "2/nnx", "2/conv", "2/function", "2/table", "3/images"]
MODELS += ["3/four_bits"]
STRANGERS = [None, True, -1, 0, 2**40, 10**400, 1.5, float("nan"), "", "x", [], {}, [[]], {"x": 1}]


class File:
    def __init__(self, name, target):
        self.target = target
        with safetensors.safe_open(FOLDER / f"version{name}.safetensors", "np") as file:
            self.metadata, names = file.metadata(), file.keys()
            self.tensors = {name: file.get_tensor(name) for name in names}
        self.document = json.loads(self.metadata["document"])

    def written(self, tensors=None, **metadata):
        text = json.dumps(self.document)
        metadata = self.metadata | {"document": text, "sha256": "0" * 64} | metadata
        tensors = {k: np.array(x, order="C") for k, x in (tensors or self.tensors).items()}
        blank = safetensors.numpy.save(tensors, metadata)
        digest = hashlib.sha256(blank).hexdigest().encode()
        self.target.write_bytes(blank.replace(b'"' + b"0" * 64, b'"' + digest, 1))
        return self.target

    def with_field(self, place, value):
        root = [copy.deepcopy(self.document)]
        *way, last = 0, *place
        functools.reduce(operator.getitem, way, root)[last] = value
        return self.written(document=json.dumps(root[0]))

    def with_tensor(self, name, value):
        others = {key: own for key, own in self.tensors.items() if key != name}
        return self.written(tensors=others if value is None else others | {name: value})

    def edits(self):
        """Pairs of a description and a function that writes the file."""
        for place, node in nodes(self.document):
            for value in variants(node):
                yield f"{place}: {value!r:.200}", functools.partial(self.with_field, place, value)
        for name, tensor in self.tensors.items():
            for value in tensor_variants(name, tensor):
                yield f"{name}: {value!r:.200}", functools.partial(self.with_tensor, name, value)


def nodes(node, place=()):
    yield place, node
    if isinstance(node, dict | list):
        for key, child in node.items() if isinstance(node, dict) else enumerate(node):
            yield from nodes(child, (*place, key))


def variants(node):
    yield from STRANGERS
    if isinstance(node, dict):
        yield node | {"extra": 1}
        for key in node:
            yield {k: v for k, v in node.items() if k != key}
            yield {k + "x" * (k == key): v for k, v in node.items()}
    elif isinstance(node, list):
        yield from (node[::-1], node[1:], node[:-1], node + node[-1:], node[1:] + node[:1])
    elif isinstance(node, bool):
        yield from (not node, int(node))
    elif isinstance(node, int | float):
        yield from (node + 1, node - 1, -node, 2 * node, float(node), str(node))
    elif isinstance(node, str):
        yield from (node + "x", "bfloat16", "int32", "embed", "conv", "gru", "range", "nnx")


def tensor_variants(name, tensor):
    yield from (None, tensor[None], tensor.ravel()[:0], tensor.astype(np.complex64))
    if tensor.ndim and tensor.size:
        yield from (tensor[1:], tensor[..., :-1], tensor.ravel()[0])
    # Any values are right for the model's own variables and for its batches.
    if not name.startswith(("variables", "calibration/sample")):
        yield from (tensor.astype(np.float64), tensor.astype(np.uint8))
        if tensor.dtype.kind == "f":
            yield np.full_like(tensor, np.nan)
        if name.endswith(("scales", "smoothing", "count", "counts", "bins", "active")):
            yield -tensor
        if name.endswith(("range", "bins")):
            yield tensor[..., ::-1]


@pytest.fixture
def opened(nets, later_nets, tmp_path):
    """A released file, and a function that loads a path into its model."""

    @functools.cache
    def definition(name):
        version, api = name.split("/")
        return (nets if version == "1" else later_nets)[api]()

    return lambda name: (
        File(name, tmp_path / "edited"),
        lambda path: jaxint8.load(path, definition(name)),
    )


def contents(loaded):
    """All that decides the results."""
    if isinstance(loaded, nnx.Module):
        graph = [
            {key: own for key, own in vars(module).items() if key in ("deterministic", "int8_spec")}
            for _, module in nnx.iter_modules(loaded)
        ]
        tree = nnx.to_pure_dict(nnx.state(loaded, nnx.Not(nnx.RngKey)))
    else:
        graph, tree = getattr(loaded[0], "_specs", None), loaded[1]
    leaves, structure = jax.tree.flatten(tree)
    return graph, structure, [(x.dtype, x.shape, np.asarray(x).tobytes()) for x in leaves]


def results(loaded, inputs):
    if isinstance(loaded, nnx.Module):
        return loaded(*inputs)
    return jax.jit(getattr(loaded[0], "apply", loaded[0]))(loaded[1], *inputs)


def refused(load, path):
    """What it loads, or None."""
    try:
        return load(path)
    except ValueError as error:
        assert str(error).startswith(str(path)), error


def chosen(file, count):
    edits = list(file.edits())
    return random.Random(0).sample(edits, min(count, len(edits)))


@pytest.mark.parametrize(
    ("skipped", "count"), [(0, 60), pytest.param(60, 240, marks=pytest.mark.slow)]
)
@pytest.mark.parametrize("name", MODELS)
def test_an_edited_model_is_refused_or_right(name, skipped, count, opened, batch):
    file, load = opened(name)
    original, inputs, refusals = load(file.written()), batch if name[0] == "1" else (X,), 0
    for edit, write in chosen(file, skipped + count)[skipped:]:
        # The one true edit that this file allows: it was saved in training mode.
        if edit.endswith("'deterministic'): False"):
            continue
        try:
            with warnings.catch_warnings(action="ignore", category=jaxint8.QuantizationWarning):
                if (loaded := refused(load, write())) is None:
                    refusals += 1
                    continue
                report = jaxint8.report(loaded if isinstance(loaded, nnx.Module) else loaded[0])
                assert repr(report) and report._repr_html_() and report.to_dict()
                if contents(loaded) != contents(original):
                    expected = results(original, inputs)
                    np.testing.assert_allclose(results(loaded, inputs), expected, atol=1e-5)
        except Exception as error:
            error.add_note(edit)
            raise
    assert count / 2 < refusals < count


@pytest.mark.parametrize("version", ["1", "2", "3"])
def test_an_edited_calibration_is_refused_or_usable(version, nets, later_nets, tmp_path):
    file, accepted = File(f"{version}/calibration", tmp_path / "edited"), []
    for edit, write in chosen(file, 300):
        if (calibration := refused(jaxint8.Calibration.load, write())) is not None:
            assert repr(calibration) and json.dumps(calibration.to_dict(), allow_nan=False), edit
            assert all(calibration.histogram(name)[0].sum() > 0 for name in calibration), edit
            accepted.append(calibration)
    assert 0 < len(accepted) < 60


BOMB = base64.b64encode(zlib.compress(bytes(1 << 24))).decode()
GATES, STACK = (("layers", at, "sources", 0, 1) for at in (0, 1))


@pytest.mark.parametrize(
    ("name", "place", "value", "cause"),
    [
        ("2/function", ("layers", 1, "sources", 0, 0), ["other"], "names no weight"),
        ("2/function", (*STACK, 0, 0), 0, "leaves its"),
        ("2/function", (*STACK, 0, 1, 1, 0, 1), 2, "overlaps itself"),
        ("2/function", (*GATES, 0, 0), 0, "do not add up"),
        ("2/function", (*STACK, 0, 0), 301, "another view of 'stack'"),
        ("2/table", (*STACK, 0, 1), [[[16, 1]], [[16, 16]]], "another view of 'w'"),
        ("2/table", ("bundled", 0), ["bias"], "cannot bundle"),
        ("2/conv", ("layers", 0, "arrangement", "mask"), BOMB, "mask .* wrong size"),
        ("2/conv", ("layers", 1, "arrangement", "groups"), 5, "does not fit"),
        ("2/linen", ("layers", 0, "dtype"), "bfloat16", "its parameters have"),
        ("2/linen", ("layers", 0, "stack"), [2**40], "too large"),
        ("2/linen", ("weights", "dict", 0, 1), {"dict": []}, "lacks 'input'"),
        ("2/linen", ("record", "float_bytes"), 0, "'document/record/float_bytes' must be"),
        ("2/linen", ("notes", "caveats"), [1], "'document/notes/caveats/0' must be a string"),
        ("2/nnx", ("settings",), {}, "does not give its mode"),
        ("1/nnx", ("variables", "dict", 0, 1, "tensor"), "variables/layers/1/scale", "in place of"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_refusal_names_its_cause(name, place, value, cause, opened):
    file, load = opened(name)
    with pytest.raises(ValueError, match=cause):
        load(file.with_field(place, value))


def test_faults_around_the_fields(opened):
    file, load = opened("2/linen")
    scales = "layers/blocks/mix/input/scales"
    deep = functools.reduce(lambda inner, _: {"list": [inner]}, range(150), 0)
    for write, cause in [
        (lambda: file.with_tensor(scales, -file.tensors[scales]), "scales' must be finite"),
        (lambda: file.with_tensor("layers/spare", X), "nothing uses the tensor"),
        (lambda: file.with_field(("variables",), deep), "nested more than"),
        (lambda: file.written(format_version="0"), "format_version"),
        (lambda: file.written(document="[" * 10**5), "not JSON"),
    ]:
        with pytest.raises(ValueError, match=cause):
            load(write())


def test_nibbles_that_no_kernel_could_multiply_exactly_are_refused(opened):
    file, load = opened("3/four_bits")
    nibbles, groups = (f"layers/stack/input/{name}" for name in ("nibbles", "groups"))
    for name, value, cause in [
        (groups, np.full_like(file.tensors[groups], 15), "must fit int8"),
        (groups, np.full_like(file.tensors[groups], 255), "must fit int8"),
        (nibbles, file.tensors[nibbles] | 16, "past its last row"),
    ]:
        with pytest.raises(ValueError, match=cause):
            load(file.with_tensor(name, value))


def test_a_convolution_in_four_bits_is_refused(opened):
    file, load = opened("3/images")
    text = json.dumps(file.document).replace('values"', 'nibbles"')
    tensors = {name.replace("values", "nibbles"): own for name, own in file.tensors.items()}
    with pytest.raises(ValueError, match="cannot be in int4"):
        load(file.written(tensors, document=text))


def test_unknown_keys_and_their_tensors_are_ignored(opened):
    file, load = opened("2/linen")
    original = load(file.written())
    file.document |= {"later": {"tensor": "later/x"}}
    file.document["notes"]["later"] = [1]
    assert contents(load(file.with_tensor("later/x", X))) == contents(original)
