"""Shallow fusion: what the LMs, the length bonus and hotwords add to a hypothesis's score.

Their state lies in the hypothesis's record, so it follows the beam. Scores are in nats.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nunatak.decoding.beam.jit import inlined
from nunatak.decoding.lm.hotwords import Hotwords, HotwordTable
from nunatak.decoding.lm.model import UNSCORED, LanguageModel, LmTables
from nunatak.decoding.lm.ngram import FIRST_UNIGRAM, NO_HISTORY, NgramTable
from nunatak.decoding.lm.word_trie import NO_PART, OUTSIDE, ROOT, WordTrie

Record = Any  # one element of a structured array, which compiled code reads and writes in place

_NOT_LOOKED_UP = -1
SCORER_FIELDS = [
    ("neural_slot", "i4"),  # its row of `Scorers.neural`, or its parent's while `is_unread`
    ("bonus", "f8"),  # all that the scorers add, with the look-ahead of an unfinished word
    ("lm_score", "f8"),  # unscaled, of the finished words
    ("hotword_score", "f8"),
    ("neural_score", "f8"),  # weighted, with LODR
    ("lm_state", "i4"),
    ("length", "i4"),  # in the LM's units, or in tokens if there is no LM
    ("hotword_state", "i4"),
    # The unfinished word of a word LM: its trie node, and its score should it be unknown.
    ("word_node", "i4"),
    ("spelling", "f4"),
    # Its score and the LM state after it. They are looked up once, when a token first ends it.
    ("ended_score", "f4"),
    ("ended_state", "i4"),
    ("ends_unspaced", "?"),  # Its last letter is of a script that is written without spaces.
    ("is_unread", "?"),  # The neural LM has yet to read its last token.
]


class Scorers(NamedTuple):
    lm: LmTables
    hotwords: HotwordTable
    lm_scale: float
    length_bonus: float
    # (slots, vocabulary + 1): what a neural LM, if any, adds for each next token or the end.
    neural: NDArray[np.float32] = np.zeros((0, 0), np.float32)


def make_scorers(
    lm: LanguageModel | None,
    hotwords: Hotwords | None,
    lm_scale: float,
    length_bonus: float,
    vocab_size: int,
) -> Scorers:
    table = hotwords.table if hotwords else HotwordTable(np.zeros(vocab_size, np.int32))
    return Scorers(lm.tables if lm else LmTables(), table, float(lm_scale), float(length_bonus))


@inlined
def start_scores(scorers: Scorers, empty: Record) -> None:
    """Fill in a zeroed record as the empty hypothesis."""
    empty.lm_state, empty.word_node = scorers.lm.ngrams.start_state, ROOT
    empty.hotword_state = scorers.hotwords.start_state


@inlined
def state_of(own: Record) -> tuple[int, int, int, bool]:
    """All that the bonus of further tokens depends on, unless there is a neural LM."""
    return own.lm_state, own.word_node, own.hotword_state, own.ends_unspaced


@inlined
def score_token(scorers: Scorers, old: Record, new: Record, token: int, breaks: bool) -> None:
    """Turn `new`, a copy of `old`, into `old` plus a token. Its bonus is -inf if that is ruled out.

    `breaks` puts a word boundary before the token, for an LM whose words the text does not show.
    """
    lm, hotwords = scorers.lm, scorers.hotwords
    move = hotwords.moves[old.hotword_state, hotwords.columns[token]]
    new.hotword_state, new.hotword_score = move.target, old.hotword_score + move.gain
    if len(scorers.neural):
        new.neural_score += scorers.neural[old.neural_slot, token]
        new.is_unread = True
    lookahead, unfinished = 0.0, False
    if len(lm.lexicon.nodes):
        if not _add_to_word(lm, old, new, token, breaks):
            new.bonus = -math.inf
            return
        # An unfinished word scores as the likeliest word that begins so, or as an unknown one.
        unknown = lm.ngrams.nodes[FIRST_UNIGRAM + lm.ngrams.unknown_word].log_prob + new.spelling
        lookahead = max(lm.lexicon.nodes[new.word_node].lookahead, unknown)
        unfinished = new.word_node != ROOT
    elif not len(lm.tokens.word_ids):
        new.length += 1
    elif lm.tokens.word_ids[token] != UNSCORED:
        word = lm.tokens.word_ids[token]
        score, new.lm_state = ngram_score(lm.ngrams, old.lm_state, word)
        new.lm_score += score + lm.tokens.unknown_penalty * (word == lm.ngrams.unknown_word)
        new.length += 1
    _weigh(scorers, new, lookahead, unfinished)


@inlined
def bonus_ceiling(scorers: Scorers, old: Record, token: int) -> float:
    """A bound on `score_token`'s bonus, which rules most tokens out at a fraction of its cost."""
    hotwords, lexicon = scorers.hotwords, scorers.lm.lexicon
    gain = hotwords.moves[old.hotword_state, hotwords.columns[token]].gain
    most_words = 1 + lexicon.later_parts.shape[1]
    gain += max(scorers.length_bonus, 0.0) * most_words
    if len(scorers.neural):
        gain += scorers.neural[old.neural_slot, token]
    if not len(lexicon.nodes):
        return old.bonus + gain
    part = lexicon.parts[token]
    may_end_word = part.follows_space or part.is_unspaced or old.ends_unspaced
    if not (may_end_word or lexicon.needs_breaks or most_words > 1):
        return old.bonus + gain  # The look-ahead can only fall within a word.
    length = old.length + (old.word_node != ROOT)
    others = old.hotword_score + old.neural_score
    return scorers.lm_scale * old.lm_score + scorers.length_bonus * length + others + gain


@inlined
def score_end(scorers: Scorers, final: Record) -> None:
    """End the sentence, in place: finish its word, add </s>, and take back a partial boost."""
    lm = scorers.lm
    if len(lm.ngrams.nodes):
        _end_word(lm, final, final)
        final.lm_score += ngram_score(lm.ngrams, final.lm_state, lm.ngrams.end_word)[0]
    final.hotword_score -= scorers.hotwords.states[final.hotword_state].partial_boost
    if len(scorers.neural):
        final.neural_score += scorers.neural[final.neural_slot, -1]
    _weigh(scorers, final, 0.0, False)


@inlined
def _weigh(scorers: Scorers, new: Record, lookahead: float, unfinished: bool) -> None:
    lm_score, length = new.lm_score + lookahead, new.length + unfinished
    others = new.hotword_score + new.neural_score
    new.bonus = scorers.lm_scale * lm_score + scorers.length_bonus * length + others


@inlined
def ngram_score(ngrams: NgramTable, state: int, word: int) -> tuple[float, int]:
    """log P(word | state), and the state after the word."""
    nodes, backoff = ngrams.nodes, 0.0
    while state != NO_HISTORY:
        low, high = nodes[state].first_child, nodes[state + 1].first_child
        while high - low > 1:
            middle = (low + high) >> 1
            low, high = (middle, high) if nodes[middle].word <= word else (low, middle)
        if low < high and nodes[low].word == word:
            return backoff + nodes[low].log_prob, low
        backoff, state = backoff + nodes[state].backoff, nodes[state].suffix
    return backoff + nodes[FIRST_UNIGRAM + word].log_prob, FIRST_UNIGRAM + word


@inlined
def _add_to_word(lm: LmTables, old: Record, new: Record, token: int, breaks: bool) -> bool:
    """Spell a token's parts onto the last word, or onto new ones. False rules the token out."""
    lexicon, part = lm.lexicon, lm.lexicon.parts[token]
    by_script = old.ends_unspaced or part.is_unspaced
    starts_word = part.follows_space or by_script
    if lexicon.needs_breaks:
        # An unknown word is one word by the text's own rule. Were other readings allowed, each
        # prefix would fill the beam with its own splits into unknown words.
        is_choice = part.has_letters and (by_script or not lexicon.has_spaces)
        is_first = old.word_node == ROOT
        is_known = lexicon.nodes[old.word_node].word != lm.ngrams.unknown_word
        if breaks and not (is_choice and (by_script or is_first or is_known)):
            return False
        leaves_lexicon = by_script and _walk(lexicon, old.word_node, token) == OUTSIDE
        if is_choice and not breaks and (is_first or leaves_lexicon):
            return False
        # A space beside an unspaced character may lie inside a word of the LM.
        starts_word = breaks if is_choice else part.follows_space and not by_script
    if starts_word:
        _end_word(lm, old, new)
    _spell(lexicon, new, token)
    for later in lexicon.later_parts[token]:
        if later == NO_PART:
            break
        # Inside a token, a word goes on for as long as some word of the LM begins so.
        if lexicon.parts[later].follows_space or _walk(lexicon, new.word_node, later) == OUTSIDE:
            _end_word(lm, new, new)
        _spell(lexicon, new, later)
    return True


@inlined
def _end_word(lm: LmTables, old: Record, new: Record) -> None:
    if old.word_node == ROOT:
        return
    if old.ended_state == _NOT_LOOKED_UP:
        word = lm.lexicon.nodes[old.word_node].word
        score, old.ended_state = ngram_score(lm.ngrams, old.lm_state, word)
        old.ended_score = score + old.spelling * (word == lm.ngrams.unknown_word)
    new.lm_score, new.lm_state = old.lm_score + old.ended_score, old.ended_state
    new.length, new.word_node, new.spelling = old.length + 1, ROOT, 0.0


@inlined
def _spell(lexicon: WordTrie, new: Record, number: int) -> None:
    part = lexicon.parts[number]
    new.word_node, new.ended_state = _walk(lexicon, new.word_node, number), _NOT_LOOKED_UP
    new.spelling += part.spelling
    if part.has_letters:
        new.ends_unspaced = part.is_unspaced


@inlined
def _walk(lexicon: WordTrie, node: int, part: int) -> int:
    edges, nodes = lexicon.edges, lexicon.nodes
    low, high = nodes[node].first_edge, nodes[node + 1].first_edge
    while high - low > 1:
        middle = (low + high) >> 1
        low, high = (middle, high) if edges[middle].part <= part else (low, middle)
    return edges[low].target if low < high and edges[low].part == part else OUTSIDE
