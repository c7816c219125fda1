"""What the search adds to a prefix's CTC score. Scores are fixed-point."""

from abc import ABC, abstractmethod

from nunatak.lm.fixed_point import FRACTION_BITS, IMPOSSIBLE, ONE, Array, Tables, library
from nunatak.lm.model import UNSCORED, LanguageModel
from nunatak.lm.ngram import NgramTable
from nunatak.lm.word_trie import OUTSIDE, ROOT, WordTrie


class Scorer(Tables, ABC):
    """Keeps a few integers for each prefix: its state, (fields, beam, utterances).

    `breaks` is true where the search puts a word boundary before a token of unspaced text.
    """

    start: list[int]  # the state of the empty prefix

    @abstractmethod
    def peek(self, state: Array, tokens: Array, breaks: Array | None) -> Array:
        """The score of each prefix followed by each token of (candidates, 1, utterances)."""

    @abstractmethod
    def advance(self, state: Array, tokens: Array, breaks: Array | None) -> Array:
        """The state of each prefix followed by its own token, of (beam, utterances)."""

    @abstractmethod
    def finish(self, state: Array) -> tuple[Array, Array]:
        """The score of each prefix as a whole utterance, and the unscaled LM score in it."""


class _Weights:
    def __init__(self, lm_scale: float, length_bonus: float) -> None:
        self._lm_scale, self._length_bonus = round(lm_scale * ONE), round(length_bonus * ONE)

    def __call__(self, lm_scores: Array, lengths: Array) -> Array:
        return (lm_scores * self._lm_scale >> FRACTION_BITS) + lengths * self._length_bonus


class LengthScorer(Scorer):
    """A bonus per token, for a search with no language model. The state is the sum."""

    def __init__(self, length_bonus: float) -> None:
        self.start = [0]
        self._bonus = round(length_bonus * ONE)

    def peek(self, state: Array, tokens: Array, breaks: Array | None) -> Array:
        return state + self._bonus

    advance = peek

    def finish(self, state: Array) -> tuple[Array, Array]:
        return state[0], 0


class TokenScorer(Scorer):
    """A model over tokens. The state is the LM score, the token count and the history."""

    def __init__(self, lm: LanguageModel, lm_scale: float, length_bonus: float) -> None:
        self.start = [0, 0, *lm.ngrams.start_history]
        self._lm = lm
        self._weigh = _Weights(lm_scale, length_bonus)

    def _step(self, totals: Array, histories: Array, tokens: Array) -> tuple[Array, Array, Array]:
        words = self._lm.token_word_ids.take(tokens)
        is_scored = words != UNSCORED
        scores, histories = self._lm.ngrams.step(histories, words * is_scored)
        scores = (scores + self._lm.token_penalties.take(tokens)) * is_scored
        return totals + scores, is_scored, histories

    def peek(self, state: Array, tokens: Array, breaks: Array | None) -> Array:
        totals, is_scored, _ = self._step(state[0], state[2:], tokens)
        return self._weigh(totals, state[1] + is_scored)

    def advance(self, state: Array, tokens: Array, breaks: Array | None) -> Array:
        totals, is_scored, histories = self._step(state[0], state[2:], tokens)
        xp = library(state)
        return xp.where(is_scored, xp.stack([totals, state[1] + 1, *histories]), state)

    def finish(self, state: Array) -> tuple[Array, Array]:
        totals = state[0] + self._lm.ngrams.end_scores(state[2:])
        return self._weigh(totals, state[1]), totals


class WordScorer(Scorer):
    """A model over words. An unfinished word scores as the likeliest word that begins so.

    The state is the last word's lexicon node and spelling score, then two sentences: without that
    word, and with it, should it end here. A sentence is an LM score, a word count and a history.
    Holding the second costs one n-gram look-up per prefix, not one per candidate.
    """

    def __init__(
        self, ngrams: NgramTable, lexicon: WordTrie, lm_scale: float, length_bonus: float
    ) -> None:
        sentence = [0, 0, *ngrams.start_history]
        self.start = [ROOT, 0, *sentence, *sentence]
        self._before, self._after = slice(2, -len(sentence)), slice(-len(sentence), None)
        self._ngrams, self._lexicon = ngrams, lexicon
        self._weigh = _Weights(lm_scale, length_bonus)
        self._unknown_score = int(ngrams.unigram_scores(ngrams.unknown_id))

    def _spell(
        self, state: Array, tokens: Array, breaks: Array | None
    ) -> tuple[Array, Array, Array]:
        """Whether each token starts a word, and the last word's node and spelling after it."""
        starts = self._lexicon.starts_word.take(tokens) if breaks is None else breaks
        nodes = self._lexicon.walk(library(state).where(starts, ROOT, state[0]), tokens)
        return starts, nodes, state[1] * ~starts + self._lexicon.spelling_scores.take(tokens)

    def peek(self, state: Array, tokens: Array, breaks: Array | None) -> Array:
        xp = library(state)
        starts, nodes, spelling = self._spell(state, tokens, breaks)
        before, after = state[self._before], state[self._after]
        last_word = xp.maximum(self._lexicon.lookahead.take(nodes), spelling + self._unknown_score)
        scores = self._weigh(last_word, nodes != ROOT)
        scores += xp.where(starts, self._weigh(*after[:2]), self._weigh(*before[:2]))
        if breaks is None:
            return scores
        # Without a break a token must go on with a known word, or each prefix would fill the
        # beam with its own splits into unknown words.
        return xp.where(breaks | ((nodes != OUTSIDE) & (state[0] != ROOT)), scores, IMPOSSIBLE)

    def advance(self, state: Array, tokens: Array, breaks: Array | None) -> Array:
        xp = library(state)
        starts, nodes, spelling = self._spell(state, tokens, breaks)
        before = xp.where(starts, state[self._after], state[self._before])
        words = self._lexicon.word_ids.take(nodes)
        scores, histories = self._ngrams.step(before[2:], words)
        totals = before[0] + scores + spelling * (words == self._ngrams.unknown_id)
        after = xp.where(nodes == ROOT, before, xp.stack([totals, before[1] + 1, *histories]))
        return xp.concatenate([nodes[None], spelling[None], before, after])

    def finish(self, state: Array) -> tuple[Array, Array]:
        sentence = state[self._after]
        totals = sentence[0] + self._ngrams.end_scores(sentence[2:])
        return self._weigh(totals, sentence[1]), totals
