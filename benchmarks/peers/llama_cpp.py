"""llama.cpp, through llama-cpp-python, which pip compiles for this CPU."""

import ctypes
import tempfile
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import jax
import numpy as np

from benchmarks.peers import require, usable_cores

_NAMES = {
    "query": "attn_q",
    "key": "attn_k",
    "value": "attn_v",
    "out": "attn_output",
    **{name: f"ffn_{name}" for name in ("gate", "up", "down")},
}
_TABLE = "token_embd"


def _tensors(model: Any) -> Iterator[tuple[str, np.ndarray]]:
    yield _TABLE, model.tokens.embedding[...]
    yield "output_norm", model.norm.scale[...]
    for number, block in enumerate(model.blocks):
        yield f"blk.{number}.attn_norm", block.attention_norm.scale[...]
        yield f"blk.{number}.ffn_norm", block.mlp_norm.scale[...]
        for ours, theirs in _NAMES.items():
            rows = np.asarray(getattr(block, ours).kernel[...]).T
            if ours in ("query", "key"):  # It rotates neighbours, where the model rotates halves.
                halves = rows.reshape(-1, 2, model.sizes.head_width // 2, rows.shape[1])
                rows = halves.swapaxes(1, 2).reshape(rows.shape)
            yield f"blk.{number}.{theirs}", rows


def importance_matrix(model: Any, ids: np.ndarray) -> dict[str, np.ndarray]:
    """The mean square of each input of each product on ids [B, T], as `llama-imatrix` finds it."""

    @jax.jit
    def run(block: Any, x: jax.Array) -> tuple[jax.Array, dict[str, jax.Array]]:
        squares = {}

        def watched(name: str, inputs: jax.Array) -> jax.Array:
            squares[_NAMES[name]] = (inputs**2).mean((0, 1))
            return getattr(block, name)(inputs)

        double = SimpleNamespace(**vars(block) | {name: partial(watched, name) for name in _NAMES})
        return type(block).__call__(double, x, jax.numpy.arange(x.shape[1]), None)[0], squares

    x = model.tokens(ids)
    matrix: dict[str, np.ndarray] = {}
    for number, block in enumerate(model.blocks):
        x, squares = run(block, x)
        matrix |= {f"blk.{number}.{name}": np.asarray(own) for name, own in squares.items()}
    return matrix


def _quantized(rows: np.ndarray, kind: Any, importance: np.ndarray | None) -> np.ndarray:
    """Quantizes with `llama-quantize`'s own function, as gguf's takes no importance matrix."""
    import gguf
    from llama_cpp.llama_cpp import _lib

    blocks = np.empty(gguf.quant_shape_to_byte_shape(rows.shape, kind), np.uint8)
    extent = map(ctypes.c_int64, (0, *rows.shape))
    weights = None if importance is None else importance.ctypes
    _lib.ggml_quantize_chunk(int(kind), rows.ctypes, blocks.ctypes, *extent, weights)
    return blocks


def _write(model: Any, path: Path, form: str, importance: Mapping[str, np.ndarray]) -> None:
    import gguf

    from examples.models.llama import EPSILON, ROTARY_BASE

    writer, sizes = gguf.GGUFWriter(path, "llama"), model.sizes
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(sizes.vocabulary)
    writer.add_context_length(8192)
    writer.add_embedding_length(sizes.width)
    writer.add_feed_forward_length(sizes.inner_width)
    writer.add_block_count(sizes.blocks)
    writer.add_head_count(sizes.heads)
    writer.add_head_count_kv(sizes.key_heads)
    writer.add_layer_norm_rms_eps(EPSILON)
    writer.add_rope_freq_base(ROTARY_BASE)
    for name, array in _tensors(model):
        floats = np.ascontiguousarray(array, np.float32)
        if floats.ndim == 1:
            writer.add_tensor(f"{name}.weight", floats)
        else:
            kind = gguf.GGMLQuantizationType["Q8_0" if name == _TABLE else form]
            blocks = _quantized(floats, kind, importance.get(name))
            writer.add_tensor(f"{name}.weight", blocks, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


class LlamaCpp:
    """A model of `examples.models.llama` in a form such as "Q4_0", with its table in Q8_0.

    It has a thread for each core, and repacks its weights for the CPU where it can.
    """

    def __init__(
        self, model: Any, form: str = "Q8_0", importance: Mapping[str, np.ndarray] | None = None
    ) -> None:
        require("gguf", "llama_cpp")
        import llama_cpp

        self._api, self._vocabulary = llama_cpp, model.sizes.vocabulary
        llama_cpp._logger.set_verbose(False)
        llama_cpp.llama_backend_init()
        with tempfile.TemporaryDirectory() as folder:
            _write(model, path := Path(folder, "model.gguf"), form, importance or {})
            options = llama_cpp.llama_model_default_params()
            options.use_extra_bufts = True
            self._model = llama_cpp.llama_model_load_from_file(bytes(path), options)

    @property
    def bits_per_weight(self) -> float:
        api = self._api
        return 8 * api.llama_model_size(self._model) / api.llama_model_n_params(self._model)

    def session(self, capacity: int, flash: bool) -> Callable[[np.ndarray, int], np.ndarray]:
        """Returns `extend(ids, start)`, which caches ids at `start` and gives the last logits."""
        api, context = self._api, self._context(capacity, flash)

        def extend(ids: np.ndarray, start: int) -> np.ndarray:
            api.llama_memory_seq_rm(api.llama_get_memory(context), 0, start, -1)
            tokens = ids.ctypes.data_as(ctypes.POINTER(ctypes.c_int32))
            self._decode(context, api.llama_batch_get_one(tokens, ids.size))
            logits = api.llama_get_logits_ith(context, -1)
            return np.ctypeslib.as_array(logits, (1, self._vocabulary))

        return extend

    def logits(self, ids: np.ndarray, first: int) -> np.ndarray:
        """Returns the logits after each of ids [T], from index `first` on."""
        api, context = self._api, self._context(ids.size, flash=False)
        batch = api.llama_batch_get_one(
            ids.ctypes.data_as(ctypes.POINTER(ctypes.c_int32)), ids.size
        )
        wanted = (np.arange(ids.size) >= first).astype(np.int8)
        batch.logits = wanted.ctypes.data_as(ctypes.POINTER(ctypes.c_int8))
        self._decode(context, batch)
        shape = ids.size - first, self._vocabulary
        logits = np.ctypeslib.as_array(api.llama_get_logits(context), shape).copy()
        api.llama_free(context)
        return logits

    def _context(self, capacity: int, flash: bool) -> Any:
        options = self._api.llama_context_default_params()
        options.n_ctx, options.n_threads, options.n_threads_batch = capacity, *[usable_cores()] * 2
        options.flash_attn_type = int(flash)
        return self._api.llama_init_from_model(self._model, options)

    def _decode(self, context: Any, batch: Any) -> None:
        if status := self._api.llama_decode(context, batch):
            raise RuntimeError(f"llama_decode returned {status}")
