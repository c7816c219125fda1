"""Filterbanks of packets against those of the whole recording."""

import numpy as np
import pytest

from nunatak.audio.fbank import FeatureConfig
from nunatak.audio.io import resample
from nunatak.audio.live import LiveFeatures, packet_samples
from nunatak.errors import UserError

RATES = [(16000, 16000), (8000, 16000), (44100, 16000), (48000, 8000), (11025, 22050), (7999, 8000)]


@pytest.mark.parametrize(("rate", "model_rate"), RATES)
@pytest.mark.parametrize("seed", range(4))
def test_no_way_of_cutting_changes_a_frame(rate, model_rate, seed):
    rng, config = np.random.default_rng(seed), FeatureConfig(model_rate)
    length = [1, rate // 30, rate // 2, 2 * rate][seed] + int(rng.integers(100))
    samples = rng.normal(0, 0.1, length).astype(np.float32)
    live, found = LiveFeatures(rate, config), np.zeros((0, 80), np.float32)
    for packet in np.split(samples, np.sort(rng.integers(0, length, 60))):
        live.add(packet)
        if live.frames > len(found) + 9:
            found = np.concatenate([found, live.compute(len(found), live.frames - 9)])
            live.forget_before(len(found))
    live.has_ended = True
    found = np.concatenate([found, live.compute(len(found), live.frames)])
    wanted = config.extract(resample(samples, rate, model_rate))
    np.testing.assert_allclose(found, wanted, atol=1e-5)


def test_pcm_and_channels_become_floats():
    pcm = np.array([[16384, 0], [-32768, -32768]], np.int16)
    for packet in (pcm, pcm.astype(np.int32) << 16, pcm / 32768, [0.25, -1.0]):
        assert packet_samples(packet).mean(axis=0).tolist() == [0.25, -1]


@pytest.mark.parametrize(
    "packet", [b"\0\0", "talk.wav", None, [1, 2], np.zeros((1, 160)), [np.nan], [np.inf], [1e300]]
)
def test_what_is_no_audio_is_refused(packet):
    with pytest.raises(UserError, match="Give floats in"):
        packet_samples(packet)
