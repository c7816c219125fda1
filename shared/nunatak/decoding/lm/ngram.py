"""A back-off n-gram model as a state machine in one array, which `beam/scorers.py` steps."""

import logging
import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nunatak.decoding.lm.arpa import LOG10_ZERO, SENTENCE_END, SENTENCE_START, UNKNOWN_WORD, Arpa

NO_HISTORY, FIRST_UNIGRAM = 0, 1  # The root of the trie, and the node of word 0.
NGRAM = np.dtype(
    [
        ("word", "i4"),  # the n-gram's last word
        ("log_prob", "f4"),  # nats, as is the back-off weight
        ("backoff", "f4"),
        ("first_child", "i4"),  # Children are sorted by word, and end where the next node's begin.
        ("suffix", "i4"),  # the longest proper suffix that the model has, to which it backs off
    ]
)
_LAST_KEY = np.iinfo(np.int64).max

logger = logging.getLogger(__name__)


class NgramTable(NamedTuple):
    """A trie with a node for each n-gram. An LM state is the node of the longest known history."""

    nodes: NDArray[np.void] = np.zeros(0, NGRAM)
    start_state: int = NO_HISTORY
    end_word: int = 0
    unknown_word: int = 0


def make_ngram_table(arpa: Arpa) -> NgramTable:
    unigram_log_probs, start, end, unknown = _complete_unigrams(arpa)
    word_count = len(unigram_log_probs)
    size = FIRST_UNIGRAM + word_count
    nodes = np.zeros(size + sum(len(ngrams.words) for ngrams in arpa.ngrams[1:]) + 1, NGRAM)
    # A node's key is `parent node * word count + last word`, and nodes are in the order of keys.
    keys = np.full(len(nodes), _LAST_KEY)
    keys[:size] = np.arange(size) - FIRST_UNIGRAM
    nodes["log_prob"][FIRST_UNIGRAM:size] = unigram_log_probs
    if arpa.order > 1:
        nodes["backoff"][FIRST_UNIGRAM:][: len(arpa.vocabulary)] = arpa.ngrams[0].backoffs
    for order, ngrams in enumerate(arpa.ngrams[1:], 2):
        new_keys, rows = _sorted_keys(ngrams.words, keys[: size + 1], word_count)
        if skipped := len(ngrams.words) - len(rows):
            logger.warning(
                f"{arpa.path}: skipping {skipped} {order}-grams that are repeated or whose "
                "history is missing"
            )
        new = slice(size, size + len(rows))
        nodes["suffix"][new] = _suffixes(new_keys, keys[: size + 1], nodes["suffix"], word_count)
        keys[new], nodes["log_prob"][new], size = new_keys, ngrams.log_probs[rows], new.stop
        if order < arpa.order:
            nodes["backoff"][new] = ngrams.backoffs[rows]
    nodes, keys = nodes[: size + 1], keys[: size + 1]  # One more ends the last node's children.
    nodes["word"] = keys % word_count
    nodes["first_child"] = keys.searchsorted(np.arange(size + 1) * word_count)
    return NgramTable(nodes, start + FIRST_UNIGRAM, end, unknown)


def _find(sorted_keys: NDArray[np.int64], keys: NDArray[np.int64]) -> NDArray[np.intp]:
    """The node of each key, or NO_HISTORY if the model lacks it."""
    nodes = sorted_keys.searchsorted(keys)
    return nodes * (sorted_keys[nodes] == keys)


def _sorted_keys(
    words: NDArray[np.int32], shorter_keys: NDArray[np.int64], word_count: int
) -> tuple[NDArray[np.int64], NDArray[np.intp]]:
    """The distinct keys of these n-grams in order, and the row that each came from."""
    parents = words[:, 0].astype(np.int64) + FIRST_UNIGRAM
    for column in words.T[1:-1]:
        parents = _find(shorter_keys, parents * word_count + column) * (parents != NO_HISTORY)
    keys, rows = np.unique(parents * word_count + words[:, -1], return_index=True)
    has_history = keys >= word_count
    return keys[has_history], rows[has_history]


def _suffixes(
    keys: NDArray[np.int64],
    shorter_keys: NDArray[np.int64],
    shorter_suffixes: NDArray[np.int32],
    word_count: int,
) -> NDArray[np.intp]:
    """Back off from each n-gram's history until its last word is found, at worst as a unigram."""
    histories, words = np.divmod(keys, word_count)
    suffixes, missing = np.zeros_like(keys), np.arange(len(keys))
    while len(missing):
        histories[missing] = shorter_suffixes[histories[missing]]
        suffixes[missing] = _find(shorter_keys, histories[missing] * word_count + words[missing])
        missing = missing[suffixes[missing] == NO_HISTORY]
    return suffixes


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
