"""Hotwords and alignment with tokens that hold parts of characters."""

import pytest
import torch

from nunatak.decoding.ctc.prefix_beam import BeamSearch
from nunatak.decoding.lm.hotwords import Hotwords, read_hotwords
from nunatak.inference.align.spelling import Speller
from nunatak.text.tokenizer.pieces import sentencepiece_tokenizer
from support.byte_models import FILES, train


@pytest.fixture(scope="module", params=FILES)
def tokenizer(request):
    return sentencepiece_tokenizer(train(request.param))


@pytest.mark.parametrize(
    ("line", "said", "times"),
    [
        ("很冷", "今天很冷很冷", 2),
        ("很冷", "很冻", 0),
        ("café", "冷 CAFÉ 天", 1),
        ("go", "GOOD", 0),
    ],
)
def test_a_phrase_earns_its_boost_when_it_is_said(tokenizer, tmp_path, line, said, times):
    (tmp_path / "hotwords.txt").write_text(line, "utf-8")
    boosts = read_hotwords(tmp_path / "hotwords.txt", tokenizer, 0.5)
    frames = [frame for token in tokenizer.encode(said) for frame in (token, 0)]
    log_probs = (30 * torch.eye(tokenizer.vocab_size)[frames]).log_softmax(-1)[None]
    search = BeamSearch(
        tokenizer, hotwords=Hotwords(boosts, tokenizer), beam_size=4, length_bonus=0
    )
    [[found]] = search(log_probs, torch.tensor([len(frames)]))
    assert found.text == said
    boost = times * 0.5 * len(tokenizer.encode(line.upper()))
    assert found.score - found.am_score == pytest.approx(boost, abs=1e-3)


def test_every_byte_of_a_word_is_aligned(tokenizer):
    spoken = [token for token in tokenizer.encode("冷") if tokenizer.symbols[token] != "▁"]
    assert len(spoken) > 1 and Speller(tokenizer).tokens("冷") == tuple(spoken)
