"""--neural-lm in decode.py and in transcribing."""

import pytest
import torch
import yaml
from torch import nn

import nunatak
from helpers import decode_here
from nunatak.decoding.choice import choose_methods
from nunatak.files import content_hash, read_records
from nunatak.runtime.checkpoints.file import load_checkpoint
from nunatak.text.tokenizer.loading import tokenizer_from_state
from support.neural_lms import save_lm, sentence_score


def lm_for(checkpoint, path):
    return save_lm(path, tokenizer_from_state(load_checkpoint(checkpoint)["tokenizer"]))


@pytest.mark.slow
def test_decode_picks_the_beam_search_tunes_and_records_the_lm(trained_copy):
    exp, path = trained_copy / "exp", trained_copy / "lm.pt"
    lm = lm_for(exp / "best-valid-error.pt", path)
    flags = ["--neural-lm", path, "--nbest", 3, "--lm-scale", 0, "--length-bonus", 0]
    assert decode_here(trained_copy, *flags) == 0
    result = read_records(exp / "results.jsonl")[-1]
    assert (result["method"], result["neural_lm"]) == ("ctc-beam-search", str(path))
    assert result["neural_lm_hash"] == content_hash(path)[:16] and result["tuned_on"]
    for row in read_records(exp / result["nbest"]):
        for each in row["hypotheses"]:
            score = sentence_score(lm, lm.tokenizer.encode(each["text"]))
            bonus = result["neural_length_bonus"] * len(each["text"].split())
            total = each["am_score"] + result["neural_lm_scale"] * score + bonus
            assert (each["neural_lm_score"], each["score"]) == pytest.approx((score, total), 1e-3)


def test_a_transducer_is_rescored_and_cannot_stream(causal_checkpoint, real_data, tmp_path):
    lm = lm_for(causal_checkpoint, tmp_path / "lm.pt")
    options = {"neural_lm": tmp_path / "lm.pt", "neural_lm_scale": 100, "nbest": 32}
    recognizer = nunatak.Recognizer(causal_checkpoint, **options)
    assert recognizer._search.method.name == "modified_beam_search"
    found = recognizer.transcribe(real_data / "zipformer/wavs/digits-02.flac")
    scores = [sentence_score(lm, lm.tokenizer.encode(text)) for text in found.nbest]
    assert len(scores) > 1 and scores[0] > max(scores) - 0.5 and found.text != "TWO ONE SIX"
    with pytest.raises(nunatak.UserError, match="--neural-lm cannot stream"):
        recognizer.stream()


def test_icefalls_command_fuses_its_averaged_rnn_lm_with_an_estimated_bigram(trained_copy):
    exp, folder = trained_copy / "exp", trained_copy / "rnn_lm"
    tokenizer = tokenizer_from_state(load_checkpoint(exp / "best-valid-error.pt")["tokenizer"])
    folder.mkdir()
    theirs, size = nn.Module(), tokenizer.vocab_size
    theirs.input_embedding, theirs.rnn = nn.Embedding(size, 8), nn.LSTM(8, 12, 2)
    theirs.output_linear = nn.Linear(12, size)
    for epoch, factor in ((4, 0.5), (5, 1.5)):
        weights = {name: factor * each for name, each in theirs.state_dict().items()}
        torch.save({"model": weights}, folder / f"epoch-{epoch}.pt")
    flags = ["--decoding-method", "ctc-prefix-beam-search-shallow-fussion", "--nbest", 2]
    flags += ["--lm-exp-dir", folder, "--lm-epoch", 5, "--lm-avg", 2, "--lodr-lm-scale", -0.1]
    refusal = decode_here(trained_copy, *flags, "--rnn-lm-num-layers", 3)
    assert "--rnn-lm-num-layers is 3" in refusal and "epoch-5.pt has 2" in refusal
    assert decode_here(trained_copy, *flags, "--rnn-lm-num-layers", 2) == 0
    result = read_records(exp / "results.jsonl")[-1]
    [bigram] = exp.glob("lodr-2-gram-*.arpa")
    assert result["lodr_lm"] == str(bigram) and result["tuned_on"]
    best = read_records(exp / result["nbest"])[0]["hypotheses"][0]
    path = torch.tensor([1, *tokenizer.encode(best["text"]), 1])
    logits = theirs.output_linear(theirs.rnn(theirs.input_embedding(path[:-1]))[0])
    score = -nn.functional.cross_entropy(logits, path[1:], reduction="sum").item()
    total = best["am_score"] + result["neural_lm_scale"] * score - 0.1 * best["lodr_lm_score"]
    assert (best["neural_lm_score"], best["score"]) == pytest.approx((score, total), abs=1e-2)


RNN_T = "--lm-exp-dir /lm --lm-epoch 99 --lm-avg 1 --decoding-method modified_beam_search"
FUSED = {"neural-lm": "/lm/epoch-99.pt", "neural-lm-fusion": True, "lm-scale": 0}


@pytest.mark.parametrize(
    ("flags", "wanted"),
    [
        (f"{RNN_T}_lm_shallow_fusion", FUSED | {"neural-lm-scale": 0.3, "lodr": None}),
        (
            f"{RNN_T}_LODR --use-shallow-fusion 1 --lm-type rnn --lm-scale 0.42 --tokens-ngram 3 "
            "--ngram-lm-scale -0.24",
            FUSED | {"neural-lm-scale": 0.42, "lodr-lm-scale": -0.24, "lodr-order": 3},
        ),
        (
            f"{RNN_T}_lm_rescore_LODR --use-shallow-fusion 0",
            {"neural-lm-fusion": None, "neural-lm-scale": None, "lodr": True, "beam-size": 4},
        ),
        (
            "--decoding-method ctc-prefix-beam-search-shallow-fussion --lm-exp-dir /lm "
            "--nnlm-scale 0.2 --lodr-ngram /2gram.fst.txt --lodr-lm-scale -0.1",
            {"method": "ctc-beam-search", "neural-lm-scale": 0.2, "lodr-lm": "/2gram.arpa"},
        ),
        (
            "--method rnn-lm --rnn-lm-exp-dir /lm --rnn-lm-epoch 29 --rnn-lm-avg 3",
            {"method": "attention-decoder", "neural-lm": "/lm/epoch-29.pt", "neural-lm-avg": 3},
        ),
    ],
)
def test_icefalls_methods_and_flags(tmp_path, capsys, flags, wanted):
    assert decode_here(tmp_path, *flags.split(), "--print-config") == 0
    printed = capsys.readouterr()
    assert {name: yaml.safe_load(printed.out)[name] for name in wanted} == wanted
    assert "does not use" not in printed.err


def test_icefalls_flags_are_never_silently_ignored(tmp_path, capsys):
    assert decode_here(tmp_path, *RNN_T.split(), "--print-config") == 0
    assert "does not use --lm-exp-dir or --lm-epoch" in capsys.readouterr().err
    for flags, message in {
        "--lm-epoch 3": "--lm-epoch is for icefall's --decoding-method",
        "--decoding-method modified_beam_search_LODR": "needs --lm-exp-dir",
        f"{RNN_T}_LODR --ngram-lm-scale 0.2": "must be at most 0",
    }.items():
        assert message in decode_here(tmp_path, *flags.split())


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"neural_lm_fusion": True}, "--neural-lm-fusion needs --neural-lm"),
        ({"neural_lm": "a.pt", "lodr": False, "lodr_order": 2}, "contradicts --lodr-order"),
        ({"neural_lm_scale": 1}, "--neural-lm-scale needs --neural-lm"),
        ({"neural_lm": "a.pt", "method": "ctc-decoding"}, "does not use --neural-lm"),
        ({"neural_lm": "a.pt", "method": "nbest-oracle"}, "picks by the reference"),
        ({"neural_lm": "a.pt", "length_norm": True}, "undoes --length-norm"),
    ],
)
def test_a_flag_without_effect_is_refused(values, message):
    with pytest.raises(nunatak.UserError, match=message):
        choose_methods(values, values)
