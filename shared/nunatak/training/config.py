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
        "Epochs to train. The schedule spans them.",
        at_least=1,
        replaces="max_steps",
    )
    max_steps: int | None = option(
        None, "Steps to train, in place of --num-epochs.", at_least=1, replaces="num_epochs"
    )
    start_epoch: int | None = option(None, "Rewind to the start of this epoch.", scope="run")
    reset_optimizer: bool = option(
        False, "With --start-epoch, reset the optimiser state.", scope="call"
    )
    seed: int = option(
        42, "Random seed of weights, batches and dropout.", at_least=0, at_most=2**32 - 1
    )
    accum_grad: int = option(1, "Gradient accumulation: batches per step.", at_least=1)
    shard_model: bool = option(
        False,
        "Shard weights, gradients and optimiser state over each node's ranks, with FSDP2.",
        scope="run",
    )
    activation_checkpointing: bool = option(
        False, "Recompute each layer in the backward pass, to save memory.", scope="run"
    )
    grad_clip: float = option(5.0, "Maximum gradient norm; 0 is no clipping.", at_least=0)
    average_period: int = option(
        10,
        "Steps between updates of the model average; 0 is off.",
        at_least=0,
        scope="run",
    )
    log_interval: int = option(50, "Steps between log lines.", at_least=1, scope="run")
    valid_interval: int = option(
        0, "Steps between extra validations; 0 is off.", at_least=0, scope="run"
    )
    valid_every_n_epochs: int = option(
        1, "Epochs between validations. The last step always has one.", at_least=0, scope="run"
    )
    save_every_n_epochs: int = option(
        1, "Epochs between epoch-N.pt files; 0 is off.", at_least=0, scope="run"
    )
    save_every_n: int = option(
        2000, "Steps between checkpoint-STEP.pt files; 0 is off.", at_least=0, scope="run"
    )
    keep_last_k: int = option(
        5,
        "checkpoint-STEP.pt files to keep, besides the last healthy one.",
        at_least=1,
        scope="host",
    )
    keep_last_epochs: int | None = option(
        None, "epoch-N.pt files to keep. (default: all)", at_least=1, scope="host"
    )
    keep_optimizer_gb: float = option(
        2.0,
        "Total size of the newest epoch-N.pt files that keep their optimiser state.",
        at_least=0,
        scope="host",
    )
    max_bad_steps: int = option(
        10, "Limit on consecutive non-finite steps.", at_least=1, scope="run"
    )
    max_unreadable_share: float = option(
        0.05,
        "Limit on the unreadable fraction of an epoch's cuts.",
        at_least=0,
        at_most=1,
        scope="run",
    )
    if_changed: Literal["refuse", "restart"] = option(
        "refuse",
        "If exp/ holds an incompatible run: restart moves it to exp.old-N.",
        scope="call",
    )
    tensorboard: bool = option(True, "Write TensorBoard events.", scope="host")
    wandb: bool = option(False, "Log to Weights & Biases, as WANDB_* variables say.", scope="host")
    log_cut_ids: bool = option(False, "Log each step's cuts to cuts-rank-R.jsonl.", scope="host")

    def __post_init__(self) -> None:
        if self.start_epoch is not None and self.start_epoch < 1:
            raise UserError(f"--start-epoch is {self.start_epoch}, but epochs count from 1.")
        if self.reset_optimizer and self.start_epoch is None:
            raise UserError("--reset-optimizer needs --start-epoch. Add that, or leave it out.")
        if self.num_epochs is None and self.max_steps is None:
            raise UserError("the run has no length. Give --num-epochs or --max-steps.")

    def is_finished(self, steps: int, epochs: int) -> bool:
        """Whether the run is over after these whole steps and epochs."""
        return self.share_done(steps, epochs) == 1

    def share_done(self, steps: float, epochs: float) -> float:
        limits = ((steps, self.max_steps), (epochs, self.num_epochs))
        return min(1.0, max(done / limit for done, limit in limits if limit))


@dataclass(frozen=True)
class InitConfig:
    """Fine-tuning."""

    init_from: Path | None = option(
        None, "Checkpoint or Hugging Face model to fine-tune.", scope="call"
    )
    init_modules: Literal["all", "encoder"] = option(
        "all", "Keep the whole model, or only its encoder under new heads."
    )
    init_vocabulary: Literal["auto", "checkpoint", "new"] = option(
        "auto",
        "Keep its tokenizer, or use stage 2's. auto keeps only a Hugging Face model's, and "
        "trains a small one for new heads.",
    )
    init_optimizer: bool = option(False, "Keep its optimiser state.")
    init_step: bool = option(False, "Keep its step count, which skips the warm-up.")
    freeze_layers: int | None = option(
        None, "Encoder layers to freeze, with the front end.", at_least=0
    )
    freeze: tuple[str, ...] = option((), "Modules to freeze, such as decoder or layers.*.norm.")
    use_lora: bool = option(
        False, "Freeze its weights, and train LoRA adapters on its linear layers, and new heads."
    )
    lora_r: int = option(8, "LoRA rank.", at_least=1, at_most=1024)
    lora_alpha: float = option(
        16.0, "LoRA's update is scaled by this over the rank.", at_least=0.01
    )


@dataclass(frozen=True)
class SpeedConfig:
    """Speed. On a GPU, auto takes each path that passes a trial, and true requires it."""

    # None stands for auto, which takes a path on a GPU if it passes a trial against the plain step.
    compile: bool | None = option(
        None, "Use torch.compile on the model and losses.", scope="run", takes_auto=True
    )
    cuda_graphs: bool | None = option(
        None, "Replay each batch from a CUDA graph.", scope="run", takes_auto=True
    )
    overlap_copies: bool | None = option(
        None, "Overlap host-to-GPU copies with compute.", scope="host", takes_auto=True
    )
    kernels: bool | None = option(
        None,
        "Use Triton kernels for CTC, RNN-T and the depthwise convolution.",
        scope="run",
        takes_auto=True,
    )
    compile_cache: Path | None = option(
        None, "Cache of compiled kernels. (default: ~/.cache/nunatak/compiled)", scope="call"
    )
    gradient_sum: Literal["auto", "fp32", "bf16"] = option(
        "auto",
        "Precision of the gradient all-reduce. Under CUDA graphs, auto is bf16 if it would take "
        "over a tenth of a step.",
        scope="run",
    )
    profile: bool = option(
        False, "Write a profiler trace of five steps to exp/profile/.", scope="call", alone="true"
    )
