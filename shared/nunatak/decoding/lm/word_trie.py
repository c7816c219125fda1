"""A prefix tree of a model's words, which tokens walk, and the cost of spelling other words."""

import math
from collections import Counter
from collections.abc import Sequence
from itertools import zip_longest

import numpy as np

from nunatak.decoding.lm.fixed_point import IMPOSSIBLE, LAST_KEY, ONE, Array, Tables, find
from nunatak.decoding.lm.ngram import NgramTable
from nunatak.text.tokenizer import BLANK_ID, WORD_START, Tokenizer
from nunatak.text.words import has_unspaced, is_script_break, split_words

OUTSIDE, ROOT = 0, 1  # The nodes for "no word begins like this" and "no letters yet".
NO_PART = BLANK_ID  # A token has fewer parts than the longest.
MAX_DENSE_EDGES = 1 << 24  # A larger table of (node, part) is searched instead of indexed.


class Spelling:
    """Scores a word that the model lacks by the probability of its letters, given <unk>.

    The score falls with length, so that running words together into one unknown word does not pay.
    """

    def __init__(self, words: Sequence[str], tokenizer: Tokenizer) -> None:
        counts = Counter("".join(words))
        total = counts.total() + len(set("".join(tokenizer.symbols)))  # Add-one smoothing.
        self._unseen = round(-math.log(total) * ONE)
        self._scores = {c: round(math.log((n + 1) / total) * ONE) for c, n in counts.items()}

    def score(self, letters: str) -> int:
        return sum(self._scores.get(letter, self._unseen) for letter in letters)


class WordTrie(Tables):
    """A tree with a node per prefix of a word. Any tokens that spell a prefix lead to its node.

    The tree is walked by *parts*. Most tokens are one part, but a piece such as 今天 has a part
    for each of its words. Part i is the first part of token i, and the later parts follow those.
    """

    def __init__(self, word_ids: dict[str, int], ngrams: NgramTable, tokenizer: Tokenizer) -> None:
        self.spelling = Spelling(list(word_ids), tokenizer)
        self.has_spaces = tokenizer.has_words
        self.has_unspaced = tokenizer.has_unspaced or tokenizer.splits_characters
        # The text does not show where a word such as 天气 ends, so the search must try each place.
        self.needs_breaks = not self.has_spaces or (
            self.has_unspaced and any(len(word) > 1 and has_unspaced(word) for word in word_ids)
        )
        parts, later_parts = _parts(tokenizer)
        self.later_parts = np.array(later_parts)  # (most parts - 1, tokens), or NO_PART.
        self._part_count = len(parts)
        follows_space = [symbol.startswith(WORD_START) for symbol in tokenizer.symbols]
        follows_space += [False] * (len(parts) - len(follows_space))
        # Each of these four has the shape (parts,).
        self.follows_space = np.array(follows_space)
        self.is_unspaced = np.array([has_unspaced(part) for part in parts])
        self.has_letters = np.array([bool(part) for part in parts])
        self.spelling_scores = np.array([self.spelling.score(part) for part in parts])

        scores = ngrams.unigram_scores(np.array(list(word_ids.values()))).tolist()
        nodes, lookahead = {"": ROOT}, [IMPOSSIBLE, 0]
        for score, word in sorted(zip(scores, word_ids, strict=True), reverse=True):
            for end in range(len(word), 0, -1):
                if word[:end] in nodes:
                    break
                nodes[word[:end]] = len(lookahead)
                lookahead.append(score)
        words = [ngrams.unknown_id, *(word_ids.get(p, ngrams.unknown_id) for p in nodes)]
        self.word_ids = np.array(words)  # Each node has the word that ends there, or <unk>.
        self.lookahead = np.array(lookahead)  # Each node has the best unigram score below it.
        keys, targets = _edges(nodes, parts, follows_space)
        self._store_edges(keys, targets, node_count=len(lookahead))

    def _store_edges(self, keys: list[int], targets: list[int], node_count: int) -> None:
        self._edge_keys = None
        if node_count * self._part_count <= MAX_DENSE_EDGES:
            self._edge_targets = np.full(node_count * self._part_count, OUTSIDE)
            self._edge_targets[keys] = targets
        else:
            edge_keys = np.array([-1, *keys, LAST_KEY])
            order = edge_keys.argsort()
            self._edge_keys = edge_keys[order]
            self._edge_targets = np.array([OUTSIDE, *targets, OUTSIDE])[order]

    def walk(self, nodes: Array, parts: Array) -> Array:
        """Return the node after each part's letters. A part that starts a word walks from ROOT."""
        keys = nodes * self._part_count + parts
        edges = keys if self._edge_keys is None else find(self._edge_keys, keys)
        return self._edge_targets.take(edges)


def _parts(tokenizer: Tokenizer) -> tuple[list[str], list[tuple[int, ...]]]:
    """Return each part's text, and a row each for the tokens' second parts, third and so on."""
    split = [split_words(tokenizer.letters([token])) for token in range(tokenizer.vocab_size)]
    later = dict.fromkeys(word for words in split for word in words[1:])
    numbers = {word: i for i, word in enumerate(later, len(split))}
    columns = ([numbers[word] for word in words[1:]] for words in split)
    firsts = [words[0] if words else "" for words in split]
    return [*firsts, *later], list(zip_longest(*columns, fillvalue=NO_PART))


def _edges(
    nodes: dict[str, int], parts: list[str], follows_space: list[bool]
) -> tuple[list[int], list[int]]:
    """Return the key `node * parts + part` of each edge, and the node that it leads to."""
    keys, targets = [], []
    numbers: dict[str, list[int]] = {}
    for number, part in enumerate(parts):
        numbers.setdefault(part, []).append(number)
    longest = max(map(len, numbers))
    for prefix, node in nodes.items():
        is_mixed = has_unspaced(prefix)
        # An empty part is a lone space, which leads from a node to itself.
        last_cut = len(prefix) if is_mixed or not prefix else len(prefix) - 1
        for cut in range(max(len(prefix) - longest, 0), last_cut + 1):
            for number in numbers.get(prefix[cut:], ()):
                is_inside_word = follows_space[number] and cut > 0
                if not is_inside_word or (is_mixed and is_script_break(prefix[:cut], prefix[cut:])):
                    keys.append(nodes[prefix[:cut]] * len(parts) + number)
                    targets.append(node)
    return keys, targets
