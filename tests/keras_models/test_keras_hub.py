"""keras-hub's tasks, with tiny random weights."""

import importlib
import re

import numpy as np
import pytest

import jaxint8

pytestmark = pytest.mark.slow
IDS = np.random.default_rng(0).integers(1, 96, (2, 12), np.int32)
BATCH = {"token_ids": IDS, "padding_mask": np.ones_like(IDS)}
PROMPT = {"token_ids": IDS[:1], "padding_mask": np.arange(12)[None] < 6}


@pytest.fixture(scope="module")
def hub():
    return importlib.import_module("keras_hub")


def loop_of(program):
    """The body of the program's one `while`, with all that it calls."""
    computations = dict(re.findall(r"(?ms)^%(\S+) (.*?)^}", program))
    (pending,) = [[name] for name in re.findall(r"body=%([\w.\-]+)", program)]
    text = ""
    while pending:
        text += (own := computations[pending.pop()])
        pending += re.findall(r"(?:calls|to_apply)=%([\w.\-]+)", own)
    return text


def test_generate_is_fused_and_updates_its_cache_in_place(hub, from_shapes, compiled, tmp_path):
    def definition():
        backbone = hub.models.LlamaBackbone(96, 2, 4, 64, 128, 2, tie_word_embeddings=True)
        return hub.models.LlamaCausalLM(backbone)

    net = definition()
    qnet = from_shapes(net, BATCH)
    assert type(qnet.sampler) is type(net.sampler) and qnet.sampler is not net.sampler
    qnet.compile(sampler="greedy")
    tokens = qnet.generate(PROMPT, stop_token_ids=None)["token_ids"]

    loop = loop_of(compiled[0])
    calls = re.findall(r'custom_call_target="jaxint8_(program|attention)', loop)
    assert (calls.count("program"), calls.count("attention")) == (3, 2)
    assert " dot(" not in compiled[0]
    made = re.findall(r"= f32\[1,2,2,12,2,16\]\S* ([\w\-]+)\(", loop)
    assert made and set(made) <= {"get-tuple-element", "parameter", "bitcast"}

    # Each new token is the float model's choice, or nearly ties with it.
    logits = np.asarray(net({"token_ids": tokens, "padding_mask": np.ones_like(tokens)}))[0, 5:-1]
    assert (logits.max(-1) - logits[range(6), tokens[0, 6:]]).max() < 0.1 * logits.std()
    jaxint8.save(tmp_path / "lm.safetensors", qnet)
    loaded = jaxint8.load(tmp_path / "lm.safetensors", definition())
    np.testing.assert_array_equal(loaded.backbone(BATCH), qnet.backbone(BATCH))
    with pytest.raises(TypeError, match=r"jaxint8\.save"):
        qnet.save_to_preset(tmp_path / "preset")


def test_text_is_sampled_through_the_preprocessor(hub, from_shapes, relative_error):
    words = ["<|endoftext|>", "a", "b", "Ġ", "Ġa", "Ġb"]
    tokenizer = hub.models.GPT2Tokenizer({own: n for n, own in enumerate(words)}, ["Ġ a", "Ġ b"])
    preprocessor = hub.models.GPT2CausalLMPreprocessor(tokenizer, sequence_length=12)
    net = hub.models.GPT2CausalLM(hub.models.GPT2Backbone(6, 1, 2, 32, 64), preprocessor)
    net.compile(sampler=hub.samplers.RandomSampler(seed=1))
    qnet = from_shapes(net, preprocessor(["a b", "b a a"]))
    texts = [qnet.generate("a b", stop_token_ids=None) for _ in range(2)]
    assert texts == [net.generate("a b", stop_token_ids=None) for _ in range(2)]
    assert texts[0] != texts[1]
    logits = [own.predict(["a b", "b a a"], verbose=0) for own in (qnet, net)]
    assert 1e-4 < relative_error(*logits) < 0.03
    with pytest.raises(ValueError, match=r"model\.preprocessor\(x\)"):
        jaxint8.quantize(net, data=[["a b", "b a"]])
