"""Reads one cut's audio or features from inside a tar file of a lhotse Shar folder.

Stage 1 notes where each member lies, as `TAR#OFFSET#NAME`. Any cut can then be read at once, which
the batch plan and an exact resume need, and nothing is unpacked.
"""

import hashlib
import io
import re
import tarfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from nunatak.errors import UserError, describe
from nunatak.files import file_state

STORAGE = "shar"  # the source type, or storage type, in our manifests


def index_members(tar: Path) -> dict[str, str]:
    """Map each cut id to the location of its data in a tar file, reading only headers."""
    try:
        with tarfile.open(tar, "r:") as archive:
            members = [(member, *member.name.rpartition(".")) for member in archive]
    except (tarfile.TarError, OSError) as error:
        raise UserError(
            f"{tar}: not a whole, uncompressed tar file ({describe(error)}). Restore it, or "
            "decompress it."
        ) from None
    return {
        name: f"{tar}#{member.offset}#{member.name}"
        for member, name, _, suffix in members
        if member.isfile() and suffix not in ("json", "nodata", "nometa")
    }


def tar_states(cuts: Iterable[Mapping[str, Any]]) -> list[object]:
    """Return the size and the date of each tar file that holds a part of these cuts."""
    locations = (
        each.get("source") or each.get("storage_path", "")
        for cut in cuts
        for each in [*cut.get("recording", {}).get("sources", ()), cut.get("features", {})]
        if STORAGE in (each.get("type"), each.get("storage_type"))
    )
    return [
        file_state(Path(tar)) for tar in sorted({_parse(location)[0] for location in locations})
    ]


def _parse(location: str) -> list[str]:
    return re.split(r"#(\d+)#", location, maxsplit=1)


@contextmanager
def _member(location: str) -> Iterator[io.BytesIO]:
    """The member's bytes. An error in reading them, or in the block, names the member."""
    tar, offset, name = _parse(location)
    try:
        with open(tar, "rb") as file:
            file.seek(int(offset))
            with tarfile.open(fileobj=file, mode="r:") as archive:
                member = archive.next()
                data = archive.extractfile(member) if member and member.name == name else None
                if data is None:
                    raise ValueError("the tar file has changed")
                yield io.BytesIO(data.read())
    except (OSError, ValueError, RuntimeError, EOFError, tarfile.TarError) as error:
        raise UserError(
            f"{tar}: cannot read {name} ({describe(error)}). Restore the file, or run stage 1 "
            "again."
        ) from None


def first_place(stored: Mapping[str, Any]) -> str:
    """Return the location of a cut's audio, or else of its features."""
    sources = stored["recording"]["sources"]
    return sources[0]["source"] if sources else stored["features"]["storage_path"]


def member_hash(location: str) -> str:
    with _member(location) as data:
        return hashlib.sha256(data.getbuffer()).hexdigest()[:16]


def read_audio_member(location: str, start: float, duration: float) -> tuple[np.ndarray, int]:
    """Return (channels, samples) in float32, and their rate. The times are in seconds."""
    import soundfile

    with _member(location) as data:
        samples, rate = soundfile.read(data, dtype="float32", always_2d=True)
        samples = samples[round(start * rate) :][: round(duration * rate)]
        if not (len(samples) and np.isfinite(samples).all()):
            raise ValueError("it is cut short, or holds NaN")
    return samples.T, rate


def read_features_member(location: str, first: int, frames: int) -> np.ndarray:
    """Return (frames, bins) from the frame `first` on. Rounding may leave them one frame short."""
    import lilcom

    with _member(location) as data:
        whole = lilcom.decompress(data.read()) if location.endswith(".llc") else np.load(data)
        matrix = whole[first : first + frames].astype(np.float32)
        if len(matrix) < max(1, frames - 1) or not np.isfinite(matrix).all():
            raise ValueError("it is cut short, or holds NaN")
    return matrix
