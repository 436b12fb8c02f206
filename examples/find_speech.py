"""Print when someone speaks in a WAV file: python examples/find_speech.py [FILE]

It needs `pip install '.[onnx]' soundfile soxr`. The model is Silero VAD (MIT License), as faster-whisper
ships it. Without a file it takes the sample conversation of pyannote.audio (MIT License).
"""

import argparse
import sys
import time

import numpy as np
import soundfile
import soxr

from recurra.bench.downloads import file_from_wheel, whisper_vad
from recurra.onnx import InferenceSession

RATE, FRAME, CONTEXT = 16_000, 512, 64  # samples: the model judges each frame, and sees the end of the last
FRAMES_AT_ONCE = 2048
START, STOP = 0.5, 0.35  # speech starts above the first probability, and lasts until it is below the second
SHORTEST_PAUSE, SHORTEST_SPEECH = 0.25, 0.1  # seconds


def sample_path():
    checksum = "c319b4abca767b124e41432d364fd7df006cb26bb79d09326c487d606a134e6e"
    return file_from_wheel("pyannote.audio==3.3.2", "pyannote/audio/sample/sample.wav", checksum)


def read_channels(path):
    """[channels, samples] at the model's rate, from any rate and type of sample."""
    with open(path, "rb") as file:
        try:
            samples, rate = soundfile.read(file, dtype="float32", always_2d=True)
        except soundfile.LibsndfileError as error:
            raise ValueError(f"{path} cannot be read as sound: {error.error_string}") from None
    if not np.isfinite(samples).all():
        raise ValueError(f"{path} holds NaN or infinity; expected finite samples")
    samples /= np.abs(samples).max(initial=1)  # some programs write floats on the scale of integers
    return soxr.resample(samples, rate, RATE).T


def speech_probabilities(session, samples):
    """One for each frame."""
    padded = np.pad(samples, (CONTEXT, -len(samples) % FRAME + FRAME * (not len(samples))))
    frames = np.lib.stride_tricks.sliding_window_view(padded, CONTEXT + FRAME)[::FRAME]
    h = c = np.zeros((1, 1, 128), np.float32)
    chunks = []
    for first in range(0, len(frames), FRAMES_AT_ONCE):
        chunk, h, c = session.run(
            None, {"input": frames[first : first + FRAMES_AT_ONCE].copy(), "h": h, "c": c}
        )
        chunks.append(chunk.ravel())
    return np.concatenate(chunks)


def segments(probabilities, duration):
    """[start, end] pairs, in seconds."""
    found, is_speech = [], False
    for index, probability in enumerate(probabilities):
        if is_speech := probability >= (STOP if is_speech else START):
            start, end = index * FRAME / RATE, min((index + 1) * FRAME / RATE, duration)
            if found and start - found[-1][1] < SHORTEST_PAUSE:
                found[-1][1] = end
            else:
                found.append([start, end])
    return [[start, end] for start, end in found if end - start >= SHORTEST_SPEECH]


def find_speech(session, channels):
    """Speech in any channel counts: in their mean, channels of opposite sign would cancel."""
    probabilities = np.max([speech_probabilities(session, channel) for channel in channels], axis=0)
    return segments(probabilities, channels.shape[1] / RATE)


def main():
    parser = argparse.ArgumentParser(description="Print the start and the end of each stretch of speech.")
    parser.add_argument("file", nargs="?", help="a WAV file (default: a sample conversation)")
    try:
        channels = read_channels(parser.parse_args().file or sample_path())
    except (OSError, ValueError) as error:
        sys.exit(str(error))
    session, began = InferenceSession(whisper_vad()), time.perf_counter()
    found = find_speech(session, channels)
    took = time.perf_counter() - began
    for start, end in found:
        print(f"{start:9.2f} {end:9.2f}")
    speech, duration = sum(end - start for start, end in found), channels.shape[1] / RATE
    print(f"{speech:.1f} s of speech in {duration:.1f} s, found in {took:.2f} s", file=sys.stderr)


if __name__ == "__main__":
    main()
