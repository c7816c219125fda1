"""Batches that are made or copied on a GPU equal those of the workers."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from nunatak.audio.fbank import FeatureConfig
from nunatak.data.batching.augment import MixNoise, SpecAugment
from nunatak.data.batching.config import AugmentConfig
from nunatak.data.batching.dataset import SpeechDataset
from nunatak.data.batching.loader import BatchLoader
from nunatak.data.batching.plan import Planner, PlanSettings
from nunatak.data.index import CutIndex
from nunatak.runtime.precision import PrecisionConfig

DEVICE = torch.device("cuda")
BUSY_SIZE = 4096 if torch.version.cuda else 4  # Only a real GPU has streams that can race.


@pytest.mark.slow
@pytest.mark.parametrize("on_the_fly", [False, True])
@pytest.mark.parametrize("on_device", [False, True])
def test_batches_arrive_whole_while_the_gpu_is_busy(work, on_device, on_the_fly):
    PrecisionConfig().tune(DEVICE, few_shapes=True)  # as in training, with TF32
    cuts = CutIndex([work / "data/fbank/librispeech_cuts_train-clean-5.jsonl.gz"])
    planner = Planner(cuts.frames, np.ones(len(cuts)), PlanSettings(800, 3, (0.9, 1.0, 1.1)))
    requests = planner.plan(1).deal(0, 0, 1, 1)
    augmentation = AugmentConfig(spec_aug_time_warp_factor=10)
    transforms = [MixNoise(cuts), SpecAugment(augmentation)]
    plain = SpeechDataset(cuts, FeatureConfig(), transforms=transforms, on_the_fly=on_the_fly)
    busy, arrived = torch.randn(BUSY_SIZE, BUSY_SIZE, device=DEVICE), []
    loader = BatchLoader(replace(plain, on_device=on_device), 2, DEVICE)
    loader.overlap_copies()
    for batch in loader.load(requests):
        for _ in range(20):  # a batch whose memory is given away too soon changes meanwhile
            busy @ busy
        arrived.append(batch.features.clone())
    for features, request in zip(arrived, requests, strict=True):
        wanted = plain[request].features
        torch.testing.assert_close(features.cpu(), wanted, rtol=0, atol=0.02)
