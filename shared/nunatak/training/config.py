"""The options of the training loop. Reading them needs no torch, so --help is quick."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from nunatak.config import option
from nunatak.errors import UserError


@dataclass(frozen=True)
class TrainConfig:
    """Training."""

    num_epochs: int | None = option(
        30,
        "The length of the run and of its schedule, in epochs.",
        at_least=1,
        replaces="max_steps",
    )
    max_steps: int | None = option(
        None, "The length in steps, in place of --num-epochs.", at_least=1, replaces="num_epochs"
    )
    start_epoch: int | None = option(
        None, "Go back to the start of this epoch, and do not just resume.", scope="run"
    )
    reset_optimizer: bool = option(
        False, "With --start-epoch, start the optimiser's state afresh.", scope="call"
    )
    seed: int = option(42, "Seed the weights, batches and dropout.", at_least=0, at_most=2**32 - 1)
    accum_grad: int = option(1, "The number of batches per rank in one step.", at_least=1)
    grad_clip: float = option(5.0, "Clip the gradient to this norm; 0 does not clip.", at_least=0)
    average_period: int = option(
        10,
        "Take the weights into their running average every so many steps; 0 keeps no average.",
        at_least=0,
        scope="run",
    )
    log_interval: int = option(50, "Log a line every so many steps.", at_least=1, scope="run")
    valid_interval: int = option(
        0, "Also validate every so many steps; 0 does not.", at_least=0, scope="run"
    )
    valid_every_n_epochs: int = option(
        1, "Validate every so many epochs, and always after the last step.", at_least=0, scope="run"
    )
    save_every_n_epochs: int = option(
        1, "Write epoch-N.pt every so many epochs; 0 never does.", at_least=0, scope="run"
    )
    save_every_n: int = option(
        2000, "Write checkpoint-STEP.pt every so many steps; 0 never does.", at_least=0, scope="run"
    )
    keep_last_k: int = option(
        5,
        "Keep so many checkpoint-STEP.pt files, and the newest that has proved sound.",
        at_least=1,
        scope="host",
    )
    keep_last_epochs: int | None = option(
        None, "Keep only so many epoch-N.pt files. By default all stay.", at_least=1, scope="host"
    )
    keep_optimizer_gb: float = option(
        2.0,
        "The newest epoch-N.pt files keep the optimiser's state, up to this size in all. Older "
        "ones drop it, and keep their weights.",
        at_least=0,
        scope="host",
    )
    max_bad_steps: int = option(
        10, "Stop after so many non-finite steps in a row.", at_least=1, scope="run"
    )
    max_unreadable_share: float = option(
        0.05, "Stop if more of an epoch's cuts cannot be read.", at_least=0, at_most=1, scope="run"
    )
    if_changed: Literal["refuse", "restart"] = option(
        "refuse",
        "Say what happens if exp/ holds a run that these settings cannot continue. restart moves "
        "that run to exp.old-N.",
        scope="call",
    )
    tensorboard: bool = option(True, "Write TensorBoard events.", scope="host")
    wandb: bool = option(False, "Log to Weights & Biases, as WANDB_* variables say.", scope="host")
    log_cut_ids: bool = option(False, "Write each step's cuts to cuts-rank-R.jsonl.", scope="host")

    def __post_init__(self) -> None:
        if self.start_epoch is not None and self.start_epoch < 1:
            raise UserError(f"--start-epoch is {self.start_epoch}, but epochs count from 1.")
        if self.reset_optimizer and self.start_epoch is None:
            raise UserError("--reset-optimizer needs --start-epoch. Add that, or leave it out.")
        if self.num_epochs is None and self.max_steps is None:
            raise UserError("the run has no length. Give --num-epochs or --max-steps.")

    def is_finished(self, steps: int, epochs: int) -> bool:
        """Whether the run is over after so many whole steps and epochs."""
        return self.share_done(steps, epochs) == 1

    def share_done(self, steps: float, epochs: float) -> float:
        limits = ((steps, self.max_steps), (epochs, self.num_epochs))
        return min(1.0, max(done / limit for done, limit in limits if limit))


@dataclass(frozen=True)
class InitConfig:
    """Fine-tuning."""

    init_from: Path | None = option(
        None, "Start from this checkpoint, or Hugging Face name or folder.", scope="call"
    )
    init_vocabulary: Literal["auto", "checkpoint", "new"] = option(
        "auto",
        "Keep its tokens, or take stage 2's. auto keeps only a Hugging Face CTC model's, and gives "
        "Whisper a few of the text's own.",
    )
    init_optimizer: bool = option(False, "Keep its optimiser's state.")
    init_step: bool = option(False, "Keep its step count, and so skip the warm-up.")
    freeze_layers: int | None = option(
        None, "Freeze so many encoder layers, and everything below them.", at_least=0
    )
    freeze: tuple[str, ...] = option((), "Freeze these modules, such as decoder or layers.*.norm.")


@dataclass(frozen=True)
class SpeedConfig:
    """Speed. On a GPU, auto takes each path that passes a trial, and true requires it."""

    # None stands for auto, which takes a path on a GPU if it passes a trial against the plain step.
    compile: bool | None = option(
        None, "Run the model and its losses through torch.compile.", scope="run", takes_auto=True
    )
    cuda_graphs: bool | None = option(
        None, "Replay each batch's work from a CUDA graph.", scope="run", takes_auto=True
    )
    overlap_copies: bool | None = option(
        None, "Copy a batch to the GPU while it computes the last.", scope="host", takes_auto=True
    )
    kernels: bool | None = option(
        None,
        "Use our Triton kernels for the CTC loss and the depthwise convolution.",
        scope="run",
        takes_auto=True,
    )
    compile_cache: Path | None = option(
        None, "Keep compiled kernels here, not in ~/.cache/nunatak/compiled.", scope="call"
    )
    gradient_sum: Literal["auto", "fp32", "bf16"] = option(
        "auto",
        "The format in which ranks sum their gradients. Under CUDA graphs, auto takes bf16 if "
        "the sum would take over a tenth of a step.",
        scope="run",
    )
    profile: bool = option(
        False, "Write a trace of five steps to exp/profile/.", scope="call", alone="true"
    )
