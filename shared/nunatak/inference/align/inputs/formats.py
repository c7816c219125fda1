"""Detects the format of a transcript or subtitle file, and extracts the spoken text."""

import html
import itertools
import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import regex

from nunatak.errors import UserError
from nunatak.inference.align.inputs.textgrid import textgrid_intervals

Lines = Sequence[tuple[int, str]]  # the non-blank lines, with their numbers

_CLOCK = r"\d+:\d+(?::\d+)?(?:[,.:]\d+)?"
_EXACT_CLOCK = r"\d+:\d+(?:[,.:]\d+){1,2}"  # A time of day, such as 10:30, is not one.
_SRT_TIMING = regex.compile(
    rf"\s*({_EXACT_CLOCK})\s*[-–—]+>\s*({_EXACT_CLOCK})(?:\s+[\w-]+:\S+)*\s*$"
)
_SBV_TIMING = regex.compile(r"\s*(\d+:\d+:\d+\.\d+),(\d+:\d+:\d+\.\d+)\s*$")
_VTT_BLOCK = regex.compile(r"(?:WEBVTT|NOTE|STYLE|REGION)(?:\s|$)")
_LRC = regex.compile(r"\s*(?:\[(\d+:\d\d\.\d+)\]\s*)+")
_LRC_TAG = regex.compile(r"\s*\[[a-z#]+:.*\]$")
# Audacity, HTK and TIMIT write "start end text", and Whisper "[start --> end] text".
_TIME = rf"{_CLOCK}|\d+(?:[.,]\d+)?"
_LABEL = regex.compile(rf"\s*\[?({_TIME})(?:\s+|\s*-->\s*)({_TIME})\]?(?:\s+(.*))?$")
_NO_LABEL = regex.compile(r"start\tend\ttext$|\\\t")  # A header, and Audacity's frequency range.
_SILENCE = regex.compile(r"sil|sp|spn|pau|h#|<\w*>|[_#]", regex.IGNORECASE)

# Ruby (furigana) in HTML, WebVTT and Aozora Bunko, and Aozora's notes.
_RUBY_READING = regex.compile(
    r"<(r[tp])\b[^<>]*>.*?(?:</\1>|(?=</ruby>|<r[btp]\b)|$)"
    r"|(?<=\p{Han})《[\p{Hiragana}\p{Katakana}ー]+》|｜(?=[^《]{1,20}《)|［＃[^］]*］",
    regex.IGNORECASE,
)
_MARKUP = regex.compile(
    r"</?(?:[biusvc]|em|strong|span|font|lang|ruby|rb)(?:[ .][^<>]*)?>|<\d+:[\d:.]+>|\{\\[^{}]*\}",
    regex.IGNORECASE,
)
_LINE_BREAK = regex.compile(r"<br ?/?>|\\[Nnh]")
_OVERLAP_SECONDS = 0.1  # largest gap between two cues of a rolling caption

# Unsupported formats, recognised by the start of the file.
_FOREIGN_STARTS = {
    "XML or HTML": r"<[?!]\w|<(?:html|body|tt|sami|tei|trans|annotation_document)\b",
    "JSON": r"(?:\[\s*)?\{\s*[\"'][^\"']*[\"']\s*:|\[\s*(?:\[|\"[^\"]*\"\s*,)",
    "RTF": r"\{\\rtf",
    "PDF": r"%PDF-",
    "LaTeX": r"\\documentclass",
    "a CHAT transcript": r"@(?:UTF8|Begin)\b",
    "an HTK master label file": r"#!MLF!#",
    "Scenarist captions": r"Scenarist_SCC",
}
# Unsupported formats, recognised by a fifth of their lines.
_NUMBER, _ID = (
    r"\d+(?:\.\d+)?",
    r"(?:\w+(?:[-_]\w+)*_\p{L}*\d\w*|\w*\d\w*(?:[-_]\w+)*-\d{4,}|[A-Za-z]{3,}\d\w*)",
)
_FOREIGN_LINES = {
    "XML or HTML": r".*</\w+>|.*/>|\s*<\w+ [\w:]+=",
    "CTM, STM or RTTM": rf"\S+ +\S+ +(?:\S+ +)?\d+\.\d+ +{_NUMBER}(?: |$)",
    "timed text in an unknown format": (
        rf"\W*(?:\d+\W+)?{_EXACT_CLOCK}\W+{_EXACT_CLOCK}|\{{\d+\}}\{{\d*\}}|\[\d+\]\[\d*\]"
        rf"|\s*{_NUMBER} +{_NUMBER} +\D"
    ),
    "a table": (
        r"[^\t]*\S\t[^\t]*\t|[^|]*\S\|\S|\|.*\||\"?\S+\.(?:wav|flac|mp3|ogg|opus|m4a)\"?[\s,;]"
        rf"|(?:[^,;]*[,;])?{_NUMBER}[,;]{_NUMBER}[,;]\D|.*\D[,;]{_NUMBER}[,;]{_NUMBER}$"
    ),
    "a list of utterances with their ids": rf"\"?{_ID}\"?[\s,;]|.*\({_ID}\)$|\( \w+ \"",
    "settings or source code": r"[\s-]*[\w.\"]+ ?= ?\S|[\s-]*\"?[a-z_]+\"?: (?:[\d\"[{]|\S*$)",
}
_FOREIGN_FRACTION = 1 / 5
_SUPPORTED = "prose, SRT, WebVTT, SBV, ASS, LRC, a TextGrid, or labels of 'start end text'"


class Line(NamedTuple):
    """A line of spoken text, and its number in the file."""

    number: int
    text: str
    ends_passage: bool  # A paragraph or a cue ends here.
    may_end_sentence: bool = True  # false if each line holds a single word


class _Cue(NamedTuple):
    start: float
    end: float
    lines: list[tuple[int, str]]


def spoken_lines(path: Path, lines: Lines) -> list[Line]:
    """The text without its times, notes and markup. An unknown format is refused."""
    texts = [text for _, text in lines]
    first = texts[0].strip() if texts else ""
    if regex.match(r'File type ?= ?"ooTextFile|"Praat chronological', first):
        intervals = textgrid_intervals(path, lines)
        return _labels([_Cue(start, end, [(n, text)]) for start, end, n, text in intervals])
    if first.lower() == "[script info]":
        return _subtitles(_ass_cues(path, lines))
    if first.startswith("WEBVTT") or any(map(_SRT_TIMING.match, texts)):
        return _subtitles(_cues(lines, _SRT_TIMING, is_vtt=first.startswith("WEBVTT")))
    if _SBV_TIMING.match(first):
        return _subtitles(_cues(lines, _SBV_TIMING, is_vtt=False))
    if any(map(_LRC.match, texts)) and all(_LRC.match(t) or _LRC_TAG.match(t) for t in texts):
        return _subtitles(_lrc_cues(lines))
    labels = [(number, _LABEL.match(text)) for number, text in lines if not _NO_LABEL.match(text)]
    if labels and all(match for _, match in labels):
        cues = [_Cue(_seconds(m[1]), _seconds(m[2]), [(n, m[3] or "")]) for n, m in labels]
        if all(cue.start <= cue.end for cue in cues) and (len(cues) > 1 or "\t" in first):
            return _labels(cues)
    _refuse_unsupported(path, lines)
    return [
        Line(number, _plain(text), ends_passage=next_number != number + 1)
        for (number, text), (next_number, _) in itertools.pairwise([*lines, (0, "")])
    ]


def _refuse_unsupported(path: Path, lines: Lines) -> None:
    def refuse(number: int, form: str) -> None:
        raise UserError(
            f"{path}:{number}: this looks like {form}, which align does not read. Give "
            f"{_SUPPORTED}. Export the file as one of those, or save its text alone."
        )

    head = " ".join(text for _, text in lines[:3]).lstrip()
    for form, pattern in _FOREIGN_STARTS.items():
        if regex.match(pattern, head, regex.IGNORECASE):
            refuse(lines[0][0], form)
    lines = [(number, _plain(text)[:500]) for number, text in lines]
    for form, pattern in _FOREIGN_LINES.items():
        matches = regex.compile(pattern).match
        found = [number for number, text in lines if matches(text)]
        # One odd line among others is a part of the prose.
        if len(found) >= max(_FOREIGN_FRACTION * len(lines), min(2, len(lines)), 1):
            refuse(found[0], form)


def _plain(text: str) -> str:
    return _MARKUP.sub("", _RUBY_READING.sub("", text))


def _seconds(clock: str) -> float:
    parts = clock.replace(",", ".").split(":")
    if len(parts) == 4:  # Some programs put a colon before the milliseconds.
        parts[2:] = [f"{parts[2]}.{parts[3]}"]
    return sum(float(part) * 60**place for place, part in enumerate(reversed(parts)))


def _cues(lines: Lines, timing: regex.Pattern[str], *, is_vtt: bool) -> list[_Cue]:
    """Every line is text but for the times, the cues' names, and WebVTT's header and notes."""
    cues, is_note = [_Cue(0, 0, [])], False
    padded = [(-1, ""), *lines, (-1, "")]
    for (before, previous), (number, text), (after, following) in zip(
        padded, lines, padded[2:], strict=False
    ):
        begins_block = number > before + 1
        if times := timing.match(text):
            cues.append(_Cue(_seconds(times[1]), _seconds(times[2]), []))
            is_note = False
            continue
        if begins_block:
            is_note = is_vtt and bool(_VTT_BLOCK.match(text))
        is_beside = after == number + 1
        # A file whose line endings were converted twice has a blank line after every line.
        stands_alone = begins_block and not timing.match(previous)
        is_counter = text.strip().isdecimal() and (is_beside or stands_alone)
        is_name = timing.match(following) and (
            is_counter or (is_vtt and begins_block and is_beside)
        )
        if not (is_note or is_name):
            cues[-1].lines.append((number, text))
    return cues


def _ass_cues(path: Path, lines: Lines) -> list[_Cue]:
    cues, fields = [], []
    for number, line in lines:
        kind, _, rest = line.partition(":")
        if kind == "Format":
            fields = [field.strip().lower() for field in rest.split(",")]
        elif kind == "Dialogue":
            event = dict(zip(fields, rest.split(",", len(fields) - 1), strict=False))
            times = [event.get(name, "").strip() for name in ("start", "end")]
            if "text" not in event or not all(regex.fullmatch(_CLOCK, time) for time in times):
                raise UserError(
                    f"{path}:{number}: the event does not fit the Format line above it. Save the "
                    "subtitles again, or export them as SRT."
                )
            # Braces hold styles and comments, and \p1 begins a drawing.
            text = regex.sub(r"\{[^{}]*\\p[1-9].*?(?:\\p0[^{}]*\}|$)|\{[^{}]*\}", "", event["text"])
            cues.append(_Cue(_seconds(times[0]), _seconds(times[1]), [(number, text)]))
    # The layers of an effect repeat a text at the same time.
    unique = {(cue.start, cue.lines[0][1]): cue for cue in cues}
    return sorted(unique.values(), key=lambda cue: cue.start)


def _lrc_cues(lines: Lines) -> list[_Cue]:
    """A line that is sung several times has several times before it."""
    return sorted(
        _Cue(_seconds(time), _seconds(time), [(number, text[match.end() :])])
        for number, text in lines
        if (match := _LRC.match(text))
        for time in match.captures(1)
    )


def _subtitles(cues: Sequence[_Cue]) -> list[Line]:
    def cleaned(cue: _Cue) -> _Cue:
        lines = [(n, part) for n, text in cue.lines for part in _LINE_BREAK.split(text)]
        lines = [(n, " ".join(html.unescape(_plain(text)).split())) for n, text in lines]
        return cue._replace(lines=[line for line in lines if line[1]])

    return [
        Line(number, text, ends_passage=place == len(lines))
        for lines in _unrolled([cue for cue in map(cleaned, cues) if cue.lines])
        for place, (number, text) in enumerate(lines, 1)
    ]


def _unrolled(cues: Sequence[_Cue]) -> Iterator[list[tuple[int, str]]]:
    """Each cue's new lines. A rolling caption begins with the last lines of the one before it."""

    def repeated(earlier: _Cue, cue: _Cue) -> int:
        """The number of characters that `cue` repeats."""
        text = " ".join(line for _, line in cue.lines)
        for first in range(len(earlier.lines) * (cue.start <= earlier.end + _OVERLAP_SECONDS)):
            tail = " ".join(line for _, line in earlier.lines[first:])
            if regex.match(rf"{regex.escape(tail)}(?:(?<!\p{{Cased}})|(?!\p{{Cased}}))", text):
                return len(tail)
        return 0

    counts = [0, *itertools.starmap(repeated, itertools.pairwise(cues))]
    rests = [_after(count, cue.lines) for count, cue in zip(counts, cues, strict=False)]
    # Speakers repeat themselves too, but not in a third of all cues.
    goes_on = any(count and rest for count, rest in zip(counts, rests, strict=False))
    is_rolling = goes_on and 3 * sum(map(bool, counts)) >= len(cues)
    return iter(rests if is_rolling else [cue.lines for cue in cues])


def _after(count: int, lines: Lines) -> list[tuple[int, str]]:
    """What follows the first `count` characters of the lines, which spaces join."""
    rest = []
    for number, text in lines:
        if text[max(0, count) :].strip():
            rest.append((number, text[max(0, count) :]))
        count -= len(text) + 1
    return rest


def _labels(cues: Sequence[_Cue]) -> list[Line]:
    """Each label is a passage, unless they are single words. Times may be in any unit."""
    cues = sorted(c for c in cues if (t := c.lines[0][1].strip()) and not _SILENCE.fullmatch(t))
    are_words = 2 * sum(" " in cue.lines[0][1].strip() for cue in cues) < len(cues)
    pause = statistics.median(cue.end - cue.start for cue in cues) if are_words else -float("inf")
    starts = [cue.start for cue in cues[1:]] + [float("inf")]
    return [
        Line(*cue.lines[0], ends_passage=start - cue.end > pause, may_end_sentence=False)
        for cue, start in zip(cues, starts, strict=False)
    ]
