"""Splits a transcript into words and sentences, and marks asides that may not be spoken."""

from collections.abc import Sequence
from enum import IntEnum
from pathlib import Path
from typing import NamedTuple

import regex

from nunatak.errors import UserError
from nunatak.files import read_lines
from nunatak.inference.align.inputs.formats import Line, spoken_lines
from nunatak.text.words import UNSPACED

MAX_CHARACTERS = 3_000_000
_MAX_WORDS_IN_A_SENTENCE = 100  # With longer sentences on average, a text counts as unpunctuated.

_SPOKEN = r"[\p{L}\p{N}\p{Sc}\p{Sm}%&#@§°]"
# A word is one unspaced letter, or a run of other symbols that ends at a space or after a dash.
# A footnote's mark in square brackets, or a verse number, needs no space to set it apart.
_WORD = regex.compile(
    rf"[{UNSPACED}--\p{{P}}]\p{{M}}*"
    rf"|[\S--{UNSPACED}]+?(?:(?<={_SPOKEN})(?:[\p{{Pd}}…]+|\.\.+)(?=\p{{L}})|(?=\s|{UNSPACED}|$)"
    r"|(?=\[)|(?<=\])|(?<=(?<!\S)\p{N}{1,3})(?=\p{Lu}\p{Ll}|[AIO] ))"
    rf"|\S",
    regex.V1,
)
_IS_SPOKEN = regex.compile(_SPOKEN)
_OPENING = regex.compile(r"[\p{Ps}\p{Pi}]")
_ENDS_SENTENCE = regex.compile(r"[\p{Sentence_Terminal}…]\p{P}*$")
_SHORT_WORD = regex.compile(
    r"\p{P}*(?<letters>\p{Cased}{1,6}(?:\.\p{Cased}{1,3}){0,4})"
    r"(?:(?<dot>\.)(?!\.)|(?=[,;:]?$))(?<comma>[,;:])?\p{P}*"
)
_NO_VOWEL = regex.compile(r"[b-df-hj-np-tv-xz]{2,}", regex.IGNORECASE)

_NAME = r"\p{Lu}[\w.'’-]*+"
_SPEAKER = regex.compile(
    rf"^[-–>\s]*(?:{_NAME}(?: (?:{_NAME}|\d+)){{0,2}}(?: ?\([^()]*\))?:(?!\d)|\p{{Lo}}{{1,4}}：)"
)
_ASIDES = (
    _SPEAKER.pattern,
    r"\[[^\[\]]{0,80}\]|\{[^{}]{0,80}\}|(?<!\S)<[^<>]{0,30}>|(?<!\S)\*\w[^*]{0,30}\*",
    r"(?<!\p{Cased})\([^()]{0,30}\)|（[^（）]{0,15}）|【[^【】]{0,15}】",
    r"\d+:\d\d:\d[\d.,]*|--+>|>>+|^#+ ",
    rf"^{_NAME}(?: (?:{_NAME}|\d+)){{0,2}}\W+\d+:\d\d[\d:]*\W*$",  # A speaker, and the time.
    # A number at the start of a line or of a clause may count verses, and a line may name a page.
    r"(?<=^\W{0,3}|[\p{Sentence_Terminal},;:\]]\p{P}{0,2} )\p{N}++(?:[:.]\d++)*+"
    r"(?=[.):]?(?: |$)|\p{Lu}\p{Ll}|[AIO] )",
    r"^\W*\p{L}+\.? \d+(?: \S+ \d+)?\W*$",
)
_ASIDE = regex.compile("|".join(_ASIDES))


class Abbreviation(IntEnum):
    """How likely a word is an abbreviation, judging by its spelling."""

    NO = 0
    SHORT = 1  # As "etc." and "km" are, and "it." too.
    TITLE = 2  # As "Prof." is, and "Rome." too.
    SURE = 3  # As "Mrs", "J." and "e.g." are.


class WrittenWord(NamedTuple):
    """A word in the user's own spelling, with the punctuation that belongs to it."""

    text: str
    line: int
    follows_space: bool
    ends_sentence: bool
    is_aside: bool  # may be unspoken: a speaker label, a time stamp or a verse number
    abbreviation: Abbreviation = Abbreviation.NO


def as_written(words: Sequence[WrittenWord]) -> str:
    """The passage that these words make, on one line."""
    return "".join(" " * word.follows_space + word.text for word in words).lstrip()


def read_written(path: Path) -> list[WrittenWord]:
    lines, size = [], 0
    for number, line in read_lines(path):
        size += len(line)
        if size > MAX_CHARACTERS:
            raise UserError(
                f"{path}:{number}: the text is over the limit of {MAX_CHARACTERS:,} characters. "
                "Split it, and its recording too."
            )
        lines.append((number, line))
    passages = [(line, own) for line in spoken_lines(path, lines) if (own := _words(line))]
    words = [word for _, own in passages for word in own]
    if not words:
        raise UserError(
            f"{path} holds no words. Give the recording's text; without one, use nunatak "
            "transcribe."
        )
    has_capitals = any(word.text[0].isupper() for word in words)
    following = [word.text if has_capitals else "" for word in words[1:]] + [""]
    words = list(map(_with_abbreviation, words, following))
    # Where sentences end in a full stop, a line may end anywhere, so only a paragraph or a cue
    # counts as well. In a text without full stops, each line is taken for a sentence.
    has_stops = sum(word.ends_sentence for word in words) * _MAX_WORDS_IN_A_SENTENCE > len(words)
    last = -1
    for (passage, own), after in zip(passages, [*passages[1:], None], strict=True):
        last += len(own)
        is_turn = after is None or _SPEAKER.match(after[0].text)
        if passage.ends_passage or is_turn or (passage.may_end_sentence and not has_stops):
            words[last] = words[last]._replace(ends_sentence=True)
    return words


def _with_abbreviation(word: WrittenWord, following: str) -> WrittenWord:
    """Classify by spelling, since no list is complete. The alignment settles doubtful cases."""
    if not (match := _SHORT_WORD.fullmatch(word.text)):
        return word
    letters, is_dotted = match["letters"], bool(match["dot"])
    goes_on = following[:1].islower() or (following[:1].isdecimal() and len(letters) <= 3)
    is_odd = len(letters) == 1 or "." in letters or match["comma"] or goes_on
    lacks_vowel = bool(_NO_VOWEL.fullmatch(letters))
    is_title = lacks_vowel and letters[0].isupper() and following[:1].isupper()
    if is_title or (is_dotted and (is_odd or lacks_vowel)):
        return word._replace(abbreviation=Abbreviation.SURE, ends_sentence=False)
    if is_dotted and letters.istitle():
        return word._replace(abbreviation=Abbreviation.TITLE)
    is_short = lacks_vowel or (is_dotted and len(letters) <= 4)
    return word._replace(abbreviation=Abbreviation.SHORT) if is_short else word


def _words(source: Line) -> list[WrittenWord]:
    """Punctuation that stands alone joins the word before it, or the next if it opens a passage."""
    line, spans, opened = " ".join(source.text.split()), [], None
    for match in _WORD.finditer(line):
        start = match.start() if opened is None else opened
        if _IS_SPOKEN.search(match[0]):
            spans.append([start, match.end()])
            opened = None
        elif opened is not None or not spans or _OPENING.match(match[0]):
            opened = start
        else:
            spans[-1][1] = match.end()
    if spans:
        spans[-1][1] = len(line)
    aside = {place for match in _ASIDE.finditer(line) for place in range(*match.span())}
    return [
        WrittenWord(
            text=line[start:end],
            line=source.number,
            follows_space=not start or line[start - 1] == " ",
            ends_sentence=bool(_ENDS_SENTENCE.search(line[start:end])),
            is_aside=_IS_SPOKEN.search(line, start).start() in aside,
        )
        for start, end in spans
    ]
