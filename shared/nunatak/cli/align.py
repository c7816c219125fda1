"""Aligns long recordings with their texts: word times, subtitles, and utterances to train on."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from nunatak.config import Parser, Settings, flag, option
from nunatak.errors import UserError
from nunatak.files import as_table
from nunatak.logs import log_to_terminal
from nunatak.startup import heavy_imports
from nunatak.transcribe.config import ALIGNER_GROUPS
from nunatak.transcribe.own_files import recording_names, refuse_foreign_files, write_own_file

logger = logging.getLogger(__name__)

SEGMENTS_NAME, LEFT_OUT_NAME = "segments.csv", "left-out.tsv"


@dataclass(frozen=True)
class AlignFiles:
    """Aligning."""

    checkpoint: Path | None = option(
        None, "Any model with a CTC output, such as facebook/wav2vec2-base-960h."
    )
    audio: Path | None = option(None, "A recording, or a folder of them.")
    text: Path | None = option(
        None, "Its text or subtitles, or a folder of them. The default is beside the audio."
    )
    output_dir: Path | None = option(None, "Write segments.csv, times and subtitles here.")
    overwrite: bool = option(
        False, "Also replace files in --output-dir that this command did not write."
    )


def main(argv: Sequence[str]) -> int:
    log_to_terminal()
    groups = (AlignFiles, *ALIGNER_GROUPS)
    parser = Parser(groups, __doc__, "nunatak align")
    parser.usage = "%(prog)s --checkpoint FILE --audio FILE --text FILE --output-dir DIR [FLAGS]"
    settings = Settings(groups, parser.read(argv))
    files = settings[AlignFiles]
    if not (files.checkpoint and files.audio and files.output_dir):
        missing = [name for name in ("checkpoint", "audio", "output_dir") if not vars(files)[name]]
        raise UserError(f"give {' and '.join(map(flag, missing))}. See --help.")
    with heavy_imports():
        from nunatak.transcribe.align import formats
        from nunatak.transcribe.align.aligner import Aligner
        from nunatak.transcribe.align.pairs import find_pairs

    folder, pairs = files.output_dir, find_pairs(files.audio, files.text, files.output_dir)
    names = recording_names(list(map(str, pairs)))
    outputs = [f"{name}.{kind}" for name in names.values() for kind in ("ctm", "srt", "vtt")]
    if lost := {(folder / name).resolve() for name in outputs} & {
        *map(Path.resolve, pairs.values())
    }:
        raise UserError(
            f"the output would replace your text {min(lost)}. Give another --output-dir."
        )
    if not files.overwrite:
        refuse_foreign_files(folder, [*outputs, SEGMENTS_NAME, LEFT_OUT_NAME], "align")
    folder.mkdir(parents=True, exist_ok=True)

    aligner, failures = Aligner(files.checkpoint, settings), 0
    segments: list[tuple[object, ...]] = []
    left_out: list[tuple[object, ...]] = []
    for audio, text in pairs.items():
        name = names[str(audio)]
        try:
            alignment, passages = aligner.align(audio, text)
        except UserError as error:
            if len(pairs) == 1:
                raise
            logger.error("error: %s", error)
            left_out.append((text, "not aligned", None, None, None, str(error)))
            failures += 1
            continue
        for kind, content in formats.recording_files(alignment, name).items():
            write_own_file(folder, f"{name}.{kind}", content)
        segments += formats.segment_rows(alignment, name, audio)
        left_out += [(text, *passage) for passage in passages]
        logger.info("%s: %s; %d passages are left out.", name, alignment.summary(), len(passages))
    if failures < len(pairs):
        write_own_file(folder, SEGMENTS_NAME, as_table([formats.SEGMENT_COLUMNS, *segments], ","))
        write_own_file(folder, LEFT_OUT_NAME, as_table([formats.LEFT_OUT_COLUMNS, *left_out], "\t"))
        print(f"The custom recipe takes {folder / SEGMENTS_NAME} as its --corpus-dir.")
        print(f"What is left out is listed in {folder / LEFT_OUT_NAME}")
    if failures:
        logger.error("error: %d of %d recordings were not aligned.", failures, len(pairs))
    return int(failures > 0)
