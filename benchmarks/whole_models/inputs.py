"""Inputs that need no data set. Every row is full, so that nobody gains by skipping padding.

The text is Python's help topics. The speech is that text, synthesized by eSpeak NG from the
espeakng-loader package. Calibration and evaluation share no paragraph and no voice.
"""

import ctypes
from collections.abc import Callable, Sequence

import numpy as np

from benchmarks.whole_models.subject import Batch
from examples.models._pydoc_text import texts

_VOICES = {False: ("en-us", "en+f3", "en-029", "en-us+f2"), True: ("en+m3", "en-us+f4")}
_WORDS_IN_A_CLIP = 150  # About 50 seconds' worth.
_SYNCHRONOUS = 2  # eSpeak's AUDIO_OUTPUT_SYNCHRONOUS: samples go to a callback.
_UTF8 = 1


def token_batches(
    tokenize: Callable[..., Batch], rows: int, length: int, count: int, held_out: bool
) -> list[Batch]:
    # A word is at least one token, so `length` words fill a row.
    passages = _passages(rows * count, length, held_out)
    batches = [tokenize(passages[at : at + rows], length) for at in range(0, rows * count, rows)]
    if not all(mask.all() for _, mask in batches):
        raise RuntimeError(f"A passage of {length} words gave fewer than {length} tokens")
    return batches


def speech(samples: int, rate: int, held_out: bool) -> list[np.ndarray]:
    """One clip [1, samples] in [-1, 1] for each voice."""
    from scipy.signal import resample_poly

    voices = _VOICES[held_out]
    spoken, spoken_rate = _speak(_passages(len(voices), _WORDS_IN_A_CLIP, held_out), voices)
    clips = [resample_poly(clip / 2**15, rate, spoken_rate)[None, :samples] for clip in spoken]
    if any(clip.size < samples for clip in clips):
        raise RuntimeError(f"eSpeak NG spoke for less than {samples / rate:.0f} seconds")
    return clips


def _passages(count: int, length: int, held_out: bool) -> list[str]:
    """Runs of `length` words, spread evenly over the text. They overlap if it is too short."""
    words = texts()[held_out].split()
    starts = np.linspace(0, len(words) - length, count, dtype=int)
    return [" ".join(words[start : start + length]) for start in starts]


def _speak(passages: Sequence[str], voices: Sequence[str]) -> tuple[list[np.ndarray], int]:
    import espeakng_loader

    chunks: list[bytes] = []

    @ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p)
    def collect(samples: int | None, count: int, events: int | None) -> int:
        if samples:
            chunks.append(ctypes.string_at(samples, 2 * count))
        return 0

    espeak = ctypes.CDLL(espeakng_loader.get_library_path())
    rate = espeak.espeak_Initialize(_SYNCHRONOUS, 0, espeakng_loader.get_data_path().encode(), 0)
    espeak.espeak_ng_SetRandSeed(ctypes.c_long(0))  # Its noise is otherwise seeded by the clock.
    espeak.espeak_SetSynthCallback(collect)
    clips = []
    for passage, voice in zip(passages, voices, strict=True):
        if espeak.espeak_SetVoiceByName(voice.encode()):
            raise RuntimeError(f"eSpeak NG has no voice {voice!r}")
        text = passage.encode()
        espeak.espeak_Synth(text, ctypes.c_size_t(len(text) + 1), 0, 0, 0, _UTF8, None, None)
        clips.append(np.frombuffer(b"".join(chunks), np.int16))
        chunks.clear()
    return clips, rate
