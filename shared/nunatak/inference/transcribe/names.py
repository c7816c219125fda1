"""The names under which recordings appear in output files."""

import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path


def recording_names(paths: Sequence[str]) -> dict[str, str]:
    """Name each file by its stem, or by its path below the common folder if the stem is shared."""
    places = {path: Path(os.path.abspath(path)) for path in paths}

    def key(place: Path) -> str:  # A CTM file, or a disk that ignores case, sees it so.
        return "_".join(place.stem.split()).casefold()

    stems = Counter(map(key, set(places.values())))
    clashing = {place for place in places.values() if stems[key(place)] > 1}
    root = os.path.commonpath([place.parent for place in clashing] or [Path()])
    return {
        path: str(place.relative_to(root)) if place in clashing else place.stem
        for path, place in places.items()
    }
