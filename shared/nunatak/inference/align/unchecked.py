"""Gives their speech to the words that are not written as they sound: numbers and abbreviations.

The search cannot check such a word, so it must not take more speech than can be its own.
"""

import difflib
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np
import regex

from nunatak.inference.align.text import Abbreviation

if TYPE_CHECKING:
    from nunatak.inference.align.matching import Matching

_PAUSE_SECONDS = 0.3  # No number or abbreviation has so long a pause within it.
_SENTENCE_PAUSE_SECONDS = 0.5  # After so long a pause, an abbreviation has ended a sentence too.
_MOST_LETTERS = 16  # An abbreviation stands for at most so many.
_LETTERS_A_DIGIT = 10
_STRAY_FRAMES = 2  # So little is a model's slip, and no speech.
_LEAST_LIKENESS = 0.75  # A number was read if the heard letters are this like its English name.
_NEVER_READ = regex.compile(r"[\[{<>]|\d:\d\d:\d")


def place_wildcards(matching: "Matching") -> None:
    """Words without tokens took any frames. Divide the speech in those at its widest gaps."""
    words = matching.words
    for group in consecutive(np.flatnonzero((matching.sizes == 0) & (matching.starts >= 0))):
        start = matching.starts[group.start]
        speech = start + np.flatnonzero(matching.is_speech[start : matching.ends[group[-1]]])
        matching.drop(group)
        takers = [word for word in group if not _is_doubtful(matching, word)]
        if takers:
            own = _own_speech(matching, takers, speech)
        else:
            takers = [word for word in group if not _NEVER_READ.search(words[word].text)]
            own = _read_aloud(matching, takers, speech)
            if len(speech) <= _STRAY_FRAMES:
                matching.is_unwritten[speech] = False
        if takers and len(own) >= len(takers):
            gaps = np.argsort(-np.diff(own), kind="stable")[: len(takers) - 1]
            for word, frames in zip(takers, np.split(own, np.sort(gaps) + 1), strict=True):
                matching.give(word, frames)


def _is_doubtful(matching: "Matching", word: int) -> bool:
    """An aside is doubtful unless a word of its own was heard, as in "Chapter 3"."""
    own = matching.words[word]
    return own.is_aside and not any(
        matching.is_spoken(other)
        and matching.sizes[other]
        and (matching.words[other].is_aside, matching.words[other].line) == (True, own.line)
        and not matching.words[other].text.endswith(":")
        for other in (word - 1, word + 1)
    )


def _breaths(matching: "Matching", speech: np.ndarray) -> list[np.ndarray]:
    """Split frames of speech at their pauses."""
    is_pause = np.diff(speech) * matching.frame_seconds > _PAUSE_SECONDS
    return np.split(speech, np.flatnonzero(is_pause) + 1) if len(speech) else []


def _own_speech(matching: "Matching", group: list[int], speech: np.ndarray) -> np.ndarray:
    """At the edge of a sentence, what lies beyond a pause is other speech."""
    begins, ends = matching.at_sentence[group[0]], matching.at_sentence[group[-1] + 1]
    if begins == ends or not len(speech):
        return speech
    breaths = _breaths(matching, speech)
    count = sum(max(1, len(regex.findall(r"\d+", matching.words[word].text))) for word in group)
    return np.concatenate(breaths[-count:] if begins else breaths[:count])


def _read_aloud(matching: "Matching", group: list[int], speech: np.ndarray) -> np.ndarray:
    """The speech of an aside such as a verse number, or none if nothing shows that it was read."""
    text = " ".join(matching.words[word].text for word in group)
    numbers, breaths = regex.findall(r"\d+", text), _breaths(matching, speech)
    digits = len("".join(numbers))
    if not (breaths and 0 < digits <= 12):
        return speech[:0]
    heard = [(own, "".join(matching.heard_words(own))) for own in (breaths[-1], breaths[0], speech)]
    heard = [each for each in heard if len(each[1]) <= _LETTERS_A_DIGIT * (digits + 1)]
    likeness = [
        max(
            difflib.SequenceMatcher(None, letters, name).ratio() for name in _english_names(numbers)
        )
        for _, letters in heard
    ]
    if max(likeness, default=0) >= _LEAST_LIKENESS:
        return heard[int(np.argmax(likeness))][0]
    joined = (own for own, _ in heard if own is not speech and _runs_on(matching, group, own))
    return next(joined, speech[:0])


def _english_names(numbers: list[str]) -> Iterator[str]:
    """Their letters as whole numbers, digit by digit, and in pairs as years are read."""
    import inflect  # It is slow to import, and seldom needed.

    name = inflect.engine().number_to_words
    for group in range(3):
        yield regex.sub(r"\W", "", "".join(str(name(str(int(n)), group=group)) for n in numbers))


def _runs_on(matching: "Matching", group: list[int], frames: np.ndarray) -> bool:
    """In any language, a number that is a part of its sentence joins it with no pause."""
    words, before, after = matching.words, group[0] - 1, group[-1] + 1
    most = _PAUSE_SECONDS / matching.frame_seconds / 2
    follows = (
        matching.is_spoken(before)
        and not matching.at_sentence[group[0]]
        and frames[0] - matching.ends[before] <= 2 * most
    )
    if matching.at_sentence[after]:
        return bool(follows and not words[group[-1]].text[-1].isdecimal())
    return bool(
        matching.is_spoken(after)
        and words[after].line == words[group[-1]].line
        and matching.starts[after] - frames[-1] <= most
        and (follows or not words[after].text[0].isupper())
    )


def place_abbreviations(matching: "Matching") -> None:
    """A word that was spoken at greater length takes that speech, and ends no sentence."""
    words, spoken = matching.words, np.flatnonzero(matching.starts >= 0)
    for word in [number for number, each in enumerate(words) if each.abbreviation]:
        earlier, later = (
            spoken[: spoken.searchsorted(word)],
            spoken[spoken.searchsorted(word + 1) :],
        )
        low = matching.ends[earlier[-1]] if len(earlier) else 0
        high = matching.starts[later[0]] if len(later) else len(matching.is_speech)
        low = max(low, matching.ends[word - 1]) if word else low
        is_sure = words[word].abbreviation is Abbreviation.SURE
        if len(frames := _expansion(matching, word, range(low, high))):
            heard, letters = matching.heard_words(frames), matching.letters(word)
            joined = "".join(heard)
            rest = iter(joined)
            is_like = is_sure or (len(joined) > len(letters) and all(c in rest for c in letters))
            is_written = matching.is_spoken(word) and (letters in heard or letters == joined)
            if is_like and not is_written and len(joined) <= _MOST_LETTERS:
                matching.give(word, frames)
                is_sure = True
        if is_sure and "." in words[word].text and word + 1 < len(words):
            pause = (matching.starts[word + 1] - matching.ends[word]) * matching.frame_seconds
            is_joined = matching.is_spoken(word) and 0 <= pause < _SENTENCE_PAUSE_SECONDS
            goes_on = not matching.sizes[word] and words[word + 1].text[0].islower()
            matching.set_sentence_end(word, not (is_joined or goes_on))


def _expansion(matching: "Matching", word: int, free: range) -> np.ndarray:
    """The speech that an abbreviation may stand for, among the frames that no other word has."""
    follows = matching.is_spoken(word - 1) and not matching.at_sentence[word]
    precedes = matching.is_spoken(word + 1) or (
        matching.is_spoken(word + 2) and matching.words[word + 1].abbreviation
    )
    precedes = precedes and matching.at_sentence[word] | follows  # Else it ends unspoken text.
    if not (follows or precedes or matching.is_spoken(word)):
        return np.arange(0)
    speech = free.start + np.flatnonzero(matching.is_speech[free.start : free.stop])
    breaths = _breaths(matching, speech)
    if matching.is_spoken(word):
        start, end = matching.starts[word], matching.ends[word]
        breaths = [each for each in breaths if each[0] < end and each[-1] >= start]
        return np.concatenate(breaths) if breaths else speech[:0]
    own = breaths[0 if follows else -1] if breaths else speech
    if precedes and not matching.is_spoken(word + 1):  # Two abbreviations share the speech.
        return own[: np.diff(own).argmax() + 1] if len(own) > 1 else own
    return own


def consecutive(numbers: np.ndarray, is_break: np.ndarray | bool = False) -> list[range]:
    """Group rising numbers into ranges. `is_break` marks further places between two of them."""
    groups = np.split(numbers, np.flatnonzero((np.diff(numbers) > 1) | is_break) + 1)
    return [range(group[0], group[-1] + 1) for group in groups if len(group)]
