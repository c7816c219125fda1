"""Batched features against lhotse's and the plain loader's, and the corpus in memory."""

import os
from dataclasses import replace

import numpy as np
import pytest
import torch
from lhotse import Fbank, FbankConfig

from helpers import last_checkpoint, same_weights, train_here
from nunatak.audio.batched_fbank import change_speed
from nunatak.audio.fbank import FeatureConfig
from nunatak.audio.io import read_audio, resample
from nunatak.data.batching.augment import MixNoise, SpecAugment
from nunatak.data.batching.config import AugmentConfig
from nunatak.data.batching.dataset import SpeechDataset
from nunatak.data.batching.loader import BatchLoader
from nunatak.data.batching.plan import FILLER_BATCH, BatchRequest, Shape
from nunatak.data.batching.reader import CutReader
from nunatak.data.cuts import load_features
from nunatak.data.index import CutIndex

CPU, CONFIG = torch.device("cpu"), FeatureConfig()
TOLERANCE = 0.01  # in the natural log of a bin's energy; storing features rounds by up to 0.016


@pytest.fixture
def cuts(work):
    return CutIndex([work / "data/fbank/librispeech_cuts_train-clean-5.jsonl.gz"])


def request(cuts, rows, speeds=(0.9, 1.0, 1.1), epoch=1):
    rows = np.array(rows)
    shape = Shape(len(rows) + 1, int(cuts.frames[rows].max() / 0.9) + 2)
    return BatchRequest(shape, rows, np.array(speeds)[rows % len(speeds)], epoch)


def load(dataset, *requests, workers=0):
    return list(BatchLoader(dataset, workers, CPU).load(requests))


@pytest.mark.parametrize("rate", [16000, 8000])
def test_real_speech_of_mixed_lengths_and_speeds_matches_lhotse(real_data, rate):
    clips = [read_audio(path, rate) for path in sorted(real_data.glob("aishell/*.wav"))]
    clips += [clips[0][rate : rate + size] for size in (480, 559, 560, 1001)]
    speeds = torch.tensor([90, 100, 110] * 4)[: len(clips)]
    padded = torch.nn.utils.rnn.pad_sequence([*map(torch.from_numpy, clips)], batch_first=True)
    changed = change_speed(padded, torch.tensor([*map(len, clips)]), speeds, (90, 100, 110))
    features = FeatureConfig(rate).extract_batch(*changed)
    frames = [FeatureConfig(rate).num_frames(count) for count in changed[1].tolist()]
    extractor = Fbank(FbankConfig(sampling_rate=rate))
    for row, clip in enumerate(clips):
        wanted = extractor.extract(resample(clip, int(speeds[row]), 100), rate)
        np.testing.assert_allclose(features[row, : frames[row]], wanted, atol=TOLERANCE)


@pytest.mark.parametrize("on_the_fly", [False, True])
@pytest.mark.parametrize("kind", ["masks", "noise", "two views", "no masks", "validation"])
def test_batches_equal_the_plain_ones_whatever_else_is_in_them(cuts, on_the_fly, kind):
    masks = SpecAugment(AugmentConfig(spec_aug_time_warp_factor=10))
    transforms = {
        "masks": [masks],
        "noise": [MixNoise(cuts), masks],
        "two views": masks.in_two_views(2.5),
    }
    dataset = SpeechDataset(
        cuts, CONFIG, transforms=transforms.get(kind, ()), on_the_fly=on_the_fly
    )
    how = {"speeds": (1.0,), "epoch": 0} if kind == "validation" else {}
    requests = [request(cuts, range(7), **how), request(cuts, [5], **how), FILLER_BATCH]
    fast = load(replace(dataset, on_device=True), *requests)
    for got, plain in zip(fast, load(dataset, *requests), strict=True):
        assert (got.ids, got.seconds) == (plain.ids, plain.seconds)
        for name in ("features", "second_view", "feature_lengths", "weights"):
            torch.testing.assert_close(
                getattr(got, name), getattr(plain, name), atol=TOLERANCE, rtol=0
            )
    frames = fast[1].feature_lengths[0]
    among, alone = fast[0].features[5, :frames], fast[1].features[0, :frames]
    torch.testing.assert_close(among, alone, atol=TOLERANCE, rtol=0)


def test_training_on_device_features_follows_the_plain_run(work):
    flags = ["--max-steps", 4, "--on-the-fly-feats", "true", "--optimizer", "sgd"]
    assert train_here(work, *flags, "--device-features", "true", "--num-workers", 1) == 0
    assert train_here(work, *flags, "--exp-dir", work / "plain") == 0
    fast, plain = (last_checkpoint(work / name)["model"] for name in ("exp", "plain"))
    torch.testing.assert_close(fast, plain, atol=1e-4, rtol=0)


def test_unreadable_cuts_are_named_and_the_others_kept(cuts, tmp_path):
    for archive in cuts.folder_of(0).glob("*train*/*.lca"):
        archive.write_bytes(archive.read_bytes()[:-500])
    [batch] = load(SpeechDataset(cuts, CONFIG, on_device=True), request(cuts, [len(cuts) - 1, 0]))
    assert batch.ids == [cuts[0]["id"]] and batch.weights.tolist() == [1, 0, 0]
    assert cuts[len(cuts) - 1]["id"] in batch.unreadable[0]


def test_the_short_way_reads_what_lhotse_reads(cuts):
    reader = CutReader(cuts, CONFIG, audio=False, room=1e9)
    for row in [*range(len(cuts))] * 2:
        features = reader.read(row, cuts[row])
        assert np.array_equal(features, load_features(cuts[row], cuts.folder_of(0)))
        features += 1  # must not reach what is kept


@pytest.mark.parametrize(("room", "is_kept"), [(1e9, True), (1e4, False)])
def test_what_workers_have_read_stays_in_memory_if_all_fits(cuts, room, is_kept):
    dataset = SpeechDataset(cuts, CONFIG, memory_bytes=room)
    requests = [request(cuts, [0, 1]), request(cuts, [2])]
    before = load(dataset, *requests, workers=2)
    for archive in cuts.folder_of(0).glob("*/*.lca"):
        status = archive.stat()  # wiped, with no sign of it in size or time
        archive.write_bytes(bytes(status.st_size))
        os.utime(archive, ns=(status.st_atime_ns, status.st_mtime_ns))
    for first, again in zip(before, load(dataset, *requests), strict=True):
        assert torch.equal(first.features, again.features) == is_kept
        assert bool(again.unreadable) != is_kept
    for archive in cuts.folder_of(0).glob("*/*.lca"):
        archive.write_bytes(b"junk")
    assert all(batch.unreadable for batch in load(dataset, *requests))


@pytest.mark.parametrize("on_the_fly", ["false", "true"])
def test_memory_changes_no_result(work, on_the_fly):
    flags = ["--on-the-fly-feats", on_the_fly, "--max-duration", 40]
    assert train_here(work, *flags) == 0
    assert train_here(work, *flags, "--memory-gb", 0, "--exp-dir", work / "disk") == 0
    assert same_weights(work / "exp", work / "disk")
