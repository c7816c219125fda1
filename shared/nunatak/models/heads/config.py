"""The options of the heads' losses. They need no torch, so --help is quick."""

from dataclasses import dataclass
from typing import Literal

from nunatak.config import option
from nunatak.errors import UserError

TRANSDUCER_LOSS_OPTIONS = (
    "prune_range",
    "lm_only_scale",
    "am_only_scale",
    "simple_loss_scale",
    "rnnt_type",
    "transducer_warmup_steps",
)


@dataclass(frozen=True)
class LossConfig:
    """The losses of speech recognition."""

    label_smoothing: float = option(
        0.1, "Label smoothing of the attention decoder.", at_least=0, at_most=1
    )
    ctc_loss: Literal["torch", "k2"] = option("torch", "CTC loss implementation.")
    cr_ctc: bool = option(False, "Consistency-regularised CTC, on two augmented views.")
    cr_loss_scale: float = option(0.2, "CR-CTC consistency loss weight.", at_least=0)
    cr_warmup_steps: int = option(0, "Warm-up steps of that weight.", at_least=0)
    time_mask_ratio: float = option(2.5, "Time-masking multiplier for CR-CTC.", at_least=0)
    join_seconds: float | None = option(
        None,
        "Concatenate short cuts, with pauses, to about this duration. "
        "(default: 3 with --causal true, else 0)",
        at_least=0,
        at_most=60,
    )

    prune_range: int = option(5, "Pruned RNN-T loss: token positions kept per frame.", at_least=2)
    lm_only_scale: float = option(0.25, "Simple loss smoothing by the predictor alone.", at_least=0)
    am_only_scale: float = option(0.0, "Simple loss smoothing by the encoder alone.", at_least=0)
    simple_loss_scale: float = option(
        0.5, "Weight of the RNN-T simple loss after warm-up.", at_least=0.001
    )
    rnnt_type: Literal["regular", "modified"] = option(
        "regular",
        "RNN-T lattice; modified allows one token per frame.",
    )
    transducer_warmup_steps: int = option(
        2000,
        "Warm-up steps of the simple and pruned loss weights.",
        at_least=0,
    )
    ctc_loss_scale: float = option(
        0.2,
        "CTC loss weight beside RNN-T; otherwise it is 1 - --att-rate.",
        at_least=0.001,
    )

    def __post_init__(self) -> None:
        if self.lm_only_scale + self.am_only_scale >= 1:
            raise UserError(
                "--lm-only-scale and --am-only-scale (icefall's --lm-scale and --am-scale) must "
                "add up to less than 1. Lower one."
            )
