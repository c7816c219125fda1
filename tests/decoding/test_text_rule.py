"""Hypotheses and references are scored under the recipe's text rule, whatever wrote them."""

from helpers import decode_here, librispeech
from nunatak.files import read_records


def test_a_model_that_writes_in_another_case_scores_and_tunes_the_same(trained_copy, monkeypatch):
    def decode():
        flags = ["--method", "ctc-beam-search", "--length-bonus", 0, "--test-sets", "test-clean"]
        assert decode_here(trained_copy, *flags, "--beam-size", 2) == 0
        log = (trained_copy / "exp/log/log-decode.txt").read_text().splitlines()
        tuning = [line.split("INFO")[1] for line in log if "errors on dev" in line]
        return read_records(trained_copy / "exp/results.jsonl")[-1], tuning

    upper, tuning = decode()
    monkeypatch.setattr(librispeech(), "normalize", lambda _, text: text.lower())
    lower, both_tunings = decode()
    assert lower["error_rate"] == upper["error_rate"] < 50
    assert lower["references"] != upper["references"]
    assert tuning and both_tunings[-len(tuning) :] == tuning != both_tunings
