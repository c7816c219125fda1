"""CTC forced alignment: the word times and confidences of a hypothesis."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from nunatak.decoding.timing.words import AlignedWord, Span, spread, words_of_spans
from nunatak.text.tokenizer import Tokenizer

_FLOOR = -1e4  # In nats. It replaces -inf and NaN, so that any tokens that fit have a path.


def align_words(
    log_probs: Tensor, lengths: Tensor, tokens: Sequence[Sequence[int]], tokenizer: Tokenizer
) -> list[list[AlignedWord]]:
    """The words of each utterance's tokens. A combining mark is timed with its letter.

    `log_probs` and `lengths` are as for a search. Tokens that cannot fit their frames, which no
    CTC search returns, are spread evenly with a confidence of 0.
    Memory grows as batch * frames * tokens, so cut long recordings into windows.
    """
    if not any(map(len, tokens)) or not log_probs.size(1):
        return [words_of_spans(row, spread(len(row), 0), tokenizer) for row in tokens]
    # Even states are blanks, and state 2i + 1 is token i.
    states = np.full((len(tokens), 2 * max(map(len, tokens)) + 1), tokenizer.blank_id)
    for row, sequence in zip(states, tokens, strict=True):
        row[1 : 2 * len(sequence) : 2] = sequence
    state_tokens = torch.from_numpy(states).to(log_probs.device)
    last_states = np.array([2 * len(sequence) for sequence in tokens])
    with torch.inference_mode():
        paths, fits = _best_paths(log_probs, lengths, state_tokens, last_states)
        path_tokens = state_tokens.gather(1, torch.from_numpy(paths).to(log_probs.device))
        path_scores = log_probs.gather(2, path_tokens[..., None])[..., 0].float().cpu().numpy()
    results = []
    for i, (sequence, length) in enumerate(zip(tokens, lengths.tolist(), strict=True)):
        if fits[i]:
            spans = _spans(paths[i, :length], path_scores[i, :length], len(sequence))
        else:
            spans = spread(len(sequence), length)
        results.append(words_of_spans(sequence, spans, tokenizer))
    return results


def _best_paths(
    log_probs: Tensor, lengths: Tensor, state_tokens: Tensor, last_states: NDArray[np.int64]
) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
    """Find the best state at each (utterance, frame), and whether the utterance has a path."""
    batch, frames, _ = log_probs.shape
    skip_costs = torch.full_like(state_tokens, -torch.inf, dtype=torch.float32)
    skip_costs[:, 2:].masked_fill_(state_tokens[:, 2:] != state_tokens[:, :-2], 0)
    padded = skip_costs.new_full((batch, state_tokens.size(1) + 2), -torch.inf)
    scores = padded[:, 2:]
    scores[:, 0] = 0
    is_real = (torch.arange(frames)[:, None] < lengths).to(log_probs.device)[..., None]
    jumps = torch.empty(frames, *scores.shape, dtype=torch.uint8, device=log_probs.device)
    for frame in range(frames):
        one_back, two_back = padded[:, 1:-1], padded[:, :-2] + skip_costs
        best = torch.maximum(scores, one_back)
        jump = (one_back > scores).byte().masked_fill_(two_back > best, 2)
        jumps[frame] = jump * is_real[frame]
        emissions = log_probs[:, frame].gather(1, state_tokens).float().nan_to_num(_FLOOR, 0)
        best = torch.maximum(best, two_back) + emissions.clamp_min(_FLOOR)
        scores.copy_(torch.where(is_real[frame], best, scores))

    rows, final, moves = np.arange(batch), padded.cpu().numpy(), jumps.cpu().numpy()
    in_token, in_blank = final[rows, last_states + 1], final[rows, last_states + 2]
    state = last_states - (in_token > in_blank)
    paths = np.empty((batch, frames), np.int64)
    for frame in reversed(range(frames)):
        paths[:, frame] = state
        state = state - moves[frame, rows, state]
    return paths, np.isfinite(np.maximum(in_token, in_blank))


def _spans(path: NDArray[np.int64], scores: NDArray[np.float32], count: int) -> list[Span]:
    token_states = 2 * np.arange(count) + 1
    starts, ends = (
        path.searchsorted(states).tolist() for states in (token_states, token_states + 1)
    )
    probs = np.exp(np.nan_to_num(scores, nan=_FLOOR).clip(max=0)).tolist()
    return [(start, end, max(probs[start:end])) for start, end in zip(starts, ends, strict=True)]
