"""A folder of audio files, each with its transcript beside it in a .txt or .lab file."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from nunatak.data.corpus import Utterance
from nunatak.errors import UserError
from nunatak.files import read_lines
from nunatak.prepare.importers.paths import AUDIO_SUFFIXES, faulty
from nunatak.prepare.importers.splits import role_of_folder

_TEXT_SUFFIXES = (".txt", ".lab")
_NO_TRANSCRIPTS = re.compile(r"readme|licen[sc]e|copying|notes?$", re.IGNORECASE)


def _key(path: Path) -> str:
    """The same for a.wav, a.txt and a.wav.txt."""
    path = path.with_suffix("")
    path = path.with_suffix("") if path.suffix.lower() in AUDIO_SUFFIXES else path
    return unicodedata.normalize("NFC", str(path))


def _transcript(paths: Sequence[Path]) -> str:
    texts = set()
    for path in paths:
        lines = [line for _, line in read_lines(path)]
        if len(lines) > 1 and all(re.match(r"\s*[\d.]+\s+[\d.]+\s+\S", line) for line in lines):
            raise UserError(f"{path}: it holds labels with times. Keep only the words.")
        texts.add(" ".join(" ".join(lines).split()))
    if len(texts) > 1:
        raise UserError(f"{paths[0]}: it differs from {paths[1].name}. Remove one.")
    return texts.pop()


def read_sidecars(folder: Path, files: Sequence[Path]) -> list[Utterance]:
    """[] if no audio file has a transcript beside it."""
    transcripts = defaultdict(list)
    for path in files:
        if path.suffix.lower() in _TEXT_SUFFIXES:
            transcripts[_key(path)].append(path)
    audio = [(path, _key(path)) for path in files if path.suffix.lower() in AUDIO_SUFFIXES]
    if not any(key in transcripts for _, key in audio):
        return []
    found = []
    for path, key in audio:
        if key not in transcripts:
            found.append(faulty(str(path), "the audio has no .txt or .lab beside it", path.stem))
            continue
        source, part = str(transcripts[key][0]), role_of_folder(path.parent.relative_to(folder))
        try:
            found.append(Utterance(part, "", path, _transcript(transcripts[key]), "", source))
        except UserError as error:
            found.append(faulty(source, str(error).removeprefix(f"{source}: "), path.stem))
    heard = {key for _, key in audio}
    for key, (path, *_) in transcripts.items():
        if key not in heard and not _NO_TRANSCRIPTS.match(path.stem):
            found.append(faulty(str(path), "the transcript has no audio beside it", path.stem))
    return found
