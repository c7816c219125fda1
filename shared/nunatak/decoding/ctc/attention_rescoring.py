"""Rescoring n-best lists with the model's attention decoder."""

from dataclasses import replace

from nunatak.decoding.hypothesis import Hypothesis
from nunatak.decoding.model import AcousticModel, Outputs

_VALUES_AT_ONCE = 1 << 25  # logits and attention weights in one call of the decoder


def add_attention_scores(
    model: AcousticModel, outputs: Outputs, lists: list[list[Hypothesis]]
) -> list[list[Hypothesis]]:
    """The same lists with `attention_score` set. Many utterances share a call of the decoder."""
    width = 1 + max(len(hypothesis.tokens) for found in lists for hypothesis in found)
    _, frames, vocabulary = outputs["log_probs"].shape
    most = max(1, _VALUES_AT_ONCE // (width * (vocabulary + frames)))  # sequences in a call
    pieces = [
        (row, found[start : start + most])
        for row, found in enumerate(lists)
        for start in range(0, len(found), most)
    ]
    pieces.sort(key=lambda piece: -len(piece[1]))  # the short ones of a call are padded
    scored: list[list[Hypothesis]] = [[] for _ in lists]
    while pieces:
        size = len(pieces[0][1])
        call, pieces = pieces[: most // size], pieces[most // size :]
        sequences = [
            found[i].tokens if i < len(found) else () for _, found in call for i in range(size)
        ]
        memory = Outputs.join([outputs.slice(row) for row, _ in call])
        scores = model.attention_scores(memory, sequences)
        for number, (row, found) in enumerate(call):
            scored[row] += (
                replace(hypothesis, attention_score=scores[number * size + i])
                for i, hypothesis in enumerate(found)
            )
    return scored


def rerank(hypotheses: list[Hypothesis], attention_scale: float) -> list[Hypothesis]:
    rescored = (replace(h, score=h.score + attention_scale * h.attention_score) for h in hypotheses)
    return sorted(rescored, key=lambda hypothesis: -hypothesis.score)
