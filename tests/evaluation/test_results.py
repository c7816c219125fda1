"""Scoring, result files and the report."""

import re
import subprocess
import sys

import numpy as np
import pytest

from nunatak.evaluation.report import write_report
from nunatak.evaluation.results import read_recogs, record_result, result_label, result_line
from nunatak.files import json_line, read_records, write_text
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
    path, label = tmp_path / "a.pt", "1best-a-lm_scale_0.3"
    result = record_result(tmp_path, "<b>", "1best", label, path, "wer", scored, details)
    (tmp_path / "config.yaml").write_text("name: </pre><script>")
    page = write_report(tmp_path, "<script>").read_text("utf-8")
    assert not any(tag in page for tag in ("<script", "<img", "<i>", "<u>", "<td><b></td>"))
    assert "&lt;script&gt;alert(1)" in page
    for shown in ("50.00 to 50.00", "lm-scale 0.3", "1 fell back to greedy"):
        assert shown in page and shown in result_line(result)


SET = {"a": "A B", "b": "C"}


def decode(exp, label, references=SET, hypothesis="A", **details):
    scored = [align(name, text.split(), hypothesis.split()) for name, text in references.items()]
    record_result(exp, "test", label, label, exp / "a.pt", "wer", scored, {"rtfx": 1, **details})


def ranked(exp):
    return [row.split()[0] for row in (exp / "wer-summary-test.txt").read_text().splitlines()[1:]]


def report_tables(exp):
    tables = write_report(exp, "title").read_text("utf-8").split("<table>")[1:]
    return [re.findall(r"<td>(\w+)<div", table) for table in tables]


@pytest.mark.parametrize(
    ("references", "audio"),
    [
        ({"a": "A B"}, "1"),
        ({"a": "A B", "c": "C"}, "1"),
        ({"a": "A B", "b": "D"}, "1"),
        ({"a": "C", "b": "A B"}, "1"),
        (SET, "2"),
    ],
    ids=["fewer", "ids", "references", "swapped", "audio"],
)
def test_results_on_different_versions_of_a_set_are_kept_apart(tmp_path, references, audio):
    decode(tmp_path, "old", set_fingerprint="1")
    decode(tmp_path, "worse", references, "X Y Z", set_fingerprint=audio)
    decode(tmp_path, "better", dict(reversed(references.items())), set_fingerprint=audio)
    assert ranked(tmp_path) == ["better", "worse"]
    assert report_tables(tmp_path) == [["worse", "better"], ["old"]]
    decode(tmp_path, "back", hypothesis="X", set_fingerprint="1")
    assert ranked(tmp_path) == ["old", "back"]
    assert report_tables(tmp_path) == [["old", "back"], ["worse", "better"]]
    assert len(read_records(tmp_path / "results.jsonl")) == 4


def test_results_that_record_no_version_are_placed_by_their_recogs(tmp_path):
    for label, references in [("other", {"a": "A B", "b": "D"}), ("same", SET), ("lost", SET)]:
        decode(tmp_path, label, references)
    results = read_records(tmp_path / "results.jsonl")
    for result in results:
        del result["references"]
    write_text(tmp_path / "results.jsonl", "".join(map(json_line, results)))
    (tmp_path / "recogs-test-lost.txt").unlink()
    decode(tmp_path, "new", set_fingerprint="1")
    assert ranked(tmp_path) == ["same", "new"]
    assert report_tables(tmp_path) == [["same", "new"], ["lost"], ["other"]]
    decode(tmp_path, "new", set_fingerprint="2")
    assert ranked(tmp_path) == ["new"]


def test_light_modules_import_no_torch():
    modules = "nunatak, nunatak.evaluation.results, nunatak.decoding.graph.build"
    code = f"import sys, {modules}; nunatak.Transcript; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
