"""What every search returns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, Self

if TYPE_CHECKING:
    from nunatak.text.tokenizer import Tokenizer


class TimedToken(NamedTuple):
    """A token, with the frames in which the model emitted it."""

    token: int
    start: int
    end: int  # one past its last frame
    probability: float  # its peak in those frames


@dataclass(frozen=True)
class Hypothesis:
    """One possible text for an utterance, with its scores."""

    text: str
    tokens: tuple[int, ...]  # without blanks and CTC repeats
    score: float = 0.0  # what the search ranked by; scores are natural logs
    am_score: float = 0.0  # the acoustic model's part
    lm_score: float = 0.0  # the language model's part, before scaling
    fallback: bool = False  # the search found nothing, so this is the greedy result
    rescores: Mapping[str, float] = field(default_factory=dict, hash=False)  # by model, unscaled
    timed: tuple[TimedToken, ...] = ()  # only from a frame-synchronous search
    language: str | None = None  # a code, from a multilingual model

    @classmethod
    def from_timed(
        cls,
        timed: Sequence[TimedToken],
        tokenizer: "Tokenizer",
        score: float,
        am_score: float,
        lm_score: float = 0.0,
    ) -> Self:
        tokens = tuple(each.token for each in timed)
        return cls(tokenizer.decode(tokens), tokens, score, am_score, lm_score, timed=tuple(timed))

    def record(self) -> dict[str, Any]:
        """An entry of an n-best file. Every entry has `attention_score`, rescored or not."""
        parts = {"am": self.am_score, "lm": self.lm_score, "attention": 0.0, **self.rescores}
        scores = {"score": self.score} | {f"{name}_score": part for name, part in parts.items()}
        return {"text": self.text} | {name: round(score, 4) for name, score in scores.items()}
