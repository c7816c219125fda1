"""Finds the places where the model's own text agrees with the user's, letter for letter.

They divide a long alignment into short ones, whatever lies unspoken or unwritten between them.
"""

from bisect import bisect_left
from collections.abc import Sequence

import numpy as np

_LENGTHS = (3, 4, 6, 8, 10, 12, 16, 24, 32, 48)  # A match has one of these numbers of letters.
_MOST_PLACES = 8  # Letters that the text repeats are matched with at most so many of their places.
_SUPPORT_LETTERS = 150  # A match needs others in step with it, within so many letters on each side.


def _hashes(letters: np.ndarray, length: int) -> np.ndarray:
    """A hash of the `length` letters that begin at each place."""
    padded = np.pad(letters, (0, length)).astype(np.uint64)
    hashes = np.zeros(len(letters), np.uint64)
    for offset in range(length):
        hashes = hashes * np.uint64(1_000_003) + padded[offset : offset + len(letters)]
    return hashes


def _letters(pieces: Sequence[str]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the code points of all pieces, the pieces that have any, and where those begin."""
    sizes = np.fromiter(map(len, pieces), int, len(pieces))
    letters = np.frombuffer("".join(pieces).encode("utf-32-le"), np.uint32)
    return letters, np.flatnonzero(sizes), (np.cumsum(sizes) - sizes)[sizes > 0]


def _telling_length(letters: np.ndarray, starts: np.ndarray) -> int:
    """The fewest letters that mostly tell the places of this text apart. Chinese needs few."""
    most = len(np.unique(_hashes(letters, _LENGTHS[-1])[starts]))
    return next(n for n in _LENGTHS if len(np.unique(_hashes(letters, n)[starts])) >= 0.9 * most)


def _longest_chain(values: Sequence[int]) -> list[int]:
    """The places of the longest subsequence in which `values` rise, by patience sorting."""
    tops: list[int] = []
    top_places: list[int] = []
    before = []
    for place, value in enumerate(values):
        pile = bisect_left(tops, value)
        before.append(top_places[pile - 1] if pile else -1)
        tops[pile : pile + 1], top_places[pile : pile + 1] = [value], [place]
    chain = top_places[-1:]
    while chain and before[chain[-1]] >= 0:
        chain.append(before[chain[-1]])
    return chain[::-1]


def find_anchors(words: Sequence[str], tokens: Sequence[str]) -> list[tuple[int, int]]:
    """Return pairs of a word and the token at which it begins, in order. Both come as letters."""
    written, word_numbers, word_starts = _letters(words)
    heard, token_numbers, token_starts = _letters(tokens)
    if not (len(written) and len(heard)):
        return []
    length = _telling_length(written, word_starts)
    known, keys = np.unique(_hashes(written, length)[word_starts], return_inverse=True)
    wanted = _hashes(heard, length)[token_starts]
    wanted_keys = known.searchsorted(wanted).clip(max=len(known) - 1)
    hits = np.flatnonzero(known[wanted_keys] == wanted)

    # This lists the words by their first letters, and those with the same letters by their place.
    listed = np.sort(keys * len(keys) + np.arange(len(keys)))
    base = wanted_keys[hits] * len(keys)
    low, high = listed.searchsorted(base), listed.searchsorted(base + len(keys))
    expected = listed.searchsorted(base + hits * len(keys) // len(wanted))
    first = np.maximum(low, np.minimum(expected - _MOST_PLACES // 2, high - _MOST_PLACES))
    # A token's places fall from left to right, so that a rising chain can hold only one of them.
    places = first[:, None] + np.arange(_MOST_PLACES)[::-1]
    rows, columns = np.nonzero(places < high[:, None])
    word, token = listed[places[rows, columns]] % len(keys), hits[rows]
    chain = _longest_chain(word.tolist())
    word, token = word[chain], token[chain]

    is_sure = _has_support(word_starts[word], token_starts[token], length)
    pairs = word_numbers[word[is_sure]].tolist(), token_numbers[token[is_sure]].tolist()
    return list(zip(*pairs, strict=True))


def _has_support(written: np.ndarray, heard: np.ndarray, length: int) -> np.ndarray:
    """Mark the matches that lie within a matching passage. A chance match stands alone."""
    is_sure = np.ones(len(written), bool)
    before = written.searchsorted(written - length, "right") - 1
    for other in (before, written.searchsorted(written + length)):
        is_sure &= (other >= 0) & (other < len(written))
        other = other.clip(0, len(written) - 1)
        apart, heard_apart = abs(written[other] - written), abs(heard[other] - heard)
        is_sure &= (apart <= _SUPPORT_LETTERS) & (abs(apart - heard_apart) <= 1 + apart // 8)
    return is_sure
