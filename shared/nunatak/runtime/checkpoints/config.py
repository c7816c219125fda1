"""The flags that choose a checkpoint. Reading them needs no torch, so --help is quick."""

from dataclasses import dataclass
from pathlib import Path

from nunatak.config import option
from nunatak.errors import UserError


@dataclass(frozen=True)
class AverageConfig:
    """The running average."""

    use_averaged_model: bool | None = option(
        None,
        "Use the running average of the weights; auto does so if it was better on dev.",
        takes_auto=True,
    )


@dataclass(frozen=True)
class TrustConfig:
    """A model class of your own."""

    trust_model: str | None = option(
        None, "The file.py:Class that the checkpoint may import.", scope="call"
    )


@dataclass(frozen=True)
class WeightsConfig:
    """The weights to use."""

    checkpoint: Path | None = option(
        None, "Checkpoint file, or Hugging Face name or folder (default: the run's best)"
    )
    epoch: int | None = option(None, "Use epoch-N.pt. Epochs count from 1.")
    iter: int = option(0, "Use the last checkpoint-STEP.pt up to this step; 0 is off.", at_least=0)
    avg: int = option(
        1, "Checkpoints to average, ending at --iter, --epoch or the last epoch.", at_least=1
    )

    def __post_init__(self) -> None:
        if self.iter and (self.checkpoint or self.epoch is not None):
            other = "--checkpoint" if self.checkpoint else "--epoch"
            raise UserError(f"--iter and {other} both choose a checkpoint. Give one of them.")
        if self.checkpoint and (self.epoch is not None or self.avg > 1):
            raise UserError(
                "--checkpoint names one file, so --epoch and --avg cannot choose others. Give "
                "either --checkpoint or those two."
            )
