"""A back-off n-gram model in arrays, which scores many (history, word) pairs at once."""

import logging
import math

import numpy as np
from numpy.typing import NDArray

from nunatak.decoding.lm.arpa import LOG10_ZERO, SENTENCE_END, SENTENCE_START, UNKNOWN_WORD, Arpa
from nunatak.decoding.lm.fixed_point import LAST_KEY, ONE, Array, Tables, find, library

ABSENT = 0  # This node stands for every n-gram that the model lacks. It has no back-off weight.
_FIRST_UNIGRAM = 1

logger = logging.getLogger(__name__)


class NgramTable(Tables):
    """A back-off n-gram model as a trie in arrays, with fixed-point scores.

    Each n-gram is a node, whose number is the place of its key in one sorted array.
    A key is `node of the first n - 1 words * word count + last word`. A history is an array
    (order - 1, ...): the nodes of its last word, of its last two words, and so on.
    """

    def __init__(self, arpa: Arpa) -> None:
        unigram_log_probs, start, self.end_id, self.unknown_id = _complete_unigrams(arpa)
        self._word_count = len(unigram_log_probs)
        self.start_history = [
            ABSENT if i else start + _FIRST_UNIGRAM for i in range(arpa.order - 1)
        ]

        size = _FIRST_UNIGRAM + self._word_count
        capacity = size + sum(len(ngrams.words) for ngrams in arpa.ngrams[1:])
        keys = np.full(capacity + 1, -1, np.int64)
        log_probs, backoffs = np.zeros(capacity, np.int32), np.zeros(capacity, np.int32)
        log_probs[_FIRST_UNIGRAM:size] = np.rint(unigram_log_probs * ONE)
        backoffs[_FIRST_UNIGRAM:][: len(arpa.vocabulary)] = np.rint(arpa.ngrams[0].backoffs * ONE)
        for ngrams in arpa.ngrams[1:]:  # Longer n-grams have larger keys, so the keys stay sorted.
            keys[size] = LAST_KEY
            new_keys, rows = self._sorted_keys(ngrams.words, keys[: size + 1])
            if skipped := len(ngrams.words) - len(rows):
                logger.warning(
                    f"{arpa.path}: skipping {skipped} {ngrams.words.shape[1]}-grams that are "
                    "repeated or whose history is missing"
                )
            place = slice(size, size + len(rows))
            keys[place] = new_keys
            log_probs[place] = np.rint(ngrams.log_probs[rows] * ONE)
            backoffs[place] = np.rint(ngrams.backoffs[rows] * ONE)
            size = place.stop
        keys[size] = LAST_KEY
        self._keys, self._log_probs, self._backoffs = keys[: size + 1], log_probs, backoffs

    def _sorted_keys(
        self, words: NDArray[np.int32], shorter_keys: NDArray[np.int64]
    ) -> tuple[NDArray[np.int64], NDArray[np.intp]]:
        """Return the distinct keys of these n-grams in order, and the row that each came from."""
        keys = words[:, 0].astype(np.int64) + _FIRST_UNIGRAM
        for column in range(1, words.shape[1]):
            if column > 1:
                keys = find(shorter_keys, keys)
            keys *= self._word_count
            keys += words[:, column]
        rows = np.argsort(keys, kind="stable")
        keys = keys[rows]
        keep = keys >= self._word_count  # Smaller keys are children of ABSENT.
        keep[1:] &= keys[1:] != keys[:-1]
        return keys[keep], rows[keep]

    def unigram_scores(self, words: Array) -> Array:
        return self._log_probs.take(words + _FIRST_UNIGRAM)

    def step(self, histories: Array, words: Array) -> tuple[Array, list[Array]]:
        """Return log P(word | history) as int32, and the histories with their words appended."""
        where = library(words).where
        nodes = [words + _FIRST_UNIGRAM]
        scores = self._log_probs.take(nodes[0])
        for history in histories:
            node = find(self._keys, history * self._word_count + words)
            backed_off = scores + self._backoffs.take(history)
            scores = where(node == ABSENT, backed_off, self._log_probs.take(node))
            nodes.append(node)
        return scores, nodes[:-1]

    def end_scores(self, histories: Array) -> Array:
        """Return the score of ending the sentence after each history."""
        words = library(histories).full_like(histories.sum(0), self.end_id)
        return self.step(histories, words)[0]


def _complete_unigrams(arpa: Arpa) -> tuple[NDArray[np.float64], int, int, int]:
    """Return the unigram scores and the ids of <s>, </s> and <unk>, adding any that are missing."""
    log_probs = arpa.ngrams[0].log_probs.tolist()
    zero = (LOG10_ZERO + 1) * math.log(10)
    rarest = min((p for p in log_probs if p > zero), default=zero)
    mark_ids = {word.lower(): i for i, word in enumerate(arpa.vocabulary) if word[0] == "<"}
    for mark, log_prob in ((SENTENCE_START, zero), (SENTENCE_END, 0.0), (UNKNOWN_WORD, rarest)):
        if mark not in mark_ids:
            mark_ids[mark] = len(log_probs)
            log_probs.append(log_prob)
    unknown = mark_ids[UNKNOWN_WORD]
    log_probs[unknown] = max(log_probs[unknown], rarest)  # A closed vocabulary gives it zero.
    return np.array(log_probs), mark_ids[SENTENCE_START], mark_ids[SENTENCE_END], unknown
