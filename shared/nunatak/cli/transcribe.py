"""Turns audio files, folders or live audio into text, with word times and confidences."""

import argparse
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
from nunatak.files import write_text
from nunatak.files.ownership import refuse_foreign
from nunatak.inference.transcribe.config import (
    DEFAULT_MODEL,
    OVERWRITE_FIX,
    PAUSE_SECONDS,
    RecognizerConfig,
    own_methods,
    recognizer_groups,
)
from nunatak.inference.transcribe.names import recording_names
from nunatak.inference.transcribe.transcript import NO_WORD_TIMES, Transcript
from nunatak.logs import log_to_terminal, progress_bar
from nunatak.runtime.startup import heavy_imports

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class TranscribeConfig:
    """Transcribing."""

    checkpoint: Path | None = option(
        None, f"A checkpoint or a Hugging Face model. (default: {DEFAULT_MODEL})"
    )
    format: Literal["text", "jsonl", "ctm", "srt"] = option(
        "text", "Output format. text is PATH<TAB>TEXT, one line per file."
    )
    output_dir: Path | None = option(None, "Write one file per recording here, not to stdout.")
    overwrite: bool = option(
        False, "Also replace files in --output-dir that this command did not write."
    )


@dataclass(frozen=True)
class LiveConfig:
    """Live audio, for which AUDIO is a single -."""

    sample_rate: int | None = option(
        None,
        "Sample rate of headerless 16-bit mono input.",
        at_least=1000,
        at_most=768_000,
    )
    pause_seconds: float = option(
        PAUSE_SECONDS,
        "Seconds of silence that end a line (endpointing).",
        at_least=0.04,
        at_most=3600,
    )


def _groups(argv: Sequence[str]) -> list[type]:
    """The option groups. The named method's comes early, so that --help shows its defaults."""
    peek = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    for name in ("--method", "--recipe"):
        peek.add_argument(name, nargs="?")
    named = peek.parse_known_args(argv)[0]
    groups = recognizer_groups(own_methods(named.method, named.recipe))
    chosen = [group for group in groups if getattr(group, "name", "") == named.method]
    return [TranscribeConfig, LiveConfig, *chosen, *groups]


def main(argv: Sequence[str]) -> int:
    log_to_terminal()
    common = (
        "checkpoint language format output_dir channel method lm neural_lm hotwords nbest device "
        "max_duration recipe"
    )
    parser = Parser(_groups(argv), __doc__, "nunatak transcribe", common=common.split())
    parser.usage = "%(prog)s [--checkpoint MODEL] [FLAGS] AUDIO..."
    parser.add_argument(
        "audio", nargs="+", metavar="AUDIO", help="Files and folders, or - for standard input"
    )
    flags, later = parser.read_known(argv)  # `later` has the files that follow a flag.
    if any(word.startswith("-") and not os.path.exists(word) for word in later if word.strip("-")):
        parser.read([word for word in argv if word.startswith("-") or word not in later])
    sources = [*flags.pop("audio"), *(word for word in later if word != "--")]
    config = from_values(TranscribeConfig, flags)
    if config.checkpoint is None and "-" in sources:
        raise UserError(
            "standard input is a live stream, which needs a causal model. Give one with "
            "--checkpoint, or transcribe a file."
        )
    if flags.get("nbest") and config.format != "jsonl":
        raise UserError(f"--format {config.format} has no room for --nbest. Use --format jsonl.")
    live = {name: flags.pop(name) for name in vars(LiveConfig()) if name in flags}
    options = {name: value for name, value in flags.items() if name not in vars(config)}
    if "-" in sources:
        return _transcribe_live(sources, config, LiveConfig(**live), options)
    if live:
        raise UserError(f"{flag(min(live))} is for standard input. Give - as AUDIO, or drop it.")
    with heavy_imports():
        from nunatak.inference.transcribe.recognizer import Recognizer, expand

    paths = [path for source in sources for path in expand(source)]
    if config.format == "srt" and len(paths) > 1 and config.output_dir is None:
        raise UserError(
            f"subtitles of {len(paths)} recordings need a file each. Give --output-dir."
        )
    names, failures = recording_names(paths), 0
    if config.output_dir:
        if not config.overwrite:
            outputs = [config.output_dir / _file_name(name, config) for name in names.values()]
            refuse_foreign(outputs, OVERWRITE_FIX, by="transcribe")
        config.output_dir.mkdir(parents=True, exist_ok=True)
    elif config.overwrite:
        raise UserError("--overwrite applies to the files in --output-dir. Give both, or neither.")
    if config.checkpoint is None:
        if not any(map(os.path.exists, paths)):  # That is not worth a download.
            raise UserError(f"{paths[0]}: there is no such file. Check the path.")
        logger.info("The model is %s. --checkpoint chooses another.", DEFAULT_MODEL)
    with (
        Recognizer(config.checkpoint or DEFAULT_MODEL, **options) as recognizer,
        progress_bar("transcribing", len(paths), " files", shown=sys.stderr.isatty()) as bar,
    ):
        if config.format in ("ctm", "srt") and not recognizer.has_word_times:
            raise UserError(NO_WORD_TIMES)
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
    """Text is written as it comes. The other formats are written however the input ends."""
    from nunatak.audio.pipe import piped_packets, standard_input

    idle = sorted(options.keys() & {"window", "overlap", "batch_size", "max_duration"})
    idle += [name for name in ("output_dir", "overwrite") if getattr(config, name)]
    if idle or len(sources) > 1:
        what = flag(idle[0]) if idle else "other audio"
        raise UserError(
            f"standard input is one live stream, which takes no {what}. Leave that out."
        )
    assert config.checkpoint
    channel = RecognizerConfig(channel=options.pop("channel", None)).wanted_channel
    is_text = config.format == "text"
    with standard_input() as source:  # A signal during the imports must lose no audio either.
        with heavy_imports():
            from nunatak.cli.transcribe_live import transcribe_live
            from nunatak.inference.transcribe.recognizer import Recognizer

        with Recognizer(config.checkpoint, **options) as recognizer:
            packets = piped_packets(source, live.sample_rate)
            transcript, fault = transcribe_live(
                recognizer, packets, channel, live.pause_seconds, shows_text=is_text
            )
        if transcript and not is_text:
            _write(transcript, "stdin", config)
    if fault:
        raise fault
    if source.stopped_by and source.is_file:  # A recording ends by a signal, but a file does not.
        logger.error("error: stopped before the end of the file on standard input.")
        return 128 + source.stopped_by
    if not (transcript or source.stopped_by):
        raise UserError("standard input held no audio. Check the command that feeds it.")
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
        path = config.output_dir / _file_name(name, config)
        write_text(path, text, by="transcribe", overwrite=config.overwrite)
    except OSError as error:
        return user_message(error)
    return None
