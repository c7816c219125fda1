"""What every search returns."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Hypothesis:
    """One possible text for an utterance, with its scores."""

    text: str
    tokens: tuple[int, ...]  # without blanks and CTC repeats
    score: float = 0.0  # what the search ranked by; scores are natural logs
    am_score: float = 0.0  # the CTC model's part
    lm_score: float = 0.0  # the language model's part, before scaling
    fallback: bool = False  # the search found nothing, so this is the greedy result
    attention_score: float = 0.0  # the attention decoder's part, before scaling

    def record(self) -> dict[str, Any]:
        scores = ("score", "am_score", "lm_score", "attention_score")
        return {"text": self.text, **{name: round(getattr(self, name), 4) for name in scores}}
