"""A new Zipformer must hear the speech from its first step, or it learns slowly."""

import pytest
import torch

from nunatak.models.encoders.zipformer.front_end import FrontEnd


@pytest.mark.parametrize("channels", [16, 128])
@torch.no_grad()
def test_the_output_follows_normalised_features_more_than_the_biases(channels):
    torch.manual_seed(0)
    output = FrontEnd(80, channels, 96)(torch.randn(2, 200, 80), torch.tensor([200, 200]), None)
    assert output.std(dim=1).mean() > 0.5 * output.square().mean().sqrt()
