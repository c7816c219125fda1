"""Telling when Whisper has made up a text for silence, noise or music."""

import math
import re

import numpy as np

from nunatak.models.whisper.search import Path

_TAG = re.compile(r"\s*(\[[^\]]*\]|\([^)]*\)|[♪\s]+)\W*")  # such as "[music]"
_LOUD = math.log(100)  # A frame within 20 dB of the loudest is loud.
_MAX_FRAMES_PER_TOKEN = 100  # 1 s. Speech has about four tokens in that time.


def is_non_speech(best: Path, text: str, no_speech: float, energy: np.ndarray) -> bool:
    """`no_speech` is the probability of <|nospeech|>, and `energy` each frame's log power.

    That probability is not enough alone: a single word reaches 0.8, and music falls to 0.1.
    """
    is_unsure = best.mean_log_prob < -1
    if no_speech > 0.6 and is_unsure:  # OpenAI's rule
        return True
    if _TAG.fullmatch(text):
        return no_speech > 0.5
    # That rule misses the "Thank you." that Whisper writes for any length of music.
    loud_frames = np.count_nonzero(energy > energy.max() - _LOUD)
    is_sparse = loud_frames > _MAX_FRAMES_PER_TOKEN * len(best.tokens)
    return bool(is_sparse and (is_unsure or (no_speech > 0.5 and best.mean_log_prob < -0.5)))
