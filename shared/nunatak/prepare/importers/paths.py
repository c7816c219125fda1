"""What the readers share: utterances as a file states them, their paths and their times."""

import math
import os
import re
import unicodedata
from collections.abc import Iterable, Sequence
from pathlib import Path

from nunatak.data.corpus import Utterance

AUDIO_SUFFIXES = (
    *(".wav", ".flac", ".mp3", ".ogg", ".opus", ".oga", ".m4a", ".aac", ".mp4", ".webm"),
    *(".wma", ".aif", ".aiff", ".au", ".sph"),
)
NEEDS_CONSENT = "the audio comes from a command; read it, then give --allow-commands true"
_PATHS_TRIED = 200  # in choosing the folder that a file's relative paths start from


def faulty(source: str, cause: str, name: str = "") -> Utterance:
    """A line that gives no utterance. It is listed with the other faults."""
    return Utterance("", name or source, Path(), "", "", source, fault=cause)


def _spellings(name: str) -> Iterable[str]:
    """As written, then as Windows and macOS write the same path."""
    names = (name, name.replace("\\", "/"))
    forms = (unicodedata.normalize(form, n) for n in names for form in ("NFC", "NFD"))
    return dict.fromkeys([*names, *forms])


def _find(folder: Path, name: str) -> Path | None:
    for spelling in _spellings(name):
        path = os.path.join(folder, os.path.expanduser(spelling))
        endings = ("",) if name.lower().endswith(AUDIO_SUFFIXES) else ("", *AUDIO_SUFFIXES)
        for ending in endings:
            if os.path.isfile(path + ending):
                return Path(path + ending)
    return None


class AudioFinder:
    """Finds the audio that a file names. All its relative paths start from one folder."""

    def __init__(self, listing: Path, names: Sequence[str]) -> None:
        home = listing.parent
        # Common Voice and LJSpeech name bare files. Kaldi, WeNet and lhotse start above data/.
        folders = [home, home / "clips", home / "wavs", home / "audio", *home.parents[:3]]
        relative = [name for name in names if name and not os.path.isabs(name)]
        sample = relative[:: len(relative) // _PATHS_TRIED + 1]
        self._folder = next((f for f in folders if any(_find(f, name) for name in sample)), home)

    def __call__(self, name: str) -> Path:
        return _find(self._folder, name) or self._folder / name


def parse_seconds(text: str, *, comma_is_decimal: bool = True) -> float:
    """Seconds from `1.5`, `1,5` or `0:01:02.5`. The ValueError says what is wrong."""
    if not comma_is_decimal and re.fullmatch(r"[1-9]\d{0,2},\d{3}", text):
        raise ValueError(f"the time {text} can be read in two ways; write it with a decimal point")
    try:
        fields = [float(field) for field in text.replace(",", ".").split(":")]
    except ValueError:
        fields = [math.nan]
    if len(fields) > 3 or not all(0 <= field < 1e12 for field in fields):
        raise ValueError(f"{text!r} is no time; write seconds, such as 1.5")
    return sum(field * 60**place for place, field in enumerate(reversed(fields)))
