"""Speak a sentence with a Piper voice, through ONNX Runtime and through recurra.

    python examples/speak.py "Hello, world." hello.wav

The voice is en_US-ljspeech-medium from rhasspy/piper-voices. Words become phonemes through the network of
pronounce.py, so the text must be English, with numbers written out.
"""

# ruff: noqa: RUF001
import argparse
import json
import re
import statistics
import time
import wave

import numpy as np
import onnxruntime
import pronounce

import recurra.onnx
from recurra.bench.downloads import piper_voice

SENTENCE = "Changing one import makes this voice speak sooner, and it says just the same."
# The phonemes of pronounce.py in the International Phonetic Alphabet, which the voice reads
IPA = {
    "AA": "ɑː", "AE": "æ", "AH": "ʌ", "AH0": "ə", "AO": "ɔː", "AW": "aʊ", "AY": "aɪ", "EH": "ɛ", "ER": "ɜː",
    "ER0": "ɚ", "EY": "eɪ", "IH": "ɪ", "IY": "iː", "IY0": "i", "OW": "oʊ", "OY": "ɔɪ", "UH": "ʊ", "UW": "uː",
    "CH": "tʃ", "DH": "ð", "G": "ɡ", "HH": "h", "JH": "dʒ", "NG": "ŋ", "R": "ɹ", "SH": "ʃ", "TH": "θ",
    "Y": "j", "ZH": "ʒ",
}  # fmt: skip
STRESSES = {"1": "ˈ", "2": "ˌ"}
START, BLANK, END = "^", "_", "$"
TIMED_RUNS = 5


def in_ipa(phoneme):
    bare = phoneme.rstrip("012")
    return STRESSES.get(phoneme[-1], "") + IPA.get(phoneme, IPA.get(bare, bare.lower()))


def phonemes_of(text):
    if digits := re.search(r"\d+", text):
        raise ValueError(f"the text has {digits[0]!r}; expected numbers written as words")
    spell = pronounce.with_recurra(pronounce.load_checkpoint())
    words = re.findall(r"([^\W_]+(?:['\u2019][^\W_]+)*)[^\w,.;:!?]*([,.;:!?]?)", text)
    if foreign := [word for word, _ in words if not pronounce.letters_of(word)]:
        raise ValueError(f"the text has {foreign[0]!r}; expected English words")
    if not words:
        raise ValueError("the text has no words")
    return " ".join("".join(map(in_ipa, spell(word).split())) + mark for word, mark in words)


def feeds_for(phonemes, settings, slowness=1.0):
    """The voice's noise is off, so that both sessions say exactly the same."""
    symbols = BLANK.join([START, *phonemes, END])
    ids = np.array([[number for symbol in symbols for number in settings["phoneme_id_map"][symbol]]])
    return {"input": ids, "input_lengths": np.array(ids.shape[1:]), "scales": np.float32([0, slowness, 0])}


def seconds_to_speak(session, phonemes, settings):
    """Each run is a little slower in its speech, and so has a new length, as a new sentence would."""
    times = []
    for run in range(1, TIMED_RUNS + 1):
        feeds, start = feeds_for(phonemes, settings, 1 + run / 100), time.perf_counter()
        session.run(None, feeds)
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def write_wav(path, samples, rate):
    with open(path, "wb") as file, wave.open(file, "wb") as sound:
        sound.setparams((1, 2, rate, 0, "NONE", ""))
        sound.writeframes(np.round(samples.clip(-1, 1) * 32767).astype(np.int16).tobytes())


def speak(text, path):
    """Returns the difference between the two waveforms, by norm."""
    phonemes, (model, settings_path) = phonemes_of(text), piper_voice()
    settings = json.loads(settings_path.read_text(encoding="utf-8"))
    samples, seconds = {}, {}
    for name, library in {"ONNX Runtime": onnxruntime, "recurra": recurra.onnx}.items():
        session = library.InferenceSession(model)  # the one line that differs
        samples[name] = session.run(None, feeds_for(phonemes, settings))[0].ravel()
        seconds[name] = seconds_to_speak(session, phonemes, settings)
        print(f"{name:<13} {1e3 * seconds[name]:6.1f} ms")
    ours, theirs, rate = samples["recurra"], samples["ONNX Runtime"], settings["audio"]["sample_rate"]
    write_wav(path, ours, rate)
    difference = np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)
    ratio = seconds["ONNX Runtime"] / seconds["recurra"]
    print(f"{ratio:.1f}x; the waveforms differ by {difference:.0e} of their norm")
    print(f"{len(ours) / rate:.1f} s of speech are in {path}")
    return difference


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Speak a sentence into a WAV file.")
    parser.add_argument("text", nargs="?", default=SENTENCE)
    parser.add_argument("path", nargs="?", default="speech.wav")
    arguments = parser.parse_args()
    try:
        speak(arguments.text, arguments.path)
    except (ValueError, OSError) as error:
        parser.exit(2, f"speak.py: {error}\n")
