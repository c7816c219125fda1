"""Resolves the audio paths in a table or manifest to files below the corpus folder."""

import functools
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import takewhile
from pathlib import Path

from nunatak.audio.io import holds_audio
from nunatak.data.corpus import walk_files
from nunatak.files.disk_dict import DiskDict
from nunatak.files.disk_list import DiskList
from nunatak.prepare.importers.splits import role_of, role_of_folder

_PREFERRED = {".wav": 0, ".flac": 1}  # if a recording exists in several formats
_NEVER_AUDIO = (".txt", ".lab", ".json", ".textgrid")  # sidecars with a recording's stem
_PATHS_TRIED = 200  # sample size for finding the folder that relative paths start from


def _nfc(name: str) -> str:
    return unicodedata.normalize("NFC", name)


def _common_length(first: Sequence[str], second: Sequence[str]) -> int:
    return len(list(takewhile(bool, map(str.__eq__, first, second))))


def _suffixes_by_stem(folder: str) -> dict[str, list[str]]:
    suffixes = defaultdict(list)
    for name in sorted(os.listdir(folder)) if os.access(os.path.join(folder, "."), os.R_OK) else ():
        stem, suffix = os.path.splitext(name)
        suffixes[stem].append(suffix)
    return suffixes


class CorpusFiles:
    """The files below `root`. Unless they are given, they are listed when first needed."""

    def __init__(self, root: Path, files: Sequence[Path] | None = None) -> None:
        self.root, self._files = root, files
        self.suffixes_in = functools.cache(_suffixes_by_stem)  # A folder may hold a million clips.

    @functools.cached_property
    def _by_name(self) -> DiskDict[Path]:
        """Each file under its name and its stem, which a NUL and a serial number follow."""
        by_name = DiskDict[Path]()
        with suppress(PermissionError):  # A table may lie among other people's folders.
            files = walk_files(self.root) if self._files is None else self._files
            for number, path in enumerate(files):
                if path.suffix.lower() not in _NEVER_AUDIO:
                    for name in {path.name, path.stem}:
                        by_name[f"{_nfc(name)}\0{number:012}"] = path
        return by_name

    def role_of(self, path: Path) -> str:
        """Return the split that a file's folders name, or ""."""
        folder = Path(os.path.normpath(path.parent))
        is_inside = folder.is_relative_to(self.root)
        return role_of_folder(folder.relative_to(self.root)) if is_inside else ""

    def find(self, name: str, listing: Path, part: str = "", *, nearby: bool = False) -> list[Path]:
        """Return the best matches for `name`. More than one means that it is ambiguous.

        With `nearby`, they must lie below the listing's folder, and match all of the name's
        folders.
        """
        *folders, last = _nfc(name).replace("\\", "/").split("/")
        folders = [folder for folder in folders if folder not in ("", ".")]
        role = role_of_folder(Path(*folders[-2:])) or role_of(part)
        role = role or role_of(listing.name) or self.role_of(listing)

        def shared_folders(path: Path) -> int:
            own = [_nfc(folder) for folder in path.parts[-2::-1]]
            return _common_length(own, folders[::-1])

        def fit(path: Path) -> tuple[object, ...]:
            common_prefix = _common_length(path.parent.parts, listing.parent.parts)
            preference = -_PREFERRED.get(path.suffix.lower(), len(_PREFERRED))
            common_words = len(self._words(listing) & self._words(path.parent))
            return (
                shared_folders(path),
                common_prefix,
                self.role_of(path) == role,
                common_words,
                preference,
            )

        found = [path for path in self._by_name.stream(f"{last}\0") if holds_audio(path)]
        if nearby:
            found = [p for p in found if p.is_relative_to(listing.parent)]
            found = [p for p in found if shared_folders(p) == len(folders)]
        # Clip numbers often restart in each split, so a missing clip must not match another
        # split's.
        if role in self._roles:
            found = [path for path in found if self.role_of(path) in (role, "")]
        if len(found) < 2:
            return found
        best = max(map(fit, found))
        return [path for path in found if fit(path) == best]

    @functools.cached_property
    def _roles(self) -> set[str]:
        """The splits that folders name."""
        by_folder = {path.parent: path for path in self._by_name.stream()}
        return set(map(self.role_of, by_folder.values())) - {""}

    def _words(self, path: Path) -> set[str]:
        return set(re.findall(r"[^\W_]+", str(path).removeprefix(str(self.root)).lower()))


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
        self._suffixes_in = files.suffixes_in if files else functools.cache(_suffixes_by_stem)
        home = listing.parent
        # Common Voice and LJSpeech name bare files. Kaldi, WeNet and lhotse start above data/.
        folders = [home, home / "clips", home / "wavs", home / "audio", *home.parents[:3]]
        relative = DiskList(name for name in names if name and not os.path.isabs(name))
        sample = relative[:: len(relative) // _PATHS_TRIED + 1]
        folder = next((f for f in folders if any(self._find(f, n) for n in sample)), None)
        self._folder = folder or home
        # If some paths resolve as written, the rest must not match same-named files elsewhere.
        self._are_paths = bool(folder) or any(map(os.path.isfile, names[:_PATHS_TRIED]))

    def __call__(self, name: str) -> Path:
        found = self._candidates(name)
        return found[0] if len(found) == 1 else self._folder / name

    def one(self, name: str, part: str) -> Path:
        """Like `__call__`, but an ambiguous name raises ValueError."""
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
            for suffix in sorted(suffixes, key=lambda s: _PREFERRED.get(s, len(_PREFERRED))):
                if holds_audio(Path(path + suffix)):
                    return Path(path + suffix)
        return None
