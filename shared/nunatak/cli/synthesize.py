"""Turns text into speech: 16-bit WAV files, by Griffin-Lim."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from nunatak.config import Parser, Settings, option
from nunatak.errors import UserError
from nunatak.logs import log_to_terminal
from nunatak.recipe.synthesize import lines_to_speak, refuse_idle_flags, speak_lines
from nunatak.recipe.synthesize import synthesize_main as synthesize_main
from nunatak.recipe.tts_flags import TextConfig
from nunatak.synthesis.voice import SynthesisConfig


@dataclass(frozen=True)
class _Model:
    """Model."""

    checkpoint: Path | None = option(None, "The model, such as exp/best-valid-loss.pt")


def main(argv: Sequence[str]) -> int:
    log_to_terminal()
    groups = (_Model, TextConfig, SynthesisConfig)
    parser, settings = Parser(groups, __doc__, "nunatak synthesize"), Settings(groups)
    parser.usage = "%(prog)s --checkpoint FILE --text TEXT --output FILE.wav [FLAGS]"
    settings.override(flags := parser.read(argv))
    if (checkpoint := settings[_Model].checkpoint) is None:
        raise UserError("give the model with --checkpoint FILE, such as exp/best-valid-loss.pt.")
    lines = lines_to_speak(settings[TextConfig])
    refuse_idle_flags(settings, flags)
    speak_lines(lines, checkpoint, settings)
    return 0
