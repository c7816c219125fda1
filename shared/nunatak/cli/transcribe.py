"""Turns audio files, folders or live audio into text, with word times and confidences."""

import logging
import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from tqdm import tqdm

from nunatak.config import Parser, flag, from_values, option
from nunatak.errors import UserError, user_message
from nunatak.logs import log_to_terminal, progress_bar
from nunatak.startup import heavy_imports
from nunatak.transcribe.config import PAUSE_SECONDS, RECOGNIZER_GROUPS
from nunatak.transcribe.own_files import recording_names, refuse_foreign_files, write_own_file
from nunatak.transcribe.transcript import Transcript

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class TranscribeConfig:
    """Transcribing."""

    checkpoint: Path | None = option(None, "The model, such as exp/best-valid-error.pt.")
    format: Literal["text", "jsonl", "ctm", "srt"] = option(
        "text", "The form of the output. text has a line for each file: its path, a tab, its text."
    )
    output_dir: Path | None = option(None, "Write a file for each recording here, not to stdout.")
    overwrite: bool = option(
        False, "Also replace files in --output-dir that this command did not write."
    )


@dataclass(frozen=True)
class LiveConfig:
    """Live audio, for which AUDIO is a single -."""

    sample_rate: int | None = option(
        None,
        "Standard input has no header, and is 16-bit mono at this rate.",
        at_least=1000,
        at_most=768_000,
    )
    pause_seconds: float = option(
        PAUSE_SECONDS, "So long a pause ends a line of text.", at_least=0.04, at_most=3600
    )


def main(argv: Sequence[str]) -> int:
    log_to_terminal()
    common = "checkpoint format output_dir method lm hotwords nbest device max_duration recipe"
    groups = (TranscribeConfig, LiveConfig, *RECOGNIZER_GROUPS)
    parser = Parser(groups, __doc__, "nunatak transcribe", common=common.split())
    parser.usage = "%(prog)s --checkpoint FILE [FLAGS] AUDIO..."
    parser.add_argument(
        "audio", nargs="+", metavar="AUDIO", help="Files and folders, or - for standard input"
    )
    flags, later = parser.read_known(argv)  # `later` has the files that follow a flag.
    if any(word.startswith("-") and not os.path.exists(word) for word in later if word.strip("-")):
        parser.read([word for word in argv if word.startswith("-") or word not in later])
    sources = [*flags.pop("audio"), *(word for word in later if word != "--")]
    with heavy_imports():
        from nunatak.transcribe.recognizer import Recognizer, expand

    config = from_values(TranscribeConfig, flags)
    if config.checkpoint is None:
        raise UserError("give the model with --checkpoint FILE, such as exp/best-valid-error.pt.")
    if flags.get("nbest") and config.format != "jsonl":
        raise UserError(f"--format {config.format} has no room for --nbest. Use --format jsonl.")
    live = {name: flags.pop(name) for name in vars(LiveConfig()) if name in flags}
    options = {name: value for name, value in flags.items() if name not in vars(config)}
    if "-" in sources:
        return _transcribe_live(sources, config, LiveConfig(**live), options)
    if live:
        raise UserError(f"{flag(min(live))} is for standard input. Give - as AUDIO, or drop it.")
    paths = [path for source in sources for path in expand(source)]
    if config.format == "srt" and len(paths) > 1 and config.output_dir is None:
        raise UserError(
            f"subtitles of {len(paths)} recordings need a file each. Give --output-dir."
        )
    names, failures = recording_names(paths), 0
    if config.output_dir:
        if not config.overwrite:
            outputs = [_file_name(name, config) for name in names.values()]
            refuse_foreign_files(config.output_dir, outputs, "transcribe")
        config.output_dir.mkdir(parents=True, exist_ok=True)
    elif config.overwrite:
        raise UserError("--overwrite applies to the files in --output-dir. Give both, or neither.")
    with (
        Recognizer(config.checkpoint, **options) as recognizer,
        progress_bar("transcribing", len(paths), " files", shown=sys.stderr.isatty()) as bar,
    ):
        transcripts = recognizer.transcribe_all(paths, words=config.format != "text")
        for path, transcript in zip(paths, transcripts, strict=True):
            if error := transcript.error or _write(transcript, names[path], config):
                logger.error("error: %s", error)
                failures += 1
            if transcript.fallback:
                logger.warning("%s: the graph had no path, so the text is the greedy one.", path)
            bar.update()
    if failures and len(paths) > 1:
        logger.error("error: %d of %d files were not transcribed.", failures, len(paths))
    return int(failures > 0)


def _transcribe_live(
    sources: Sequence[str], config: TranscribeConfig, live: LiveConfig, options: dict[str, Any]
) -> int:
    """Text is written as it comes. The other formats are written when the input ends."""
    from nunatak.cli.transcribe_live import transcribe_standard_input
    from nunatak.transcribe.recognizer import Recognizer

    idle = sorted(options.keys() & {"window", "overlap", "batch_size", "max_duration"})
    idle += [name for name in ("output_dir", "overwrite") if getattr(config, name)]
    if idle or len(sources) > 1:
        what = flag(idle[0]) if idle else "other audio"
        raise UserError(
            f"standard input is one live stream, which takes no {what}. Leave that out."
        )
    assert config.checkpoint
    with Recognizer(config.checkpoint, **options) as recognizer:
        transcript = transcribe_standard_input(
            recognizer, live.sample_rate, live.pause_seconds, shows_text=config.format == "text"
        )
    if config.format != "text":
        _write(transcript, "stdin", config)
    return 0


def _file_name(recording: str, config: TranscribeConfig) -> str:
    return f"{recording}.{'txt' if config.format == 'text' else config.format}"


def _write(transcript: Transcript, name: str, config: TranscribeConfig) -> str | None:
    """Print or save one transcript. Return what went wrong with its file, if anything did."""
    text = {
        "text": transcript.to_text,
        "jsonl": transcript.to_jsonl,
        "ctm": lambda: transcript.to_ctm(name),
        "srt": transcript.to_srt,
    }[config.format]()
    if config.output_dir is None:
        with tqdm.external_write_mode():
            # A name keeps its bytes, in any locale.
            sys.stdout.buffer.write(text.encode(errors="surrogateescape"))
            sys.stdout.buffer.flush()
        return None
    try:
        write_own_file(config.output_dir, _file_name(name, config), text)
    except OSError as error:
        return user_message(error)
    return None
