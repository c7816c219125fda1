"""What the scripts know of a task before torch is imported: its flags and its evaluation."""

import logging
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nunatak.config import Flags, Settings, options_of, refuse_idle_flags
from nunatak.data.corpus import DataModule
from nunatak.data.run import Run
from nunatak.errors import UserError
from nunatak.evaluation.results import result_line
from nunatak.files import read_records, try_writing
from nunatak.inference.synthesis import results as synthesis
from nunatak.recipe import asr_flags, tts_flags
from nunatak.recipe.decode_flags import decode_script
from nunatak.recipe.flags import LOOP_RULES, Script
from nunatak.runtime.precision import PrecisionConfig
from nunatak.runtime.ranks.config import LaunchConfig
from nunatak.training.config import InitConfig, SpeedConfig, TrainConfig
from nunatak.training.optim.config import OptimizerConfig, ScheduleConfig

logger = logging.getLogger(__name__)

_SMALL_CORPUS_HOURS = 50
_HIGH_ERROR_RATE = 30  # per cent


def _write_report(trainer: Any) -> None:
    from nunatak.reporting.page import write_page  # matplotlib is slow to import

    page = write_page(trainer.setup.exp, f"Training: {trainer.setup.exp.name}")
    logger.info("The curves are in %s", page)


def _after_asr_training(trainer: Any) -> None:
    exp = trainer.setup.exp
    if not trainer.setup.settings[InitConfig].init_from:
        _suggest_fine_tuning(trainer)
    elif not (exp / "results.jsonl").exists():  # Decoding writes a fuller page.
        with try_writing(exp / "report.html"):
            _write_report(trainer)


def _suggest_fine_tuning(trainer: Any) -> None:
    metric, error = trainer.task.metric, trainer.best_valid_error
    if metric not in ("wer", "cer"):
        return
    hours = trainer.data.total_length / trainer.data.units.length_per_unit / 3600
    if hours < _SMALL_CORPUS_HOURS and _HIGH_ERROR_RATE < error < math.inf:
        logger.info(
            f"The best {metric.upper()} on dev is {error:.0f} %, and {hours:.2g} hours of speech "
            "are too few to train from scratch. Try fine-tuning a multilingual model: give "
            "train.py --init-from openai/whisper-tiny and a new --exp-dir. See docs/fine-tuning.md."
        )


def _asr_corpus_values(run: Run) -> Flags:
    from nunatak.recipe.corpus import lr_passes_in_epochs  # It brings torch.

    return lr_passes_in_epochs(run)


@dataclass(frozen=True, kw_only=True)
class TaskSpec:
    """A kind of task, which a data module names as its `task`. See docs/reference/new-task.md."""

    name: str
    groups: Sequence[type] = ()  # of flags that `build` reads; a flag that it ignores is refused
    folders: Sequence[str] = ()  # those of "manifest_dir" and "lang_dir" that `build` reads
    train_script: Script | None = None  # train.py's flags (default: `groups` and the loop's)
    evaluation: Script | None = None  # the flags of `evaluation_script`
    evaluation_script: str = ""  # the recipe's file that run.sh calls after training
    # run.sh repeats these remembered flags of train.py to `evaluation_script`.
    evaluation_inherits: Sequence[str] = ("manifest_dir",)
    # A line for each result in an exp/. run.sh repeats them when it skips a finished evaluation.
    result_lines: Callable[[Path], Iterable[str]] = lambda exp: ()
    exports: bool = False  # true if run.sh has a stage 5, `nunatak export`
    after_training: Callable[[Any], None] = _write_report  # rank 0 calls it with the Trainer
    # Settings that depend on the prepared data. Each rank asks for them before `build`.
    corpus_values: Callable[[Run], Flags] = lambda run: {}

    @property
    def train(self) -> Script:
        loop = (OptimizerConfig, ScheduleConfig, PrecisionConfig, SpeedConfig, LaunchConfig)
        return self.train_script or Script(
            groups=(*self.groups, TrainConfig, *loop),
            common="config work_dir exp_dir world_size num_epochs max_steps optimizer lr seed",
            rules=(self._refuse_unread_folders, *LOOP_RULES),
            chosen=lambda settings: {group: options_of([group]) for group in self.groups},
        )

    def _refuse_unread_folders(self, settings: Settings, flags: Flags) -> None:
        unread = {"manifest_dir", "lang_dir"}.difference(self.folders)
        refuse_idle_flags(flags, dict.fromkeys(sorted(unread), f"the task {self.name}"))


_SHIPPED = {
    "asr": TaskSpec(
        name="asr",
        groups=asr_flags.RECIPE_GROUPS,
        train_script=asr_flags.TRAIN_SCRIPT,
        evaluation=decode_script(),
        evaluation_script="decode.py",
        evaluation_inherits=("manifest_dir", "device", "lang_dir", "num_workers"),
        result_lines=lambda exp: map(result_line, read_records(exp / "results.jsonl")),
        exports=True,
        after_training=_after_asr_training,
        corpus_values=_asr_corpus_values,
    ),
    "tts": TaskSpec(
        name="tts",
        groups=tts_flags.RECIPE_GROUPS,
        train_script=tts_flags.TRAIN_SCRIPT,
        evaluation=tts_flags.SYNTHESIS_SCRIPT,
        evaluation_script="synthesize.py",
        evaluation_inherits=("manifest_dir", "device"),
        result_lines=lambda exp: map(synthesis.result_line, synthesis.read_results(exp)),
        after_training=lambda trainer: None,  # Each validation has written the report.
    ),
}


def task_of(module: type[DataModule]) -> TaskSpec:
    """The data module's task: its own `TaskSpec`, or the shipped one that it names."""
    task = getattr(module, "task", None)
    if isinstance(task, TaskSpec):
        return task
    if task not in list(_SHIPPED):
        raise UserError(
            f"{module.__name__}.task is {task!r}. Set it to a nunatak.TaskSpec, or subclass "
            "AsrDataModule or TtsDataModule. See docs/reference/new-task.md."
        )
    return _SHIPPED[str(task)]
