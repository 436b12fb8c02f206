import importlib
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import soundfile
import soxr

from recurra.onnx import InferenceSession

# Where anyone speaks in the sample, from the turns that pyannote.audio ships beside it.
SPEECH = [[6.69, 7.12], [7.55, 21.49], [21.78, 30.0]]


@pytest.fixture(scope="module")
def example():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(Path(__file__).parents[2] / "examples")
        return importlib.import_module("find_speech")


@pytest.fixture(scope="module")
def session(example):
    return InferenceSession(example.whisper_vad(), take="all")


def test_the_real_model_gives_onnx_runtimes_probabilities(example, session, monkeypatch):
    (samples,) = example.read_channels(example.sample_path())
    expected = example.speech_probabilities(onnxruntime.InferenceSession(example.whisper_vad()), samples)
    monkeypatch.setattr(example, "FRAMES_AT_ONCE", 400)
    np.testing.assert_allclose(example.speech_probabilities(session, samples), expected, rtol=0, atol=1e-4)
    assert any("rnn" in name.lower() or "lstm" in name.lower() for name in session.nodes_taken)


@pytest.mark.parametrize(
    "rate, gains, subtype, container",
    [
        (16_000, [1], "PCM_16", "WAV"),
        (44_100, [1, -1], "PCM_24", "WAVEX"),
        (48_000, [0, 1], "FLOAT", "RF64"),
        (22_050, [32768], "DOUBLE", "WAV"),
        (8_000, [1], "ULAW", "WAV"),
    ],
)
def test_wav_files_as_people_have_them(example, session, tmp_path, rate, gains, subtype, container):
    samples = soxr.resample(*soundfile.read(example.sample_path()), rate)
    soundfile.write(path := tmp_path / "talk.wav", np.outer(samples, gains), rate, subtype, format=container)
    found, times = example.find_speech(session, example.read_channels(path)), np.arange(0, 30, 0.01)
    ours, labelled = (np.searchsorted(np.ravel(each), times) % 2 for each in (found, SPEECH))
    assert (ours == labelled).mean() > 0.97


def test_a_file_without_sound(example, session, tmp_path):
    soundfile.write(path := tmp_path / "empty.wav", np.zeros((0, 2)), 44_100)
    assert example.find_speech(session, example.read_channels(path)) == []
    path.write_text("no sound")
    with pytest.raises(ValueError, match="cannot be read as sound"):
        example.read_channels(path)


@pytest.fixture(scope="module")
def speak(example):
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(Path(example.__file__).parent)
        return importlib.import_module("speak")


def test_a_piper_voice_speaks_as_through_onnx_runtime(example, session, speak, tmp_path):
    assert speak.speak("Hello, world.", tmp_path / "hello.wav") < 1e-4
    (samples,) = example.read_channels(tmp_path / "hello.wav")
    assert (example.speech_probabilities(session, samples) > 0.5).mean() > 0.5


@pytest.mark.parametrize("text, cause", [("...", "no words"), ("Room 101", "'101'"), ("Hi 世界", "'世界'")])
def test_text_that_cannot_be_spoken(speak, text, cause):
    with pytest.raises(ValueError, match=cause):
        speak.phonemes_of(text)
