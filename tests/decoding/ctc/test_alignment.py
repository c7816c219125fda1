import itertools

import pytest
import torch

from nunatak.decoding.ctc.alignment import align_words
from nunatak.decoding.timing.words import AlignedWord
from nunatak.text.tokenizer import SPECIAL_SYMBOLS
from nunatak.text.tokenizer.characters import CharTokenizer

UNSPACED = CharTokenizer.train(["天气"])


def runs(path):
    """(token, start, end) for each token of a CTC path."""
    groups = (list(g) for _, g in itertools.groupby(enumerate(path), key=lambda pair: pair[1]))
    return [(g[0][1], g[0][0], g[-1][0] + 1) for g in groups if g[0][1]]


def test_finds_the_best_of_all_paths_in_a_padded_batch():
    tokens = [(3, 4), (3, 3, 4), (), (4,), (4, 4), (3, 4, 3)]
    lengths = torch.tensor([6, 6, 3, 1, 3, 5])
    log_probs = torch.randn(6, 6, 5, generator=torch.Generator().manual_seed(0)).log_softmax(-1)
    log_probs[torch.arange(6) >= lengths[:, None]] = torch.nan
    aligned = align_words(log_probs, lengths, tokens, UNSPACED)
    for row, length, wanted, words in zip(log_probs, lengths, tokens, aligned, strict=True):
        paths = itertools.product([0, 3, 4], repeat=length)
        paths = [path for path in paths if tuple(run[0] for run in runs(path)) == wanted]
        best = max(paths, key=lambda path, row=row: row[range(len(path)), path].sum())
        assert words == [
            AlignedWord(UNSPACED.symbols[t], a, b, pytest.approx(row[a:b, t].max().exp().item()))
            for t, a, b in runs(best)
        ]


def test_tokens_join_into_words_whose_times_leave_out_the_space():
    tokenizer = CharTokenizer([*SPECIAL_SYMBOLS, "▁", "▁AB", "C"])
    path, peaks = [0, 4, 4, 0, 5, 3, 0, 5, 3], torch.tensor([1, 0.5, 0.9, 1, 0.7, 0.6, 1, 0.8, 1])
    log_probs = (torch.eye(6)[path] * peaks[:, None]).log()[None]
    assert align_words(log_probs, torch.tensor([9]), [[4, 5, 3, 5, 3]], tokenizer) == [
        [AlignedWord("ABC", 1, 5, pytest.approx(0.7)), AlignedWord("C", 7, 8, pytest.approx(0.8))]
    ]


def test_tokens_that_do_not_fit_are_spread_with_no_confidence():
    log_probs = torch.zeros(2, 2, 5).log_softmax(-1)
    crowded, empty = align_words(log_probs, torch.tensor([2, 0]), [[3, 3], []], UNSPACED)
    assert (crowded, empty) == ([AlignedWord("天", 0, 1, 0), AlignedWord("天", 1, 2, 0)], [])
