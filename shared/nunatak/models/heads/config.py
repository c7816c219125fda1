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

    label_smoothing: float = option(0.1, "Smooth the decoder's targets.", at_least=0, at_most=1)
    ctc_loss: Literal["torch", "k2"] = option("torch", "The library that computes the CTC loss.")
    cr_ctc: bool = option(False, "Train on two views of each cut, and make their outputs agree.")
    cr_loss_scale: float = option(0.2, "The weight of CR-CTC's consistency loss.", at_least=0)
    cr_warmup_steps: int = option(0, "That weight rises from 0 over so many steps.", at_least=0)
    time_mask_ratio: float = option(2.5, "CR-CTC multiplies the time masking by this.", at_least=0)
    join_seconds: float | None = option(
        None,
        "Join short cuts into rows of about so many seconds, with pauses, as in live audio. The "
        "default is 3 with --causal true, and otherwise 0, which is off.",
        at_least=0,
        at_most=60,
    )

    prune_range: int = option(
        5, "In each frame, a transducer's loss keeps so many places in the transcript.", at_least=2
    )
    lm_only_scale: float = option(
        0.25, "The predictor's own share in the simple loss: icefall's --lm-scale.", at_least=0
    )
    am_only_scale: float = option(
        0.0, "The encoder's own share in the simple loss: icefall's --am-scale.", at_least=0
    )
    simple_loss_scale: float = option(
        0.5, "The final weight of the simple loss, which guides the pruning.", at_least=0.001
    )
    rnnt_type: Literal["regular", "modified"] = option(
        "regular",
        "A regular lattice allows any number of tokens a frame, and a modified one only one.",
    )
    transducer_warmup_steps: int = option(
        2000,
        "Over so many steps the simple loss's weight falls from 1, and the pruned loss's rises "
        "from 0.1 to 1.",
        at_least=0,
    )
    ctc_loss_scale: float = option(
        0.2,
        "The weight of CTC beside a transducer. Beside icefall's attention decoder alone, it is 1 "
        "minus --att-rate.",
        at_least=0.001,
    )

    def __post_init__(self) -> None:
        if self.lm_only_scale + self.am_only_scale >= 1:
            raise UserError(
                "--lm-only-scale and --am-only-scale (icefall's --lm-scale and --am-scale) must "
                "add up to less than 1. Lower one."
            )
