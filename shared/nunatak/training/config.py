"""Options of the training loop."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from nunatak.config import option
from nunatak.errors import UserError


@dataclass(frozen=True)
class TrainConfig:
    """Training."""

    num_epochs: int | None = option(
        30, "Length of the run and its schedule, in epochs", at_least=1, replaces="max_steps"
    )
    max_steps: int | None = option(
        None, "Length in steps, across epochs", at_least=1, replaces="num_epochs"
    )
    start_epoch: int | None = option(
        None, "Go back to the start of this epoch, from 1 (default: resume)", scope="run"
    )
    seed: int = option(42, "Seeds weights, batches and augmentation", at_least=0, at_most=2**32 - 1)
    accum_grad: int = option(1, "Batches per rank in one step", at_least=1)
    log_interval: int = option(50, "Steps between log lines", at_least=1, scope="run")
    valid_interval: int = option(
        0, "Steps between validations; 0 for none", at_least=0, scope="run"
    )
    valid_every_n_epochs: int = option(
        1, "Epochs between validations; the last step always has one", at_least=0, scope="run"
    )
    save_every_n_epochs: int = option(
        1, "Epochs between epoch-N.pt files; 0 for none", at_least=0, scope="run"
    )
    save_every_n: int = option(
        2000, "Steps between checkpoint-STEP.pt files; 0 for none", at_least=0, scope="run"
    )
    keep_last_k: int = option(5, "checkpoint-STEP.pt files to keep", at_least=1, scope="host")
    max_bad_steps: int = option(
        10, "Stop after this many non-finite steps in a row", at_least=1, scope="run"
    )
    max_unreadable_share: float = option(
        0.05, "Stop if more of an epoch's cuts cannot be read", at_least=0, at_most=1, scope="run"
    )
    if_changed: Literal["refuse", "restart"] = option(
        "refuse",
        "If exp/ holds a run that these settings cannot continue: refuse, or restart, "
        "which moves it to exp.old-N",
        scope="call",
    )
    tensorboard: bool = option(True, "Write TensorBoard events", scope="host")
    wandb: bool = option(
        False, "Log to Weights & Biases too; WANDB_* variables apply", scope="host"
    )
    log_cut_ids: bool = option(False, "Write each step's cuts to cuts-rank-R.jsonl", scope="host")

    def __post_init__(self) -> None:
        if self.start_epoch is not None and self.start_epoch < 1:
            raise UserError(f"--start-epoch is {self.start_epoch}, but epochs count from 1.")
        if self.num_epochs is None and self.max_steps is None:
            raise UserError("the run has no length. Give --num-epochs or --max-steps.")

    def is_finished(self, steps: int, epochs: int) -> bool:
        """After so many whole steps and epochs."""
        limits = ((steps, self.max_steps), (epochs, self.num_epochs))
        return any(limit is not None and done >= limit for done, limit in limits)

    def share_done(self, steps: float, epochs: float) -> float:
        limits = ((steps, self.max_steps), (epochs, self.num_epochs))
        return min(1.0, max(done / limit for done, limit in limits if limit))


@dataclass(frozen=True)
class SpeedConfig:
    """Speed."""

    compile: bool = option(False, "Run the model's layers through torch.compile", scope="run")
    compile_cache: Path | None = option(
        None, "Keeps compiled kernels (default: ~/.cache/nunatak/compiled)", scope="call"
    )
    cuda_graphs: bool = option(False, "Replay the model from CUDA graphs", scope="run")
    profile: bool = option(
        False, "Write a trace of five steps to exp/profile/", scope="call", alone="true"
    )
