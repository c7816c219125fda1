"""--spec-aug-style lhotse against lhotse's SpecAugment, as icefall sets it up."""

import lhotse.dataset
import numpy as np
import pytest
import torch
from lhotse.utils import fix_random_seed

from nunatak.data.batching.augment import SpecAugment
from nunatak.data.batching.config import AugmentConfig


@pytest.mark.parametrize("frames", [200, 700])
def test_as_many_cuts_frames_and_bins_change_as_in_lhotse(frames):
    fix_random_seed(0)
    ramp = torch.linspace(0, 2, frames)[:, None] + torch.linspace(0, 9, 80)
    features, rng = ramp.expand(200, -1, -1), np.random.default_rng(0)
    ours = SpecAugment(AugmentConfig(spec_aug_style="lhotse"))
    draws = [ours.draw(frames, 80, rng) for _ in features]
    drawn = {name: torch.tensor(np.stack([each[name] for each in draws])) for name in draws[0]}

    def shares(x):
        is_kept = (x - ramp).abs().amax(dim=(1, 2)) < 1e-4
        is_warped = ((x - ramp).abs() > 1e-4).float().mean(dim=(1, 2)) > 0.7
        are_masked = [x.std(dim=axis) < 1e-4 for axis in (1, 2)]
        return [float(each.float().mean()) for each in (is_kept, is_warped, *are_masked)]

    found = shares(ours.apply(features.clone(), torch.full((200,), frames), drawn))
    assert found == pytest.approx(
        shares(lhotse.dataset.SpecAugment()(features.clone())), rel=0.2, abs=0.04
    )
