"""Turns audio files, folders or live audio into text, with word times and confidences."""

import hashlib
import json
import logging
import os
import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from tqdm import tqdm

from nunatak.config import Parser, flag, from_values, option
from nunatak.errors import UserError, user_message
from nunatak.files import atomic_write, read_records
from nunatak.logs import log_to_terminal, progress_bar
from nunatak.startup import heavy_imports
from nunatak.transcribe.config import PAUSE_SECONDS, RECOGNIZER_GROUPS
from nunatak.transcribe.transcript import Transcript

logger = logging.getLogger(__name__)

# In the output folder: the checksum of each file written there, so that a rerun knows its own.
LEDGER_NAME = ".nunatak-transcribed.jsonl"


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
            _refuse_foreign_files(
                config.output_dir, [_file_name(n, config) for n in names.values()]
            )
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


def _file_name(recording: str, config: TranscribeConfig) -> str:
    return f"{recording}.{'txt' if config.format == 'text' else config.format}"


def _ledger_entry(name: str, data: bytes) -> dict[str, str]:
    return {"name": name, "sha256": hashlib.sha256(data).hexdigest()}


def _refuse_foreign_files(folder: Path, names: Sequence[str]) -> None:
    """Stop if an output would replace a file that is not this command's own, unedited."""
    written = {json.dumps(entry) for entry in read_records(folder / LEDGER_NAME)}
    foreign = [
        folder / name
        for name in names
        if (folder / name).is_file()
        and json.dumps(_ledger_entry(name, (folder / name).read_bytes())) not in written
    ]
    if foreign:
        more = f" The same holds for {len(foreign) - 1} more." if len(foreign) > 1 else ""
        raise UserError(
            f"{foreign[0]} would be replaced, but transcribe did not write it, or it has been "
            f"edited since.{more} Give another --output-dir, or --overwrite true."
        )


def _write(transcript: Transcript, name: str, config: TranscribeConfig) -> str | None:
    """Print or save one transcript. Return what went wrong with its file, if anything did."""
    text = {
        "text": transcript.to_text,
        "jsonl": transcript.to_jsonl,
        "ctm": lambda: transcript.to_ctm(name),
        "srt": transcript.to_srt,
    }[config.format]()
    data = text.encode(errors="surrogateescape")  # A name keeps its bytes, in any locale.
    if config.output_dir is None:
        with tqdm.external_write_mode():
            sys.stdout.buffer.write(data)
            sys.stdout.buffer.flush()
        return None
    file_name = _file_name(name, config)
    try:
        with atomic_write(config.output_dir / file_name) as file:
            # The entry comes first, so that an interruption leaves no file without one.
            with (config.output_dir / LEDGER_NAME).open("a") as ledger:
                print(json.dumps(_ledger_entry(file_name, data)), file=ledger)
            file.write(data)
    except OSError as error:
        return user_message(error)
    return None
