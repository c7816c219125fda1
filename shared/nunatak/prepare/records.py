"""Builds lhotse's records by hand, since importing lhotse would triple the time of a rerun."""

import gzip
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from nunatak.audio.fbank import FeatureConfig
from nunatak.audio.io import AudioInfo
from nunatak.files import atomic_write, json_line

Record = dict[str, Any]


def write_manifest(path: Path, records: Iterable[Record]) -> None:
    # With no name and no time in the header, the same records give the same bytes.
    with atomic_write(path) as file, gzip.GzipFile("", "wb", 4, file, mtime=0) as zipped:
        for record in records:
            zipped.write(json_line(record).encode())


def all_channels(count: int) -> int | list[int]:
    """lhotse names the channel of a mono recording by its number, and several by a list."""
    return 0 if count == 1 else list(range(count))


def recording_record(name: str, path: Path, info: AudioInfo) -> Record:
    channels = list(range(info.channels))
    return {
        "id": name,
        "sources": [{"type": "file", "channels": channels, "source": str(path)}],
        "sampling_rate": info.sample_rate,
        "num_samples": info.samples,
        "duration": info.samples / info.sample_rate,
        "channel_ids": channels,
    }


def cut_record(segment: Record, recording: Record, supervisions: list[Record]) -> Record:
    """Make the cut that has the id, start, duration and channel of `segment`."""
    return {
        **{key: segment[key] for key in ("id", "start", "duration", "channel")},
        "supervisions": supervisions,
        "recording": recording,
        "type": "MonoCut" if isinstance(segment["channel"], int) else "MultiCut",
    }


def features_record(cut: Record, frames: int, config: FeatureConfig) -> Record:
    """Describe a cut's features. The caller adds their place in storage."""
    return {
        "type": config.kind,
        "num_frames": frames,
        "num_features": config.num_mel_bins,
        "frame_shift": 1 / config.frames_per_second,
        "sampling_rate": config.sample_rate,
        "start": cut["start"],
        "duration": cut["duration"],
        "channels": cut["channel"],
    }


def audio_path(recording: Record) -> Path:
    return Path(recording["sources"][0]["source"])
