"""lhotse Shar folders: shards of cuts, with their audio or features in tar files beside them."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from nunatak.data.corpus import Utterance
from nunatak.data.shar import STORAGE, index_members
from nunatak.files.disk_list import DiskList
from nunatak.prepare.importers.formats.lhotse import (
    Record,
    errors_as_faults,
    from_supervision,
    records,
)

_CUTS = re.compile(r"cuts(\.\d+)?\.jsonl(\.gz)?")
_FIELDS = ("recording", "features")
SHAR_FILE = re.compile(r"\w+(\.\d+)?\.(tar|jsonl|jsonl\.gz)")


def find_shards(files: Sequence[Path]) -> list[Path]:
    """Those of the files that hold the cuts of a Shar folder."""
    named = [path for path in files if _CUTS.fullmatch(path.name)]
    folders = {
        folder
        for folder in {path.parent for path in named}
        if any(any(folder.glob(f"{field}*.tar")) for field in _FIELDS)
    }
    return [path for path in named if path.parent in folders]


def read_shard(path: Path) -> Sequence[Utterance]:
    """Each supervision is an utterance, whose `in_shar` says where its audio and features lie."""
    tars = {
        field: path.with_name(f"{field}{path.name[4:].partition('.jsonl')[0]}.tar")
        for field in _FIELDS
    }
    places = {field: index_members(tar) for field, tar in tars.items() if tar.is_file()}
    tar = tars[next(iter(places), _FIELDS[0])]
    found = DiskList[Utterance]()
    for source, cut in records(path, found):
        with errors_as_faults(source, found):
            own = {field: ids[cut["id"]] for field, ids in places.items() if cut["id"] in ids}
            if not own:
                raise ValueError(f"the cut is not in {tar}")
            found.extend(list(_utterances(cut, _stored(cut, own), tar, source)))  # all or none
    return found


def _stored(cut: Record, places: dict[str, str]) -> Record:
    """The cut's recording and features, as lhotse's records that point into the tar files."""
    described, duration = cut[next(iter(places))], float(cut["duration"])
    rate, channels = int(described["sampling_rate"]), [0]
    sources = []
    if "recording" in places:
        channels = list(range(len(described["sources"][0]["channels"])))
        sources = [{"type": STORAGE, "channels": channels, "source": places["recording"]}]
    sizes = {"sampling_rate": rate, "num_samples": round(duration * rate), "duration": duration}
    stored: Record = {"recording": {"sources": sources, **sizes, "channel_ids": channels}}
    if "features" in places:
        features = cut["features"]
        stored["features"] = {
            "type": features["type"],
            **{key: int(features[key]) for key in ("num_frames", "num_features", "sampling_rate")},
            "frame_shift": float(features["frame_shift"]),
            "start": 0.0,
            "duration": duration,
            "storage_type": STORAGE,
            "storage_path": places["features"],
            "storage_key": "",
        }
    return stored


def _utterances(cut: Record, stored: Record, tar: Path, source: str) -> Iterator[Utterance]:
    if not cut.get("supervisions"):
        raise ValueError("the cut has no supervision")
    channels = cut["channel"] if isinstance(cut.get("channel"), list) else []
    for supervision in cut["supervisions"]:
        name = (supervision if len(cut["supervisions"]) > 1 else cut)["id"]
        utterance = from_supervision(supervision, name, tar, source)
        channel = supervision.get("channel")
        yield utterance._replace(
            start=max(0.0, utterance.start),
            end=utterance.start + float(supervision["duration"]),
            recording=cut["id"].strip(),
            channel=channels.index(channel) if channel in channels else None,
            in_shar=stored,
        )
