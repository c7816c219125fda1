"""Finds the frames of each word of a long transcript, in linear time and memory."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from nunatak.inference.align.anchors import find_anchors
from nunatak.inference.align.emissions import Emissions
from nunatak.inference.align.inputs.text import Abbreviation, WrittenWord
from nunatak.inference.align.spelling import Speller
from nunatak.inference.align.unchecked import consecutive, place_abbreviations, place_wildcards
from nunatak.inference.align.viterbi import best_path
from nunatak.text.words import count_unspaced_letters

_STEP_FRAMES, _STEP_WORDS = 500, 50  # approximate spacing of the anchors in use
# Size limit of one Viterbi search, which then needs about 300 MB.
_MAX_FRAMES, _MAX_TOKENS = 8000, 2500
# Maximum duration of a word: a base, plus an allowance per character.
_WORD_SECONDS, _CHARACTER_SECONDS = 1.5, 0.5
# Between unmatched text and unmatched audio, a shorter match may be chance. A character of an
# unspaced script counts as three.
_MIN_MATCH_CHARACTERS = 15


class Matching:
    """The frame span of each transcript word.

    `words` are the `written` ones less the unspoken asides, and `numbers` are their indices in
    `written`. `sizes` (in tokens), `starts`, `ends` and `costs` have one entry for each of `words`.
    """

    def __init__(
        self,
        emissions: Emissions,
        words: Sequence[WrittenWord],
        speller: Speller,
        frame_seconds: float,
    ) -> None:
        self._emissions, self._speller, self.frame_seconds = emissions, speller, frame_seconds
        self.written, self.words = words, list(words)
        self._tokens = [speller.tokens(word.text) for word in words]
        self.at_sentence = np.array([True, *(word.ends_sentence for word in words)])
        # A gap is also cheap beside an aside, or beside what may be an abbreviation.
        is_apart = np.array([w.is_aside or w.abbreviation > Abbreviation.SHORT for w in words])
        self._at_edge = self.at_sentence | np.append(is_apart, False) | np.append(False, is_apart)
        self.sizes = np.array([len(tokens) for tokens in self._tokens])
        self._tokens_before = np.cumsum([0, *self.sizes.clip(1)])
        self.starts, self.ends = np.full(len(words), -1), np.full(len(words), -1)  # -1 is unspoken.
        self.costs = np.zeros(len(words))
        self.is_speech = emissions.is_speech
        self.is_unwritten = self.is_speech.copy()  # speech frames that belong to no word

        onsets = np.flatnonzero(emissions.onsets(range(len(emissions))))
        anchors = find_anchors(
            words=list(map(self.letters, range(len(words)))),
            tokens=[speller.letters[token] for token in emissions.best[onsets].tolist()],
        )
        points = [(word, int(onsets[token])) for word, token in anchors]
        corners = _spaced([(0, 0), *points, (len(words), len(emissions))])
        for (word, frame), (next_word, next_frame) in itertools.pairwise(corners):
            self._match_span(range(word, next_word), range(frame, next_frame))
        place_wildcards(self)
        place_abbreviations(self)
        self._remove_unspoken_asides()
        limits = _WORD_SECONDS + _CHARACTER_SECONDS * np.array([len(w.text) for w in self.words])
        for word in np.flatnonzero((self.ends - self.starts) * frame_seconds > limits).tolist():
            self.drop(range(word, word + 1))
        self._drop_chance_matches(self.words)

    def is_spoken(self, word: int) -> bool:
        return 0 <= word < len(self.starts) and self.starts[word] >= 0

    def letters(self, word: int) -> str:
        return "".join(self._speller.letters[token] for token in self._tokens[word])

    def greedy_text(self, frames: range) -> str:
        """The greedy hypothesis for these frames."""
        return self._speller.text(self._emissions.tokens[frames.start : frames.stop, 0])

    def greedy_words(self, frames: np.ndarray) -> list[str]:
        return self.greedy_text(range(frames[0], frames[-1] + 1)).casefold().split()

    def assign(self, word: int, frames: np.ndarray) -> None:
        """Give a word the span of these frames, without an acoustic score."""
        self.starts[word], self.ends[word] = frames[0], frames[-1] + 1
        self.is_unwritten[frames[0] : frames[-1] + 1] = False
        self.sizes[word] = self.costs[word] = 0

    def set_sentence_end(self, word: int, ends: bool) -> None:
        self.words[word] = self.words[word]._replace(ends_sentence=ends)
        self.at_sentence[word + 1] = ends

    def drop(self, words: range) -> None:
        """Mark these words as unspoken, and their speech as untranscribed."""
        self._clear(words, range(self.starts[words[0]], self.ends[words[-1]]))

    def _clear(self, words: range, frames: range) -> None:
        self.is_unwritten[frames.start : frames.stop] = self.is_speech[frames.start : frames.stop]
        self.starts[words.start : words.stop] = self.ends[words.start : words.stop] = -1

    def runs(self) -> list[range]:
        """The maximal runs of aligned words, with no skipped word or speech inside."""
        spoken = np.flatnonzero(self.starts >= 0)
        unwritten = np.flatnonzero(self.is_unwritten).searchsorted(self.starts[spoken])
        return consecutive(spoken, np.diff(unwritten) > 0)

    def _match_span(self, words: range, frames: range) -> None:
        """Align the span between two anchors.

        A span too large for one search has no anchors inside, so it is mostly mismatched. Only its
        two ends can match, and they are extended inwards for as long as they do.
        """
        for from_start in (True, False):
            while words and frames:
                some_words, some_frames = self._within_limits(words, frames, from_start)
                spoken = self._match(some_words, some_frames)
                if (some_words, some_frames) == (words, frames):
                    return
                if len(spoken) < _STEP_WORDS:  # The matching passage ends within this search.
                    if spoken and from_start:
                        words = range(spoken[-1] + 1, words.stop)
                        frames = range(self.ends[spoken[-1]], frames.stop)
                    break
                # Words near the search's inner edge may lack their speech, so they are done again.
                word = spoken[len(spoken) * (3 if from_start else 1) // 4]
                frame = self.starts[word]
                if from_start:
                    words, frames = range(word, words.stop), range(frame, frames.stop)
                else:
                    words, frames = range(words.start, word), range(frames.start, frame)
                self._clear(words, frames)

    def _within_limits(self, words: range, frames: range, from_start: bool) -> tuple[range, range]:
        before = self._tokens_before
        if (before[words.stop] - before[words.start]) * len(frames) <= _MAX_TOKENS * _MAX_FRAMES:
            return words, frames
        if from_start:
            count = before.searchsorted(before[words.start] + _MAX_TOKENS, "right") - 1
            return words[: count - words.start], frames[:_MAX_FRAMES]
        first = before.searchsorted(before[words.stop] - _MAX_TOKENS)
        return words[max(0, first - words.start) :], frames[-_MAX_FRAMES:]

    def _match(self, words: range, frames: range) -> list[int]:
        """Align these words with these frames, and return those that were spoken."""
        own, rows = slice(words.start, words.stop), slice(frames.start, frames.stop)
        if not words:
            return []
        at_edge = self._at_edge[words.start : words.stop + 1]
        path = best_path(self._emissions, frames, self._tokens[own], at_edge)
        shift = frames.start * (path.starts >= 0)
        self.starts[own], self.ends[own] = path.starts + shift, path.ends + shift
        self.costs[own] = path.costs
        self.is_unwritten[rows] = self.is_speech[rows] & path.in_gap
        return (np.flatnonzero(path.starts >= 0) + words.start).tolist()

    def _remove_unspoken_asides(self) -> None:
        """They leave no gap in the speech, so the words around them stay one passage."""
        kept: list[WrittenWord] = []
        is_kept = (self.starts >= 0) | ~np.array([word.is_aside for word in self.words])
        had_space = False
        for word, stays in zip(self.words, is_kept, strict=True):
            if stays:
                kept.append(word._replace(follows_space=True) if had_space else word)
            elif kept and word.ends_sentence:
                kept[-1] = kept[-1]._replace(ends_sentence=True)
            had_space = not stays and (had_space or word.follows_space)
        self.words, self.numbers = kept, np.flatnonzero(is_kept)
        self.starts, self.ends = self.starts[is_kept], self.ends[is_kept]
        self.sizes, self.costs = self.sizes[is_kept], self.costs[is_kept]
        self.at_sentence = np.array([True, *(word.ends_sentence for word in kept)])

    def _drop_chance_matches(self, words: Sequence[WrittenWord]) -> None:
        """Drop short matches, and short ends of matches, beside unmatched text and audio."""

        def is_short(passage: range) -> bool:
            text = "".join(words[word].text for word in passage[:_MIN_MATCH_CHARACTERS])
            return len(text) + 2 * count_unspaced_letters(text) < _MIN_MATCH_CHARACTERS

        runs, unwritten = self.runs(), np.flatnonzero(self.is_unwritten)
        firsts, lasts = [run[0] for run in runs], [run[-1] for run in runs]
        # Both have one entry per gap: before each run, and after the last.
        has_text = np.subtract([*firsts, len(words)], [-1, *lasts]) > 1
        has_speech = np.diff([0, *unwritten.searchsorted(self.starts[firsts]), len(unwritten)]) > 0
        for place, run in enumerate(runs):
            sides = slice(place, place + 2)
            is_amid = has_text[sides].any() and has_speech[sides].any()
            if (is_amid and is_short(run)) or not self.sizes[run].any():
                self.drop(run)
                continue
            stops = [word for word in run[1:] if self.at_sentence[word]]
            ends = [range(run.start, stops[0]), range(stops[-1], run.stop)] if stops else []
            for side, end in enumerate(ends, place):
                is_sentence = self.at_sentence[end.start] and self.at_sentence[end.stop]
                if has_text[side] and has_speech[side] and is_short(end) and not is_sentence:
                    self.drop(end)


def _spaced(points: Sequence[tuple[int, int]]) -> Iterator[tuple[int, int]]:
    """Subsample the (word, frame) anchors. Both sides of a wide gap are kept."""
    last = points[0]
    yield last
    for point, (next_word, next_frame) in itertools.pairwise(points[1:]):
        if next_word - last[0] > _STEP_WORDS or next_frame - last[1] > _STEP_FRAMES:
            yield (last := point)
    yield points[-1]
