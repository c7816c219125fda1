#!/usr/bin/env python3
"""Write docs/reference/flags/ from each command's own help. Run it after changing a flag."""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

from nunatak.cli.main import COMMANDS
from nunatak.recipe.find import script_environment

ROOT = Path(__file__).resolve().parents[1]
FOLDER = ROOT / "docs/reference/flags"
NOTE = "<!-- Written by tools/flag_reference.py. Edit the flags' help, not this page. -->"
RECIPES = "aishell/ASR custom/ASR fsdd/ASR librispeech/ASR mls/ASR ljspeech/TTS"

# Each page's name, with its title and its command.
PAGES = {
    "run": ("run.sh", "run.sh --help-all"),
    **{
        f"prepare-{Path(recipe).parent}": (
            f"prepare.sh of {recipe}",
            f"egs/{recipe}/prepare.sh --help",
        )
        for recipe in RECIPES.split()
    },
    "train": ("train.py for ASR", "egs/librispeech/ASR/train.py --config small --help-all"),
    "train-zipformer": (
        "train.py for a Zipformer",
        "egs/librispeech/ASR/train.py --config medium --causal true --use-transducer true --help",
    ),
    "decode": ("decode.py", "egs/librispeech/ASR/decode.py --config small --help-all"),
    "train-tts": ("train.py for TTS", "egs/ljspeech/TTS/train.py --config small --help-all"),
    "synthesize": ("synthesize.py", "egs/ljspeech/TTS/synthesize.py --config small --help-all"),
    **{
        f"nunatak-{name}": (f"nunatak {name}", f"nunatak {name} --help")
        for name in COMMANDS
        if name not in ("run", "prepare", "train", "decode")  # These run the scripts above.
    },
}


def help_of(command: str) -> str:
    """The command's output. The pipeline gets an empty work folder, which remembers no flags."""
    program, *flags = command.split()
    with tempfile.TemporaryDirectory() as work:
        if program == "nunatak":
            words = [sys.executable, "-m", program]
        elif program.endswith(".sh"):
            words = ["bash", str(ROOT / program), "--work-dir", work]
        else:
            words = [sys.executable, str(ROOT / program)]
        text = subprocess.check_output(
            [*words, *flags], cwd=work, env=script_environment(), text=True
        )
    return text.strip()


def pages() -> dict[str, str]:
    """The text of each file, by name."""
    files = {
        f"{name}.md": f"# {title}\n\n{NOTE}\n\n```console\n$ {command}\n{help_of(command)}\n```\n"
        for name, (title, command) in PAGES.items()
    }
    links = "".join(f"- [{title}]({name}.md)\n" for name, (title, _) in PAGES.items())
    files["README.md"] = (
        f"# Flags\n\n{NOTE}\n\nEach page is a command's own help. `(default: X)` is the value in "
        "force for the command line shown,\nso it changes with `--config` and other flags. "
        f"`nunatak run`, `prepare`, `train` and `decode` take\ntheir script's flags.\n\n{links}"
    )
    return files


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    FOLDER.mkdir(parents=True, exist_ok=True)
    for name, text in pages().items():
        (FOLDER / name).write_text(text, "utf-8")


if __name__ == "__main__":
    main()
