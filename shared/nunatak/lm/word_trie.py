"""A prefix tree of a model's words, which tokens walk, and the cost of spelling other words."""

import math
from collections import Counter
from collections.abc import Sequence

import numpy as np

from nunatak.lm.fixed_point import IMPOSSIBLE, LAST_KEY, ONE, Array, Tables, find
from nunatak.lm.ngram import NgramTable
from nunatak.text.tokenizer import WORD_START, Tokenizer

OUTSIDE, ROOT = 0, 1  # the nodes for "no word begins like this" and "no letters yet"
MAX_DENSE_EDGES = 1 << 24  # a larger table of (node, token) is searched instead of indexed


class Spelling:
    """The probability of a word that the model lacks, given <unk>: that of its letters.

    It falls with length, so that running words together into one unknown word does not pay.
    """

    def __init__(self, words: Sequence[str], tokenizer: Tokenizer) -> None:
        counts = Counter("".join(words))
        total = counts.total() + len(set("".join(tokenizer.symbols)))  # add-one smoothing
        self._unseen = round(-math.log(total) * ONE)
        self._scores = {c: round(math.log((n + 1) / total) * ONE) for c, n in counts.items()}

    def score(self, letters: str) -> int:
        return sum(self._scores.get(letter, self._unseen) for letter in letters)


class WordTrie(Tables):
    """A node per prefix of a word. Any tokens that spell a prefix lead to its node."""

    def __init__(self, word_ids: dict[str, int], ngrams: NgramTable, tokenizer: Tokenizer) -> None:
        self.spelling = Spelling(list(word_ids), tokenizer)
        self._token_count = tokenizer.vocab_size
        pieces = [tokenizer.decode([token]) for token in range(tokenizer.vocab_size)]
        starts_word = [symbol.startswith(WORD_START) for symbol in tokenizer.symbols]

        scores = ngrams.unigram_scores(np.array(list(word_ids.values()))).tolist()
        nodes, lookahead = {"": ROOT}, [IMPOSSIBLE, 0]
        for score, word in sorted(zip(scores, word_ids, strict=True), reverse=True):
            for end in range(len(word), 0, -1):
                if word[:end] in nodes:
                    break
                nodes[word[:end]] = len(lookahead)
                lookahead.append(score)
        words = [ngrams.unknown_id, *(word_ids.get(p, ngrams.unknown_id) for p in nodes)]
        self.word_ids = np.array(words)  # (nodes,) the word that ends there, or <unk>
        self.lookahead = np.array(lookahead)  # (nodes,) the best unigram score of a word below
        self.starts_word = np.array(starts_word)  # (tokens,)
        self.spelling_scores = np.array([self.spelling.score(piece) for piece in pieces])
        self._store_edges(*_edges(nodes, pieces, starts_word), node_count=len(lookahead))

    def _store_edges(self, keys: list[int], targets: list[int], node_count: int) -> None:
        self._edge_keys = None
        if node_count * self._token_count <= MAX_DENSE_EDGES:
            self._edge_targets = np.full(node_count * self._token_count, OUTSIDE)
            self._edge_targets[keys] = targets
        else:
            edge_keys = np.array([-1, *keys, LAST_KEY])
            order = edge_keys.argsort()
            self._edge_keys = edge_keys[order]
            self._edge_targets = np.array([OUTSIDE, *targets, OUTSIDE])[order]

    def walk(self, nodes: Array, tokens: Array) -> Array:
        """The node after each token's letters. A token that starts a word walks from ROOT."""
        keys = nodes * self._token_count + tokens
        edges = keys if self._edge_keys is None else find(self._edge_keys, keys)
        return self._edge_targets.take(edges)


def _edges(
    nodes: dict[str, int], pieces: list[str], starts_word: list[bool]
) -> tuple[list[int], list[int]]:
    keys, targets = [], []
    inner_tokens = {}
    for token, piece in enumerate(pieces):
        if not starts_word[token]:
            inner_tokens[piece] = token
        elif piece in nodes:
            keys.append(ROOT * len(pieces) + token)
            targets.append(nodes[piece])
    longest = max(map(len, inner_tokens))
    for prefix, node in nodes.items():
        for cut in range(max(len(prefix) - longest, 0), len(prefix)):
            if (last := inner_tokens.get(prefix[cut:])) is not None:
                keys.append(nodes[prefix[:cut]] * len(pieces) + last)
                targets.append(node)
    return keys, targets
