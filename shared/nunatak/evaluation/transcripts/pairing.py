"""Finds each reference's hypothesis: by id, by the times of segments or words, or by recording."""

import re
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import NamedTuple

from nunatak.errors import UserError
from nunatak.evaluation.transcripts.entry import Entry, Transcripts
from nunatak.text.alignment import Item

Paired = tuple[Entry, Entry | None]  # a reference and its hypothesis
Track = tuple[str, str | None]  # a recording and its channel

_CHANNEL_NUMBERS = {"a": "1", "b": "2"}


class Pairing(NamedTuple):
    """The references, each under an id of its own and with its hypothesis if it has one."""

    pairs: list[Paired]
    extra: list[str]  # ids of hypotheses without a reference


def pair(references: Transcripts, hypotheses: Transcripts, *, whole: bool = False) -> Pairing:
    """`whole` joins the segments of each recording, even where their times could pair them."""
    if references.rows or hypotheses.rows:
        return _by_row(references, hypotheses)
    refs, hyps = references.entries, hypotheses.entries
    ref_parts, hyp_parts = (
        [p for e in side for p in e.supervisions or [e]] for side in (refs, hyps)
    )
    found = None if whole else _by_id(refs, hyps) or _by_id(ref_parts, hyp_parts)
    if found := found or _by_recording(ref_parts, hyp_parts, whole):
        return found
    raise UserError(
        f"{hypotheses.path} has none of the ids of {references.path}: it begins with "
        f"{_shown(hyps[0])}, and that with {_shown(refs[0])}. Give files of the same utterances, "
        "each with its id."
    )


def _shown(entry: Entry) -> str:
    return repr(entry.id) + (f" on channel {entry.channel}" if entry.channel else "")


def _by_row(references: Transcripts, hypotheses: Transcripts) -> Pairing:
    """Blank lines count, since they are texts of no words, but for any that end a file."""
    sides = (references, hypotheses)
    for one, other in (sides, sides[::-1]):
        if not one.rows:
            raise UserError(
                f"{other.path} has no ids, and {one.path} has. Add a column `id` to it."
            )
        if other.rows and int(one.entries[-1].id) > other.rows:
            raise UserError(
                f"{one.path} has {one.entries[-1].id} lines of text and {other.path} {other.rows}. "
                "With no ids, they must have a line for each utterance, blank if it has no words."
            )
    refs, hyps = ({entry.id: entry for entry in side.entries} for side in sides)
    blank = replace(references.entries[0], items=[], speaker=None)
    rows = sorted(refs | hyps, key=int)
    return Pairing([(refs.get(n) or replace(blank, id=n), hyps.get(n, blank)) for n in rows], [])


def _stem(name: str) -> str:
    return "_".join(re.sub(r"^.*[/\\]|\.[A-Za-z]\w{1,3}$", "", name).split())


def _as_own(own: Collection[str], theirs: Collection[str]) -> dict[str, str]:
    """Map their names to ours, in any letter case as sclite does, or else by a path's file name."""
    same = {name: name for name in theirs if name in own}
    return same | _by_key(own, theirs, str.lower) or _by_key(own, theirs, _stem)


def _by_key(
    own: Collection[str], theirs: Collection[str], key: Callable[[str], str]
) -> dict[str, str]:
    """Match only on keys that are unique on both sides."""
    counts = Counter(map(key, own)) | Counter(map(key, theirs))
    names = {key(name): name for name in own if counts[key(name)] == 1}
    return {name: names[key(name)] for name in theirs if key(name) in names}


def _by_id(refs: Sequence[Entry], hyps: Sequence[Entry]) -> Pairing | None:
    """None unless each entry has an id of its own, and some are on both sides."""
    own, theirs = ({entry.id: entry for entry in side} for side in (refs, hyps))
    if len(own) < len(refs) or len(theirs) < len(hyps) or any(ref.is_ignored for ref in refs):
        return None
    names = _as_own(own, theirs)
    found = {names[name]: theirs[name] for name in names}
    pairs = [(ref, found.get(ref.id)) for ref in refs]
    return Pairing(pairs, [name for name in theirs if name not in names]) if names else None


def _tracks(
    entries: Sequence[Entry], names: dict[str, str], mono: bool
) -> dict[Track, list[Entry]]:
    tracks = defaultdict(list)
    for entry in sorted(entries, key=lambda entry: entry.start or 0):
        channel = None if mono or not entry.channel else entry.channel.lower()
        channel = _CHANNEL_NUMBERS.get(channel or "", channel)
        tracks[names.get(entry.recording, entry.recording), channel].append(entry)
    return tracks


def _by_recording(refs: Sequence[Entry], hyps: Sequence[Entry], whole: bool) -> Pairing | None:
    names = _as_own(*({entry.recording for entry in side} for side in (refs, hyps)))
    # Where no recording has two channels, what each side calls its channel does not matter.
    mono = all(
        len({(e.recording, e.channel) for e in side}) == len({e.recording for e in side})
        for side in (refs, hyps)
    )
    own, theirs = _tracks(refs, {}, mono), _tracks(hyps, names, mono)
    _match_only_channels(own, theirs)
    if not own.keys() & theirs.keys():
        return None
    pairs = [
        found
        for track in sorted(own, key=str)
        for found in _pair_track(_name(track), own[track], theirs.get(track, []), whole)
    ]
    if len({ref.id for ref, _ in pairs}) < len(pairs):
        pairs = list(_named_by_time(pairs))
    return Pairing(pairs, [_name(track) for track in theirs if track not in own])


def _match_only_channels(own: dict[Track, list[Entry]], theirs: dict[Track, list[Entry]]) -> None:
    """Give a recording's only channel the references' label, or refuse if it could be either."""
    channels: list[dict[str, list[str | None]]] = [defaultdict(list), defaultdict(list)]
    for side, tracks in zip(channels, (own, theirs), strict=True):
        for recording, channel in tracks:
            side[recording].append(channel)
    for recording in channels[0].keys() & channels[1].keys():
        mine, other = channels[0][recording], channels[1][recording]
        if len(mine) == len(other) == 1:
            theirs[recording, mine[0]] = theirs.pop((recording, other[0]))
        elif not (set(other) <= set(mine) or set(mine) <= set(other)):
            raise UserError(
                f"{theirs[recording, other[0]][0].place}: {recording} has the channels "
                f"{_listed(other)} here, and {_listed(mine)} in the references. Transcribe and "
                "name the same channels in both."
            )


def _listed(channels: Sequence[str | None]) -> str:
    return ", ".join(sorted(channel or "mixed" for channel in channels))


def _name(track: Track) -> str:
    return ":".join(filter(None, track))


def _pair_track(
    name: str, refs: Sequence[Entry], hyps: Sequence[Entry], whole: bool
) -> Iterator[Paired]:
    found: Sequence[Entry | None] | None = None
    if not hyps:
        found = [None] * len(refs)
    elif all(ref.end is not None for ref in refs) and all(hyp.words is not None for hyp in hyps):
        found = _by_word_times(refs, hyps)
    elif all(entry.start is not None for entry in (*refs, *hyps)):
        found = _by_spans(refs, hyps)
    if found is None:
        for ref in (ref for ref in refs if ref.is_ignored):
            raise UserError(
                f"{ref.place}: this segment is not scored, and the hypotheses do not say which of "
                "their words fall in it. Give them as CTM."
            )
        yield _joined(name, refs), _joined(name, hyps)
        return
    scored = [(ref, hyp) for ref, hyp in zip(refs, found, strict=True) if not ref.is_ignored]
    if whole and scored:
        present = [hyp for _, hyp in scored if hyp]
        yield _joined(name, [ref for ref, _ in scored]), _joined(name, present) if present else None
        return
    yield from scored


def _named_by_time(pairs: Sequence[Paired]) -> Iterator[Paired]:
    """Give ids such as `call:A@12.50` to segments that have only their recording's."""
    seen: Counter[str] = Counter()
    for ref, hyp in pairs:
        name = f"{_name((ref.recording, ref.channel))}@{ref.start or 0:.2f}"
        yield replace(ref, id=name + "+" * seen[name]), hyp
        seen[name] += 1


def _joined(name: str, entries: Sequence[Entry]) -> Entry:
    """Concatenate segments. With several speakers, the bootstrap resamples the recording."""
    speakers = {entry.speaker for entry in entries}
    return replace(
        entries[0],
        id=name if len(entries) > 1 else entries[0].id,
        items=[item for entry in entries for item in entry.items],
        speaker=speakers.pop() if len(speakers) == 1 else entries[0].recording,
    )


def _by_word_times(refs: Sequence[Entry], hyps: Sequence[Entry]) -> list[Entry]:
    """As in sclite, a word goes to the first segment that ends after its middle, or the last."""
    ends = list(accumulate((ref.end or 0 for ref in refs), max))
    items: list[list[Item]] = [[] for _ in refs]
    place = 0
    for word in (word for hyp in hyps for word in hyp.words or ()):
        place = max(place, min(bisect_right(ends, word.middle), len(refs) - 1))
        items[place] += word.items
    return [replace(hyps[0], items=own) for own in items]


def _by_spans(refs: Sequence[Entry], hyps: Sequence[Entry]) -> list[Entry | None] | None:
    """None unless each hypothesis has the start and the end of a reference, to 10 ms."""
    found: list[Entry | None] = [None] * len(refs)
    starts = [ref.start or 0 for ref in refs]
    for hyp in hyps:
        near = range(*(bisect_right(starts, (hyp.start or 0) + s) for s in (-0.011, 0.011)))
        ends = {n: abs((refs[n].end or 0) - (hyp.end or 0)) for n in near if found[n] is None}
        fits = [n for n in ends if ends[n] < 0.011 or None in (refs[n].end, hyp.end)]
        if not fits:
            return None
        found[min(fits, key=lambda n: refs[n].speaker != hyp.speaker)] = hyp
    return found
