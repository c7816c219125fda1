"""A prefix tree of a word LM's vocabulary, which tokens walk, and the cost of unknown words."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nunatak.decoding.lm.ngram import FIRST_UNIGRAM, NgramTable
from nunatak.text.tokenizer import WORD_START, Tokenizer
from nunatak.text.words import has_unspaced, is_script_break, split_words

OUTSIDE, ROOT = 0, 1  # The nodes for "no word begins like this" and "no letters yet".
NO_PART = -1
NODE = np.dtype(
    [
        ("word", "i4"),  # the word that ends here, or <unk>
        ("lookahead", "f4"),  # the best unigram score at or below this node
        ("first_edge", "i4"),  # Edges are sorted by part, and end where the next node's begin.
    ]
)
EDGE = np.dtype([("part", "i4"), ("target", "i4")])
PART = np.dtype(
    [("spelling", "f4"), ("follows_space", "?"), ("is_unspaced", "?"), ("has_letters", "?")]
)


class WordTrie(NamedTuple):
    """A tree with a node per prefix of a word. Any tokens that spell a prefix lead to its node.

    The tree is walked by *parts*. Most tokens are one part, but a piece such as 今天 has a part
    for each of its words. Part i is the first part of token i, and the later parts follow those.
    """

    nodes: NDArray[np.void] = np.zeros(0, NODE)
    edges: NDArray[np.void] = np.zeros(0, EDGE)
    parts: NDArray[np.void] = np.zeros(0, PART)
    later_parts: NDArray[np.int32] = np.zeros((0, 0), np.int32)  # (tokens, most parts - 1)
    has_spaces: bool = True
    # The text does not show where a word such as 天气 ends, so the search must try each place.
    needs_breaks: bool = False


def spelling_model(words: Sequence[str], tokenizer: Tokenizer) -> Callable[[str], float]:
    """The log-probability of an unknown word's letters, by their frequency in the vocabulary.

    It falls with length, so that running words together into one unknown word does not pay.
    """
    counts = Counter("".join(words))
    total = counts.total() + len(set("".join(tokenizer.symbols)))  # add-one smoothing
    return lambda letters: sum(math.log((counts[letter] + 1) / total) for letter in letters)


def make_word_trie(word_ids: dict[str, int], ngrams: NgramTable, tokenizer: Tokenizer) -> WordTrie:
    texts, later_parts = _parts(tokenizer)
    follows_space = [symbol.startswith(WORD_START) for symbol in tokenizer.symbols]
    follows_space += [not text for text in texts[tokenizer.vocab_size :]]
    spelling = spelling_model(list(word_ids), tokenizer)
    parts = [
        (spelling(text), follows, has_unspaced(text), bool(text))
        for text, follows in zip(texts, follows_space, strict=True)
    ]

    scores = ngrams.nodes["log_prob"][FIRST_UNIGRAM:][list(word_ids.values())].tolist()
    prefixes, unknown = {"": ROOT}, ngrams.unknown_word
    rows = [(unknown, -math.inf, 0), (unknown, 0.0, 0)]
    for score, word in sorted(zip(scores, word_ids, strict=True), reverse=True):
        for end in range(len(word), 0, -1):
            if word[:end] in prefixes:
                break
            prefixes[word[:end]] = len(rows)
            rows.append((word_ids.get(word[:end], unknown), score, 0))
    nodes = np.array([*rows, rows[OUTSIDE]], NODE)  # The extra node ends the last one's edges.
    edges = sorted(_edges(prefixes, texts, follows_space))
    nodes["first_edge"] = np.searchsorted([edge[0] for edge in edges], np.arange(len(nodes)))

    may_be_unspaced = tokenizer.has_unspaced or tokenizer.splits_characters
    has_long_unspaced = any(len(word) > 1 and has_unspaced(word) for word in word_ids)
    return WordTrie(
        nodes=nodes,
        edges=np.array([edge[1:] for edge in edges], EDGE),
        parts=np.array(parts, PART),
        later_parts=later_parts,
        has_spaces=tokenizer.has_words,
        needs_breaks=not tokenizer.has_words or (may_be_unspaced and has_long_unspaced),
    )


def _parts(tokenizer: Tokenizer) -> tuple[list[str], NDArray[np.int32]]:
    """Each part's text, and each token's later parts, padded with NO_PART."""
    split = [split_words(tokenizer.letters([token])) for token in range(tokenizer.vocab_size)]
    for words, symbol in zip(split, tokenizer.symbols, strict=True):
        if words and symbol.endswith(WORD_START):
            words.append("")  # A space after a piece is a part of its own.
    later = dict.fromkeys(word for words in split for word in words[1:])
    numbers = {word: i for i, word in enumerate(later, len(split))}
    later_parts = np.full((len(split), max(map(len, split)) - 1), NO_PART, np.int32)
    for row, words in zip(later_parts, split, strict=True):
        row[: len(words[1:])] = [numbers[word] for word in words[1:]]
    return [*(words[0] if words else "" for words in split), *later], later_parts


def _edges(
    prefixes: dict[str, int], parts: list[str], follows_space: list[bool]
) -> Iterator[tuple[int, int, int]]:
    """Yield each edge's source node, part and target node."""
    numbers: dict[str, list[int]] = {}
    for number, part in enumerate(parts):
        numbers.setdefault(part, []).append(number)
    longest = max(map(len, numbers))
    for prefix, node in prefixes.items():
        is_mixed = has_unspaced(prefix)
        # An empty part is a lone space, which leads from a node to itself.
        last_cut = len(prefix) if is_mixed or not prefix else len(prefix) - 1
        for cut in range(max(len(prefix) - longest, 0), last_cut + 1):
            for number in numbers.get(prefix[cut:], ()):
                is_inside_word = follows_space[number] and cut > 0
                if not is_inside_word or (is_mixed and is_script_break(prefix[:cut], prefix[cut:])):
                    yield prefixes[prefix[:cut]], number, node
