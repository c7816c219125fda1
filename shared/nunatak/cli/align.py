"""Forced alignment of long recordings: word times, subtitles and segments for training."""

import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from nunatak.config import Parser, Settings, flag, option
from nunatak.errors import UserError, first_few
from nunatak.inference.align.tables import LEFT_OUT_NAME, SEGMENTS_NAME, OutputFolder, Result
from nunatak.inference.transcribe.config import ALIGNER_GROUPS
from nunatak.logs import log_to_terminal
from nunatak.runtime.startup import heavy_imports

logger = logging.getLogger(__name__)

_SAVING_SECONDS = 60  # interval between rewrites of the tables; an interrupt loses at most this


@dataclass(frozen=True)
class AlignFiles:
    """Aligning."""

    checkpoint: Path | None = option(
        None, "Any model with a CTC head, such as facebook/wav2vec2-base-960h."
    )
    audio: Path | None = option(None, "A recording, or a folder of them.")
    text: Path | None = option(
        None, "Transcript, subtitles, TextGrid or a folder of them, if not beside the audio."
    )
    output_dir: Path | None = option(None, "Folder for segments.csv, CTM files and subtitles.")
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
    return _align(files.checkpoint, files.audio, files.output_dir, settings)


def _align(checkpoint: Path, audio: Path, output_dir: Path, settings: Settings) -> int:
    with heavy_imports():
        from nunatak.inference.align import outputs
        from nunatak.inference.align.aligner import Aligner
        from nunatak.inference.align.inputs.pairs import find_pairs

    found = find_pairs(audio, settings[AlignFiles].text, output_dir)
    pairs = {recording: text for recording, text in found.items() if text}
    folder = OutputFolder(output_dir, list(pairs), overwrite=settings[AlignFiles].overwrite)
    if lost := {*map(Path.resolve, folder.outputs())} & {*map(Path.resolve, pairs.values())}:
        raise UserError(
            f"the output would replace your text {min(lost)}. Give another --output-dir."
        )
    folder.refuse_foreign_files()
    output_dir.mkdir(parents=True, exist_ok=True)
    results = [Result.failed(p, None, f"{p} has no text.") for p in found if p not in pairs]
    if results:
        shown = first_few([result.audio for result in results])
        logger.warning("Recordings without a text are left out, %d in all: %s", len(results), shown)

    aligner, failures, saved_at = Aligner(checkpoint, settings), 0, time.monotonic()
    for recording, text in pairs.items():
        try:
            channels = aligner.align(recording, text)
        except UserError as error:
            if len(pairs) == 1:
                raise
            logger.error("error: %s", error)
            results.append(Result.failed(recording, text, str(error)))
            failures += 1
            continue
        name, left_out = folder.names[recording], list(outputs.left_out_rows(channels))
        own_files, segments = (
            outputs.recording_files(channels, name),
            outputs.segment_rows(channels, name),
        )
        results.append(Result(recording, text, own_files, list(segments), left_out))
        summary = "; ".join(
            f"on channel {channel}, " * (channel is not None) + alignment.summary()
            for channel, alignment in channels.items()
        )
        logger.info("%s: %s; %d passages are left out.", name, summary, len(left_out))
        if time.monotonic() - saved_at > _SAVING_SECONDS:
            folder.add(results)
            results, saved_at = [], time.monotonic()
    if failures < len(pairs):
        folder.add(results)
        print(f"The custom recipe takes {output_dir / SEGMENTS_NAME} as its --corpus-dir.")
        print(f"What is left out is listed in {output_dir / LEFT_OUT_NAME}")
    if failures:
        logger.error("error: %d of %d recordings were not aligned.", failures, len(pairs))
    return int(failures > 0)
