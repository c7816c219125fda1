"""Word times from the decoder's cross-attention, by dynamic time warping."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from nunatak.decoding.timing.words import AlignedWord, words_of_spans
from nunatak.models.whisper.search import Searcher

_MEDIAN_FRAMES = 7
_QUIET_SHARE = 0.35  # A frame in this lowest part of the segment's range of log energy is a pause.
_MAX_GAP = 30  # feature frames of quiet within one word


def warp(scores: np.ndarray) -> np.ndarray:
    """Divide the frames among the tokens, in order, for the largest sum of (tokens, frames) scores.

    Token i gets the frames from `edges[i]` to `edges[i + 1]`: at least one, if there are enough.
    """
    tokens, frames = scores.shape
    least = int(frames >= tokens)
    sums = np.pad(scores.cumsum(axis=1, dtype=np.float64), ((0, 0), (1, 0)))
    best, gains = np.where(np.arange(frames + 1), -np.inf, 0.0), []  # by the last token's end
    for own in sums:
        gains.append(best - own)  # by this token's start
        reach = np.maximum.accumulate(gains[-1])[: frames + 1 - least]
        best = own + np.pad(reach, (least, 0), constant_values=-np.inf)
    edges = [frames]
    for gain in reversed(gains):
        edges.append(int(gain[: edges[-1] + 1 - least].argmax()))
    return np.array(edges[::-1])


def timed_words(
    searcher: Searcher,
    hidden: Tensor,
    language: int,
    tokens: Sequence[int],
    energy: np.ndarray,
) -> list[AlignedWord]:
    """The words of one segment, in its feature frames. `hidden` is its (frames, dim) encoding."""
    decoder, tokenizer, device = searcher.decoder, searcher.tokenizer, hidden.device
    cache = searcher.start(hidden[None], torch.tensor([len(hidden)]))
    prompt, text = searcher.prompt(torch.tensor([language], device=device)), torch.tensor(tokens)
    queries: list[Tensor] = []
    # Each of these positions predicts a token, and the last one the end.
    own, frames = slice(prompt.size(1) - 1, None), (len(energy) + 1) // 2
    states = decoder.step(torch.cat([prompt, text[None].to(device)], dim=1), cache, queries)
    log_probs = searcher.log_probs(states[0, own][:-1]).gather(1, text[:, None].to(device))
    products = [
        queries[layer][0, head, own] @ cache.layers[layer].memory[0][0, head, :frames].T
        for layer, head in decoder.alignment_heads
    ]
    weights = (torch.stack(products).float() / math.sqrt(queries[0].size(3))).softmax(dim=2)
    deviation, mean = torch.std_mean(weights, dim=1, keepdim=True, correction=0)
    weights = F.pad((weights - mean) / (deviation + 1e-12), (_MEDIAN_FRAMES // 2,) * 2, "replicate")
    smoothed = weights.unfold(2, _MEDIAN_FRAMES, 1).median(dim=3).values.mean(dim=0)
    edges = np.minimum(2 * warp(smoothed.cpu().numpy()), len(energy)).tolist()
    spans = list(zip(edges, edges[1:-1], log_probs.exp().flatten().tolist(), strict=False))
    # Punctuation has no sound, so its frames are a pause, and its probability is not the word's.
    for i, written in enumerate(tokenizer.decode_each(tokens)):
        if written.strip() and not any(map(str.isalnum, written)):
            at = spans[i - 1][1] if i and not written[0].isspace() else spans[i][1]
            spans[i] = at, at, 1.0
    words = _with_punctuation(words_of_spans(tokens, spans, tokenizer))
    low, high = np.percentile(energy, [5, 95])
    is_loud = energy > low + _QUIET_SHARE * (high - low)
    return [_without_pauses(word, is_loud) for word in words]


def _with_punctuation(words: Sequence[AlignedWord]) -> list[AlignedWord]:
    """Attach the marks that stand alone, as those of an unspaced script do, to the word before."""
    joined: list[AlignedWord] = []
    for word in words:
        if joined and not any(map(str.isalnum, word.text)):
            joined[-1] = replace(joined[-1], text=joined[-1].text + word.text)
        else:
            joined.append(word)
    return joined


def _without_pauses(word: AlignedWord, is_loud: np.ndarray) -> AlignedWord:
    """The warping gives every frame to some token, so a word may begin or end with a pause."""
    start = min(word.start, len(is_loud) - 1)
    loud = start + np.flatnonzero(is_loud[start : word.end])
    if not len(loud):
        return replace(word, start=start, end=max(word.end, start + 1))
    # What lies across a long pause is a breath, or the edge of a neighbour.
    longest = max(np.split(loud, 1 + np.flatnonzero(np.diff(loud) > _MAX_GAP)), key=len)
    return replace(word, start=int(longest[0]), end=int(longest[-1]) + 1)
