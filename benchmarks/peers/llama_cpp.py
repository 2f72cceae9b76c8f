"""llama.cpp with Q8_0 weights, through llama-cpp-python, which pip compiles for this CPU."""

import ctypes
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.peers import require, usable_cores

_NAMES = {
    "query": "attn_q",
    "key": "attn_k",
    "value": "attn_v",
    "out": "attn_output",
    **{name: f"ffn_{name}" for name in ("gate", "up", "down")},
}


def _tensors(model: Any) -> Iterator[tuple[str, np.ndarray]]:
    yield "token_embd", model.tokens.embedding[...]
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


def _write(model: Any, path: Path) -> None:
    import gguf

    from examples.models.llama import EPSILON, ROTARY_BASE

    writer, sizes, q8 = gguf.GGUFWriter(path, "llama"), model.sizes, gguf.GGMLQuantizationType.Q8_0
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
        floats = np.ascontiguousarray(array)
        if floats.ndim == 1:
            writer.add_tensor(f"{name}.weight", floats)
        else:
            writer.add_tensor(f"{name}.weight", gguf.quantize(floats, q8), raw_dtype=q8)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


class LlamaCpp:
    """A model of `examples.models.llama`, at llama.cpp's defaults, with a thread for each core."""

    def __init__(self, model: Any) -> None:
        require("gguf", "llama_cpp")
        import llama_cpp

        self._api, self._vocabulary = llama_cpp, model.sizes.vocabulary
        llama_cpp._logger.set_verbose(False)
        llama_cpp.llama_backend_init()
        with tempfile.TemporaryDirectory() as folder:
            _write(model, path := Path(folder, "model.gguf"))
            options = llama_cpp.llama_model_default_params()
            self._model = llama_cpp.llama_model_load_from_file(bytes(path), options)

    def session(self, capacity: int) -> Callable[[np.ndarray, int], np.ndarray]:
        """`extend(ids, start)` forgets what came from `start` on, and gives the last logits."""
        api = self._api
        options = api.llama_context_default_params()
        options.n_ctx, options.n_threads, options.n_threads_batch = capacity, *[usable_cores()] * 2
        context = api.llama_init_from_model(self._model, options)

        def extend(ids: np.ndarray, start: int) -> np.ndarray:
            api.llama_memory_seq_rm(api.llama_get_memory(context), 0, start, -1)
            tokens = ids.ctypes.data_as(ctypes.POINTER(ctypes.c_int32))
            if status := api.llama_decode(context, api.llama_batch_get_one(tokens, ids.size)):
                raise RuntimeError(f"llama_decode returned {status}")
            logits = api.llama_get_logits_ith(context, -1)
            return np.ctypeslib.as_array(logits, (1, self._vocabulary))

        return extend
