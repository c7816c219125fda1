"""Searches over tokens that hold parts of characters."""

import pytest
import torch

from nunatak.decoding.ctc.prefix_beam import BeamSearch
from nunatak.decoding.graph.options import GraphOptions
from nunatak.decoding.graph.search import open_graph_search
from nunatak.decoding.lm.model import LanguageModel
from nunatak.decoding.lm.train import train_ngram
from nunatak.text.tokenizer.pieces import sentencepiece_tokenizer
from nunatak.text.words import split_words
from support.byte_models import COMMON, FILES, RARE, train
from support.lm_scores import oracle


@pytest.fixture(scope="module", params=FILES)
def tokenizer(request):
    return sentencepiece_tokenizer(train(request.param))


def mumble(tokenizer, likelier, other):
    """Log-probabilities that slightly prefer one text to another that has as many tokens."""
    frames = [
        [f for token in tokenizer.encode(text) for f in (token, 0)] for text in (likelier, other)
    ]
    first, second = (torch.eye(tokenizer.vocab_size)[each] for each in frames)
    return torch.maximum(20 * first, 19.8 * second).log_softmax(-1)[None], torch.tensor(
        [len(first)]
    )


@pytest.mark.parametrize("split", [split_words, str.split], ids=["characters", "long words"])
def test_a_word_model_chooses_between_split_characters(tokenizer, tmp_path, split):
    texts = [*COMMON, *RARE[:2]]
    train_ngram([split(text) for text in texts * 3], 2, tmp_path / "lm.arpa")
    lm, heard = (
        LanguageModel(tmp_path / "lm.arpa", tokenizer),
        mumble(tokenizer, "今天很冻", "今天很冷"),
    )
    assert BeamSearch(tokenizer, beam_size=8)(*heard)[0][0].text == "今天很冻"
    [[found]] = BeamSearch(tokenizer, lm=lm, beam_size=16, lm_scale=1)(*heard)
    assert found.text == "今天很冷"
    assert found.lm_score == pytest.approx(
        oracle(lm).score(oracle(lm).split(found.tokens)), abs=1e-3
    )


def test_a_graph_has_a_path_through_split_characters(tokenizer, tmp_path):
    train_ngram([split_words(text) for text in COMMON + RARE], 2, tmp_path / "lm.arpa")
    options = {"cache_dir": tmp_path, "k2_python": None, "options": GraphOptions(lm_scale=1)}
    search = open_graph_search("1best", tokenizer, arpa=tmp_path / "lm.arpa", **options)
    for text in [*COMMON, *RARE, "很冷冻"]:
        found = search(*mumble(tokenizer, text, text))[0][0]
        assert (found.text, found.fallback) == (text, False) and found.am_score > -0.01
