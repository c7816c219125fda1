"""What every search returns."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from nunatak.text.tokenizer import Tokenizer


class TimedToken(NamedTuple):
    """A token, with the frames in which the model gave it out."""

    token: int
    start: int
    end: int  # This is one past its last frame.
    probability: float  # This is its highest in those frames.


@dataclass(frozen=True)
class Hypothesis:
    """One possible text for an utterance, with its scores."""

    text: str
    tokens: tuple[int, ...]  # without blanks and CTC repeats
    score: float = 0.0  # what the search ranked by; scores are natural logs
    am_score: float = 0.0  # the acoustic model's part
    lm_score: float = 0.0  # the language model's part, before scaling
    fallback: bool = False  # the search found nothing, so this is the greedy result
    attention_score: float = 0.0  # the attention decoder's part, before scaling
    timed: tuple[TimedToken, ...] = ()  # only from a search that goes frame by frame

    @classmethod
    def from_timed(
        cls,
        timed: Sequence[TimedToken],
        tokenizer: Tokenizer,
        score: float,
        am_score: float,
        lm_score: float = 0.0,
    ) -> Self:
        tokens = tuple(each.token for each in timed)
        return cls(tokenizer.decode(tokens), tokens, score, am_score, lm_score, timed=tuple(timed))

    def record(self) -> dict[str, Any]:
        scores = ("score", "am_score", "lm_score", "attention_score")
        return {"text": self.text, **{name: round(getattr(self, name), 4) for name in scores}}
