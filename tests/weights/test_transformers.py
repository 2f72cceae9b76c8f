"""The guide's recipe for transformers 4's Flax models, on tiny random ones, against float."""

import collections
import functools
import re
import runpy
import textwrap
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxint8

pytestmark = pytest.mark.slow

VOCABULARY, PROMPT, NEW = 160, 12, 9
PAD, START = 0, 1
KINDS = ["gpt2", "llama", "bart"]


@functools.cache
def definition(kind):
    """Returns a model with two decoder layers, and no weights."""
    import transformers as hf

    shared = {"vocab_size": VOCABULARY, "max_position_embeddings": 32, "hidden_size": 64}
    shared |= {"pad_token_id": PAD, "bos_token_id": START, "eos_token_id": VOCABULARY - 1}
    if kind == "gpt2":
        return hf.FlaxGPT2LMHeadModel(hf.GPT2Config(n_layer=2, n_head=4, **shared), _do_init=False)
    if kind == "llama":
        heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
        config = hf.LlamaConfig(intermediate_size=96, num_hidden_layers=2, **heads, **shared)
        return hf.FlaxLlamaForCausalLM(config, _do_init=False)
    for side, layers in {"encoder": 1, "decoder": 2}.items():
        shared |= {f"{side}_layers": layers, f"{side}_attention_heads": 4, f"{side}_ffn_dim": 96}
    config = hf.BartConfig(
        decoder_start_token_id=START, forced_eos_token_id=None, tie_word_embeddings=False, **shared
    )
    return hf.FlaxBartForConditionalGeneration(config, _do_init=False)


def random_params(model):
    rng = np.random.default_rng(0)

    def filled(path, leaf):
        is_scale = leaf.ndim == 1 and path[-1].key in ("scale", "weight")
        return np.float32(is_scale) + rng.standard_normal(leaf.shape, np.float32) / 8

    return jax.tree.map_with_path(filled, model.params_shape_tree)


def batch(seed):
    """Returns what a tokenizer does for four prompts, of which one is padded on the left."""
    from transformers import BatchEncoding

    mask = np.ones((4, PROMPT), np.int64)
    mask[0, :3] = 0
    ids = np.random.default_rng(seed).integers(2, VOCABULARY - 1, mask.shape)
    return BatchEncoding({"input_ids": ids * mask, "attention_mask": mask})


def function_of(model):
    def run(params, method=model, **inputs):
        return method(params=params, **inputs)

    return run


@functools.cache
def quantized(kind):
    model = definition(kind)
    run, params = function_of(model), random_params(model)
    options = {"data": [batch(0), batch(1)], "remedies": False, "tolerance": None}
    return model, params, *jaxint8.quantize(run, params, **options)


def generating(function, model, **options):
    return functools.partial(function, method=model.generate, max_new_tokens=NEW, **options)


def float_logits(model, params, prompts, sequences):
    """Returns the float model's logits for each generated token, computed with no cache."""
    if model.config.is_encoder_decoder:
        inputs = dict(prompts, decoder_input_ids=sequences)
    else:
        mask = np.pad(prompts["attention_mask"], ((0, 0), (0, NEW)), constant_values=1)
        positions = np.maximum(mask.cumsum(1) - 1, 0)
        inputs = {"input_ids": sequences, "attention_mask": mask, "position_ids": positions}
    return np.asarray(jax.jit(function_of(model))(params, **inputs).logits[:, -NEW - 1 : -1])


def shortfalls(logits, sequences, rank):
    """Returns how far each token's logit is below the one of that rank, in standard deviations."""
    tokens = np.asarray(sequences)[:, -NEW:]
    chosen = np.take_along_axis(logits, tokens[..., None], -1)[..., 0]
    return ((np.sort(logits)[..., -rank] - chosen) / logits.std(-1))[tokens != PAD]


@pytest.mark.parametrize("kind", KINDS)
def test_a_call_is_in_int8_with_layers_named_by_their_paths(kind, relative_error):
    model, params, qrun, qparams = quantized(kind)
    matrices = {
        jax.tree_util.keystr(path, simple=True, separator="/")
        for path, _ in jax.tree.leaves_with_path(params)
        if path[-1].key in ("kernel", "embedding")
    }
    assert {row.name for row in jaxint8.report(qrun).layers if row.weights == "int8"} == matrices
    expected = jax.jit(function_of(model))(params, **batch(2))
    found = jax.jit(qrun)(qparams, **batch(2))
    assert type(found) is type(expected)
    assert 0 < relative_error(found.logits[1:], expected.logits[1:]) < 0.05


@pytest.mark.parametrize("kind", KINDS)
def test_greedy_decoding_is_fused_and_updates_its_cache_in_place(kind, needs_the_kernels):
    model, params, qrun, qparams = quantized(kind)
    prompts = batch(2)
    program = jax.jit(generating(qrun, model)).lower(qparams, **prompts).compile()
    sequences = program(qparams, **prompts).sequences
    assert shortfalls(float_logits(model, params, prompts, sequences), sequences, 1).max() < 0.15

    text = program.as_text()
    assert " dot(" not in text
    computations = text[: text.index("\nENTRY")].split("\n\n")
    (loop,) = (own for own in computations if "jaxint8_attention" in own)
    calls = collections.Counter(re.findall(r'target="jaxint8_(\w+)_v', loop))
    attentions = 4 if model.config.is_encoder_decoder else 2
    del calls["look_up"]
    assert calls == {"attention": attentions, "program": attentions + 1}
    cache = rf"= f32\[4,{sequences.shape[1]},\d,16\]\S* ([\w-]+)\("
    assert set(re.findall(cache, loop)) == {"get-tuple-element"}


def test_sampling_draws_from_the_float_models_best_tokens():
    model, params, qrun, qparams = quantized("llama")
    generate, prompts = jax.jit(generating(qrun, model, do_sample=True, top_k=4)), batch(2)
    one, other = (
        generate(qparams, prng_key=jax.random.key(n), **prompts).sequences for n in (0, 1)
    )
    assert (one != other).any()
    assert shortfalls(float_logits(model, params, prompts, one), one, 4).max() < 0.15


@pytest.mark.parametrize("kind", ["gpt2", "bart"])
def test_beam_search_gives_the_scores_that_float_gives_its_sequences(kind):
    """They would differ if a beam went on with another beam's cache."""
    model, params, qrun, qparams = quantized(kind)
    prompts, no_end = batch(2), VOCABULARY
    found = jax.jit(generating(qrun, model, num_beams=3, eos_token_id=no_end))(qparams, **prompts)
    logits = float_logits(model, params, prompts, found.sequences)
    scores = np.take_along_axis(jax.nn.log_softmax(logits), found.sequences[:, -NEW:, None], -1)
    np.testing.assert_allclose(found.scores, scores.sum((1, 2)), rtol=0.015)


def test_a_loaded_model_generates_the_same_tokens(tmp_path):
    model, _, *saved = quantized("gpt2")
    jaxint8.save(tmp_path / "model", *saved)
    found, expected = (
        jax.jit(generating(function, model))(own, **batch(2)).sequences
        for function, own in (jaxint8.load(tmp_path / "model", function_of(model)), saved)
    )
    np.testing.assert_array_equal(found, expected)
    with pytest.raises(TypeError, match="def run"):
        jaxint8.load(tmp_path / "model", model)


def test_the_model_itself_is_refused_with_a_recipe_that_runs():
    import transformers as hf

    model = hf.FlaxGPT2LMHeadModel(
        hf.GPT2Config(VOCABULARY, 32, 32, 1, 2, pad_token_id=PAD, eos_token_id=VOCABULARY - 1)
    )
    for given in ((model.generate, model.params), (model, model.params), (model,)):
        with pytest.raises(TypeError, match="FlaxGPT2LMHeadModel is a transformers model") as error:
            jaxint8.quantize(*given, data=[batch(0)])
    names = {"jax": jax, "jaxint8": jaxint8, "functools": functools, "model": model}
    names |= {"batches": [batch(0), batch(1)], "batch": batch(2)}
    exec(textwrap.dedent(str(error.value).split("\n\n", 1)[1]), names)
    assert names["tokens"].shape == (4, PROMPT + 20)


def test_t5_runs_with_the_examples_position_biases(monkeypatch, needs_the_kernels):
    import transformers as hf

    example = Path(__file__).parents[2] / "examples/t5_positions.py"
    t5_positions = runpy.run_path(str(example))["t5_positions"]
    with nn.intercept_methods(t5_positions):
        config = hf.T5Config(VOCABULARY, 64, 16, 96, 1, 1, 4, decoder_start_token_id=START)
        model = hf.FlaxT5ForConditionalGeneration(config, _do_init=False)

    def run(params, method=model, **inputs):
        with nn.intercept_methods(t5_positions):
            return method(params=params, **inputs)

    params, prompts = random_params(model), batch(2)
    ids = np.random.default_rng(0).integers(2, VOCABULARY, (1, 150))  # Past the last bucket.
    long = {"input_ids": ids, "decoder_input_ids": ids}
    found = jax.jit(run)(params, **long).logits
    qrun, qparams = jaxint8.quantize(run, params, data=[long], remedies=False, tolerance=None)
    program = jax.jit(generating(qrun, model)).lower(qparams, **prompts).compile()
    assert " dot(" not in program.as_text()
    sequences = program(qparams, **prompts).sequences

    # The oracle is the stock model, with the spelling of `clip` that it expects.
    clip = jnp.clip
    monkeypatch.setattr(jnp, "clip", lambda x, a_min=None, a_max=None: clip(x, a_min, a_max))
    np.testing.assert_allclose(found, jax.jit(function_of(model))(params, **long).logits, atol=1e-5)
    assert shortfalls(float_logits(model, params, prompts, sequences), sequences, 1).max() < 0.15
