"""What the search adds to a prefix's acoustic score. Scores are fixed-point."""

from abc import ABC, abstractmethod

from nunatak.decoding.lm.fixed_point import FRACTION_BITS, IMPOSSIBLE, ONE, Array, Tables, library
from nunatak.decoding.lm.model import UNSCORED, LanguageModel
from nunatak.decoding.lm.ngram import NgramTable
from nunatak.decoding.lm.word_trie import NO_PART, OUTSIDE, ROOT, WordTrie


class Scorer(Tables, ABC):
    """Adds a score to each prefix. It keeps a state, of shape (fields, beam, utterances).

    `breaks` is true where the search puts a word boundary before a token. It is None unless the
    model has words whose ends the text does not show.
    """

    start: list[int]  # The state of the empty prefix.

    @abstractmethod
    def peek(self, state: Array, tokens: Array, breaks: Array | None) -> Array:
        """Score each prefix followed by each of `tokens`, (candidates, 1 or beam, utterances)."""

    @abstractmethod
    def advance(self, state: Array, tokens: Array, breaks: Array | None) -> Array:
        """Return the state of each prefix after its token. `tokens` is (beam, utterances)."""

    @abstractmethod
    def finish(self, state: Array) -> tuple[Array, Array]:
        """Return each prefix's score as a whole utterance, and the unscaled LM score in it."""


class _Weights:
    """Combines LM scores and lengths by the LM scale and the length bonus, in fixed point."""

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

    The state begins with the last word's lexicon node, its spelling score, and whether its last
    letter is unspaced. Two sentences follow: without that word, and with it, should it end here.
    A sentence is an LM score, a word count and a history. Holding the second costs one n-gram
    look-up per prefix, not one per candidate.
    """

    def __init__(
        self, ngrams: NgramTable, lexicon: WordTrie, lm_scale: float, length_bonus: float
    ) -> None:
        sentence = [0, 0, *ngrams.start_history]
        self.start = [ROOT, 0, 0, *sentence, *sentence]
        self._before, self._after = slice(3, -len(sentence)), slice(-len(sentence), None)
        self._ngrams, self._lexicon = ngrams, lexicon
        self._weigh = _Weights(lm_scale, length_bonus)
        self._unknown_score = int(ngrams.unigram_scores(ngrams.unknown_id))

    def _boundary(self, state: Array, parts: Array) -> tuple[Array, Array]:
        """Tell where the script ends a word before a part, and where the search may choose."""
        by_script = (state[2] > 0) | self._lexicon.is_unspaced.take(parts)
        is_open = by_script | (not self._lexicon.has_spaces)
        return by_script, is_open & self._lexicon.has_letters.take(parts)

    def _starts_word(self, state: Array, parts: Array, breaks: Array | None) -> Array:
        follows_space = self._lexicon.follows_space.take(parts)
        if breaks is None and not self._lexicon.has_unspaced:
            return follows_space
        by_script, is_choice = self._boundary(state, parts)
        if breaks is None:
            return follows_space | by_script
        # A space beside an unspaced character may lie inside a word of the model.
        return library(state).where(is_choice, breaks, follows_space & ~by_script)

    def _spell(self, state: Array, parts: Array, starts: Array) -> tuple[Array, Array]:
        """Return the last word's node and spelling score after each part."""
        nodes = self._lexicon.walk(library(state).where(starts, ROOT, state[0]), parts)
        return nodes, state[1] * ~starts + self._lexicon.spelling_scores.take(parts)

    def _score(self, nodes: Array, spelling: Array, sentence_scores: Array) -> Array:
        last_word = self._lexicon.lookahead.take(nodes)
        last_word = library(nodes).maximum(last_word, spelling + self._unknown_score)
        return sentence_scores + self._weigh(last_word, nodes != ROOT)

    def peek(self, state: Array, tokens: Array, breaks: Array | None) -> Array:
        xp = library(state)
        starts = self._starts_word(state, tokens, breaks)
        nodes, spelling = self._spell(state, tokens, starts)
        if len(self._lexicon.later_parts):
            # A token may hold several words, so every candidate needs its own n-gram look-ups.
            new = self.advance(state[:, None] + xp.zeros_like(nodes), tokens, breaks)
            scores = self._score(new[0], new[1], self._weigh(*new[self._before][:2]))
        else:
            before, after = state[self._before], state[self._after]
            sentences = xp.where(starts, self._weigh(*after[:2]), self._weigh(*before[:2]))
            scores = self._score(nodes, spelling, sentences)
        if breaks is None:
            return scores
        # An unknown word is one word by the text's own rule. Were other readings allowed, each
        # prefix would fill the beam with its own splits into unknown words.
        by_script, is_choice = self._boundary(state, tokens)
        is_first = state[0] == ROOT
        is_known = self._lexicon.word_ids.take(state[0]) != self._ngrams.unknown_id
        may_break = is_choice & (by_script | is_first | is_known)
        may_go_on = ~is_choice | (~is_first & ((nodes != OUTSIDE) | ~by_script))
        return xp.where(xp.where(breaks, may_break, may_go_on), scores, IMPOSSIBLE)

    def advance(self, state: Array, tokens: Array, breaks: Array | None) -> Array:
        state = self._append(state, tokens, self._starts_word(state, tokens, breaks))
        for row in self._lexicon.later_parts:
            parts = row.take(tokens)
            # Inside a token, a word goes on for as long as some word of the model begins so.
            starts = self._lexicon.walk(state[0], parts) == OUTSIDE
            longer = self._append(state, parts, starts)
            state = library(state).where(parts == NO_PART, state, longer)
        return state

    def _append(self, state: Array, parts: Array, starts: Array) -> Array:
        xp = library(state)
        nodes, spelling = self._spell(state, parts, starts)
        has_letters = self._lexicon.has_letters.take(parts)
        is_unspaced = state[2] * ~has_letters + self._lexicon.is_unspaced.take(parts)
        before = xp.where(starts, state[self._after], state[self._before])
        words = self._lexicon.word_ids.take(nodes)
        scores, histories = self._ngrams.step(before[2:], words)
        totals = before[0] + scores + spelling * (words == self._ngrams.unknown_id)
        after = xp.where(nodes == ROOT, before, xp.stack([totals, before[1] + 1, *histories]))
        return xp.concatenate([nodes[None], spelling[None], is_unspaced[None], before, after])

    def finish(self, state: Array) -> tuple[Array, Array]:
        sentence = state[self._after]
        totals = sentence[0] + self._ngrams.end_scores(sentence[2:])
        return self._weigh(totals, sentence[1]), totals


def make_scorers(
    lm: LanguageModel | None, lm_scale: float, length_bonus: float, hotwords: Scorer | None
) -> list[Scorer]:
    """The scorers of a beam search. Length is in the model's units, or else in tokens."""
    scorer: Scorer
    if lm is None:
        scorer = LengthScorer(length_bonus)
    elif lm.lexicon is None:
        scorer = TokenScorer(lm, lm_scale, length_bonus)
    else:
        scorer = WordScorer(lm.ngrams, lm.lexicon, lm_scale, length_bonus)
    return [scorer] if hotwords is None else [scorer, hotwords]
