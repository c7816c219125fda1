"""NIST's trn, STM and CTM, with their optional words and alternatives."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from nunatak.errors import UserError
from nunatak.evaluation.transcripts.entry import Entry, Line, TimedWord, without_marks
from nunatak.text.alignment import Alternatives, Item, OptionalWord

_TIME = r"-?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
_TRACK = r"(?P<recording>\S+)\s+(?P<channel>\S+)\s+"
# Sphinx puts the hypothesis's score after the id.
TRN = re.compile(r"(?P<text>.*)\(\s*(?P<id>[^()\s]+)(?:\s+-?\d+(?:\.\d+)?)?\s*\)\s*")
STM = re.compile(
    rf"{_TRACK}(?P<speaker>\S+)\s+(?P<start>{_TIME})\s+(?P<end>{_TIME})"
    r"(?:\s+(?P<label><[^<>\s]*>))?(?P<text>(?:\s.*)?)"
)
# A confidence may follow the word, and after it the word's type and its speaker.
CTM = re.compile(
    rf"{_TRACK}(?P<start>{_TIME}|\*)\s+(?P<end>{_TIME}|\*)\s+(?P<text>\S+)"
    rf"(?:\s+(?:{_TIME}|(?i:<?na>?|nan|-?inf))(?:\s+(?P<type>\S+)(?:\s+\S+)?)?)?\s*"
)
_IGNORED = re.compile("IGNORE_?TIME_?SEGMENT_?IN_?SCORING", re.IGNORECASE)
_CTM_ALTERNATIVES = {"<ALT_BEGIN>": "{", "<ALT>": "/", "<ALT_END>": "}"}
_NOT_WORDS = ("non-lex", "misc", "noscore")  # CTM token types
# A word may be followed by the number of its pronunciation, as in THE(2), or by tags, as in THE;a.
_SUFFIX = re.compile(r"(?<=[^\s(){}/])(?:\(\d+\)|;+\w[\w;]*)(?!\S)")
# Braces that hold no slash are an annotation, such as {cough}.
_SYNTAX = re.compile(r"(\{[^{}/]*\}|[{}/]|(?<![^\s{/])\([^()\s]+\)(?![^\s}/]))")
_MAX_NESTING = 8


def parse_text(text: str, place: str) -> list[Item]:
    """`a (uh) { b / @ }` gives a string, an optional word and two alternatives."""
    open_braces: list[list[list[Item]]] = [[[]]]  # Each has its branches so far.
    for number, piece in enumerate(_SYNTAX.split(_SUFFIX.sub("", without_marks(text)))):
        branch, is_inside = open_braces[-1][-1], len(open_braces) > 1
        if piece == "{" and len(open_braces) <= _MAX_NESTING:
            open_braces.append([[]])
        elif piece == "/" and is_inside:
            open_braces[-1].append([])
        elif piece == "}" and is_inside:
            closed = Alternatives(open_braces.pop())
            open_braces[-1][-1].append(closed)
        elif piece in ("{", "}"):
            break
        elif number % 2 and piece[0] == "(":
            branch.append(OptionalWord(piece[1:-1]))
        else:
            words = re.sub(r"(?<!\S)@(?!\S)", "", piece)  # @ stands for no word.
            branch.append(f"{branch.pop()}{words}" if branch and type(branch[-1]) is str else words)
    else:
        if len(open_braces) == 1:
            return open_braces[0][0]
    raise UserError(
        f"{place}: the braces do not pair up, or are over {_MAX_NESTING} deep. Write alternatives "
        "as { a / b / @ }."
    )


def _matches(
    path: Path, lines: Sequence[Line], form: re.Pattern[str], example: str
) -> Iterator[tuple[str, re.Match[str]]]:
    for number, line in lines:
        if (match := form.fullmatch(line)) is None:
            raise UserError(f"{path}:{number}: this line is not {example}, as the others are.")
        yield f"{path}:{number}", match


def read_trn(path: Path, lines: Sequence[Line]) -> list[Entry]:
    """As in sclite, an id such as `cmh-sa01` or `cmh_sa01` begins with its speaker."""
    found = list(_matches(path, lines, TRN, "`TEXT (ID)`"))
    prefixes = [re.match(r"[^-]+(?=-)|[^_]+(?=_)", match["id"]) for _, match in found]
    # One prefix for all, as in `utt-1`, names no speaker.
    has_speakers = all(prefixes) and len({prefix[0] for prefix in prefixes if prefix}) > 1
    return [
        Entry(
            place=place,
            id=match["id"],
            items=parse_text(match["text"], place),
            recording=match["id"],
            speaker=prefix[0] if has_speakers and prefix else None,
        )
        for (place, match), prefix in zip(found, prefixes, strict=True)
    ]


def read_stm(path: Path, lines: Sequence[Line]) -> list[Entry]:
    entries = []
    for place, match in _matches(path, lines, STM, "`FILE CHANNEL SPEAKER START END TEXT`"):
        if float(match["end"]) < float(match["start"]):
            raise UserError(f"{place}: the segment ends before it starts. Correct its times.")
        is_ignored = bool(_IGNORED.search(match["text"]))
        entries.append(
            Entry(
                place=place,
                id=match["recording"],
                items=[] if is_ignored else parse_text(match["text"], place),
                recording=match["recording"],
                channel=match["channel"],
                start=float(match["start"]),
                end=float(match["end"]),
                speaker=match["speaker"],
                is_ignored=is_ignored,
            )
        )
    return entries


def read_ctm(path: Path, lines: Sequence[Line]) -> list[Entry]:
    """One entry per recording and channel."""
    tracks = defaultdict(list)
    for place, match in _matches(path, lines, CTM, "`FILE CHANNEL START DURATION WORD`"):
        if (match["type"] or "").lower() not in _NOT_WORDS:
            tracks[match["recording"], match["channel"]].append((place, match))
    entries = []
    for (recording, channel), rows in tracks.items():
        words = [word for _, word in sorted(_timed_words(rows), key=lambda timed: timed[0])]
        entries.append(
            Entry(
                place=rows[0][0],
                id=recording,
                items=[item for word in words for item in word.items],
                recording=recording,
                channel=channel,
                words=words,
            )
        )
    return entries


def _timed_words(rows: Sequence[tuple[str, re.Match[str]]]) -> Iterator[tuple[float, TimedWord]]:
    """Yield each word's start and the word. A block of alternatives counts as one word."""
    block: list[str] = []
    start = middle = 0.0
    for row, (place, match) in enumerate(rows, 1):
        block.append(_CTM_ALTERNATIVES.get(match["text"].upper(), match["text"]))
        if "*" not in (match["start"], match["end"]):
            start = float(match["start"])
            middle = start + float(match["end"]) / 2
        if block[0] != "{" or block[-1] == "}" or row == len(rows):
            yield start, TimedWord(middle, parse_text(" ".join(block), place))
            block = []
