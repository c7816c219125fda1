"""The `nunatak` command."""

import importlib
import os
import sys
from collections.abc import Sequence
from pathlib import Path

import nunatak
from nunatak.config import Parser
from nunatak.data.workdir import WorkDir
from nunatak.errors import UserError, report_errors
from nunatak.recipe.find import DEFAULT_RECIPE, find_recipe, script_environment
from nunatak.recipe.pipeline.steps import StepPlace

COMMANDS = {
    "run": "Prepare, train and decode a recipe, in this folder.",
    "prepare": "Run a recipe's prepare.sh: nunatak prepare [--recipe R] [FLAGS]",
    "train": "Run a recipe's train.py: nunatak train [--recipe R] [FLAGS]",
    "decode": "Run a recipe's decode.py: nunatak decode [--recipe R] [FLAGS]",
    "train-lm": "Train a neural language model on a recipe's tokens.",
    "transcribe": "Turn audio files into text.",
    "align": "Cut long recordings by their texts, and write word times and subtitles.",
    "audit": "Rank a work folder's utterances by how badly their labels fit a model.",
    "score": "Score any system's hypotheses, and test two against each other.",
    "compare": "Set runs side by side: settings, curves and results.",
    "synthesize": "Turn text into speech.",
    "export": "Write a model as ONNX or safetensors.",
    "import-icefall": "Convert a checkpoint of icefall's zipformer, conformer_ctc or rnn_lm.",
    "doctor": "Report devices, back ends and packages, and test the link between ranks.",
}
_SCRIPTS = {"prepare": "prepare.sh", "train": "train.py", "decode": "decode.py"}


def _run_script(name: str, argv: Sequence[str]) -> None:
    """Become the recipe's script, so that signals and launchers reach it directly."""
    helps = [word for word in argv if word in ("-h", "--help")]  # The script answers these.
    words = [word for word in argv if word not in helps]
    given, flags = Parser([StepPlace], None).read_known(words)
    work = WorkDir(given.get("work_dir") or Path.cwd())
    recipe = given.get("recipe") or work.remembered().get("recipe") or DEFAULT_RECIPE
    script = find_recipe(recipe) / _SCRIPTS[name]
    if not script.is_file():
        raise UserError(f"{script} is missing: this recipe cannot {name}.")
    program = "bash" if script.suffix == ".sh" else sys.executable
    command = [program, str(script), "--work-dir", str(work.root), *flags, *helps]
    os.execvpe(program, command, script_environment())


def main() -> None:
    words = sys.argv[1:]
    if words[:1] and words[0].startswith(("--local-rank=", "--local_rank=")):
        words.append(words.pop(0))  # torch.distributed.launch puts this flag first.
    command, argv = (words[0], words[1:]) if words else ("--help", [])
    with report_errors():
        if command == "--version":
            print(nunatak.__version__)
        elif command in ("-h", "--help"):
            rows = "".join(f"  {name:<16}{text}\n" for name, text in COMMANDS.items())
            print(f"usage: nunatak COMMAND [FLAGS]\n\n{rows}\nEach command has --help.")
        elif command not in COMMANDS:
            raise UserError(f"unknown command {command!r}. Use one of: {', '.join(COMMANDS)}.")
        elif command in _SCRIPTS:
            _run_script(command, argv)
        else:  # Commands are imported on demand, since torch takes seconds.
            module = importlib.import_module(f"nunatak.cli.{command.replace('-', '_')}")
            sys.exit(module.main(argv))
