"""Turn text into speech, as 16-bit WAV files made by Griffin-Lim."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from nunatak.config import Parser, Settings, option
from nunatak.errors import UserError
from nunatak.inference.synthesis.config import SynthesisConfig, TextConfig
from nunatak.logs import log_to_terminal
from nunatak.recipe.tts_flags import check_synthesis_flags
from nunatak.runtime.startup import heavy_imports


@dataclass(frozen=True)
class VoiceConfig:
    """The model."""

    checkpoint: Path | None = option(None, "The checkpoint, such as exp/best-valid-loss.pt.")


def main(argv: Sequence[str]) -> int:
    log_to_terminal()
    groups = (VoiceConfig, TextConfig, SynthesisConfig)
    parser = Parser(groups, __doc__, "nunatak synthesize")
    parser.usage = "%(prog)s --checkpoint FILE --text TEXT --output FILE.wav [FLAGS]"
    flags = parser.read(argv)
    settings = Settings(groups, flags)
    if (checkpoint := settings[VoiceConfig].checkpoint) is None:
        raise UserError("give the model with --checkpoint FILE, such as exp/best-valid-loss.pt.")
    # These import torch, which would slow --help.
    with heavy_imports():
        from nunatak.inference.synthesis.user_text import lines_to_speak, speak_lines
        from nunatak.inference.synthesis.voice import Voice

    text = settings[TextConfig]
    lines = lines_to_speak(text)
    check_synthesis_flags(settings, flags)
    speak_lines(lines, Voice(checkpoint, settings[SynthesisConfig]), text)
    return 0
