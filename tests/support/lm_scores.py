"""Scoring whole sentences with an ARPA model in plain Python, as the beam searches' oracle."""

import functools
import math
from itertools import accumulate, pairwise

import torch

from nunatak.decoding.ctc.prefix_beam import BeamSearch
from nunatak.decoding.lm.arpa import read_arpa
from nunatak.decoding.lm.ngram import _complete_unigrams
from nunatak.decoding.lm.units import match_units
from nunatak.decoding.lm.word_trie import spelling_model
from nunatak.text.tokenizer import WORD_START
from nunatak.text.words import close_up, split_words


class SentenceScorer:
    def __init__(self, lm):
        arpa, self.tokenizer = read_arpa(lm.path), lm.tokenizer
        units, self.needs_breaks = match_units(arpa, self.tokenizer), lm.tables.lexicon.needs_breaks
        self.over_tokens, self.order = units.over_tokens, arpa.order
        self.unigrams, self.start, self.end, self.unknown = _complete_unigrams(arpa)
        self.ngrams = {
            tuple(words): (float(log_prob), float(backoff))
            for each in arpa.ngrams
            for words, log_prob, backoff in zip(
                each.words.tolist(), each.log_probs, each.backoffs, strict=True
            )
        }
        if self.over_tokens:
            self.ids = units.word_ids
            unknown = sum(s not in {*self.ids, WORD_START} for s in self.tokenizer.text_symbols)
            self.penalty = lambda unit: -math.log(max(unknown, 1))
        else:
            self.ids = {self.tokenizer.as_letters(w): i for w, i in units.word_ids.items()}
            self.penalty = spelling_model(list(self.ids), self.tokenizer)

    def _log_prob(self, history, word):
        if not history:
            return self.unigrams[word]
        if (*history, word) in self.ngrams:
            return self.ngrams[(*history, word)][0]
        return self.ngrams.get(history, (0, 0))[1] + self._log_prob(history[1:], word)

    def score(self, units):
        """The natural log of a sentence's probability. Its units are words or token symbols."""
        units = [unit for unit in units if unit != WORD_START or unit in self.ids]
        words = [self.start, *(self.ids.get(unit, self.unknown) for unit in units), self.end]
        histories = (tuple(words[max(i - self.order + 1, 0) : i]) for i in range(1, len(words)))
        penalties = sum(self.penalty(unit) for unit in units if unit not in self.ids)
        return penalties + sum(map(self._log_prob, histories, words[1:]))

    def split(self, tokens):
        """The LM's units that these tokens spell."""
        if self.over_tokens:
            return [self.tokenizer.symbols[token] for token in tokens]
        text = self.tokenizer.letters(tokens)
        if not self.needs_breaks:
            return split_words(text)
        return [word for run in close_up(text).split() for word in self._segment(run)]

    def _segment(self, text):
        """Split unspaced text into the words that have the best unigram score."""
        edges = [0, *accumulate(map(len, split_words(text)))]
        places = edges if self.tokenizer.has_words else range(len(text) + 1)
        best = {0: (0, [])}
        for end in places:
            for start in [place for place in best if place < end]:
                word = text[start:end]
                if word in self.ids or (start, end) in pairwise(edges):
                    score = self.unigrams[self.ids.get(word, self.unknown)]
                    score += 0 if word in self.ids else self.penalty(word)
                    option = best[start][0] + score, [*best[start][1], word]
                    best[end] = max(best.get(end, option), option)
        return best[len(text)][1]


@functools.cache
def oracle(lm):
    return SentenceScorer(lm)


def searched_score(lm, text):
    """The LM score that the compiled search gives to outputs that spell only this text."""
    tokenizer = lm.tokenizer
    path = [each for token in tokenizer.encode(text) for each in (token, tokenizer.blank_id)]
    log_probs = 50 * torch.eye(tokenizer.vocab_size)[None, path] - 50
    return BeamSearch(tokenizer, lm=lm)(log_probs, torch.tensor([len(path)]))[0][0].lm_score
