"""`nunatak score` and `nunatak compare`."""

import json
import random
import re
import shutil

import pytest

from helpers import NUNATAK, decode_here, refused, run, train_here
from nunatak.analysis.transcript_files import read_transcripts
from nunatak.cli import compare, score
from nunatak.errors import UserError
from nunatak.files import read_records

TEXTS = {"a1": "Hello, world", "a2": "", "007": "it's 1.50"}
FORMS = {
    "kaldi": "a1 Hello, world\na2\n\n007  it's 1.50\n",
    "trn": ";; a comment\nHello, world (a1)\n (a2)\nit's 1.50 (007)\n",
    "jsonl": "".join(json.dumps({"id": k, "text": v}) + "\n" for k, v in TEXTS.items()),
    "list": json.dumps([{"Utt_ID": k, "text": v} for k, v in TEXTS.items()], indent=1),
    "nemo": "".join(
        json.dumps({"audio_filepath": f"x/{k}.wav", "text": "no", "pred_text": v}) + "\n"
        for k, v in TEXTS.items()
    ),
    "recogs": "".join(f"{k}:\tref=['no']\n{k}:\thyp={v.split()}\n" for k, v in TEXTS.items()),
    "ours": "".join(f"my clips/{k}.flac\t{v}\n" for k, v in TEXTS.items()),
    "csv": 'My system\n\nID,Text\na1,"Hello, world"\na2,\n,\n007,it\'s 1.50\n',
    "tsv": "".join(f"{k}\t{v}\n" for k, v in {"id": "text", **TEXTS}.items()),
}


def scored(capsys, *words):
    assert score.main([*map(str, words), "--format", "jsonl"]) == 0
    return [json.loads(line) for line in capsys.readouterr().out.splitlines()]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_every_form_gives_the_same_score(tmp_path, capsys, form, encoding):
    (tmp_path / "ref").write_text("a1 HELLO WORLD\na2 GONE\n007 IT’S 1.50 NOW\n")
    (tmp_path / "hyp").write_text(FORMS[form], encoding, newline="\r\n")
    [result] = scored(capsys, tmp_path / "ref", tmp_path / "hyp")
    assert (result["errors"], result["deletions"], result["ref_length"]) == (2, 2, 6)
    assert result["missing"] == result["extra"] == [] and result["metric"] == "wer"


def test_missing_ids_are_named_and_count_as_deleted(tmp_path):
    (tmp_path / "ref").write_text("u1 今天天气\nu2 很好\n")
    (tmp_path / "hyp").write_text("u1 今天 天器。\nu9 多\n")
    output = run(*NUNATAK, "score", tmp_path / "ref", tmp_path / "hyp")
    assert "CER 50.00% (3 / 6)" in output
    assert "deleted: u2" in output and "not scored: u9" in output
    (tmp_path / "hyp").write_text("u9 多\n")
    assert "none of the ids" in refused(*NUNATAK, "score", tmp_path / "ref", tmp_path / "hyp")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "lists no utterances"),
        ("a X\na Y\n", "hyp:2: the id a is also at"),
        ('{"id": "a", "text": "X"}\nno\n', "hyp:2: not a JSON object"),
        ('{"id": "a"}\n', "hyp:1: this has no id or no text"),
        ("X (a)\nY (b)\nZ\n", r"hyp:3: this line lacks the `\(ID\)`"),
        ("{ X / Y } (a)\n", "hyp:1: alternatives"),
        ("a:\thyp=[open('x')]\n", "hyp:1: this is no line of a recogs file"),
        ("id,text\na,X, Y\n", "hyp:2: this row cannot be read"),
    ],
)
def test_bad_files_are_refused_with_their_line(tmp_path, text, message):
    (tmp_path / "hyp").write_text(text)
    with pytest.raises(UserError, match=message):
        read_transcripts(tmp_path / "hyp", "hyp")


@pytest.mark.parametrize("error_rate", [0.05, 0.3])
def test_the_score_is_sclites(tmp_path, capsys, need, error_rate):
    need(shutil.which("sctk"), "NIST's sclite is not installed; Debian's package is sctk")
    rng, vocabulary = random.Random(0), [f"W{n}" for n in range(200)]
    references = [rng.choices(vocabulary, k=rng.randint(1, 25)) for _ in range(300)]

    def heard(word):
        return [word] if rng.random() > error_rate else rng.choices(vocabulary, k=rng.randrange(3))

    hypotheses = [[new for word in words for new in heard(word)] for words in references]
    for name, texts in (("ref", references), ("hyp", hypotheses)):
        lines = (f"{' '.join(words)} (s-{n})\n" for n, words in enumerate(texts))
        (tmp_path / name).write_text("".join(lines))
    flags = ["-r", tmp_path / "ref", "trn", "-h", tmp_path / "hyp", "trn", "-i", "rm"]
    report = run("sctk", "sclite", *flags, "-o", "dtl", "stdout")
    errors = int(re.search(r"Percent Total Error.*\(\s*(\d+)\)", report)[1])
    [result] = scored(capsys, tmp_path / "ref", tmp_path / "hyp")
    assert errors and abs(result["error_rate"] - 100 * errors / result["ref_length"]) <= 0.1


def test_runs_are_compared_and_scored_again(trained_copy, capsys, tmp_path):
    good, poor = trained_copy / "exp", trained_copy / "<i>poor"
    start = ["--init-from", good / "best-valid-error.pt", "--tokenizer", "char"]
    assert train_here(trained_copy, "--exp-dir", poor, "--max-steps", 2, *start) == 0
    assert decode_here(trained_copy, "--exp-dir", poor, "--test-sets", "test-clean") == 0
    capsys.readouterr()
    assert compare.main([str(trained_copy), str(poor), "--output", str(tmp_path / "c.html")]) == 0
    output, page = capsys.readouterr().out, (tmp_path / "c.html").read_text()
    assert re.search(r"max-steps +none +2\n", output) and "\n  seed" not in output
    assert re.search(r"init-from +none +\S*best-valid-error.pt\n", output)
    assert re.search(r"  B .* against A: \+.*p < 0.001: significantly worse", output)
    assert "dev-clean-2 (B decoded no set" in output
    assert page.count("<img") == 4 and "&lt;i&gt;poor" in page and "<i>" not in page

    results = [read_records(exp / "results.jsonl")[-1] for exp in (good, poor)]
    files = [exp / result["recogs"] for exp, result in zip((good, poor), results, strict=True)]
    again = scored(capsys, files[0], *files)
    for key in ("metric", "error_rate", "ci95", "errors", "ref_length", "utterances", "references"):
        assert [result[key] for result in again] == [result[key] for result in results]
    assert again[1]["paired"]["significant"]
    assert not scored(capsys, files[1], files[1], files[1])[1]["paired"]["significant"]
    with pytest.raises(UserError, match="has no metrics"):
        compare.main([str(good), str(tmp_path / "nowhere")])
