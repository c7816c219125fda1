"""Every method on real k2, and `1best` beside it on kaldi-decoder."""

import importlib.util
import os
import re
import signal
import subprocess
import sys
from dataclasses import replace
from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

from nunatak.decoding.ctc.greedy import GreedySearch
from nunatak.decoding.graph.k2_backend import K2Subprocess
from nunatak.decoding.graph.options import GraphOptions
from nunatak.decoding.graph.search import open_graph_search
from nunatak.decoding.lm.model import LanguageModel
from nunatak.decoding.lm.train import train_ngram
from nunatak.decoding.methods import GRAPH_METHODS, NbestOracle
from nunatak.errors import UserError
from nunatak.evaluation.sets import SetDecoder
from nunatak.text.tokenizer.characters import CharTokenizer
from nunatak.text.tokenizer.loading import load_tokenizer
from support.lm_scores import oracle

TEXTS = ["THE CAT SAT", "THE RAT SAT", "A CAT ATE THE RAT", "THE CAT ATE", "A HAT", "THE SEA"]
TOKENIZER = CharTokenizer.train(TEXTS)
OPTIONS = GraphOptions(lm_scale=0.6, num_paths=30)
without_k2 = pytest.mark.skipif(bool(importlib.util.find_spec("k2")), reason="k2 imports here")


def speak(text, noise=0.0, sureness=5.0):
    frames = [frame for token in TOKENIZER.encode(text) for frame in (token, token, 0)]
    logits = sureness * torch.eye(TOKENIZER.vocab_size)[frames]
    jitter = torch.randn(logits.shape, generator=torch.Generator().manual_seed(len(frames)))
    return (logits + noise * jitter).log_softmax(-1)


def run(search, clips):
    batch = pad_sequence(clips, batch_first=True, padding_value=torch.nan)
    return search(batch, torch.tensor([len(clip) for clip in clips]))


def texts(results):
    return [[hypothesis.text for hypothesis in hypotheses] for hypotheses in results]


NOISY = [speak(text, noise=2.0, sureness=3.5) for text in TEXTS]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("graphs")
    train_ngram(map(str.split, [*TEXTS, *TEXTS[:1] * 3]), 2, folder / "first.arpa")
    # Unlike the first, it prefers a rat to a cat, and it lacks the sea.
    second = ["THE RAT SAT"] * 20 + ["A RAT ATE", *TEXTS[:-1]]
    train_ngram(map(str.split, second), 3, folder / "second.arpa")
    return folder


@pytest.fixture(scope="module")
def on_k2(folder, k2_python):
    """Opens each method once, since starting k2 takes a second."""
    files = {"arpa": folder / "first.arpa", "rescoring_arpa": folder / "second.arpa"}
    return cache(
        lambda method: open_graph_search(
            method, TOKENIZER, cache_dir=folder, k2_python=k2_python, options=OPTIONS, **files
        )
    )


@pytest.fixture(scope="module")
def on_kaldi(folder):
    arpa = folder / "first.arpa"
    return open_graph_search("1best", TOKENIZER, cache_dir=folder, arpa=arpa, options=OPTIONS)


@pytest.mark.parametrize("method", GRAPH_METHODS)
def test_a_batch_changes_nothing(on_k2, method):
    search = on_k2(method)
    alone = [run(search, [clip])[0] for clip in NOISY]
    assert run(search, NOISY) == alone
    assert not any(hypotheses[0].fallback for hypotheses in alone)


@without_k2
@pytest.mark.parametrize("scale", [0.0, 0.3, 2.0])
def test_both_back_ends_find_the_same_path(on_k2, on_kaldi, scale):
    assert (on_k2("1best").backend, on_kaldi.backend) == ("k2 subprocess", "kaldi-decoder")
    results = (run(search.with_lm_scale(scale), NOISY) for search in (on_k2("1best"), on_kaldi))
    for [k2], [kaldi] in zip(*results, strict=True):
        assert (k2.text, k2.score) == (kaldi.text, pytest.approx(kaldi.score, abs=1e-3))


def test_ctc_decoding_is_the_best_path(on_k2):
    expected = run(lambda *batch: GreedySearch(TOKENIZER)(*batch[:2]), NOISY)
    for [found], [greedy] in zip(run(on_k2("ctc-decoding"), NOISY), expected, strict=True):
        assert (found.tokens, found.score) == (greedy.tokens, pytest.approx(greedy.score))


def test_an_nbest_list_is_ranked_and_follows_its_options(on_k2):
    search = on_k2("nbest")
    lists = run(search, NOISY)
    assert [row[:1] for row in texts(lists)] == texts(run(on_k2("1best"), NOISY))
    for hypotheses in lists:
        scores = [h.am_score + OPTIONS.lm_scale * h.lm_score for h in hypotheses]
        assert [h.score for h in hypotheses] == pytest.approx(sorted(scores, reverse=True))
        assert len({h.text for h in hypotheses}) == len(hypotheses)
    for option in ({"num_paths": 2}, {"nbest_scale": 3.0}):
        fewer = run(replace(search, options=replace(OPTIONS, **option)), NOISY)
        assert sum(map(len, fewer)) < sum(map(len, lists))


@pytest.mark.parametrize("method", ["nbest-rescoring", "whole-lattice-rescoring"])
def test_the_second_lm_replaces_the_first(on_k2, folder, method):
    either = torch.logaddexp(speak("THE CAT SAT"), speak("THE RAT SAT")).log_softmax(-1)
    clips = [either, speak("THE SEA", sureness=12)]
    [first], _ = run(on_k2("1best"), clips)
    [second, *_], [unknown, *_] = run(on_k2(method), clips)
    assert (first.text, second.text, unknown.text) == ("THE CAT SAT", "THE RAT SAT", "THE SEA")
    exact = oracle(LanguageModel(folder / "second.arpa", TOKENIZER)).score(second.text.split())
    assert (second.am_score, second.lm_score) == pytest.approx((first.am_score, exact), abs=1e-3)


def test_the_oracle_picks_the_fewest_errors_under_the_recipes_text_rule(on_k2):
    lists = run(on_k2("nbest-oracle"), NOISY)
    references = [row[-1].lower() for row in texts(lists)]
    oracle = SimpleNamespace(method=NbestOracle(), model=SimpleNamespace(tokenizer=TOKENIZER))
    picked = SetDecoder(oracle, None, None, normalize=str.lower).ranked(lists, references, "wer")
    assert [row[0].lower() for row in texts(picked)] == references and picked != lists


def check_that_failures_harm_no_other(search):
    tight = replace(OPTIONS, search_beam=4.0, output_beam=2.0, min_active_states=1)
    search = replace(search, options=tight)
    long = " ".join(TEXTS * 2)
    cut_off = speak("THE CA", sureness=40)
    clips = [cut_off, speak(long, sureness=40), cut_off[:0], speak("A HAT") * torch.nan]
    clips += [speak("A HAT", sureness=200).exp().log(), torch.eye(TOKENIZER.vocab_size)[:1].log()]
    results = [hypotheses[0] for hypotheses in run(search, clips)]
    assert [h.fallback for h in results] == [True, False, True, True, False, False]
    assert [results[i].text for i in (0, 1, 2, 4, 5)] == ["THE CA", long, "", "A HAT", ""]
    assert run(search, [cut_off]) == [[results[0]]]


@pytest.mark.parametrize("method", [m for m in GRAPH_METHODS if m != "ctc-decoding"])
def test_an_empty_lattice_falls_back_on_k2(on_k2, method):
    check_that_failures_harm_no_other(on_k2(method))


def test_an_empty_lattice_falls_back_on_kaldi_decoder(on_kaldi):
    check_that_failures_harm_no_other(on_kaldi)


@pytest.mark.parametrize("use_k2", [False, True])
def test_1best_equals_icefalls(request, real_data, tmp_path, use_k2):
    root = real_data / "icefall"
    search = open_graph_search(
        "1best",
        load_tokenizer(root / "data/lang_char"),
        arpa=root / "data/lm/3-gram.unpruned.arpa",
        cache_dir=tmp_path,
        k2_python=request.getfixturevalue("k2_python") if use_k2 else None,
    )
    recogs = (root / "exp/recogs-test-no_rescore.txt").read_text()
    expected = {cut: re.sub(r"\W", "", hyp) for cut, hyp in re.findall(r"(.*):\thyp=(.*)", recogs)}
    with np.load(root / "logprobs.npz") as stored:
        results = run(search, [torch.from_numpy(stored[cut]) for cut in expected])
    assert len(results) == 40
    assert texts(results) == [[text] for text in expected.values()]


@without_k2
def test_without_k2_a_method_works_or_says_how_to_install_it(folder):
    search = open_graph_search("ctc-decoding", TOKENIZER, cache_dir=folder)
    assert texts(run(search, [speak("THE TAC")])) == [["THE TAC"]]
    with pytest.raises(UserError, match=r"nbest needs k2.*install_k2\.sh"):
        open_graph_search("nbest", TOKENIZER, cache_dir=folder, arpa=folder / "first.arpa")


@pytest.mark.slow
@without_k2
def test_a_wrong_k2_python_is_named(folder):
    for path, cause in ((folder, "no such program"), (sys.executable, "No module named 'k2'")):
        with pytest.raises(UserError, match=f"--k2-python {path}: .*{cause}"):
            open_graph_search("ctc-decoding", TOKENIZER, cache_dir=folder, k2_python=folder / path)


def test_a_dead_worker_is_reported(k2_python):
    k2 = K2Subprocess(k2_python)
    os.kill(k2._process.pid, signal.SIGKILL)
    with pytest.raises(UserError, match=r"k2 stopped .*signal 9"):
        k2.call("set_graph", arcs=torch.zeros(100_000, 4), words=torch.zeros(1))


@pytest.mark.slow
def test_the_worker_ends_with_a_killed_parent(k2_python):
    # The fork stands for a loader worker. It keeps the request pipe open until k2 has gone.
    program = f"""
import os, pathlib
from nunatak.decoding.graph.k2_backend import K2Subprocess
k2 = K2Subprocess(pathlib.Path({str(k2_python)!r}))
if os.fork():
    os.kill(os.getpid(), 9)
k2._process.stdout.read()
print("ended", flush=True)
os._exit(0)
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=120)
    assert result.stdout == b"ended\n"
