"""The shipped transforms, each against its definition."""

import numpy as np
import pytest
import torch

from nunatak.audio.fbank import FeatureConfig
from nunatak.audio.io import read_audio, resample
from nunatak.data.batching.augment import (
    MixNoise,
    SpecAugment,
    frames_at,
    pitch_sources,
    shift_pitch,
)
from nunatak.data.batching.config import AugmentConfig
from nunatak.data.cuts import load_features
from nunatak.data.index import CutIndex


def apply(transform, features, rng):
    """One cut's features (frames, bins) after the transform."""
    drawn = transform.draw(*features.shape, rng)
    stacked = {name: torch.as_tensor(np.array([value])) for name, value in drawn.items()}
    batch = torch.from_numpy(features)[None]
    return transform.apply(batch, torch.tensor([len(features)]), stacked)[0].float().numpy()


@pytest.mark.parametrize("speed", [0.9, 1.1])
def test_speed_on_stored_features_is_close_to_resampling(real_data, speed):
    config, samples = FeatureConfig(), read_audio(real_data / "aishell/BAC009S0724W0121.wav", 16000)
    true = torch.from_numpy(config.extract(resample(samples, round(100 * speed), 100)))
    stored = torch.from_numpy(config.extract(samples))
    times = (torch.arange(len(true)) + 0.5) * len(stored) / len(true) - 0.5
    stretched = frames_at(stored[None], times[None], torch.tensor([len(stored)]))
    ours = shift_pitch(
        stretched, torch.from_numpy(pitch_sources([speed], config.bin_frequencies()))
    )
    assert (ours - true).abs().mean() < 0.55 * (stretched - true).abs().mean()


@pytest.mark.parametrize("seed", range(20))
def test_spec_augment_keeps_to_its_limits(seed):
    rng = np.random.default_rng(seed)
    features = rng.normal(size=(int(rng.choice([1, 7, 300, 3000])), 80)).astype("float32")
    before = features.copy()
    masked = apply(SpecAugment(AugmentConfig(spec_aug_time_warp_factor=0)), features, rng) != before
    assert masked.all(axis=1).mean() <= 0.15 and masked.all(axis=0).sum() <= 2 * 27
    assert apply(SpecAugment(AugmentConfig()), features, rng).shape == features.shape
    assert np.array_equal(features, before)


def test_noise_is_mixed_at_10_to_20_db(prepared):
    cuts = CutIndex([prepared / "data/fbank/librispeech_cuts_train-clean-5.jsonl.gz"])
    rng, speech = np.random.default_rng(0), load_features(cuts[0], cuts.folder_of(0))
    for _ in range(20):
        added = (
            np.exp(apply(MixNoise(cuts, probability=1), speech, rng)).sum() - np.exp(speech).sum()
        )
        assert 9.99 <= 10 * np.log10(np.exp(speech).sum() / added) <= 20.01


def test_two_views_share_their_time_warp_and_have_more_masks_of_their_own():
    ramp = np.arange(400, dtype=np.float32)[:, None].repeat(20, axis=1)
    usual = SpecAugment(AugmentConfig(spec_aug_freq_masks=0, spec_aug_time_share=0.1))
    masked = {1: 0, 2.5: 0}
    for seed in range(20):
        for ratio in masked:
            rng, (warp, masks) = np.random.default_rng(seed), usual.in_two_views(ratio)
            warped = apply(warp, ramp, rng)
            assert (warp.views, masks.views) == (1, 2) and (np.diff(warped[:, 0]) > 0).all()
            first, second = (apply(masks, warped, rng) for _ in range(2))
            assert np.allclose(first[first != warped], warped.mean())
            assert not np.array_equal(first, second)
            masked[ratio] += (first != warped).sum()
    assert masked[2.5] > 1.8 * masked[1]
