"""What the readers share: finding the audio that a file names, reading times, and faults."""

import functools
import math
import os
import re
import unicodedata
from collections.abc import Iterable, Sequence
from pathlib import Path

from nunatak.audio.io import holds_audio
from nunatak.data.corpus import Utterance
from nunatak.prepare.importers.corpus_files import PREFERRED, CorpusFiles, suffixes_by_stem

NEEDS_CONSENT = "the audio comes from a command; read it, then give --allow-commands true"
_PATHS_TRIED = 200  # So many paths are tried to find the folder that relative paths start from.


def faulty(source: str, cause: str, name: str = "") -> Utterance:
    """Stand in for a line that gives no utterance, so that it is listed with the other faults."""
    return Utterance(
        part="", id=name or source, audio=Path(), text="", speaker="", source=source, fault=cause
    )


def _spellings(name: str) -> Iterable[str]:
    """Return a path as it is written, and then as Windows and macOS would write it."""
    names = (name, name.replace("\\", "/"))
    forms = (unicodedata.normalize(form, n) for n in names for form in ("NFC", "NFD"))
    return dict.fromkeys([*names, *forms])


class AudioFinder:
    """Finds the audio that a table or manifest names, with or without its suffix.

    All relative paths of one listing start from the same folder, which is chosen by trying some.
    A name that is not found from there is looked for among `files`.
    """

    def __init__(
        self, listing: Path, names: Sequence[str], files: CorpusFiles | None = None
    ) -> None:
        self._listing, self._files = listing, files
        self._suffixes_in = files.suffixes_in if files else functools.cache(suffixes_by_stem)
        home = listing.parent
        # Common Voice and LJSpeech name bare files. Kaldi, WeNet and lhotse start above data/.
        folders = [home, home / "clips", home / "wavs", home / "audio", *home.parents[:3]]
        relative = [name for name in names if name and not os.path.isabs(name)]
        sample = relative[:: len(relative) // _PATHS_TRIED + 1]
        folder = next((f for f in folders if any(self._find(f, n) for n in sample)), None)
        self._folder = folder or home
        # If some paths hold, the others must not be matched with namesakes from far away.
        self._are_paths = bool(folder) or any(map(os.path.isfile, names[:_PATHS_TRIED]))

    def __call__(self, name: str) -> Path:
        found = self._candidates(name)
        return found[0] if len(found) == 1 else self._folder / name

    def one(self, name: str, part: str) -> Path:
        """As a call, but a name that fits several recordings is a ValueError."""
        if len(found := self._candidates(name, part)) > 1:
            raise ValueError(f"the audio could be {found[0]} or {found[1]}; give its folder too")
        return found[0] if found else self._folder / name

    def names_recording(self, name: str) -> bool:
        return any(map(holds_audio, self._candidates(name)))

    def _candidates(self, name: str, part: str = "") -> list[Path]:
        if path := self._find(self._folder, name):
            return [path]
        if self._files is None:
            return []
        return self._files.find(name, self._listing, part, nearby=self._are_paths)

    def _find(self, folder: Path, name: str) -> Path | None:
        for spelling in _spellings(name):
            path = os.path.join(folder, os.path.expanduser(spelling))
            if os.path.isfile(path):
                return Path(path)
            parent, stem = os.path.split(path)
            suffixes = self._suffixes_in(parent).get(stem, [])
            for suffix in sorted(suffixes, key=lambda s: PREFERRED.get(s, len(PREFERRED))):
                if holds_audio(Path(path + suffix)):
                    return Path(path + suffix)
        return None


def parse_seconds(text: str, *, comma_is_decimal: bool = True) -> float:
    """Read `1.5`, `1,5` or `0:01:02.5` as seconds, or raise a ValueError that says why not."""
    if not comma_is_decimal and re.fullmatch(r"[1-9]\d{0,2},\d{3}", text):
        raise ValueError(f"the time {text} can be read in two ways; write it with a decimal point")
    try:
        fields = [float(field) for field in text.replace(",", ".").split(":")]
    except ValueError:
        fields = [math.nan]
    if len(fields) > 3 or not all(0 <= field < 1e12 for field in fields):
        raise ValueError(f"{text!r} is no time; write seconds, such as 1.5")
    return sum(field * 60**place for place, field in enumerate(reversed(fields)))
