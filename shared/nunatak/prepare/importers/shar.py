"""lhotse Shar folders: shards of cuts, with their audio or features in tar files beside them."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from nunatak.data.corpus import MODEL_LABELLED, Utterance
from nunatak.data.shar import STORAGE, index_members
from nunatak.prepare.importers.jsonl import NOT_JSON, json_objects
from nunatak.prepare.importers.lhotse_manifests import MALFORMED, Record, is_model_labelled
from nunatak.prepare.importers.paths import faulty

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


def read_shard(path: Path) -> list[Utterance]:
    """Each supervision is an utterance, whose `in_shar` says where its audio and features lie."""
    tars = {
        field: path.with_name(f"{field}{path.name[4:].partition('.jsonl')[0]}.tar")
        for field in _FIELDS
    }
    places = {field: index_members(tar) for field, tar in tars.items() if tar.is_file()}
    tar = tars[next(iter(places), _FIELDS[0])]
    found: list[Utterance] = []
    for line, cut in json_objects(path):
        source = f"{path}:{line}"
        try:
            if cut is None:
                raise ValueError(NOT_JSON)
            own = {field: ids[cut["id"]] for field, ids in places.items() if cut["id"] in ids}
            if not own:
                raise ValueError(f"the cut is not in {tar}")
            found += list(_utterances(cut, _stored(cut, own), tar, source))
        except ValueError as error:
            found.append(faulty(source, str(error)))
        except MALFORMED as error:
            found.append(faulty(source, f"not a whole lhotse record ({error})"))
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
        start, channel = float(supervision["start"]), supervision.get("channel")
        if start < -1e-3:
            raise ValueError("the supervision begins before its cut")
        text = supervision.get("text")
        yield Utterance(
            part=MODEL_LABELLED if is_model_labelled(supervision) else "",
            id=(supervision if len(cut["supervisions"]) > 1 else cut)["id"].strip(),
            audio=tar,
            text=None if text is None else text.strip(),
            speaker=(supervision.get("speaker") or "").strip(),
            source=source,
            start=max(0.0, start),
            end=start + float(supervision["duration"]),
            recording=cut["id"].strip(),
            channel=channels.index(channel) if channel in channels else None,
            in_shar=stored,
        )
