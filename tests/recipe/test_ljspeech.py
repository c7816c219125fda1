import csv
import io
import itertools
import random

import pytest
from ljspeech_layout import read_metadata, write_demo

from nunatak.data.tts_corpus import hold_out
from nunatak.errors import UserError

CLEAN = 'A-1|"In 1455, he|"In fourteen fifty-five, he\nA-2|said;|said;\nA-3|so."|so."\n'
TEXTS = [("A-1", '"In fourteen fifty-five, he'), ("A-2", "said;"), ("A-3", 'so."')]


def as_csv(**dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(line.split("|") for line in CLEAN.splitlines())
    return text.getvalue()


def read(tmp_path, data):
    (tmp_path / "metadata.csv").write_bytes(data if isinstance(data, bytes) else data.encode())
    return [line[:2] for line in read_metadata(tmp_path / "metadata.csv")]


@pytest.mark.parametrize(
    "data",
    [
        CLEAN,
        CLEAN.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
        CLEAN.replace("|", "\t").encode("utf-16"),
        CLEAN.replace("|", " | "),
        CLEAN.replace("\n", "||\n") + "||\n",
        CLEAN.replace("said;|said;", "said;|"),
        "sep=|\n" + CLEAN,
        "ID|Text|Normalized\n" + CLEAN,
        "".join(f"wavs/{name}.WAV|{text}\n" for name, text in TEXTS),
        *(as_csv(delimiter=separator) for separator in "|\t,;"),
        as_csv(delimiter="|", quoting=csv.QUOTE_ALL),
    ],
    ids=itertools.count(),
)
def test_unbalanced_quotes_stay_text_however_the_file_is_saved(tmp_path, data):
    assert read(tmp_path, data) == TEXTS


@pytest.mark.parametrize(
    ("line", "message"), [("A-4,a,b", "no |"), ("A-4|a|b|c", "4 fields"), ("|a|a", "no id")]
)
def test_bad_line_is_named(tmp_path, line, message):
    with pytest.raises(UserError) as error:
        read(tmp_path, f"{CLEAN}\n{line}\n")
    assert f"metadata.csv:5: the line has {message}." in str(error.value)


@pytest.mark.parametrize("line", ["B,two, three", 'B,"two'])
def test_commas_that_may_be_text_are_refused(tmp_path, line):
    with pytest.raises(UserError, match=r"metadata.csv:2: .*Separate"):
        read(tmp_path, f"A,one\n{line}\n")


def test_speakers_do_not_pass_for_the_normalised_text(tmp_path):
    with pytest.raises(UserError, match="such as 'p1', are too short"):
        read(tmp_path, "A|The first one.|p1\nB|The second.|p2\n")


def test_split_depends_on_the_seed_and_not_on_the_order():
    choose = random.Random(0)
    for size in (2, 9, 32, 131, 1310):
        ids = [f"LJ-{number}" for number in range(size)]
        held_out = hold_out(ids, 0.1, 42)
        assert len(held_out) == max(1, round(size / 10))
        assert hold_out(choose.sample(ids, size), 0.1, 42) == held_out
        assert len(held_out - hold_out([*ids, "new"], 0.1, 42)) <= 1
    assert hold_out(ids, 0.1, 43) != held_out


def test_split_is_the_one_that_work_folders_hold():
    assert hold_out([f"LJ001-{n:04}" for n in range(1, 33)], 0.1, 42) == {
        "LJ001-0026",
        "LJ001-0017",
        "LJ001-0004",
    }


def test_demo_repeats_no_sentence_across_its_tables(tmp_path):
    write_demo(tmp_path, ["red", "fox"], {"metadata.csv": 30, "test.csv": 10})
    lines = [line for table in tmp_path.glob("*.csv") for line in read_metadata(table)]
    assert len({line.text.lower().strip('".') for line in lines}) == 40
    assert {line.id for line in lines} == {path.stem for path in tmp_path.glob("wavs/*.wav")}
