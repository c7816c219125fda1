"""Pairs each recording in a folder with its text."""

import logging
from collections import defaultdict
from pathlib import Path

from nunatak.audio.windows import audio_files
from nunatak.data.corpus import walk_files
from nunatak.errors import UserError

logger = logging.getLogger(__name__)

_TEXT_SUFFIXES = (".txt", ".srt", ".vtt", ".lab")


def find_pairs(audio: Path, text: Path | None, output_dir: Path) -> dict[Path, Path]:
    """Return the text of each recording. Without `text`, the texts lie beside the recordings.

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
        is_output = output_dir != root and path.parent.is_relative_to(output_dir)
        if path.suffix.lower() in _TEXT_SUFFIXES and not (
            is_output and output_dir.is_relative_to(root)
        ):
            name = Path(str(path.relative_to(root)).casefold()).with_suffix("")
            texts[name].append(path)
            with_tag[name.with_suffix("")].append(path)
    pairs = {}
    for recording in recordings:
        name = Path(str(recording.relative_to(audio_root)).casefold())
        found = texts[name] or texts[name.with_suffix("")] or with_tag[name.with_suffix("")]
        if len(found) > 1:
            raise UserError(
                f"{recording} has several texts, {found[0]} and {found[1]}. Move all but one away, "
                "or align this recording alone with --audio FILE --text FILE."
            )
        if found:
            pairs[recording] = found[0]
    if not pairs:
        raise UserError(
            f"{root} has no text for {recordings[0]}. Name it {recordings[0].stem}.txt, .srt or "
            ".vtt, or give it with --text."
        )
    if alone := [str(recording) for recording in recordings if recording not in pairs]:
        shown = ", ".join(alone[:5])
        logger.warning(
            "Recordings without a text are passed over, %d in all: %s", len(alone), shown
        )
    return pairs
