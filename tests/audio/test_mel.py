import numpy as np
import pytest
import torch

from nunatak.audio.io import read_audio
from nunatak.audio.mel import MelConfig, griffin_lim


@pytest.mark.parametrize("rate", [8000, 16000, 22050, 24000, 44100, 48000])
def test_tone_lands_in_its_bin_and_comes_back_at_its_pitch_and_level(rate):
    config = MelConfig.for_rate(rate)
    tone = 0.3 * np.sin(2 * np.pi * 1000 * np.arange(rate // 2) / rate, dtype=np.float32)
    mel = config.extract(tone)
    assert mel.shape == (config.num_frames(len(tone)), 80)
    assert config.bin_frequencies()[mel.mean(axis=0).argmax()] == pytest.approx(1000, abs=35)
    back = griffin_lim(torch.from_numpy(mel), config, 8)
    assert config.num_frames(len(back)) == len(mel)
    assert np.abs(np.fft.rfft(back)).argmax() * rate / len(back) == pytest.approx(1000, abs=35)
    assert back.std() == pytest.approx(tone.std(), rel=0.25)


def test_griffin_lim_restores_the_spectrogram_of_real_speech(real_data):
    config = MelConfig()
    mel = config.extract(read_audio(real_data / "LJSpeech-1.1/wavs/LJ001-0002.wav", 22050))
    random_phase, estimated = (
        np.abs(config.extract(griffin_lim(torch.from_numpy(mel), config, n)) - mel).mean()
        for n in (0, 32)
    )
    assert estimated < 0.15 < random_phase / 3


@pytest.mark.parametrize("value", [0.0, -1e4, 1e4, np.nan, np.inf])
@pytest.mark.parametrize("frames", [1, 5])
def test_any_frames_give_samples_that_fit_a_wav_file(value, frames):
    samples = griffin_lim(torch.full((frames, 80), value), MelConfig(), 2)
    assert len(samples) and np.abs(samples).max() <= 1


def test_silence_and_one_sample_are_finite():
    assert np.isfinite(MelConfig().extract(np.zeros(1, np.float32))).all()
