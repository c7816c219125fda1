"""`nunatak.CtcDecoder`, with the token lists of other toolkits."""

import re
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import nunatak
from helpers import ROOT
from nunatak.decoding.lm.train import train_ngram

# name -> tokens, the blank's index, and the tokens of "the cat": `a/b` is a frame that prefers a
LISTS = {
    "wav2vec2": ("<pad> <s> </s> <unk> | t h e c a u", 0, "t h e | c u/a t"),
    "pyctcdecode": ([" ", *"thecau", ""], -1, ["t", "h", "e", " ", "c", "u/a", "t"]),
    "no blank in the list": ([" ", *"thecau"], 7, ["t", "h", "e", " ", "c", "u/a", "t"]),
    "sentencepiece": ("<unk> ▁the ▁c at ut t h e c a u ▁ <blk>", 12, "▁the ▁c ut/at"),
    "wordpiece": ("[PAD] [UNK] [CLS] the c ##at ##ut t ##h ##e ##a ##u", 0, "the c ##ut/##at"),
    "space after": ("<blank> the| c at| ut| t h e a u |", 0, "the| c ut|/at|"),
    "bytes": ("<blk> ▁the ▁ <0x63> at ut t h e a u", 0, "▁the ▁ <0x63> ut/at"),
}


def words(text):
    return text.split() if isinstance(text, str) else text


def case(name):
    tokens, blank, spoken = LISTS[name]
    tokens = words(tokens)
    logits = np.zeros((2 * len(words(spoken)), max(len(tokens), blank + 1)), np.float32)
    logits[1::2, blank] = 20
    for frame, choices in enumerate(words(spoken)):
        for rank, token in enumerate(choices.split("/")):
            logits[2 * frame, tokens.index(token)] = 20 - rank
    return tokens, blank, torch.tensor(logits).log_softmax(dim=1).numpy()


@pytest.fixture(scope="module")
def lm(tmp_path_factory):
    path = tmp_path_factory.mktemp("lm") / "3-gram.arpa"
    train_ngram([["THE", "CAT"]] * 9 + [["CUT", "THE", "CAT"]], 3, path)
    return path


@pytest.mark.parametrize("name", LISTS)
def test_a_language_model_or_a_hotword_corrects_a_word(name, lm):
    tokens, blank, log_probs = case(name)
    plain = nunatak.CtcDecoder(tokens, blank)
    assert [each.text for each in plain.decode_nbest(log_probs, 2)] == ["the cut", "the cat"]
    found = nunatak.CtcDecoder(tokens, blank, lm=str(lm)).decode(log_probs)
    assert found.text == "the cat" and found.am_score == pytest.approx(-1.3133, abs=1e-3)
    letters = case("pyctcdecode")
    assert found.lm_score == nunatak.CtcDecoder(*letters[:2], lm=lm).decode(letters[2]).lm_score
    for hotwords in (["Cat"], {"the cut": -1}):
        assert (
            nunatak.CtcDecoder(tokens, blank, hotwords=hotwords).decode(log_probs).text == "the cat"
        )
    the, cat = plain.align(log_probs, found)
    assert (the.text, the.start, cat.text, cat.end) == ("the", 0, "cat", len(log_probs) - 1)


def test_every_kind_of_array_and_batch_gives_the_same(lm, monkeypatch):
    tokens, _, log_probs = case("wav2vec2")
    decoder = nunatak.CtcDecoder(dict(reversed([(t, i) for i, t in enumerate(tokens)])), lm=lm)
    frozen, tensor = log_probs.copy(), torch.tensor(log_probs, requires_grad=True)
    frozen.flags.writeable = False
    forms = [frozen, log_probs.astype(float), np.asfortranarray(log_probs), tensor.bfloat16()]
    assert {decoder.decode(each).text for each in [*forms, tensor + 7]} == {"the cat"}
    alone = [decoder.decode(log_probs[:n]) for n in (14, 6, 0)]
    padded = tensor.detach().repeat(3, 1, 1)
    padded[1, 6:] = torch.nan
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    assert decoder.decode_batch(padded, torch.tensor([14, 6, 0])) == alone
    assert decoder.decode_batch([log_probs, log_probs[:6], log_probs[:0]]) == alone
    decoder.lm_scale = 0
    assert decoder.decode(log_probs).text == "the cut"


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda t, x: nunatak.CtcDecoder(t, 4), "the blank is token 4, '|'. Try blank=0"),
        (lambda t, x: nunatak.CtcDecoder(t[5:]), "Try blank=6"),
        (lambda t, x: nunatak.CtcDecoder([" ", "a"]), "Try blank=2"),
        (lambda t, x: nunatak.CtcDecoder(t, 12), "a blank from 0 to 11"),
        (lambda t, x: nunatak.CtcDecoder({"<pad>": 0, "a": 2}), "ids must be"),
        (lambda t, x: nunatak.CtcDecoder(t, lm="missing.arpa"), "missing.arpa"),
        (lambda t, x: nunatak.CtcDecoder(t, hotwords=["dog"]), "no token for 'd'"),
        (lambda t, x: nunatak.CtcDecoder(t).decode(x.T), "(11, 14), not (frames, 11)"),
        (lambda t, x: nunatak.CtcDecoder(t).decode(x[None]), "decode_batch"),
        (lambda t, x: nunatak.CtcDecoder(t).decode(np.exp(x)), "probabilities"),
        (lambda t, x: nunatak.CtcDecoder(t).decode(x * np.nan), "NaN"),
        (lambda t, x: nunatak.CtcDecoder(t).decode_batch(x[None], [15]), "from 0 to 14"),
        (lambda t, x: nunatak.CtcDecoder(t).decode_batch(x[None], [1.0]), "whole number"),
    ],
)
def test_bad_input_is_named(call, message):
    tokens, _, log_probs = case("wav2vec2")
    with pytest.raises(nunatak.UserError, match=re.escape(message)):
        call(tokens, log_probs)


def test_greedy_search_does_not_import_numba():
    code = "import sys, nunatak.decoding.ctc.searches, nunatak.decoding.transducer.greedy"
    subprocess.run([sys.executable, "-c", f"{code}; assert 'numba' not in sys.modules"], check=True)


@pytest.mark.slow
def test_compiled_code_is_cached_for_the_user_and_not_beside_the_source():
    nunatak.CtcDecoder(["", "a"]).decode(np.zeros((1, 2)))
    code = (
        "import nunatak, numpy; nunatak.CtcDecoder(['', 'a']).decode(numpy.zeros((1, 2)))\n"
        "from nunatak.decoding.beam.ctc import _search\n"
        "assert _search.stats.cache_hits and not _search.stats.cache_misses"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
    assert not list((ROOT / "shared").rglob("*.nbi"))


def test_the_pages_example_runs(lm, monkeypatch, capsys):
    tokens, _, log_probs = case("wav2vec2")
    page = (ROOT / "docs/reference/ctc-decoder.md").read_text("utf-8")
    vocabulary = SimpleNamespace(get_vocab=lambda: {token: i for i, token in enumerate(tokens)})
    names = {"processor": SimpleNamespace(tokenizer=vocabulary), "inputs": log_probs[None]}
    monkeypatch.chdir(lm.parent)
    code = re.search("```python\n(.*?)```", page, re.S)[1]
    exec(code, names | {"model": lambda inputs: SimpleNamespace(logits=inputs)})
    assert "['the cat']\n[('the', 0, 5), ('cat', 8, 13)]" in capsys.readouterr().out
