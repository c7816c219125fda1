"""What every search returns."""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor


@dataclass(frozen=True)
class Hypothesis:
    text: str
    tokens: tuple[int, ...]  # without blanks and CTC repeats
    score: float = 0.0  # what the search ranked by; scores are natural logs
    am_score: float = 0.0  # the CTC model's part
    lm_score: float = 0.0  # the language model's part, before scaling
    fallback: bool = False  # the search found nothing, so this is the greedy result


class Search(Protocol):
    def __call__(self, log_probs: Tensor, lengths: Tensor) -> list[list[Hypothesis]]:
        """Each utterance's hypotheses, best first and never none.

        `log_probs` is (batch, frames, vocabulary) in float32. `lengths` is (batch,), on the CPU.
        """
        ...
