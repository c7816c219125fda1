"""What the report shows of a set's errors: the worst, the commonest, and by speaker and length."""

import base64
import io
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import soundfile

from nunatak.data.cuts import load_samples
from nunatak.data.index import CutIndex
from nunatak.errors import UserError
from nunatak.text.scoring import Scored, error_rate

_WORST_BY_COUNT, _WORST_BY_RATE, _ROWS_SHOWN = 15, 10, 15
_PLAYED_SECONDS, _PLAYED_RATE = 30, 16000
_LENGTH_EDGES = (1, 2, 5, 10, 20, 30)  # seconds


class Group(NamedTuple):
    """The errors of some utterances, such as one speaker's."""

    name: str
    utterances: int
    errors: int
    ref_length: int
    error_rate: float


class CutFacts:
    """Looks up the cuts of a manifest by id. If the manifest has gone, it knows none."""

    def __init__(self, manifest: Path | None) -> None:
        self.speakers: dict[str, str] = {}
        self.seconds: dict[str, float] = {}
        self._rows: dict[str, int] = {}
        self._sounds: dict[str, str] = {}
        if manifest is None or not manifest.is_file():
            return
        self._cuts = CutIndex([manifest])
        for row in range(len(self._cuts)):
            cut = self._cuts[row]
            self._rows[cut["id"]], self.seconds[cut["id"]] = row, cut["duration"]
            if cut.get("supervisions") and (speaker := cut["supervisions"][0].get("speaker")):
                self.speakers[cut["id"]] = str(speaker)

    def sound(self, name: str) -> str:
        """The start of a cut's audio as a data URL of MP3, or "" if it cannot be read."""
        if name in self._rows and name not in self._sounds:
            cut, buffer = self._cuts[self._rows[name]], io.BytesIO()
            with suppress(UserError):
                samples = load_samples(cut, self._cuts.folder_of(0), _PLAYED_RATE)
                samples = samples[: _PLAYED_SECONDS * _PLAYED_RATE].clip(-1, 1)
                soundfile.write(buffer, samples, _PLAYED_RATE, format="MP3")
                encoded = base64.b64encode(buffer.getbuffer()).decode()
                self._sounds[name] = f"data:audio/mpeg;base64,{encoded}"
        return self._sounds.get(name, "")


def _groups(scored: Sequence[Scored], name_of: Callable[[str], str]) -> list[Group]:
    members = defaultdict(list)
    for utterance in scored:
        members[name_of(utterance.id)].append(utterance)
    return [
        Group(
            name=name,
            utterances=len(own),
            errors=sum(utterance.errors for utterance in own),
            ref_length=sum(len(utterance.reference) for utterance in own),
            error_rate=error_rate(own),
        )
        for name, own in members.items()
    ]


def _length_name(seconds: float) -> str:
    place = bisect_right(_LENGTH_EDGES, seconds)
    if place == len(_LENGTH_EDGES):
        return f"{_LENGTH_EDGES[-1]} s or more"
    return f"{[0, *_LENGTH_EDGES][place]} to {_LENGTH_EDGES[place]} s"


def analyse_errors(scored: Sequence[Scored], cuts: CutFacts) -> dict[str, Any]:
    """The values of one set's section in evaluation/report.html.jinja."""
    wrong = [utterance for utterance in scored if utterance.errors]
    by_count = sorted(wrong, key=lambda s: (-s.errors, len(s.reference)))[:_WORST_BY_COUNT]
    by_rate = sorted(wrong, key=lambda s: (-s.errors / max(1, len(s.reference)), -s.errors))
    pairs = Counter(pair for s in wrong for pair in s.pairs if pair[0] != pair[1]).most_common()
    confusions: dict[str, list[tuple[str | None, int]]] = {
        "Substituted": [(f"{ref} → {hyp}", n) for (ref, hyp), n in pairs if ref and hyp],
        "Deleted": [(ref, n) for (ref, hyp), n in pairs if not hyp],
        "Inserted": [(hyp, n) for (ref, hyp), n in pairs if not ref],
    }
    speakers = _groups([s for s in scored if s.id in cuts.speakers], cuts.speakers.__getitem__)
    timed = sorted((s for s in scored if s.id in cuts.seconds), key=lambda s: cuts.seconds[s.id])
    return {
        "wrong": len(wrong),
        "by_count": by_count,
        "by_rate": by_rate[:_WORST_BY_RATE] if len(wrong) > 1 else [],
        "sound": cuts.sound,
        "confusions": {kind: rows[:_ROWS_SHOWN] for kind, rows in confusions.items() if rows},
        "num_speakers": len(speakers),
        "speakers": sorted(speakers, key=lambda group: -group.error_rate)[:_ROWS_SHOWN],
        "lengths": _groups(timed, lambda name: _length_name(cuts.seconds[name])),
    }
