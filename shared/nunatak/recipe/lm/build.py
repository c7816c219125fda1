"""Assembles an LM's training from a prepared work folder: its tokens, text rule and transcripts."""

import inspect
import logging
import math
from collections.abc import Iterator, Sequence
from pathlib import Path

from nunatak.data.corpus import AsrDataModule
from nunatak.data.cuts import cut_text, read_manifest
from nunatak.data.held_out import held_out_parts
from nunatak.data.index import index_folder
from nunatak.data.run import Run
from nunatak.decoding.lm.text import LmWords
from nunatak.errors import UserError
from nunatak.files import Stamp, content_hash, digest, file_state, locked, read_lines
from nunatak.models.lm.config import LmConfig
from nunatak.recipe.find import find_recipe, load_datamodule, recipe_of
from nunatak.runtime.checkpoints.file import load_checkpoint
from nunatak.tasks.lm.config import LmDataConfig
from nunatak.tasks.lm.data import LmData
from nunatak.tasks.lm.held_out import HeldOutText
from nunatak.tasks.lm.task import LmTask
from nunatak.tasks.lm.token_files import TokenFiles, write_tokens
from nunatak.text.tokenizer import Tokenizer
from nunatak.text.tokenizer.loading import load_tokenizer, tokenizer_from_state
from nunatak.training.loop import Trainer
from nunatak.training.optim.config import OptimizerConfig, ScheduleConfig
from nunatak.training.optim.optimizers import make_optimizer
from nunatak.training.optim.schedules import Schedule

logger = logging.getLogger(__name__)


def build(run: Run) -> Trainer:
    module, tokenizer = _asr_module(run), _tokenizer(run)
    train, valid = _token_files(run, module, tokenizer)
    _check_text(train, run[LmDataConfig].lm_text or "the training transcripts")
    task = LmTask(run[LmConfig], tokenizer)
    optimizer = make_optimizer(task, run[OptimizerConfig])
    return Trainer(task, LmData(train, valid, run), optimizer, Schedule(run[ScheduleConfig]), run)


def _asr_module(run: Run) -> AsrDataModule:
    work, name = run.folders.work, run[LmDataConfig].recipe
    recipe = find_recipe(name) if name else recipe_of(work)
    if recipe is None:
        raise UserError(
            f"{work.root} is no prepared work folder. Give --work-dir, and --recipe if prepare.sh "
            "did not write its data/."
        )
    module = load_datamodule(recipe)()
    if not isinstance(module, AsrDataModule):
        raise UserError(f"{recipe} is no ASR recipe. Give the --work-dir of one.")
    module.recall(work, run.folders.cuts(module))
    return module


def _tokenizer(run: Run) -> Tokenizer:
    if not (path := run[LmDataConfig].tokens_from):
        return load_tokenizer(run.folders.lang_dir or run.folders.work.lang_dir())
    state = load_checkpoint(path)
    if "type" not in state.get("tokenizer", {}):
        raise UserError(f"{path} holds no ASR tokenizer. Give --tokens-from an ASR checkpoint.")
    return tokenizer_from_state(state["tokenizer"])


def _token_files(
    run: Run, module: AsrDataModule, tokenizer: Tokenizer
) -> tuple[TokenFiles, TokenFiles]:
    """The training and the dev text. The first rank to come tokenises them, unless that is done."""
    cuts, text = run.folders.cuts(module), run[LmDataConfig].lm_text
    parts, words = cuts.parts(), LmWords(module.normalize, tokenizer)
    train, valid = module.train_parts(parts), module.valid_parts(parts)
    held_out = held_out_parts(module, parts)

    def transcripts(names: Sequence[str]) -> Iterator[str]:
        return (cut_text(cut) for name in names for cut in read_manifest(cuts.path(name)))

    def clean(line: str) -> str:
        return " ".join(words(line))

    folder = index_folder(cuts.folder) / f"lm-{digest(text, module.corpus, tokenizer.state())}"
    stamp = Stamp(
        folder / ".done",
        text and file_state(text),
        [(name, file_state(cuts.path(name))) for name in parts],
        content_hash(Path(inspect.getfile(type(module)))),  # It has the text rule.
    )
    with locked(folder.with_suffix(".lock"), wait_seconds=math.inf, busy=""):
        if not stamp.is_current():
            logger.info("Tokenising %s into %s", text or "the training transcripts", folder)
            stamp.clear()
            lines = (line for _, line in read_lines(text)) if text else transcripts(train)
            unseen = HeldOutText(map(clean, transcripts(held_out)))
            files = write_tokens(folder / "train", map(clean, lines), tokenizer, unseen)
            files += write_tokens(folder / "dev", map(clean, transcripts(valid)), tokenizer)
            stamp.write(files)
        return TokenFiles(folder / "train"), TokenFiles(folder / "dev")


def _check_text(train: TokenFiles, source: Path | str) -> None:
    lines, unknown = train.tally["lines"], train.tally["unknown"]
    if not lines:
        problem = "there are no words"
    elif 2 * unknown > lines:
        problem = f"{unknown:,} of the {lines:,} lines have characters that the tokens lack"
    elif not train.rows:
        problem = "every usable line is also a dev or test sentence"
    else:
        return
    raise UserError(
        f"{source}: {problem}. Give --lm-text a text in the corpus's language, with one sentence "
        "per line and numbers spelled out."
    )
