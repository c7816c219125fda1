"""Finds a recording by its name, wherever below the corpus folder it lies."""

import functools
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from itertools import takewhile
from pathlib import Path

from nunatak.audio.io import holds_audio
from nunatak.data.corpus import walk_files
from nunatak.prepare.importers.splits import role_of, role_of_folder

PREFERRED = {".wav": 0, ".flac": 1}  # These win if a recording is there in several formats.
_NEVER_AUDIO = (".txt", ".lab", ".json", ".textgrid")  # These often bear a recording's name.


def _nfc(name: str) -> str:
    return unicodedata.normalize("NFC", name)


def _common_length(first: Sequence[str], second: Sequence[str]) -> int:
    return len(list(takewhile(bool, map(str.__eq__, first, second))))


def suffixes_by_stem(folder: str) -> dict[str, list[str]]:
    suffixes = defaultdict(list)
    for name in sorted(os.listdir(folder)) if os.access(os.path.join(folder, "."), os.R_OK) else ():
        stem, suffix = os.path.splitext(name)
        suffixes[stem].append(suffix)
    return suffixes


class CorpusFiles:
    """The files below `root`. Unless they are given, they are listed when first needed."""

    def __init__(self, root: Path, files: Sequence[Path] | None = None) -> None:
        self.root, self._files = root, files
        self.suffixes_in = functools.cache(suffixes_by_stem)  # A folder may hold a million clips.

    @functools.cached_property
    def _by_name(self) -> dict[str, list[Path]]:
        files = list(self._files or ())
        if self._files is None:
            with suppress(PermissionError):  # A table may lie among other people's folders.
                files.extend(walk_files(self.root))
        by_name = defaultdict(list)
        for path in files:
            if path.suffix.lower() not in _NEVER_AUDIO:
                for name in {path.name, path.stem}:
                    by_name[_nfc(name)].append(path)
        return by_name

    def role_of(self, path: Path) -> str:
        """Return the split that a file's folders name, or ""."""
        folder = Path(os.path.normpath(path.parent))
        is_inside = folder.is_relative_to(self.root)
        return role_of_folder(folder.relative_to(self.root)) if is_inside else ""

    def find(self, name: str, listing: Path, part: str = "", *, nearby: bool = False) -> list[Path]:
        """Return the recordings that fit `name` best. More than one means that it is unclear.

        With `nearby`, they must lie below the listing's folder, and have all of the name's folders.
        """
        *folders, last = _nfc(name).replace("\\", "/").split("/")
        folders = [folder for folder in folders if folder not in ("", ".")]
        role = role_of_folder(Path(*folders[-2:])) or role_of(part)
        role = role or role_of(listing.name) or self.role_of(listing)

        def shared_folders(path: Path) -> int:
            own = [_nfc(folder) for folder in path.parts[-2::-1]]
            return _common_length(own, folders[::-1])

        def fit(path: Path) -> tuple[object, ...]:
            kinship = _common_length(path.parent.parts, listing.parent.parts)
            preference = -PREFERRED.get(path.suffix.lower(), len(PREFERRED))
            likeness = len(self._words(listing) & self._words(path.parent))
            return shared_folders(path), kinship, self.role_of(path) == role, likeness, preference

        found = [path for path in self._by_name.get(last, ()) if holds_audio(path)]
        if nearby:
            found = [p for p in found if p.is_relative_to(listing.parent)]
            found = [p for p in found if shared_folders(p) == len(folders)]
        # Clips are often numbered anew in each split, so a missing one has a namesake in another.
        if role in self._roles:
            found = [path for path in found if self.role_of(path) in (role, "")]
        if len(found) < 2:
            return found
        best = max(map(fit, found))
        return [path for path in found if fit(path) == best]

    @functools.cached_property
    def _roles(self) -> set[str]:
        """The splits that folders name."""
        by_folder = {path.parent: path for paths in self._by_name.values() for path in paths}
        return set(map(self.role_of, by_folder.values())) - {""}

    def _words(self, path: Path) -> set[str]:
        return set(re.findall(r"[^\W_]+", str(path).removeprefix(str(self.root)).lower()))
