"""--neural-lm in decode.py and in transcribing."""

import pytest

import nunatak
from helpers import decode_here
from nunatak.decoding.methods import choose_methods
from nunatak.files import content_hash, read_records
from nunatak.runtime.checkpoints.file import load_checkpoint
from nunatak.text.tokenizer.loading import tokenizer_from_state
from support.neural_lms import save_lm, sentence_score


def lm_for(checkpoint, path):
    return save_lm(path, tokenizer_from_state(load_checkpoint(checkpoint)["tokenizer"]))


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
            bonus = result["rescoring_length_bonus"] * len(each["text"].split())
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


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"neural_lm_scale": 1}, "--neural-lm-scale needs --neural-lm"),
        ({"neural_lm": "a.pt", "method": "ctc-decoding"}, "does not use --neural-lm"),
        ({"neural_lm": "a.pt", "method": "nbest-oracle"}, "picks by the reference"),
        ({"neural_lm": "a.pt", "length_norm": True}, "undoes --length-norm"),
    ],
)
def test_a_flag_without_effect_is_refused(values, message):
    with pytest.raises(nunatak.UserError, match=message):
        choose_methods(values, values)
