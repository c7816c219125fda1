"""A recipe's synthesize.py: speaks a user's text, or the held-out sentences."""

import logging
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from nunatak.checkpoints.select import WeightsConfig, choose_checkpoint
from nunatak.config import Settings, flag
from nunatak.data.index import CutIndex
from nunatak.data.tts_corpus import TtsDataModule
from nunatak.errors import UserError, report_errors
from nunatak.files import atomic_write, read_lines
from nunatak.logs import log_to_terminal, progress_bar
from nunatak.pretrained.huggingface import local_checkpoint
from nunatak.recipe.flags import Folders, parse_recipe_flags
from nunatak.recipe.tts_flags import SYNTHESIS_GROUPS, TRAIN_GROUPS, HeldOutConfig, TextConfig
from nunatak.synthesis.held_out import synthesize_set, write_report
from nunatak.synthesis.results import FOLDER, result_line
from nunatak.synthesis.voice import SynthesisConfig, Voice

logger = logging.getLogger(__name__)

MOST_LINES = 100_000
FAULTS_SHOWN = 10


@dataclass(frozen=True)
class _Line:
    text: str
    place: str  # for messages
    output: Path


def lines_to_speak(config: TextConfig) -> list[_Line]:
    output = config.output
    if config.text_file is None:
        if config.text is None:
            raise UserError("give what to say with --text TEXT or --text-file FILE.")
        if output is None or output.suffix.lower() != ".wav" or output.is_dir():
            raise UserError("with --text, --output must name a WAV file, such as speech.wav.")
        return [_Line(config.text, "--text", output)]
    if output is None or output.suffix.lower() == ".wav" or output.is_file():
        raise UserError("with --text-file, --output must name a folder. It gets a file a line.")
    lines: list[_Line] = []
    for number, text in read_lines(config.text_file):
        if len(lines) == MOST_LINES:
            raise UserError(f"{config.text_file} has over {MOST_LINES:,} sentences. Split it.")
        place = f"{config.text_file}:{number}"
        lines.append(_Line(text, place, output / f"{len(lines) + 1:05}.wav"))
    if not lines:
        raise UserError(f"{config.text_file} is empty. Write a sentence on each line.")
    return lines


def _checked_tokens(voice: Voice, lines: Sequence[_Line]) -> list[list[int]]:
    """All faults at once, before any file is written."""
    sentences, faults = [], []
    for line in lines:
        try:
            sentences.append(voice.tokens(line.text, line.place))
        except UserError as error:
            faults.append(str(error))
    if len(faults) > 1:
        shown = "\n  ".join([*faults[:FAULTS_SHOWN], *["..."] * (len(faults) > FAULTS_SHOWN)])
        raise UserError(f"{len(faults)} of {len(lines)} lines cannot be spoken:\n  {shown}")
    if faults:
        raise UserError(faults[0])
    return sentences


def speak_lines(lines: Sequence[_Line], checkpoint: Path, settings: Settings) -> None:
    voice = Voice(checkpoint, settings[SynthesisConfig])
    sentences = _checked_tokens(voice, lines)
    has_bar = len(lines) > 1 and sys.stderr.isatty()
    with progress_bar("speaking", len(lines), " sentences", shown=has_bar) as bar:
        for number, speech in voice.speak(sentences):
            line = lines[number]
            speech.sound.save(line.output)
            if settings[TextConfig].save_mel:
                with atomic_write(line.output.with_suffix(".npy")) as file:
                    np.save(file, speech.mel)
            if not speech.stopped:
                logger.warning(
                    "%s: the gate did not stop, so the speech is cut off at %.1f s. Try a shorter "
                    "text, a model that has trained longer, or a higher --max-seconds.",
                    *(line.place, speech.seconds),
                )
            bar.update()
    for line in lines:
        row = f"{line.output}\t{' '.join(line.text.split())}\n"
        sys.stdout.buffer.write(row.encode(errors="surrogateescape"))
    sys.stdout.buffer.flush()


def _speak_held_out(module: TtsDataModule, settings: Settings) -> None:
    folders = settings[Folders]
    manifests = folders.cuts(module)
    prepared = manifests.parts()
    names = settings[HeldOutConfig].test_sets or (
        module.test_parts(prepared) or module.valid_parts(prepared)
    )
    if not names or set(names) - set(prepared):
        raise UserError(
            f"{manifests.folder} has no {', '.join(names) or 'held-out part'} to speak. Give "
            f"--text, or --test-sets with some of: {', '.join(prepared)}."
        )
    checkpoint = local_checkpoint(choose_checkpoint(folders.exp, settings[WeightsConfig]))
    voice = Voice(checkpoint, settings[SynthesisConfig])
    for name in names:
        cuts = CutIndex([manifests.path(name)])
        print(result_line(synthesize_set(voice, name, cuts, folders.exp, checkpoint)), flush=True)
    report = write_report(folders.exp, f"{module.corpus}: {folders.exp.name}")
    logger.info("Speech: %s\nReport: %s", folders.exp / FOLDER, report)


def refuse_idle_flags(settings: Settings, flags: Mapping[str, Any]) -> None:
    has_text = settings[TextConfig].is_given
    idle = {
        "seed": not settings[SynthesisConfig].use_prenet_dropout and "--use-prenet-dropout false",
        "lang_dir": "a checkpoint, which holds its tokens",
        **dict.fromkeys(("output", "save_mel"), not has_text and "no --text or --text-file"),
        **dict.fromkeys(("test_sets", "manifest_dir"), has_text and "a text of your own"),
    }
    for name, cause in idle.items():
        if cause and name in flags:
            raise UserError(f"{flag(name)} has no effect with {cause}. Leave it out.")


def synthesize_main(
    module: type[TtsDataModule], description: str | None = None, argv: Sequence[str] | None = None
) -> None:
    """A recipe's synthesize.py. Given no text, it speaks the held-out sentences."""
    with report_errors():
        log_to_terminal()
        settings = parse_recipe_flags(
            module, SYNTHESIS_GROUPS, TRAIN_GROUPS, description, argv, {}, refuse_idle_flags
        )
        if settings[TextConfig].is_given:
            lines = lines_to_speak(settings[TextConfig])
            checkpoint = local_checkpoint(
                choose_checkpoint(settings[Folders].exp, settings[WeightsConfig])
            )
            speak_lines(lines, checkpoint, settings)
        else:
            _speak_held_out(module(settings[module.Options]), settings)
