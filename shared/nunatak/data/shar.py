"""Reads one cut's audio or features from inside a tar file of a lhotse Shar folder.

Stage 1 notes where each member lies, as `TAR#OFFSET#NAME`. Any cut can then be read at once, which
the batch plan and an exact resume need, and nothing is unpacked.
"""

import hashlib
import io
import re
import tarfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from nunatak.errors import UserError, describe
from nunatak.files import file_state

STORAGE = "shar"  # A manifest gives this as the type of such a source, or of such features.


def index_members(tar: Path) -> dict[str, str]:
    """Return the place of each cut's data in a tar file, by the cut's id. It reads only headers."""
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
    places = (
        each.get("source") or each.get("storage_path", "")
        for cut in cuts
        for each in [*cut.get("recording", {}).get("sources", ()), cut.get("features", {})]
        if STORAGE in (each.get("type"), each.get("storage_type"))
    )
    return [file_state(Path(tar)) for tar in sorted({_parse(place)[0] for place in places})]


def _parse(place: str) -> list[str]:
    return re.split(r"#(\d+)#", place, maxsplit=1)


def _read(place: str) -> io.BytesIO:
    tar, offset, name = _parse(place)
    with open(tar, "rb") as file:
        file.seek(int(offset))
        with tarfile.open(fileobj=file, mode="r:") as archive:
            member = archive.next()
            data = archive.extractfile(member) if member and member.name == name else None
            if data is None:
                raise ValueError("the tar file has changed")
            return io.BytesIO(data.read())


def first_place(stored: Mapping[str, Any]) -> str:
    """Return the place of a cut's audio, or else of its features."""
    sources = stored["recording"]["sources"]
    return sources[0]["source"] if sources else stored["features"]["storage_path"]


def member_hash(place: str) -> str:
    try:
        return hashlib.sha256(_read(place).getbuffer()).hexdigest()[:16]
    except (OSError, ValueError, tarfile.TarError) as error:
        raise _unreadable(place, error) from None


def _unreadable(place: str, error: Exception) -> UserError:
    tar, _, name = _parse(place)
    return UserError(
        f"{tar}: cannot read {name} ({describe(error)}). Restore the file, or run stage 1 again."
    )


def read_audio_member(place: str, start: float, duration: float) -> tuple[np.ndarray, int]:
    """Return (channels, samples) in float32, and their rate. The times are in seconds."""
    import soundfile

    try:
        samples, rate = soundfile.read(_read(place), dtype="float32", always_2d=True)
        samples = samples[round(start * rate) :][: round(duration * rate)]
        if not (len(samples) and np.isfinite(samples).all()):
            raise ValueError("it is cut short, or holds NaN")
    except (OSError, ValueError, RuntimeError, tarfile.TarError) as error:
        raise _unreadable(place, error) from None
    return samples.T, rate


def read_features_member(place: str, first: int, frames: int) -> np.ndarray:
    """Return (frames, bins) from the frame `first` on. Rounding may leave them one frame short."""
    import lilcom

    try:
        data = _read(place)
        whole = lilcom.decompress(data.read()) if place.endswith(".llc") else np.load(data)
        matrix = whole[first : first + frames].astype(np.float32)
        if len(matrix) < max(1, frames - 1) or not np.isfinite(matrix).all():
            raise ValueError("it is cut short, or holds NaN")
    except (OSError, ValueError, RuntimeError, EOFError, tarfile.TarError) as error:
        raise _unreadable(place, error) from None
    return matrix
