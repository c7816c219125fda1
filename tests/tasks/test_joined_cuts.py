"""Joining a batch's cuts into rows with pauses."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from nunatak.data.batching.batch import Example, collate
from nunatak.data.batching.plan import Shape
from nunatak.tasks.asr.joined_cuts import JoinCuts
from nunatak.text.tokenizer.characters import CharTokenizer
from nunatak.text.tokenizer.pieces import SentencePieceTokenizer

TEXTS = ["AB BA", "B", "", "BAB", "A A", "ABBA", "AB"]
TOKENIZERS = [CharTokenizer.train(TEXTS), SentencePieceTokenizer.train(TEXTS * 3, 12)]
SPEECH = 100  # A real frame holds this plus its own number in its last bin, and no pause does.


@pytest.mark.parametrize("seed", range(12))
def test_every_frame_and_word_is_kept_in_order(seed):
    rng = np.random.default_rng(seed)
    torch.manual_seed(seed)
    rows, frames = int(rng.integers(1, 8)), int(rng.integers(1, 90))
    examples, first = [], SPEECH
    for text in rng.permutation(TEXTS)[: rng.integers(rows + 1)].tolist():
        features = np.zeros((rng.integers(1, frames + 1), 3), np.float32)
        features[:, -1], first = first + np.arange(len(features)), first + len(features)
        tokens, inner = (tokenizer.encode(text) for tokenizer in TOKENIZERS)
        examples.append(Example(features, text=text, tokens=tokens, inter_tokens=[inner]))
    batch = collate(examples, Shape(rows, frames), 3, inner_levels=1)
    batch = replace(batch, second_view=batch.features + torch.tensor([0, 50, 0]))
    joined = JoinCuts(2, TOKENIZERS)(batch)

    size = -(-rows // len(joined.weights))
    assert size == 1 or size * frames <= 200
    for row, length in enumerate(joined.feature_lengths.tolist()):
        members = examples[row * size : (row + 1) * size]
        assert joined.weights[row] == bool(members) and length > 0
        assert not joined.features[row, length:].any() and joined.features.isfinite().all()
        is_speech = joined.second_view[row, :, 1] == 50
        wanted = [frame for each in members for frame in each.features.tolist()]
        assert joined.features[row, is_speech].tolist() == wanted
        levels = (joined.tokens, *joined.inter_tokens)
        counts = (joined.token_lengths, *joined.inter_token_lengths)
        for tokenizer, tokens, count in zip(TOKENIZERS, levels, counts, strict=True):
            text = " ".join(each.text for each in members if each.text)
            assert tokens[row, : count[row]].tolist() == tokenizer.encode(text)
            assert count[row] < tokens.size(1) and not tokens[row, count[row] :].any()


def test_rows_begin_and_end_both_with_speech_and_with_either_kind_of_pause():
    torch.manual_seed(0)
    batch = collate([Example(np.full((50, 3), 9, np.float32))] * 400, Shape(400, 50), 3)
    joined = JoinCuts(2, TOKENIZERS[:1])(batch)
    last = joined.features[torch.arange(100), joined.feature_lengths - 1, 0]
    for edge in (joined.features[:, 0, 0], last):
        is_speech, is_digital = edge == 9, edge < -15
        assert min(is_speech.sum(), is_digital.sum(), (~is_speech & ~is_digital).sum()) >= 10
