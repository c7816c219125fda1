"""Assigns speech to words that are not spelled as they are spoken: numbers and abbreviations.

The Viterbi search cannot score such a word, so it must not absorb its neighbours' speech.
"""

import difflib
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np
import regex

from nunatak.inference.align.inputs.text import Abbreviation

if TYPE_CHECKING:
    from nunatak.inference.align.matching import Matching

_PAUSE_SECONDS = 0.3  # longest pause inside a number or an abbreviation
_SENTENCE_PAUSE_SECONDS = 0.5  # pause after an abbreviation that also ends the sentence
_MAX_LETTERS = 16  # longest expansion of an abbreviation
_LETTERS_A_DIGIT = 10
_STRAY_FRAMES = 2  # This few non-blank frames are a spurious spike, not speech.
_MIN_SIMILARITY = 0.75  # between the hypothesis and a number's English name
_NEVER_READ = regex.compile(r"[\[{<>]|\d:\d\d:\d")


def place_wildcards(matching: "Matching") -> None:
    """Divide the speech that OOV words absorbed as wildcards among them, at its widest gaps."""
    words = matching.words
    for group in consecutive(np.flatnonzero((matching.sizes == 0) & (matching.starts >= 0))):
        start = matching.starts[group.start]
        speech = start + np.flatnonzero(matching.is_speech[start : matching.ends[group[-1]]])
        matching.drop(group)
        spoken = [word for word in group if not _is_doubtful(matching, word)]
        if spoken:
            own = _own_speech(matching, spoken, speech)
        else:
            spoken = [word for word in group if not _NEVER_READ.search(words[word].text)]
            own = _read_aloud(matching, spoken, speech)
            if len(speech) <= _STRAY_FRAMES:
                matching.is_unwritten[speech] = False
        if spoken and len(own) >= len(spoken):
            gaps = np.argsort(-np.diff(own), kind="stable")[: len(spoken) - 1]
            for word, frames in zip(spoken, np.split(own, np.sort(gaps) + 1), strict=True):
                matching.assign(word, frames)


def _is_doubtful(matching: "Matching", word: int) -> bool:
    """An aside is doubtful unless one of its other words was aligned, as in "Chapter 3"."""
    own = matching.words[word]
    return own.is_aside and not any(
        matching.is_spoken(other)
        and matching.sizes[other]
        and (matching.words[other].is_aside, matching.words[other].line) == (True, own.line)
        and not matching.words[other].text.endswith(":")
        for other in (word - 1, word + 1)
    )


def _split_at_pauses(matching: "Matching", speech: np.ndarray) -> list[np.ndarray]:
    """Split frames of speech at their pauses."""
    is_pause = np.diff(speech) * matching.frame_seconds > _PAUSE_SECONDS
    return np.split(speech, np.flatnonzero(is_pause) + 1) if len(speech) else []


def _own_speech(matching: "Matching", group: list[int], speech: np.ndarray) -> np.ndarray:
    """At the edge of a sentence, what lies beyond a pause is other speech."""
    begins, ends = matching.at_sentence[group[0]], matching.at_sentence[group[-1] + 1]
    if begins == ends or not len(speech):
        return speech
    bursts = _split_at_pauses(matching, speech)
    count = sum(max(1, len(regex.findall(r"\d+", matching.words[word].text))) for word in group)
    return np.concatenate(bursts[-count:] if begins else bursts[:count])


def _read_aloud(matching: "Matching", group: list[int], speech: np.ndarray) -> np.ndarray:
    """The speech of an aside such as a verse number, or none if nothing shows that it was read."""
    text = " ".join(matching.words[word].text for word in group)
    numbers, bursts = regex.findall(r"\d+", text), _split_at_pauses(matching, speech)
    digits = len("".join(numbers))
    if not (bursts and 0 < digits <= 12):
        return speech[:0]
    decoded = [
        (own, "".join(matching.greedy_words(own))) for own in (bursts[-1], bursts[0], speech)
    ]
    decoded = [each for each in decoded if len(each[1]) <= _LETTERS_A_DIGIT * (digits + 1)]
    similarity = [
        max(
            difflib.SequenceMatcher(None, letters, name).ratio() for name in _english_names(numbers)
        )
        for _, letters in decoded
    ]
    if max(similarity, default=0) >= _MIN_SIMILARITY:
        return decoded[int(np.argmax(similarity))][0]
    joined = (own for own, _ in decoded if own is not speech and _runs_on(matching, group, own))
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
    """Extend each abbreviation over its spoken expansion, and decide if it ends a sentence."""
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
            decoded, letters = matching.greedy_words(frames), matching.letters(word)
            joined = "".join(decoded)
            rest = iter(joined)
            is_like = is_sure or (len(joined) > len(letters) and all(c in rest for c in letters))
            is_written = matching.is_spoken(word) and (letters in decoded or letters == joined)
            if is_like and not is_written and len(joined) <= _MAX_LETTERS:
                matching.assign(word, frames)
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
    bursts = _split_at_pauses(matching, speech)
    if matching.is_spoken(word):
        start, end = matching.starts[word], matching.ends[word]
        bursts = [each for each in bursts if each[0] < end and each[-1] >= start]
        return np.concatenate(bursts) if bursts else speech[:0]
    own = bursts[0 if follows else -1] if bursts else speech
    if precedes and not matching.is_spoken(word + 1):  # Two abbreviations share the speech.
        return own[: np.diff(own).argmax() + 1] if len(own) > 1 else own
    return own


def consecutive(numbers: np.ndarray, is_break: np.ndarray | bool = False) -> list[range]:
    """Group increasing integers into ranges. `is_break` forces further splits between two."""
    groups = np.split(numbers, np.flatnonzero((np.diff(numbers) > 1) | is_break) + 1)
    return [range(group[0], group[-1] + 1) for group in groups if len(group)]
