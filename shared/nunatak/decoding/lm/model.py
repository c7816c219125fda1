"""An ARPA model made ready for one tokenizer."""

import math
from collections.abc import Sequence
from itertools import accumulate, pairwise
from pathlib import Path

import numpy as np

from nunatak.decoding.lm.arpa import read_arpa
from nunatak.decoding.lm.cache import Attributes, cached_tables
from nunatak.decoding.lm.fixed_point import ONE, Tables
from nunatak.decoding.lm.ngram import NgramTable
from nunatak.decoding.lm.units import match_units
from nunatak.decoding.lm.word_trie import WordTrie
from nunatak.text.tokenizer import SPECIAL_SYMBOLS, WORD_START, Tokenizer
from nunatak.text.words import close_up, split_words

UNSCORED = -1  # A space has this word id, in a character model that was trained without spaces.


class LanguageModel(Tables):
    """An n-gram model, with the tables that lead from a tokenizer's tokens to its words.

    It holds no scale and no search state, so load it once and share it between searches.
    """

    def __init__(self, arpa_path: Path, tokenizer: Tokenizer) -> None:
        vars(self).update(
            cached_tables(arpa_path, tokenizer, lambda: self._parse(arpa_path, tokenizer))
        )
        self.tokenizer = tokenizer

    def _parse(self, arpa_path: Path, tokenizer: Tokenizer) -> Attributes:
        """Set the tables from the file and return them. They are all that the cache keeps."""
        arpa = read_arpa(arpa_path)
        units = match_units(arpa, tokenizer)
        self.ngrams = NgramTable(arpa)
        self._word_ids = units.word_ids
        self.lexicon: WordTrie | None = None  # Only a model over words has one.
        if not units.over_tokens:
            self._word_ids = {tokenizer.as_letters(w): i for w, i in units.word_ids.items()}
            self.lexicon = WordTrie(self._word_ids, self.ngrams, tokenizer)
            return vars(self)
        self._word_ids = {WORD_START: UNSCORED, **units.word_ids}
        unknown = sum(s not in self._word_ids for s in tokenizer.symbols[len(SPECIAL_SYMBOLS) :])
        self._unknown_token_penalty = round(-math.log(max(unknown, 1)) * ONE)  # They share <unk>.
        word_ids, penalties = zip(*map(self._entry, tokenizer.symbols), strict=True)
        self.token_word_ids, self.token_penalties = np.array(word_ids), np.array(penalties)
        return vars(self)

    @property
    def needs_breaks(self) -> bool:
        """True if the text does not show where its words end, so that a search must try both."""
        return self.lexicon is not None and self.lexicon.needs_breaks

    def score_words(self, sentences: Sequence[Sequence[str]]) -> list[float]:
        """Return the natural log of each sentence's probability, from <s> to </s>.

        A sentence is a list of the model's units, words or token symbols, in the tokens' case.
        """
        rows = [
            [entry for entry in map(self._entry, sentence) if entry[0] != UNSCORED]
            + [(self.ngrams.end_id, 0)]
            for sentence in sentences
        ]
        word_ids = np.full((max(map(len, rows), default=0), len(rows)), UNSCORED)
        totals = np.zeros(len(rows), np.int64)
        for i, row in enumerate(rows):
            word_ids[: len(row), i], penalties = zip(*row, strict=True)
            totals[i] = sum(penalties)
        histories = [np.full(len(rows), node) for node in self.ngrams.start_history]
        for words in word_ids:
            scores, histories = self.ngrams.step(histories, np.maximum(words, 0))
            totals += scores * (words != UNSCORED)
        return [total / ONE for total in totals.tolist()]

    def split(self, tokens: Sequence[int]) -> list[str]:
        """Return the model's units that these tokens spell, for `score_words`."""
        if self.lexicon is None:
            return [self.tokenizer.symbols[token] for token in tokens]
        text = self.tokenizer.letters(tokens)
        if not self.lexicon.needs_breaks:
            return split_words(text)
        return [word for run in close_up(text).split() for word in self._segment(run)]

    def _entry(self, unit: str) -> tuple[int, int]:
        """Return a unit's word id, and the fixed-point penalty if it is unknown."""
        if unit in self._word_ids:
            return self._word_ids[unit], 0
        if self.lexicon is None:
            return self.ngrams.unknown_id, self._unknown_token_penalty
        return self.ngrams.unknown_id, self.lexicon.spelling.score(unit)

    def _segment(self, text: str, longest_word: int = 32) -> list[str]:
        """Split unspaced text into the words that have the best unigram score."""
        edges = [0, *accumulate(map(len, split_words(text)))]
        by_rule = set(pairwise(edges))
        places = edges if self.tokenizer.has_words else range(len(text) + 1)
        spans = [
            (start, end, *self._entry(text[start:end]))
            for i, end in enumerate(places)
            for start in places[:i]
            if (start, end) in by_rule
            or (end - start <= longest_word and text[start:end] in self._word_ids)
        ]
        word_ids = np.array([span[2] for span in spans], np.int64)
        scores = self.ngrams.unigram_scores(word_ids).tolist()
        best = {0: (0, 0)}  # For each end of a word, this has the score so far and its start.
        for (start, end, _, penalty), score in zip(spans, scores, strict=True):
            if start in best:
                option = (best[start][0] + score + penalty, start)
                best[end] = max(best.get(end, option), option)
        words, end = [], len(text)
        while end:
            words.append(text[best[end][1] : end])
            end = best[end][1]
        return words[::-1]
