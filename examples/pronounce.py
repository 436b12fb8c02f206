"""Pronounce English words with a trained GRU encoder and decoder: python examples/pronounce.py [WORD ...]

The network is that of g2p_en, by Kyubyong Park and Jongseok Kim (Apache License 2.0).
"""

import string
import sys
import timeit
import unicodedata

import numpy as np

import recurra
from recurra.bench.downloads import file_from_wheel

WORDS = "recurrent network pronunciation knight through activationist squirrel winograd".split()  # noqa: SIM905
LETTERS = ["<pad>", "<unk>", "</s>", *string.ascii_lowercase]
VOWELS = "AA AE AH AO AW AY EH ER EY IH IY OW OY UH UW"
UNSTRESSED = "B CH D DH F G HH JH K L M N NG P R S SH T TH UW V W Y Z ZH"
ARPABET = sorted([vowel + stress for vowel in VOWELS.split() for stress in "012"] + UNSTRESSED.split())
PHONEMES = ["<pad>", "<unk>", "<s>", "</s>", *ARPABET]
START, STOP, LONGEST = 2, 3, 40


def load_checkpoint():
    checksum = "b8af35e4596d8dd5836dfd3fe9b2ba4f97b9c311efe8879544cbcfcbd566d8c6"
    with np.load(file_from_wheel("g2p_en==2.1.0", "g2p_en/checkpoint20.npz", checksum)) as archive:
        return dict(archive)


def gru_weights(checkpoint, part):
    names = {"weight_ih": "w_ih", "weight_hh": "w_hh", "bias_ih": "b_ih", "bias_hh": "b_hh"}
    return {ours: checkpoint[f"{part}_{theirs}"] for ours, theirs in names.items()}


def letters_of(word):
    return [letter for letter in unicodedata.normalize("NFKD", word.lower()) if letter in LETTERS]


def embed(checkpoint, word):
    return checkpoint["enc_emb"][[LETTERS.index(letter) for letter in [*letters_of(word), "</s>"]]]


def decode(checkpoint, step):
    """Feed each phoneme back into `step` until it gives the end mark."""
    phonemes, last = [], START
    while len(phonemes) < LONGEST:
        h = step(checkpoint["dec_emb"][last : last + 1])
        last = (checkpoint["fc_w"] @ h[0] + checkpoint["fc_b"]).argmax()
        if last == STOP:
            break
        phonemes.append(PHONEMES[last])
    return " ".join(phonemes)


def with_recurra(checkpoint):
    encoder = recurra.RNN.from_weights(gru_weights(checkpoint, "enc"))
    decoder = recurra.RNN.from_weights(gru_weights(checkpoint, "dec")).stream()

    def pronounce(word):
        _, decoder.state = encoder(embed(checkpoint, word)[:, None])
        return decode(checkpoint, decoder)

    return pronounce


def with_numpy(checkpoint):
    encoder, decoder = gru_weights(checkpoint, "enc"), gru_weights(checkpoint, "dec")

    def pronounce(word):
        h = np.zeros((1, 256), np.float32)

        def step(x, weights=decoder):
            nonlocal h
            wx = (x @ weights["weight_ih"].T + weights["bias_ih"]).reshape(3, -1)
            rh = (h @ weights["weight_hh"].T + weights["bias_hh"]).reshape(3, -1)
            r, z = 1 / (1 + np.exp(-wx[:2] - rh[:2]))
            h = (1 - z) * np.tanh(wx[2] + r * rh[2]) + z * h
            return h

        for letter in embed(checkpoint, word):
            step(letter, encoder)
        return decode(checkpoint, step)

    return pronounce


def seconds_per_word(pronounce, words):
    return (
        min(timeit.repeat(lambda: [pronounce(word) for word in words], number=5, repeat=20)) / 5 / len(words)
    )


def main(words):
    checkpoint = load_checkpoint()
    ours, loop = with_recurra(checkpoint), with_numpy(checkpoint)
    for word in words:
        print(f"{word:>16}  {ours(word)}")
        if ours(word) != loop(word):
            sys.exit(f"the NumPy loop gives {loop(word)}")
    fast, slow = seconds_per_word(ours, words), seconds_per_word(loop, words)
    print("\nThe NumPy loop gives the same phonemes.")
    print(f"recurra {fast * 1e6:.0f} us a word, NumPy loop {slow * 1e6:.0f} us: {slow / fast:.1f}x")


if __name__ == "__main__":
    main(sys.argv[1:] or WORDS)
