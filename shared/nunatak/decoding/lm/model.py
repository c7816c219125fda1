"""An ARPA model made ready for one tokenizer."""

import math
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nunatak.decoding.lm.arpa import read_arpa
from nunatak.decoding.lm.cache import cached_tables
from nunatak.decoding.lm.ngram import NgramTable, make_ngram_table
from nunatak.decoding.lm.units import match_units
from nunatak.decoding.lm.word_trie import WordTrie, make_word_trie
from nunatak.text.tokenizer import WORD_START, Tokenizer

UNSCORED = -1  # The word id of a space, in a character LM that was trained without spaces.


class TokenWords(NamedTuple):
    """How tokens map to the vocabulary of an LM over tokens."""

    word_ids: NDArray[np.int32] = np.zeros(0, np.int32)
    unknown_penalty: float = 0.0  # The tokens that the LM lacks share the probability of <unk>.


class LmTables(NamedTuple):
    """An LM over tokens has no lexicon, and one over words no `tokens`. The default is no LM."""

    ngrams: NgramTable = NgramTable()
    tokens: TokenWords = TokenWords()
    lexicon: WordTrie = WordTrie()


class LanguageModel:
    """An n-gram model, with the tables that lead from a tokenizer's tokens to its words.

    It holds no scale and no search state, so load it once and share it between searches.
    """

    def __init__(self, arpa_path: Path, tokenizer: Tokenizer) -> None:
        self.path, self.tokenizer = arpa_path, tokenizer
        self.tables = cached_tables(LmTables(), arpa_path, tokenizer, self._parse)

    def _parse(self) -> LmTables:
        arpa, tokenizer = read_arpa(self.path), self.tokenizer
        units, ngrams = match_units(arpa, tokenizer), make_ngram_table(arpa)
        if not units.over_tokens:
            words = {tokenizer.as_letters(word): i for word, i in units.word_ids.items()}
            return LmTables(ngrams, lexicon=make_word_trie(words, ngrams, tokenizer))
        known = {WORD_START: UNSCORED, **units.word_ids}
        word_ids = [known.get(symbol, ngrams.unknown_word) for symbol in tokenizer.symbols]
        unknown = sum(symbol not in known for symbol in tokenizer.text_symbols)
        penalty = -math.log(max(unknown, 1))
        return LmTables(ngrams, tokens=TokenWords(np.array(word_ids, np.int32), penalty))
