"""A user's own files, from `run.sh` to an error rate."""

import shutil

import pytest

from helpers import MICRO, ROOT, refused, run
from nunatak.data.cuts import cut_text, read_manifest
from nunatak.files import read_records

RUN = [ROOT / "run.sh", "--recipe", "custom"]


@pytest.mark.slow
def test_a_bare_table_of_chinese_is_split_trained_on_and_scored_by_character(real_data, tmp_path):
    (folder := tmp_path / "Zoë's clips").mkdir()
    rows = ["File;Said (it's $this)"]
    for path in sorted(real_data.glob("fsdd/recordings/*_theo_[0-2].wav")):
        shutil.copy(path, folder)
        rows.append(f"{path.name};{'零一二三四五六七八九'[int(path.name[0])]}。")
    (folder / "list.csv").write_text("\r\n".join(rows), "utf-8-sig")
    place = ["--corpus-dir", folder / "list.csv", "--work-dir", tmp_path, "--config", MICRO]
    assert "list.csv:1: there is no text column" in refused(*RUN, *place)
    run(*RUN, *place, "--text-column", "Said (it's $this)")
    train = read_manifest(tmp_path / "data/fbank/custom_cuts_train.jsonl.gz")
    assert [len(cut_text(cut)) for cut in train] == [1] * 24
    assert (tmp_path / "data/lang_char/tokens.txt").is_file()
    results = read_records(tmp_path / "exp/results.jsonl")
    scored = [(result["set"], result["metric"], result["utterances"]) for result in results]
    assert scored == [("dev", "cer", 3), ("test", "cer", 3)]


def test_it_asks_for_the_corpus(tmp_path):
    assert "--corpus-dir PATH" in refused(*RUN, "--work-dir", tmp_path)
    assert "no such file or folder" in refused(
        *RUN, "--work-dir", tmp_path, "--corpus-dir", "x.csv"
    )
