"""lhotse's manifests: cuts, or recordings with supervisions. Each supervision is an utterance."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from nunatak.data.corpus import MODEL_LABELLED, Utterance
from nunatak.errors import UserError
from nunatak.prepare.importers.config import CorpusOptions
from nunatak.prepare.importers.jsonl import NOT_JSON, json_objects
from nunatak.prepare.importers.paths import NEEDS_CONSENT, AudioFinder, faulty, parse_seconds

Record = dict[str, Any]
MALFORMED = (KeyError, TypeError, AttributeError, IndexError)


class _Segment(NamedTuple):
    """A supervision with its recording, and the file:line that it comes from."""

    source: str
    supervision: Record
    recording: Record
    offset: str = "0"  # The cut starts here, and the supervision's start counts from the cut's.


def manifest_kind(record: Record) -> str | None:
    if "supervisions" in record or "tracks" in record:
        return "cuts"
    if {"sources", "sampling_rate"} <= record.keys():
        return "recordings"
    is_supervision = {"id", "recording_id", "start", "duration"} <= record.keys()
    return "supervisions" if is_supervision else None


def is_model_labelled(supervision: Record) -> bool:
    return (supervision.get("custom") or {}).get("model_labelled") is True


def _of_cuts(path: Path) -> Iterator[_Segment | Utterance]:
    for line, cut in json_objects(path):
        source = f"{path}:{line}"
        if cut is None:
            yield faulty(source, NOT_JSON)
        elif "recording" not in cut:
            yield faulty(source, "the cut is mixed, padded or without audio; use the plain cuts")
        elif not cut.get("supervisions") or not isinstance(cut["supervisions"], list):
            yield faulty(source, "the cut has no supervision", str(cut.get("id", "")))
        else:
            for supervision in cut["supervisions"]:
                yield _Segment(
                    source=source,
                    supervision=supervision,
                    recording=cut["recording"],
                    offset=cut.get("start", "0"),
                )


def recordings_beside(supervisions: Path) -> Path:
    return supervisions.with_name(supervisions.name.replace("supervisions", "recordings"))


def _of_supervisions(path: Path) -> Iterator[_Segment | Utterance]:
    beside = recordings_beside(path)
    if beside == path or not beside.is_file():
        raise UserError(
            f"{path} holds supervisions. Put their recordings beside it, in a file of the same "
            "name with `recordings` for `supervisions`."
        )
    recordings = {}
    for line, record in json_objects(beside):
        if record is None:
            yield faulty(f"{beside}:{line}", NOT_JSON)
        elif (name := str(record.get("id"))) in recordings:
            yield faulty(f"{beside}:{line}", "the id is also on an earlier line", name)
        else:
            recordings[name] = f"{beside}:{line}", record
    unused = dict(recordings)
    for line, record in json_objects(path):
        if record is None:
            yield faulty(f"{path}:{line}", NOT_JSON)
        elif (name := str(record.get("recording_id"))) not in recordings:
            yield faulty(f"{path}:{line}", f"the recording {name} is not in {beside.name}")
        else:
            unused.pop(name, None)
            yield _Segment(
                source=f"{path}:{line}", supervision=record, recording=recordings[name][1]
            )
    for name, (source, _) in unused.items():
        yield faulty(source, "the recording has no supervision", name)


def _utterance(segment: _Segment, folder: Path, options: CorpusOptions) -> Utterance:
    """Make an utterance whose audio path is still as the manifest spells it."""
    supervision, recording = segment.supervision, segment.recording
    if any(change["name"] != "Resample" for change in recording.get("transforms") or ()):
        raise ValueError("the audio is perturbed; use the plain cuts, as training perturbs them")
    wanted = supervision.get("channel", "0")
    wanted = set(wanted) if isinstance(wanted, list) else {wanted}
    audio = next((s for s in recording["sources"] if wanted <= set(s["channels"])), None)
    if audio is None or audio["type"] not in ("file", "command"):
        raise ValueError("the audio is not in one file on this machine")
    if audio["type"] == "command" and not options.allow_commands:
        raise ValueError(NEEDS_CONSENT)
    if float(supervision["start"]) < -1e-3:
        raise ValueError("the supervision begins before its cut")
    start = max(0.0, parse_seconds(segment.offset) + float(supervision["start"]))
    is_one_of_several = len(wanted) == 1 < len(audio["channels"])
    return Utterance(
        part=MODEL_LABELLED if is_model_labelled(supervision) else "",
        id=supervision["id"].strip(),
        audio=Path(audio["source"]) if audio["type"] == "file" else folder,
        text=None if supervision.get("text") is None else supervision["text"].strip(),
        speaker=(supervision.get("speaker") or "").strip(),
        source=segment.source,
        start=start,
        end=start + parse_seconds(supervision["duration"]),
        recording=recording["id"].strip(),
        channel=audio["channels"].index(*wanted) if is_one_of_several else None,
        command=audio["source"] if audio["type"] == "command" else "",
    )


def read_lhotse(path: Path, kind: str, options: CorpusOptions) -> list[Utterance]:
    found = []
    for item in _of_cuts(path) if kind == "cuts" else _of_supervisions(path):
        try:
            found.append(
                item if isinstance(item, Utterance) else _utterance(item, path.parent, options)
            )
        except ValueError as error:
            found.append(faulty(item.source, str(error)))
        except MALFORMED as error:
            found.append(faulty(item.source, f"not a whole lhotse record ({error})"))
    find = AudioFinder(path, [str(u.audio) for u in found if not (u.fault or u.command)])
    return [u if u.fault or u.command else u._replace(audio=find(str(u.audio))) for u in found]
