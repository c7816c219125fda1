"""Acoustic fingerprints find the same speech in any disguise, and nothing else."""

import io

import numpy as np
import pytest
import soundfile

from nunatak.audio.fbank import FeatureConfig
from nunatak.audio.io import read_audio, resample
from nunatak.data.fingerprint import FingerprintIndex, fingerprint


def bits(samples, rate=16000):
    config = FeatureConfig(rate)
    return fingerprint(config.extract(samples.astype(np.float32)), config)


def through_mp3(samples):
    soundfile.write(encoded := io.BytesIO(), samples, 16000, format="MP3")
    return soundfile.read(io.BytesIO(encoded.getvalue()))[0]


@pytest.fixture(scope="module")
def speech(real_data):
    paths = [real_data / f"LJSpeech-1.1/wavs/LJ001-000{number}.wav" for number in (1, 3, 4, 5)]
    return [read_audio(path, 16000) for path in paths]


def test_any_stretch_of_a_second_is_found_at_any_offset(speech):
    rng, index = np.random.default_rng(0), FingerprintIndex(list(map(bits, speech[:2])))
    sources = rng.integers(4, size=60).tolist()
    firsts = [rng.integers(len(speech[source]) - 16000) for source in sources]
    excerpts = [bits(speech[s][n : n + 16000]) for s, n in zip(sources, firsts, strict=True)]
    assert index.find(excerpts) == {n: source for n, source in enumerate(sources) if source < 2}


def test_gain_rate_codec_and_surroundings_do_not_matter(speech):
    clip, other, third = speech[:3]
    copies = [
        bits(0.05 * clip),
        bits(resample(clip, 16000, 8000), 8000),
        bits(through_mp3(clip)),
        bits(np.concatenate([other, clip, third])),
        bits(np.concatenate([clip[-16_040:], other])),
        bits(np.concatenate([other, clip[20_000:120_000], third])),
    ]
    assert FingerprintIndex([bits(clip)]).find(copies) == dict.fromkeys(range(6), 0)


def test_other_takes_of_a_digit_by_the_same_speaker_are_other_audio(real_data):
    paths = sorted(real_data.glob("fsdd/recordings/[06]_[jt]*.wav"))
    takes = [bits(read_audio(path, 8000), 8000) for path in paths]
    assert len(takes) == 200
    assert FingerprintIndex(takes[:-1:2]).find([*takes[1::2], takes[6]]) == {100: 3}


def test_silence_and_tones_match_only_their_copies(speech):
    def tone(frequency):
        return 0.3 * np.sin(2 * np.pi * frequency * np.arange(16000) / 16000)

    padded = [np.pad(clip[16000:20_000], 48_000) for clip in speech]
    index = FingerprintIndex(list(map(bits, [tone(400), padded[0], speech[0][8000:8300]])))
    asked = [tone(500), np.zeros(16000), padded[1], tone(400), padded[0], speech[0][8000:8300]]
    assert index.find(list(map(bits, asked))) == {3: 0, 4: 1, 5: 2}
