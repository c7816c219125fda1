"""The figures are whisper-tiny's, before and after tuning."""

import numpy as np
import pytest

from nunatak.decoding.whisper.non_speech import is_non_speech
from nunatak.models.whisper.search import Path


@pytest.mark.parametrize(
    ("text", "tokens", "mean", "no_speech", "loud_seconds", "wanted"),
    [
        ("you", 1, -0.57, 0.94, 12, True),  # digital silence
        ("Thank you.", 3, -1.4, 0.09, 25, True),  # music
        ("[music]", 3, -0.8, 0.75, 2, True),
        ("[laughter]", 3, -0.3, 0.1, 2, False),  # a tag that the labels taught
        ("[noise] good morning", 5, -0.3, 0.6, 2, False),
        ("one", 1, -0.11, 0.64, 5, False),  # a clear word over steady noise
        ("for.", 2, -1.16, 0.58, 0.3, False),  # an unclear word in a long silence
        ("the code is the apostle", 5, -1.03, 0.19, 2, False),  # at 0 dB SNR
    ],
)
def test_only_made_up_text_is_dropped(text, tokens, mean, no_speech, loud_seconds, wanted):
    energy = np.where(np.arange(2500) < 100 * loud_seconds, 0.0, -10.0)
    best = Path(tuple(range(tokens)), mean * (tokens + 1))
    assert is_non_speech(best, text, no_speech, energy) is wanted
