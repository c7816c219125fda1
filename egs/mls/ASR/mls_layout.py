"""Reads a part of Multilingual LibriSpeech or a subset of it, and writes a demo in its layout."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from nunatak.data.corpus import Utterance, find_files, require
from nunatak.data.text import TranscriptLine, read_transcripts
from nunatak.errors import UserError
from nunatak.files.disk_dict import DiskDict
from nunatak.prepare.demo import PART_SIZES, VOICES, append_line, demo_utterances

_LAYOUT = "mls_LANGUAGE/ or mls_LANGUAGE_opus/"
_ONE_HOUR = [f"1hr/{number}" for number in range(6)]  # ten minutes each
_HANDLES = {"10min": _ONE_HOUR[:1], "1h": _ONE_HOUR, "9h": ["9hr"], "10h": [*_ONE_HOUR, "9hr"]}


def find_edition(corpus_dir: Path, names: Sequence[str]) -> Path:
    """Return the first of `names` in `corpus_dir`, or `corpus_dir` itself if it has such a name."""
    if corpus_dir.name in names:
        return corpus_dir
    for name in names:
        if (corpus_dir / name).is_dir():
            return corpus_dir / name
    others = [p.name for p in (corpus_dir, *sorted(corpus_dir.iterdir())) if p.name[:4] == "mls_"]
    fix = f"There is {', '.join(others)}: check --language." if others else "Check --corpus-dir."
    raise UserError(f"{corpus_dir} holds no {' or '.join(names)}. {fix}")


def scan_part(folder: Path, subset: str) -> Iterator[Utterance]:
    """The files wait on disk, as English has eleven million."""
    lines: Iterable[TranscriptLine] = read_transcripts(require(folder / "transcripts.txt", _LAYOUT))
    audio = require(folder / "audio", _LAYOUT)
    suffix = ".opus" if folder.parent.name.endswith("_opus") else ".flac"
    files = DiskDict[Path]()
    if subset == "full":
        find_files(audio, suffix, files)
    else:  # A few thousand files are not worth a walk through millions.
        lines = _limited(folder, subset, lines)
    for line in lines:
        speaker, book = f"{line.id}_".split("_")[:2]
        path = files.pop(line.id, None) or audio / speaker / book / f"{line.id}{suffix}"
        yield Utterance(
            part=folder.name,
            id=line.id,
            audio=path,
            text=line.text,
            speaker=speaker,
            source=line.source,
        )
    for name, path in files.items():  # These have no transcript, which stage 1 reports.
        yield Utterance(part=folder.name, id=name, audio=path, text=None, speaker="")


def _limited(folder: Path, subset: str, lines: Iterable[TranscriptLine]) -> list[TranscriptLine]:
    handles: dict[str, str] = {}
    for name in _HANDLES[subset]:
        path = require(folder / "limited_supervision" / name / "handles.txt", _LAYOUT)
        listed = {handle.id: handle.source for handle in read_transcripts(path)}
        if not listed:
            raise UserError(f"{path} is empty. Unpack the corpus again.")
        handles |= listed
    chosen = [line for line in lines if line.id in handles]
    if name := min(handles.keys() - {line.id for line in chosen}, default=""):
        raise UserError(
            f"{handles[name]}: {name} is not in {folder / 'transcripts.txt'}. Remove the line, or "
            "unpack the corpus again."
        )
    return chosen


def write_demo(
    root: Path, voice: str, words: Sequence[str], sizes: Mapping[str, int] = PART_SIZES
) -> None:
    """Write synthetic speech in Opus. Each ten-minute subset gets a sixtieth of train."""
    book, minutes = 1, defaultdict[tuple[int, str], float](float)
    for utterance in demo_utterances(voice, words, sizes=sizes):
        folder, speaker = root / utterance.part, utterance.speaker
        name = f"{speaker}_{book}_{utterance.number:06}"
        seconds = len(utterance.samples) / utterance.sample_rate
        path = folder / "audio" / str(speaker) / str(book) / f"{name}.opus"
        # About 60 kbit/s, where Opus encodes twice as fast as at the real 35.
        utterance.save(path, format="OGG", subtype="OPUS", compression_level=0.8)
        append_line(folder / "transcripts.txt", f"{name}\t{' '.join(utterance.words)}")
        append_line(folder / "segments.txt", f"{name}\tsynthetic\t0.00\t{seconds:.2f}")
        minutes[speaker, utterance.part] += seconds / 60
        if utterance.part == "train":
            subset = [*_ONE_HOUR, "9hr"][min(utterance.number % 60, len(_ONE_HOUR))]
            append_line(folder / "limited_supervision" / subset / "handles.txt", name)
    append_line(root / "metainfo.txt", "SPEAKER | GENDER | PARTITION | MINUTES | BOOK ID | TITLE")
    for (speaker, part), length in minutes.items():
        gender = VOICES[(speaker - 1) % len(VOICES)][0].upper()
        append_line(
            root / "metainfo.txt", f"{speaker} | {gender} | {part} | {length:.3f} | {book} | Demo"
        )
