"""Finds anchors: exact character n-gram matches between the greedy hypothesis and the transcript.

Anchors split a long alignment into short ones, whatever is unspoken or untranscribed between them.
"""

from bisect import bisect_left
from collections.abc import Sequence

import numpy as np

_LENGTHS = (3, 4, 6, 8, 10, 12, 16, 24, 32, 48)  # candidate n-gram lengths, in characters
_MAX_OCCURRENCES = 8  # A repeated n-gram is matched with at most this number of its occurrences.
_SUPPORT_LETTERS = 150  # An anchor needs consistent neighbours within this distance on each side.


def _hashes(letters: np.ndarray, length: int) -> np.ndarray:
    """The hash of the character n-gram at each position."""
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


def _ngram_length(letters: np.ndarray, starts: np.ndarray) -> int:
    """The shortest n-gram length that is 90 % unique in this text. For Chinese it is small."""
    most = len(np.unique(_hashes(letters, _LENGTHS[-1])[starts]))
    return next(n for n in _LENGTHS if len(np.unique(_hashes(letters, n)[starts])) >= 0.9 * most)


def _longest_chain(values: Sequence[int]) -> list[int]:
    """The indices of the longest increasing subsequence, by patience sorting."""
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
    """Return ordered (word, first token) index pairs. Words and tokens are given as letters."""
    written, word_numbers, word_starts = _letters(words)
    decoded, token_numbers, token_starts = _letters(tokens)
    if not (len(written) and len(decoded)):
        return []
    length = _ngram_length(written, word_starts)
    known, keys = np.unique(_hashes(written, length)[word_starts], return_inverse=True)
    wanted = _hashes(decoded, length)[token_starts]
    wanted_keys = known.searchsorted(wanted).clip(max=len(known) - 1)
    hits = np.flatnonzero(known[wanted_keys] == wanted)

    # Sort the words by their initial n-gram, then by position.
    listed = np.sort(keys * len(keys) + np.arange(len(keys)))
    base = wanted_keys[hits] * len(keys)
    low, high = listed.searchsorted(base), listed.searchsorted(base + len(keys))
    expected = listed.searchsorted(base + hits * len(keys) // len(wanted))
    first = np.maximum(low, np.minimum(expected - _MAX_OCCURRENCES // 2, high - _MAX_OCCURRENCES))
    # A token's candidates are in decreasing order, so an increasing chain takes only one.
    places = first[:, None] + np.arange(_MAX_OCCURRENCES)[::-1]
    rows, columns = np.nonzero(places < high[:, None])
    word, token = listed[places[rows, columns]] % len(keys), hits[rows]
    chain = _longest_chain(word.tolist())
    word, token = word[chain], token[chain]

    is_sure = _has_support(word_starts[word], token_starts[token], length)
    pairs = word_numbers[word[is_sure]].tolist(), token_numbers[token[is_sure]].tolist()
    return list(zip(*pairs, strict=True))


def _has_support(written: np.ndarray, decoded: np.ndarray, length: int) -> np.ndarray:
    """Mark the matches that lie within a matching passage. A chance match stands alone."""
    is_sure = np.ones(len(written), bool)
    before = written.searchsorted(written - length, "right") - 1
    for other in (before, written.searchsorted(written + length)):
        is_sure &= (other >= 0) & (other < len(written))
        other = other.clip(0, len(written) - 1)
        apart, decoded_apart = abs(written[other] - written), abs(decoded[other] - decoded)
        is_sure &= (apart <= _SUPPORT_LETTERS) & (abs(apart - decoded_apart) <= 1 + apart // 8)
    return is_sure
