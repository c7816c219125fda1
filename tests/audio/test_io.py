import numpy as np
import pytest
import soundfile
from lhotse import Fbank, FbankConfig

from nunatak.audio.fbank import FeatureConfig
from nunatak.audio.io import AudioError, read_audio


def tone(rate, seconds=1.0):
    return (0.4 * np.sin(2 * np.pi * 440 * np.arange(int(rate * seconds)) / rate)).astype("float32")


def pitch_and_level(samples):
    return np.abs(np.fft.rfft(samples, 16000)).argmax(), samples.std()


@pytest.mark.parametrize(
    ("name", "rate", "options"),
    [
        ("a.wav", 8000, {"subtype": "ULAW"}),
        ("a.WAV", 96000, {"subtype": "FLOAT"}),
        ("a é.flac", 44100, {"subtype": "PCM_24"}),
        ("a.mp3", 22050, {}),
        ("a.ogg", 32000, {}),
        ("a.opus", 48000, {"format": "OGG", "subtype": "OPUS"}),
    ],
)
def test_any_format_rate_and_channel_count(tmp_path, name, rate, options):
    soundfile.write(tmp_path / name, np.stack([0 * tone(rate), 2 * tone(rate)], 1), rate, **options)
    assert pitch_and_level(read_audio(tmp_path / name, 16000)) == pytest.approx(
        (440, 0.28), abs=0.02
    )


@pytest.mark.parametrize("kind", ["wav", "flac"])
@pytest.mark.parametrize("fault", ["missing", "empty", "no samples", "junk", "half"])
def test_bad_audio_is_named(tmp_path, kind, fault):
    path = tmp_path / f"a.{kind}"
    soundfile.write(path, tone(16000, 0 if fault == "no samples" else 3), 16000)
    data = path.read_bytes()
    path.write_bytes(
        {"empty": b"", "junk": b"junk", "half": data[: len(data) // 2]}.get(fault, data)
    )
    if fault == "missing":
        path.unlink()
    with pytest.raises(AudioError, match=str(path)):
        read_audio(path, 16000)


@pytest.mark.parametrize("samples", [1, 79, 200, 399, 400, 16037])
def test_features_of_any_length(samples):
    audio = np.random.default_rng(0).normal(0, 0.1, samples).astype("float32")
    features = FeatureConfig().extract(audio)
    assert features.shape == (max(1, (samples + 80) // 160), 80) and np.isfinite(features).all()
    if samples >= 400:
        assert np.array_equal(features, Fbank(FbankConfig(num_mel_bins=80)).extract(audio, 16000))
