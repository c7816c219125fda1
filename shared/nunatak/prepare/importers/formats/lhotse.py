"""lhotse manifests: cuts, or recordings with supervisions. Each supervision is an utterance."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from nunatak.data.corpus import MODEL_LABELLED, Utterance
from nunatak.errors import UserError
from nunatak.files.disk_dict import DiskDict
from nunatak.files.disk_list import DiskList
from nunatak.prepare.importers.audio_paths import AudioFinder
from nunatak.prepare.importers.config import CorpusOptions
from nunatak.prepare.importers.formats import NEEDS_CONSENT, faulty
from nunatak.prepare.importers.formats.jsonl import NOT_JSON, json_objects
from nunatak.prepare.importers.formats.times import parse_seconds

Record = dict[str, Any]


def manifest_kind(record: Record) -> str | None:
    if "supervisions" in record or "tracks" in record:
        return "cuts"
    if {"sources", "sampling_rate"} <= record.keys():
        return "recordings"
    is_supervision = {"id", "recording_id", "start", "duration"} <= record.keys()
    return "supervisions" if is_supervision else None


def recordings_beside(supervisions: Path) -> Path:
    return supervisions.with_name(supervisions.name.replace("supervisions", "recordings"))


def records(path: Path, found: DiskList[Utterance]) -> Iterator[tuple[str, Record]]:
    """Yield each record with its file:line. A line that holds none is a fault in `found`."""
    for line, record in json_objects(path):
        if record is None:
            found.append(faulty(f"{path}:{line}", NOT_JSON))
        else:
            yield f"{path}:{line}", record


@contextmanager
def errors_as_faults(source: str, found: DiskList[Utterance]) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        found.append(faulty(source, str(error)))
    except (KeyError, TypeError, AttributeError, IndexError) as error:
        found.append(faulty(source, f"not a whole lhotse record ({error})"))


def from_supervision(supervision: Record, name: str, audio: Path, source: str) -> Utterance:
    """The fields that need no recording. `start` is relative to the cut, and `end` is unset."""
    if float(supervision["start"]) < -1e-3:
        raise ValueError("the supervision begins before its cut")
    is_pseudo_label = (supervision.get("custom") or {}).get("model_labelled") is True
    return Utterance(
        part=MODEL_LABELLED if is_pseudo_label else "",
        id=name.strip(),
        audio=audio,
        text=None if supervision.get("text") is None else supervision["text"].strip(),
        speaker=(supervision.get("speaker") or "").strip(),
        source=source,
        start=float(supervision["start"]),
    )


def _as_cuts(path: Path, found: DiskList[Utterance]) -> Iterator[tuple[str, Record]]:
    """Join each supervision to its recording, as a cut that spans the whole recording."""
    beside = recordings_beside(path)
    if beside == path or not beside.is_file():
        raise UserError(
            f"{path} holds supervisions. Put their recordings beside it, in a file of the same "
            "name with `recordings` for `supervisions`."
        )
    recordings, used = DiskDict[tuple[str, Record]](), DiskDict[None]()
    for source, record in records(beside, found):
        if (name := str(record.get("id"))) in recordings:
            found.append(faulty(source, "the id is also on an earlier line", name))
        else:
            recordings[name] = source, record
    for source, record in records(path, found):
        if (name := str(record.get("recording_id"))) in recordings:
            used[name] = None
            yield source, {"recording": recordings[name][1], "supervisions": [record]}
        else:
            found.append(faulty(source, f"the recording {name} is not in {beside.name}"))
    for name in (name for name in recordings if name not in used):
        found.append(faulty(recordings[name][0], "the recording has no supervision", name))


def _utterance(
    cut: Record, supervision: Record, source: str, folder: Path, options: CorpusOptions
) -> Utterance:
    """The audio path is still as the manifest spells it."""
    recording = cut["recording"]
    if any(change["name"] != "Resample" for change in recording.get("transforms") or ()):
        raise ValueError("the audio is perturbed; use the plain cuts, as training perturbs them")
    wanted = supervision.get("channel", "0")
    wanted = set(wanted) if isinstance(wanted, list) else {wanted}
    audio = next((s for s in recording["sources"] if wanted <= set(s["channels"])), None)
    if audio is None or audio["type"] not in ("file", "command"):
        raise ValueError("the audio is not in one file on this machine")
    if audio["type"] == "command" and not options.allow_commands:
        raise ValueError(NEEDS_CONSENT)
    path = Path(audio["source"]) if audio["type"] == "file" else folder
    utterance = from_supervision(supervision, supervision["id"], path, source)
    start = max(0.0, parse_seconds(cut.get("start", "0")) + utterance.start)
    is_one_of_several = len(wanted) == 1 < len(audio["channels"])
    return utterance._replace(
        start=start,
        end=start + parse_seconds(supervision["duration"]),
        recording=recording["id"].strip(),
        channel=audio["channels"].index(*wanted) if is_one_of_several else None,
        command=audio["source"] if audio["type"] == "command" else "",
    )


def read_lhotse(path: Path, kind: str, options: CorpusOptions) -> Iterator[Utterance]:
    found = DiskList[Utterance]()
    for source, cut in records(path, found) if kind == "cuts" else _as_cuts(path, found):
        if "recording" not in cut:
            cause = "the cut is mixed, padded or without audio; use the plain cuts"
            found.append(faulty(source, cause))
        elif not cut.get("supervisions") or not isinstance(cut["supervisions"], list):
            found.append(faulty(source, "the cut has no supervision", str(cut.get("id", ""))))
        else:
            for supervision in cut["supervisions"]:
                with errors_as_faults(source, found):
                    found.append(_utterance(cut, supervision, source, path.parent, options))
    find = AudioFinder(path, DiskList(str(u.audio) for u in found if not (u.fault or u.command)))
    return (u if u.fault or u.command else u._replace(audio=find(str(u.audio))) for u in found)
