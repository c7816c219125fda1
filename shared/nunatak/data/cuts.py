"""Reading one cut of a lhotse manifest: its text, its audio and its stored features.

lhotse, and torch with it, is imported where it is needed, so that steps on text start at once.
"""

import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from nunatak.audio.features import FRAMES_PER_SECOND, Features
from nunatak.audio.io import AudioError, read_channels, resample, to_mono
from nunatak.data import shar
from nunatak.errors import UserError, describe
from nunatak.files import digest, read_lines, read_records
from nunatak.runtime.migrations.checkpoints import format_1_audio

Cut = dict[str, Any]  # a line of a manifest; lhotse's objects are built only where needed
# lhotse's names for Kaldi's filterbanks, as it, kaldifeat and torchaudio compute them.
KALDI_FBANKS = ("kaldi-fbank", "kaldifeat-fbank", "fbank")


def read_manifest(path: Path) -> Iterator[dict[str, Any]]:
    return (record for _, record in read_manifest_lines(path))


def read_manifest_lines(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    for number, line in read_lines(path, normalize=False):
        try:
            record = json.loads(line)
            record["id"], record["duration"]
        except (ValueError, KeyError, TypeError):
            raise UserError(
                f"{path}:{number}: not a lhotse record with an id and a duration. "
                "Run stage 1 again."
            ) from None
        yield line, record


def audio_checksums_path(manifest: Path) -> Path:
    """Where stage 1 keeps the checksums of a manifest's audio."""
    return manifest.with_name(f".{manifest.name}.audio")


def audio_fingerprints(manifests: Sequence[Path]) -> dict[str, str]:
    """Entries for a run's identity that change with the content of the audio, and only with that.

    There are none if stage 1 left no checksums, as in a folder that icefall wrote.
    """
    parts = [record for path in manifests for record in read_records(audio_checksums_path(path))]
    if len(parts) < len(manifests):
        return {}
    return {"the training audio": digest([part["now"] for part in parts]), **format_1_audio(parts)}


def cut_text(cut: Cut) -> str:
    return " ".join(s.get("text") or "" for s in cut.get("supervisions", [])).strip()


def written_text(cut: Cut) -> str:
    """The transcript with the case and punctuation that the corpus gave it, if stage 1 kept it."""
    supervisions = cut.get("supervisions", [])
    texts = ((s.get("custom") or {}).get("written") or s.get("text") or "" for s in supervisions)
    return " ".join(texts).strip()


def _covers_all_features(cut: Cut) -> bool:
    return "features" in cut and abs(cut["features"]["duration"] - cut["duration"]) < 1e-3


def cut_frames(cut: Cut) -> int:
    if _covers_all_features(cut):
        return cut["features"]["num_frames"]
    return max(1, round(cut["duration"] * FRAMES_PER_SECOND))


def features_fit(stored: Cut | None, wanted: Features) -> bool:
    """Whether lhotse's `Features` record `stored` matches the wanted configuration."""
    return (
        stored is not None
        and stored["type"] in (KALDI_FBANKS if wanted.kind in KALDI_FBANKS else [wanted.kind])
        and stored["num_features"] == wanted.width
        and stored["sampling_rate"] == wanted.sample_rate
        and abs(stored["frame_shift"] * wanted.frames_per_second - 1) < 1e-6
    )


def archive_beside(manifest_dir: str, stored_path: str) -> str:
    """Looking beside the manifest first lets a data/ folder be moved or copied."""
    return os.path.join(manifest_dir, *stored_path.split("/")[-2:])


def load_features(cut: Cut, manifest_dir: Path) -> np.ndarray:
    """(frames, bins), as stage 1 stored them."""
    from lhotse import Features

    if "features" not in cut:
        raise UserError(
            f"{manifest_dir}: the cut {cut['id']} has no stored features. Run stage 1, or use "
            "--on-the-fly-feats true."
        )
    if cut["features"]["storage_type"] == shar.STORAGE:
        first = round(cut["start"] * FRAMES_PER_SECOND)
        return shar.read_features_member(cut["features"]["storage_path"], first, cut_frames(cut))
    stored = Path(cut["features"]["storage_path"])
    beside = Path(archive_beside(str(manifest_dir), str(stored)))
    path = beside if beside.exists() else manifest_dir.parent.parent / stored
    try:
        features = Features.from_dict({**cut["features"], "storage_path": str(path)})
        if _covers_all_features(cut):
            matrix = features.load()
        else:
            matrix = features.load(cut["start"], cut["duration"])
        if abs(len(matrix) - cut_frames(cut)) > 1 or not np.isfinite(matrix).all():
            raise ValueError("they are damaged")
    except Exception as error:  # each storage back end has errors of its own
        raise UserError(
            f"{path}: cannot read the features of {cut['id']} ({describe(error)}). Delete the "
            "file and run stage 1 again."
        ) from None
    return matrix


def load_samples(cut: Cut, manifest_dir: Path, sample_rate: int) -> np.ndarray:
    """Mono samples at `sample_rate`."""
    samples, rate = load_channels(cut, manifest_dir)
    return resample(to_mono(samples), rate, sample_rate)


def load_channels(cut: Cut, manifest_dir: Path) -> tuple[np.ndarray, int]:
    """(channels, samples) of the channels that the cut uses, and their sample rate."""
    recording = cut.get("recording", {})
    sources = recording.get("sources", [])
    if len(sources) == 1 and sources[0]["type"] == "file" and not recording.get("transforms"):
        path = manifest_dir.parent.parent / sources[0]["source"]  # relative to the work folder
        samples, rate = read_channels(
            path, cut["start"], cut["duration"], length=recording["duration"]
        )
        stored, wanted = sources[0]["channels"], np.atleast_1d(cut["channel"]).tolist()
        if wanted == stored:
            return samples, rate
        if len(samples) != len(stored) or not set(wanted) <= set(stored):
            raise AudioError(path, f"the audio has no channel {cut['channel']}")
        return samples[[stored.index(channel) for channel in wanted]], rate
    if len(sources) == 1 and sources[0]["type"] == shar.STORAGE:
        samples, rate = shar.read_audio_member(sources[0]["source"], cut["start"], cut["duration"])
        return samples[np.atleast_1d(cut["channel"])], rate
    if any(source["type"] in ("command", "url") for source in sources):
        raise UserError(
            f"{manifest_dir}: the audio of {cut['id']} is a command or a URL, which a manifest "
            "may not run or fetch. Use stored features."
        )
    from lhotse.cut.set import deserialize_cut

    try:
        plain = json.loads(json.dumps(cut))  # lhotse consumes what it is given
        plain.pop("features", None)  # or it reports their sample rate as the audio's
        for source in plain.get("recording", {}).get("sources", []):
            source["source"] = str(manifest_dir.parent.parent / source["source"])
        loaded = deserialize_cut(plain)
        return loaded.load_audio(), loaded.sampling_rate
    except Exception as error:
        raise UserError(
            f"{manifest_dir}: cannot read the audio of {cut['id']} ({describe(error)}). "
            "Restore it, or use stored features."
        ) from None
