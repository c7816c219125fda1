"""Scoring, result files and the report."""

import subprocess
import sys

import numpy as np
import pytest

from nunatak.decoding.report import write_report
from nunatak.decoding.results import read_recogs, record_result, result_label, result_line
from nunatak.text.scoring import align, confidence_interval, write_errors, write_recogs


@pytest.mark.parametrize(
    "name",
    [
        "epoch-1-results/{}-test-ctc-decoding.txt",
        "{}-test-ctc-decoding.txt",
        "{}-test-no_rescore.txt",
    ],
)
def test_files_equal_those_of_icefall(real_data, tmp_path, name):
    theirs = {kind: real_data / "icefall/exp" / name.format(kind) for kind in ("recogs", "errs")}
    scored = read_recogs(theirs["recogs"])
    write_recogs(tmp_path / "recogs", scored)
    write_errors(tmp_path / "errs", scored)
    for kind, path in theirs.items():
        assert (tmp_path / kind).read_text("utf-8") == path.read_text("utf-8")


def test_summary_equals_that_of_icefall(real_data, tmp_path):
    theirs = real_data / "icefall/exp/epoch-1-results"
    scored = read_recogs(theirs / "recogs-test-ctc-decoding.txt")
    method, summary = "ctc-decoding", "cer-summary-test.txt"
    result = record_result(tmp_path, "test", method, method, tmp_path / "a.pt", "cer", scored, {})
    assert (result["errors"], result["ref_length"], result["utterances"]) == (23, 150, 40)
    assert (tmp_path / summary).read_text() == (theirs / summary).read_text()


def test_interval_matches_the_binomial_one():
    scored = [align(str(i), ["A"], ["A" if i % 5 else "B"]) for i in range(1000)]
    half = 100 * 1.96 * np.sqrt(0.2 * 0.8 / 1000)
    assert confidence_interval(scored) == pytest.approx((20 - half, 20 + half), abs=0.3)


def test_interval_draws_utterances_not_words():
    scored = [align(str(i), ["A"] * 100, ["A" if i % 5 else "B"] * 100) for i in range(10)]
    low, high = confidence_interval(scored)
    assert low == 0 and high >= 40


def test_labels_differ_when_the_text_can(tmp_path):
    def label(checkpoint="a.pt", method="1best", scale=0.5, **others):
        return result_label(tmp_path, method, tmp_path / checkpoint, {"lm_scale": scale}, others)

    labels = [
        *map(label, ["a.pt", "b.pt", "a.ckpt", "x/a.pt", "y/a.pt"]),
        *(label(method="nbest"), label(scale=0.5000001), label(lm="1"), label(lm="2")),
    ]
    assert len(set(labels)) == len(labels)
    assert label() == label("x/../a.pt") == "1best-a-lm_scale_0.5"


def test_report_shows_intervals_and_escapes_text(tmp_path):
    scored = [align("<i>id", ["<script>alert(1)</script>", "A"], ["<img", "A"])]
    details = {"rtfx": 10, "lm_scale": 0.3, "tuned_on": ["<u>dev"], "fallbacks": ["<i>id"]}
    result = record_result(tmp_path, "<b>", "1best", "x", tmp_path / "a.pt", "wer", scored, details)
    (tmp_path / "config.yaml").write_text("name: </pre><script>")
    page = write_report(tmp_path, "<script>").read_text("utf-8")
    assert not any(tag in page for tag in ("<script", "<img", "<i>", "<u>", "<td><b></td>"))
    assert "&lt;script&gt;alert(1)" in page
    for shown in ("50.00 to 50.00", "lm-scale 0.3", "1 fell back to greedy"):
        assert shown in page and shown in result_line(result)


def test_light_modules_import_no_torch():
    modules = "nunatak, nunatak.decoding.results, nunatak.decoding.graph.build"
    code = f"import sys, {modules}; nunatak.Transcript; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
