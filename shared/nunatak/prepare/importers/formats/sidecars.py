"""A folder of audio files, each with its transcript beside it in a .txt or .lab file."""

import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path

from nunatak.audio.io import holds_audio
from nunatak.data.corpus import Utterance
from nunatak.errors import UserError
from nunatak.files import read_lines
from nunatak.files.disk_dict import DiskDict
from nunatak.files.disk_list import DiskList
from nunatak.prepare.importers.formats import faulty
from nunatak.prepare.importers.splits import role_of_folder

_TEXT_SUFFIXES = (".txt", ".lab")
_NO_TRANSCRIPTS = re.compile(r"readme|licen[sc]e|copying|notes?$", re.IGNORECASE)


def _key(path: Path) -> str:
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


def read_sidecars(folder: Path, files: Sequence[Path]) -> Sequence[Utterance]:
    """Pair each recording with its transcript. The list is empty if no recording has one."""
    transcripts, others = DiskDict[list[Path]](), DiskList[Path]()
    for path in files:
        if path.suffix.lower() in _TEXT_SUFFIXES:
            key = _key(path.with_suffix(""))
            transcripts[key] = [*transcripts.get(key, ()), path]
        else:
            others.append(path)

    def beside(audio: Path) -> list[Path]:
        """The transcript of a.wav is a.txt or a.wav.txt."""
        keys = {_key(audio), _key(audio.with_suffix(""))}
        return sorted(path for key in keys for path in transcripts.get(key, ()))

    if not any(beside(path) and holds_audio(path) for path in others):
        return []
    found, paired = DiskList[Utterance](), DiskDict[None]()
    for path in filter(holds_audio, others):
        if not (texts := beside(path)):
            found.append(faulty(str(path), "the audio has no .txt or .lab beside it", path.stem))
            continue
        paired.update(dict.fromkeys(map(str, texts)))
        source, part = str(texts[0]), role_of_folder(path.parent.relative_to(folder))
        try:
            text = _transcript(texts)
        except UserError as error:
            found.append(faulty(source, str(error).removeprefix(f"{source}: "), path.stem))
            continue
        found.append(Utterance(part=part, id="", audio=path, text=text, speaker="", source=source))
    for path, *_ in transcripts.stream():
        if str(path) not in paired and not _NO_TRANSCRIPTS.match(path.stem):
            found.append(faulty(str(path), "the transcript has no audio beside it", path.stem))
    return found
