"""Reads the text of a recording as people have it: prose, a sentence a line, or subtitles."""

import html
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import regex

from nunatak.errors import UserError
from nunatak.files import read_lines
from nunatak.text.words import UNSPACED

MAX_CHARACTERS = 3_000_000
_MOST_WORDS_IN_A_SENTENCE = 100  # A text with fewer full stops than that has none to speak of.

_TIMING = regex.compile(r"\s*\d+:[\d:,.]+\s*-->")
_MARKUP = regex.compile(
    r"</?(?:[biucv]|font|lang|ruby|rt)(?:[ .][^<>]*)?>|<\d[\d:.]+>|\{\\[^{}]*\}", regex.IGNORECASE
)
_SPOKEN = r"[\p{L}\p{N}\p{Sc}\p{Sm}%&#@§°]"
# A word is one unspaced letter, or a run of other signs that ends at a space or after a dash.
_WORD = regex.compile(
    rf"[{UNSPACED}--\p{{P}}]\p{{M}}*"
    rf"|[\S--{UNSPACED}]+?(?:(?<={_SPOKEN})(?:[\p{{Pd}}…]+|\.\.+)(?=\p{{L}})|(?=\s|{UNSPACED}|$))"
    rf"|\S",
    regex.V1,
)
_IS_SPOKEN = regex.compile(_SPOKEN)
_OPENING = regex.compile(r"[\p{Ps}\p{Pi}]")
_ENDS_SENTENCE = regex.compile(r"[\p{Sentence_Terminal}…]\p{P}*$")


class WrittenWord(NamedTuple):
    """A word in the user's own spelling, with the punctuation that belongs to it."""

    text: str
    line: int
    follows_space: bool
    ends_sentence: bool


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
    if any(_TIMING.match(line) for _, line in lines):
        lines = list(_cue_lines(lines))
    words = [word for number, line in lines for word in _words(line, number)]
    if not words:
        raise UserError(
            f"{path} holds no words. Give the recording's text; without one, use nunatak "
            "transcribe."
        )
    # Where sentences end in a full stop, a line or a cue may end anywhere, so only a paragraph
    # counts as well. In a text without full stops, each line is taken for a sentence.
    stops = sum(word.ends_sentence for word in words)
    line_step = 2 if stops * _MOST_WORDS_IN_A_SENTENCE > len(words) else 1
    next_lines = [word.line for word in words[1:]] + [words[-1].line + line_step]
    return [
        word._replace(ends_sentence=True) if next_line - word.line >= line_step else word
        for word, next_line in zip(words, next_lines, strict=True)
    ]


def _cue_lines(lines: Sequence[tuple[int, str]]) -> Iterator[tuple[int, str]]:
    """The text of SRT or WebVTT, without its numbers, times, notes and markup."""
    is_in_cue = False
    for (number, line), (next_number, following) in itertools.pairwise([*lines, (0, "")]):
        if _TIMING.match(line):
            is_in_cue = True
            continue
        is_label = _TIMING.match(following) and line.strip().isdecimal()
        if is_in_cue and not (is_label and next_number == number + 1):
            yield number, html.unescape(_MARKUP.sub("", line))
        is_in_cue = is_in_cue and next_number == number + 1


def _words(line: str, number: int) -> list[WrittenWord]:
    """Punctuation that stands alone joins the word before it, or the next if it opens a passage."""
    line, spans, opened = " ".join(line.split()), [], None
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
    return [
        WrittenWord(
            text=line[start:end],
            line=number,
            follows_space=not start or line[start - 1] == " ",
            ends_sentence=bool(_ENDS_SENTENCE.search(line[start:end])),
        )
        for start, end in spans
    ]
