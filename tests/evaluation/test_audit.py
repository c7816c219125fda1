"""`nunatak audit`, the list that it writes for preparation, and what the report plays."""

import base64
import io
import re
import shutil

import pytest
import soundfile

from helpers import RECIPE, refused, run, train_here
from nunatak.cli import audit
from nunatak.data.corpus import Utterance
from nunatak.data.cuts import read_manifest
from nunatak.errors import UserError
from nunatak.prepare.exclusions import exclude
from nunatak.prepare.parts import into_parts


def rows(path):
    return [line.split("\t") for line in path.read_text().splitlines()[1:]]


@pytest.mark.slow
def test_wrong_labels_come_first_and_can_be_left_out(trained, tmp_path):
    corpus, work = shutil.copytree(trained / "LibriSpeech", tmp_path / "corpus"), tmp_path / "w"
    wrong = {}
    labels = ["SUGAR SUGAR OPEN SEVEN SUGAR", "RIVER " * 400, "YELLOW YELLOW"]
    for path, label in zip(sorted(corpus.glob("train*/*/*/*.txt")), labels, strict=False):
        first, *others = path.read_text().splitlines()
        wrong[first.split()[0]] = label
        path.write_text("\n".join([f"{first.split()[0]} {label}", *others]))
    prepare = [RECIPE / "prepare.sh", "--work-dir", work, "--stop-stage", 1]
    run(*prepare, "--corpus-dir", corpus)
    flags = ["--work-dir", work, "--checkpoint", trained / "exp/best-valid-error.pt"]
    flags = [*map(str, flags), "--share", "0.015", "--num-workers", "0"]
    assert audit.main(flags) == 0
    ranked = rows(work / "exp/audit.tsv")
    prepared = read_manifest(work / "data/fbank/librispeech_cuts_train-clean-5.jsonl.gz")
    assert {row[0] for row in ranked} == {cut["id"] for cut in prepared} and ranked[0][2] == "inf"
    assert [row[0] for row in rows(work / "data/suspects.tsv")] == [row[0] for row in ranked[:3]]
    assert {row[0] for row in ranked[:3]} == wrong.keys()

    page = (work / "exp/report.html").read_text()
    assert all(name in page for name in wrong) and "too long for its audio" in page
    sound = re.search(r'src="data:audio/mpeg;base64,([^"]+)"', page)[1]
    samples, rate = soundfile.read(io.BytesIO(base64.b64decode(sound)))
    original = soundfile.info(next(corpus.rglob(f"{ranked[0][0]}.flac")))
    assert len(samples) / rate == pytest.approx(original.duration, abs=0.1) and samples.std() > 0.01

    dev = (work / "data/fbank/librispeech_cuts_dev-clean-2.jsonl.gz").read_bytes()
    run(*prepare, "--exclude", work / "data/suspects.tsv", "--max-bad-share", 0)
    cuts = read_manifest(work / "data/fbank/librispeech_cuts_train-clean-5.jsonl.gz")
    assert {cut["id"] for cut in cuts} == {row[0] for row in ranked[3:]}
    assert (work / "data/fbank/librispeech_cuts_dev-clean-2.jsonl.gz").read_bytes() == dev

    assert audit.main([*flags, "--parts", "train-clean-5,dev-clean-2"]) == 0
    assert len(rows(work / "data/suspects.tsv")) == 3  # The list that is in use stays as it is.
    again = rows(work / "data/suspects-2.tsv")
    assert len(again) == 6 and wrong.keys() < {row[0] for row in again}
    assert {row[1] for row in again} == {"train-clean-5"}
    assert "not prepared with --exclude" in refused(*prepare[:3], "--stage", 2, "--exclude", "")


def test_a_transducer_audits_too(work):
    heads = ["--use-transducer", "true", "--decoder-dim", 8, "--joiner-dim", 8]
    assert train_here(work, *heads, "--max-steps", 2) == 0
    assert audit.main(["--work-dir", str(work), "--num-workers", "0"]) == 0
    misfits = [float(row[2]) for row in rows(work / "exp/audit.tsv")]
    assert len(set(misfits)) > 30 and misfits == sorted(misfits, reverse=True)
    with pytest.raises(UserError, match="no prepared work folder"):
        audit.main(["--work-dir", str(work / "exp")])


@pytest.mark.parametrize(
    ("text", "outcome"),
    [
        ("a\nb,1\n", {"a", "b,1"}),
        ('\ufeffID;part\r\n"b,1";train\r\n;\r\na;train\r\n', {"a", "b,1"}),
        ("# checked\n a\tx y\ngone\n", {"a"}),
        ("id\tpart\n", set()),
        ("a\nd\n", "list:2: d is in dev or test"),
        ("x\n", "list:1: x is no id"),
    ],
)
def test_lists_as_people_save_them(tmp_path, text, outcome):
    parts = {"train": ["a", "b,1", "c"], "dev": ["a", "d"]}
    by_part = into_parts(Utterance(p, n, tmp_path, "X", "") for p in parts for n in parts[p])
    (tmp_path / "list").write_bytes(text.encode())
    if isinstance(outcome, str):
        with pytest.raises(UserError, match=outcome):
            exclude(by_part, tmp_path / "list")
        return
    exclude(by_part, tmp_path / "list")
    assert {u.id for u in by_part["train"] if u.fault} == outcome
    assert not any(u.fault for u in by_part["dev"])
