"""Pairs each recording in a folder with its text."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from nunatak.audio.windows import audio_files
from nunatak.data.corpus import walk_files
from nunatak.errors import UserError
from nunatak.files.ownership import is_own

# A later group counts only where no earlier one has a text. The last is found to be refused.
_TEXT_SUFFIXES = (
    (".txt", ".srt", ".vtt", ".lab"),
    (".textgrid", ".ass", ".ssa", ".sbv", ".lrc"),
    (".eaf", ".trs", ".cha", ".stm", ".ttml", ".dfxp", ".smi"),
)
_RANKS = {suffix: rank for rank, group in enumerate(_TEXT_SUFFIXES) for suffix in group}


def find_pairs(audio: Path, text: Path | None, output_dir: Path) -> dict[Path, Path | None]:
    """Return the text of each recording, if it has one. Without `text`, they lie side by side.

    The text of `talk.mp3` is `talk.txt`, `talk.mp3.txt` or `talk.en.srt`, in any letter case.
    """
    for path in filter(None, (audio, text)):
        if not path.exists():
            raise UserError(f"{path}: there is no such file or folder. Check the path.")
    if text and not text.is_dir():
        if audio.is_dir():
            raise UserError(f"--audio {audio} is a folder, so --text must be one too, not {text}.")
        return {audio: text}
    audio_root = audio if audio.is_dir() else audio.parent
    recordings = list(map(Path, audio_files(str(audio)))) if audio.is_dir() else [audio]
    if not recordings:
        raise UserError(f"{audio}: this folder holds no audio file. Check --audio.")
    root = text or audio_root
    files = walk_files(root) if text or audio.is_dir() else sorted(root.iterdir())
    texts, with_tag = defaultdict(list), defaultdict(list)
    for path in files:
        is_below = output_dir != root and output_dir.is_relative_to(root)
        if path.suffix.lower() in _RANKS and not (is_below and path.is_relative_to(output_dir)):
            name = Path(str(path.relative_to(root)).casefold()).with_suffix("")
            texts[name].append(path)
            with_tag[name.with_suffix("")].append(path)
    pairs: dict[Path, Path | None] = {}
    for recording in recordings:
        name = Path(str(recording.relative_to(audio_root)).casefold())
        groups = texts[name], texts[name.with_suffix("")], with_tag[name.with_suffix("")]
        found = _best(groups, output_dir)
        if len(found) > 1:
            raise UserError(
                f"{recording} has several texts, {found[0]} and {found[1]}. Move all but one away, "
                "or align this recording alone with --audio FILE --text FILE."
            )
        pairs[recording] = found[0] if found else None
    if not any(pairs.values()):
        raise UserError(
            f"{root} has no text for {recordings[0]}. Name it {recordings[0].stem}.txt, .srt or "
            ".vtt, or give it with --text."
        )
    return pairs


def _best(groups: Sequence[list[Path]], output_dir: Path) -> list[Path]:
    """The texts of the best rank in the first group that has any. Our own subtitles are none."""
    ranks = {
        path: (_RANKS[path.suffix.lower()], place)
        for place, group in reversed(list(enumerate(groups)))
        for path in group
        if not (path.is_relative_to(output_dir) and is_own(path, "align"))
    }
    return [path for path, rank in ranks.items() if rank == min(ranks.values())]
