"""Which channels hold speech of their own."""

import numpy as np
import pytest
from scipy.signal import fftconvolve

from nunatak.audio.channels import ChannelComparison
from nunatak.audio.io import read_audio
from nunatak.audio.windows import array_sound

RATE = 16000


@pytest.fixture(scope="module")
def voices(real_data):
    """Two readers, for 4 s each."""
    paths = min(real_data.glob("LJSpeech-1.1/wavs/*")), min(real_data.glob("mls/**/*.opus"))
    clips = [read_audio(path, RATE)[: 4 * RATE] for path in paths]
    return [0.05 * clip / clip.std() for clip in clips]


def in_room(samples, seed):
    response = np.random.default_rng(seed).normal(0, 0.04, 8000) * np.logspace(0, -3, 8000)
    response[0] = 1
    return fftconvolve(np.roll(samples, 40 * seed), response)[: len(samples)]


def hiss(samples):
    return np.random.default_rng(0).normal(0, 0.02, len(samples))


CASES = {
    "dual mono": (lambda a, b: [a, a], ["mix"]),
    "panned, in opposite phase": (lambda a, b: [a, -0.1 * a], ["mix"]),
    "two microphones": (lambda a, b: [in_room(np.r_[a, b], seed) for seed in (1, 2)], ["mix"]),
    "one is noisy": (lambda a, b: [a, a + hiss(a)], ["mix"]),
    "all are silent": (lambda a, b: [0 * a, 0 * a], ["mix"]),
    "one is silent": (lambda a, b: [0 * a, a], [1]),
    "one has only noise": (lambda a, b: [a, hiss(a)], [0]),
    "at once": (lambda a, b: [a, b], [0, 1]),
    "a word each": (lambda a, b: [a[:8000], b[16000:24000]], [0, 1]),
    "a faint far end": (lambda a, b: [a, 0.02 * b], [0, 1]),
    "turns with crosstalk": (lambda a, b: [np.r_[a, 0.1 * b], np.r_[0.1 * a, b]], [0, 1]),
    "a late answer": (
        lambda a, b: [np.r_[np.tile(a, 15), 0 * b], np.r_[np.tile(0 * a, 15), b]],
        [0, 1],
    ),
    "four tracks": (lambda a, b: [0.5 * a, 0 * a, b, a], [2, 3]),
}


@pytest.mark.parametrize("case", CASES)
def test_each_source_of_speech_gets_one_channel(voices, case):
    make, wanted = CASES[case]
    assert array_sound(np.stack(make(*voices)), RATE).channels(None) == wanted


def test_the_size_of_the_blocks_changes_nothing(voices):
    samples, whole, parts = np.stack(voices), *(ChannelComparison(RATE, 2) for _ in range(2))
    whole.add(samples)
    for block in np.split(samples, np.sort(np.random.default_rng(0).integers(0, 4 * RATE, 90)), 1):
        parts.add(block)
    np.testing.assert_array_equal(parts._sums, whole._sums)
