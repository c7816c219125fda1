"""Acoustic fingerprints, which find the same audio at any offset, gain, sample rate or codec.

Each frame gets 32 bits: whether the ratio of two neighbouring bands rises over the next frames
(Haitsma and Kalker, 2002). They come from the log-mel features, so no audio is decoded for them.
"""

import functools
import zlib
from collections.abc import Sequence

import numpy as np

from nunatak.audio.fbank import FeatureConfig

VERSION = 1  # Raise this if the bits change their meaning. It is part of each stored file's name.

_LOWEST, _HIGHEST = 200, 3400  # Hz; every sample rate from 8 kHz has this range.
_BAND_WIDTH = 1.5  # in steps between bands, to each side
_SMOOTHING = 4  # frames; this bridges an offset that is no whole number of frames
_LAG = 4  # frames
_FLOOR = 1e-4  # of a frame's strongest band; codecs do not preserve what lies 40 dB below it
_MIN_RISE = 0.02  # in the natural log of power; storage rounds features by less
_MIN_BITS = 4  # A frame with fewer set bits is silence or a steady tone.
_BITS_OF_SPEECH = 32  # typical number of set bits in two frames of speech

# The maximum bit error rate of a match, by the number of frames compared. Unrelated speech has 0.5,
# and half a frame of offset 0.11. Two takes of a digit by one speaker had at least 0.26.
_FRAMES, _DISTANCES = (5, 20, 100), (0.08, 0.18, 0.24)
_MIN_PARTIAL_OVERLAP = 30  # frames, where neither cut holds most of the other
# A synthetic voice says a word the same way each time, so one word that differs rules a match out.
_WORD, _OTHER_WORD_DISTANCE = 25, 0.42
_PASSAGE = 500  # A match of this length in frames counts anywhere in the two cuts.
_MAX_CANDIDATES = 16  # hash hits examined per frame
# Frames at these steps from a hit are compared first, near ones and then far ones.
_SPOT_CHECKS = ((range(-12, 13, 4), 0.33), (range(-128, 129, 8), 0.28))

_SET_BITS = np.array([bin(number).count("1") for number in range(1 << 16)], np.uint8)


def _set_bits(values: np.ndarray) -> np.ndarray:
    return _SET_BITS[values & 0xFFFF] + _SET_BITS[values >> 16]


@functools.cache
def _bands(config: FeatureConfig) -> np.ndarray:
    """Triangular filters (bins, 33) that lie at the same frequencies whatever the sample rate."""
    centres, step = np.linspace(np.log1p(_LOWEST / 700), np.log1p(_HIGHEST / 700), 33, retstep=True)
    mels = np.log1p(config.bin_frequencies() / 700)
    filters = np.maximum(0, 1 - abs(mels[:, None] - centres) / (_BAND_WIDTH * step))
    return (filters / filters.sum(axis=0).clip(min=1e-6)).astype(np.float32)


def fingerprint(features: np.ndarray, config: FeatureConfig) -> np.ndarray:
    """Map log-mel features (frames, bins) to a uint32 for each frame but the last few."""
    power = _bands(config).T @ np.exp(features, dtype=np.float32).T  # (bands, frames)
    frames = max(0, len(features) - _SMOOTHING + 1)
    power = functools.reduce(np.add, (power[:, n : n + frames] for n in range(_SMOOTHING)))
    levels = np.log(power + _FLOOR * power.max(axis=0))
    slopes = levels[1:] - levels[:-1]
    rises = slopes[:, _LAG:] - slopes[:, :-_LAG] > _MIN_RISE
    bits = np.packbits(np.ascontiguousarray(rises.T)).view("<u4")
    bits[_set_bits(bits) < _MIN_BITS] = 0
    if _set_bits(bits).sum() < _FRAMES[1] * _MIN_BITS:
        # The cut is too short or too steady to be recognised, except as an exact copy.
        seed = zlib.crc32(features.round(1).tobytes())
        return np.random.default_rng(seed).integers(1 << 32, size=_FRAMES[1], dtype=np.uint32)
    return bits


def _is_match(first: np.ndarray, second: np.ndarray, shift: int) -> bool:
    """Compare two fingerprints, aligning frame t of `first` with frame t + shift of `second`."""
    shorter = min(len(first), len(second))
    first, second = first[max(0, -shift) :], second[max(0, shift) :]
    first, second = first[: len(second)], second[: len(first)]
    # Dividing by the set bits, and not by all, keeps shared silence from counting as a match.
    errors, evidence = _set_bits(first ^ second), _set_bits(first) + _set_bits(second)
    totals = np.cumsum([errors, evidence], axis=1, dtype=np.int64)

    def distances(frames: int) -> np.ndarray:
        """The bit error rate in each window of length `frames` that is mostly speech."""
        errors, evidence = totals[:, frames:] - totals[:, :-frames]
        is_speech = evidence > frames * _BITS_OF_SPEECH / 2
        return errors[is_speech] / evidence[is_speech]

    frames = totals[1, -1] / _BITS_OF_SPEECH
    is_whole = (
        (frames >= _MIN_PARTIAL_OVERLAP or len(first) >= 0.75 * shorter)
        and totals[0, -1] < np.interp(frames, _FRAMES, _DISTANCES) * totals[1, -1]
        and (distances(_WORD) < _OTHER_WORD_DISTANCE).all()
    )
    return bool(is_whole or (distances(_PASSAGE) < _DISTANCES[-1]).any())


class _Joined:
    """Many fingerprints in one array."""

    def __init__(self, fingerprints: Sequence[np.ndarray]) -> None:
        self.bits = np.concatenate([np.zeros(0, np.uint32), *fingerprints])
        self.starts = np.cumsum([0, *map(len, fingerprints)])

    def __getitem__(self, number: int) -> np.ndarray:
        return self.bits[self.starts[number] : self.starts[number + 1]]

    def locate(self, places: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For each place: its fingerprint's number, and the frames before and after it there."""
        numbers = np.searchsorted(self.starts, places, "right") - 1
        return numbers, places - self.starts[numbers], self.starts[numbers + 1] - 1 - places

    def sorted_keys(self, mask: np.uint32) -> tuple[np.ndarray, np.ndarray]:
        """The masked bits of the frames that are not silent, in order, and their places."""
        places = np.flatnonzero(self.bits & mask)
        packed = np.sort((self.bits[places] & mask).astype(np.uint64) << 32 | places.astype("u8"))
        return (packed >> 32).astype(np.uint32), (packed & 0xFFFFFFFF).astype(np.int64)


class FingerprintIndex:
    """Finds which of its fingerprints share audio with others. It takes 16 bytes a frame."""

    def __init__(self, fingerprints: Sequence[np.ndarray]) -> None:
        self._known = _Joined(fingerprints)
        # A shorter key survives more damage. It is long enough to keep chance hits rare.
        key_bits = min(32, max(22, len(self._known.bits).bit_length() + 8))
        self._mask = np.uint32(((1 << key_bits) - 1) << (32 - key_bits))
        self._keys, self._places = self._known.sorted_keys(self._mask)

    def find(self, fingerprints: Sequence[np.ndarray]) -> dict[int, int]:
        """Map the number of each of `fingerprints` that has a match to the number of that match."""
        asked, known = _Joined(fingerprints), self._known
        keys, places = asked.sorted_keys(self._mask)
        firsts = np.searchsorted(self._keys, keys)
        counts = np.minimum(np.searchsorted(self._keys, keys, "right") - firsts, _MAX_CANDIDATES)
        here = np.repeat(places, counts)
        there = self._places[
            np.repeat(firsts + counts - counts.cumsum(), counts) + np.arange(len(here))
        ]
        numbers, before, after = asked.locate(here)
        others, other_before, other_after = known.locate(there)

        # The frames around each hit rule out nearly all chance hits, at once.
        low, high = -np.minimum(before, other_before), np.minimum(after, other_after)
        hits = np.stack([here, there, low, high, numbers, others, other_before - before])
        for steps, distance in _SPOT_CHECKS:
            here, there, low, high = hits[:4]
            errors, evidence = np.zeros((2, len(here)), np.int32)
            for step in steps:
                inside = (low <= step) & (step <= high)
                first = asked.bits.take(here + step, mode="clip") * inside
                second = known.bits.take(there + step, mode="clip") * inside
                errors += _set_bits(first ^ second)
                evidence += _set_bits(first) + _set_bits(second)
            hits = hits[:, errors <= distance * evidence]
        found: dict[int, int] = {}
        for number, other, shift in sorted(set(zip(*hits[4:].tolist(), strict=True))):
            if number not in found and _is_match(asked[number], known[other], shift):
                found[number] = other
        return found
