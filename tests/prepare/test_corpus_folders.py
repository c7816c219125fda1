"""Nothing that a corpus folder gives is dropped or misread: tables, empty references and times."""

import json
import logging
import random
import shutil
import subprocess

import numpy as np
import pytest
import soundfile

from helpers import ROOT
from nunatak.data.cuts import read_manifest
from nunatak.data.workdir import Manifests
from nunatak.errors import UserError
from nunatak.prepare.manifests import StageOneOptions, prepare_manifests
from nunatak.recipe.find import load_datamodule

Custom = load_datamodule(ROOT / "egs/custom/ASR")


def write(path, *lines):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{line}\n" for line in lines), "utf-8")
    return path


def record(path, rate=16000, seconds=2):
    path.parent.mkdir(parents=True, exist_ok=True)
    noise = np.random.default_rng(0).normal(0, 0.1, seconds * rate)
    soundfile.write(path, noise, rate, format="WAV")
    return path


@pytest.fixture
def corpus(tmp_path):
    for name in "abcd":
        record(tmp_path / f"corpus/{name}.wav")
    return tmp_path / "corpus"


@pytest.fixture
def prepare(tmp_path):
    def supervisions(corpus, **flags):
        module, folder = Custom(), tmp_path / "work/data/manifests"
        module.prepare_options = Custom.PrepareOptions(**{"dev_share": 0, "test_share": 0, **flags})
        prepare_manifests(module, corpus, (), folder, StageOneOptions())
        parts, found = Manifests(folder, "custom", "recordings").parts(), {}
        for part in parts:
            found[part] = list(
                read_manifest(Manifests(folder, "custom", "supervisions").path(part))
            )
        return found

    return supervisions


def texts(parts):
    return {part: [s["text"] for s in found] for part, found in parts.items()}


def spans(parts):
    return [(s["start"], s["duration"]) for s in parts["train"]]


def with_splits(corpus):
    write(corpus / "train.csv", "path,text", "a.wav,one", "b.wav,two")
    write(corpus / "test.csv", "path,text", "c.wav,three")
    return {"train": ["ONE", "TWO"], "test": ["THREE"]}


def test_first_common_voice_trains_and_tests_on_its_validated_clips(prepare, tmp_path, caplog):
    names = [f"{kind}-{part}" for kind in ("valid", "other") for part in ("train", "dev", "test")]
    for name in [*names, "invalid"]:
        record(tmp_path / f"cv/cv-{name}/sample-0.mp3")
        row = f"cv-{name}/sample-0.mp3,{name},1,0"
        write(tmp_path / f"cv/cv-{name}.csv", "filename,text,up_votes,down_votes", row)
    wanted = {"train": ["VALID TRAIN"], "dev": ["VALID DEV"], "test": ["VALID TEST"]}
    assert texts(prepare(tmp_path / "cv")) == wanted
    assert "cv-invalid.csv, cv-other-dev.csv" in caplog.text


def test_todays_common_voice_gives_its_three_splits(prepare, tmp_path):
    folder, header = tmp_path / "en", "client_id\tpath\tsentence_id\tsentence\tup_votes"
    for name in ("train", "dev", "test", "validated", "invalidated", "other"):
        record(folder / f"clips/{name}.mp3")
        write(folder / f"{name}.tsv", header, f"x\t{name}.mp3\t1\t{name}\t2")
    write(folder / "clip_durations.tsv", "clip\tduration[ms]", "train.mp3\t2000")
    write(folder / "reported.tsv", "sentence_id\tsentence\tlocale\treason")
    write(folder / "validated_sentences.tsv", "sentence_id\tsentence", "1\ttrain")
    assert texts(prepare(folder)) == {"train": ["TRAIN"], "dev": ["DEV"], "test": ["TEST"]}
    write(folder / "mine.tsv", header, "x\tother.mp3\t1\tmine\t2")
    with pytest.raises(UserError, match=r"mine\.tsv would not be used"):
        prepare(folder)


STRAYS = {
    "extra.csv": b"path,text\nd.wav,four\n",
    "other.tsv": b"path\tsentence\nd.wav\tfour\n",
    "train_valid.csv": b"path,text\nd.wav,four\n",
    "corrected.csv": b"path,text\na.wav,won\n",
    "unknown-columns.csv": b"sound,said\nd.wav,four\n",
    "no-header.txt": b"d|four\n",
    "latin-1.csv": b"path,text\nd.wav,f\xfcnf\n",
    "more.jsonl": b'{"audio_filepath": "d.wav", "text": "four"}\n',
    "more.xlsx": b"PK\3\4\0\0",
    "batch-2/list.csv": b"path,text\n../d.wav,four\n",
    "w/x/y/z/test.csv": b"path,text\n../../../../d.wav,four\n",
}


@pytest.mark.parametrize("name", STRAYS)
def test_a_table_that_would_not_be_used_is_refused_until_it_is_skipped(name, corpus, prepare):
    wanted = with_splits(corpus)
    write(corpus / name).write_bytes(STRAYS[name])
    with pytest.raises(UserError, match=f"--skip-tables '{name}'"):
        prepare(corpus)
    assert texts(prepare(corpus, skip_tables=name)) == wanted


@pytest.mark.parametrize("form", ["one table", "kaldi", "sidecars"])
def test_a_stray_table_is_refused_beside_every_form(form, corpus, prepare):
    if form == "one table":
        write(corpus / "all.csv", "path,text", "a.wav,one")
    elif form == "kaldi":
        write(corpus / "wav.scp", "a a.wav")
        write(corpus / "text", "a one")
    else:
        for name in "abcd":
            write(corpus / f"{name}.txt", "one")
    assert texts(prepare(corpus))["train"][0] == "ONE"
    write(corpus / "more/new.csv", "path,said", "../b.wav,two")
    with pytest.raises(UserError, match=r"more/new\.csv would not be used"):
        prepare(corpus)


def test_files_that_add_no_utterance_do_not_stop_it(corpus, prepare, caplog):
    wanted = with_splits(corpus)
    write(corpus / "all.csv", "path,text", "c.wav,Three", "./a.wav,one", "b.wav,two")
    write(corpus / "speakers.csv", "speaker,age", "x,30")
    write(corpus / "README.txt", "Digits, spoken by one file, or more.")
    write(corpus / "train.xlsx").write_bytes(b"PK\3\4\0\0")
    write(corpus / "work/data/remembered-flags.json", '{"prepare": {"recipe": "custom"}}')
    write(corpus / "work/data/manifests/custom_left_out.tsv", "train\tx\td.wav\tunreadable")
    with caplog.at_level(logging.WARNING):
        assert texts(prepare(corpus)) == wanted
    assert "name no audio: speakers.csv" in caplog.text and "lists them: d.wav" in caplog.text


def test_tables_in_subfolders_take_their_own_name_before_their_folders(corpus, prepare):
    write(corpus / "training-set/train.csv", "path,text", "a.wav,one")
    write(corpus / "training-set/test.csv", "path,text", "b.wav,two")
    write(corpus / "dev/metadata.csv", "path,text", "c.wav,three")
    assert texts(prepare(corpus)) == {"train": ["ONE"], "dev": ["THREE"], "test": ["TWO"]}


def test_a_recording_is_known_by_its_content(corpus, prepare, need):
    need(shutil.which("ffmpeg"), "ffmpeg is not installed")
    subprocess.run(["ffmpeg", "-v", "error", "-i", corpus / "a.wav", corpus / "e.avi"], check=True)
    (corpus / "b.wav").rename(corpus / "b.rec")
    (corpus / "c.wav").rename(corpus / "c")
    for name in ("a.wav", "b", "c", "d", "e"):
        write(corpus / f"{name}.txt", name[0])
    write(corpus / "d.TextGrid", 'File type = "ooTextFile"')
    assert texts(prepare(corpus)) == {"train": ["A", "B", "C", "D", "E"]}
    (corpus / "e.txt").unlink()
    with pytest.raises(UserError, match=r"e\.avi: the audio has no \.txt"):
        prepare(corpus)
    table = write(corpus / "list.csv", "file,text", "b,two", "d,four", "e,five")
    assert texts(prepare(table)) == {"train": ["TWO", "FOUR", "FIVE"]}


def as_table(folder, rows, name="list.csv", separator=","):
    write(folder / name, f"path{separator}text", *(f"{p}{separator}{text}" for p, text in rows))


def as_tsv(folder, rows):
    as_table(folder, rows, "list.tsv", "\t")


def as_jsonl(folder, rows):
    write(folder / "list.jsonl", *(json.dumps({"wav": str(p), "txt": text}) for p, text in rows))


def as_kaldi(folder, rows):
    write(folder / "wav.scp", *(f"{path.stem} {path}" for path, _ in rows))
    write(folder / "text", *(f"{path.stem} {text}" for path, text in rows))


def as_sidecars(folder, rows):
    for path, text in rows:
        write(folder / f"{path.stem}.txt", text)
        path.rename(folder / path.name)


def as_lhotse(folder, rows):
    def cut(path, text):
        source = {"type": "file", "channels": [0], "source": str(path)}
        supervision = {"id": path.stem, "start": 0, "duration": 2, "text": text}
        return {"recording": {"id": path.stem, "sources": [source]}, "supervisions": [supervision]}

    write(folder / "cuts.jsonl", *(json.dumps(cut(*row)) for row in rows))


@pytest.mark.parametrize("form", [as_table, as_tsv, as_jsonl, as_kaldi, as_sidecars, as_lhotse])
@pytest.mark.parametrize("part", ["dev", "test"])
def test_an_empty_reference_is_kept_where_it_is_scored(form, part, corpus, prepare):
    form(corpus / "train", [(corpus / "a.wav", "one"), (corpus / "b.wav", "two")])
    form(corpus / part, [(corpus / "c.wav", "three"), (corpus / "d.wav", "")])
    assert texts(prepare(corpus)) == {"train": ["ONE", "TWO"], part: ["THREE", ""]}
    with pytest.raises(UserError, match="the transcript is empty"):
        prepare(corpus / part)
    assert texts(prepare(corpus / part, test_share=1)) == {"test": ["THREE", ""]}


def test_a_missing_transcript_is_no_empty_reference(corpus, prepare):
    with_splits(corpus)
    write(corpus / "dev.jsonl", '{"wav": "d.wav", "txt": "four"}', '{"wav": "a.wav"}')
    with pytest.raises(UserError, match=r"dev\.jsonl:2: the object has no txt"):
        prepare(corpus)


@pytest.mark.parametrize(
    ("header", "first", "second"),
    [
        ("duration,start,stop", "0.5,0,8000", "1.25,8000,28000"),
        ("duration,start,stop", "0.5,0,500", "1.25,500,1750"),
        ("duration,start,stop", "0.5,0,0.5", "1.3,0.5,1.75"),
        ("duration,start,stop", "2,0,0.5", "2,0.5,1.75"),
        ("duration_ms,start,stop", "500,0,8000", "1250,8000,28000"),
        ("start_sample,end_sample", "0,8000", "8000,28000"),
        ("start_time_ms,stop_ms", "0,500", "500,1750"),
    ],
)
def test_times_in_any_unit_that_the_table_settles(header, first, second, corpus, prepare):
    table = write(corpus / "t.csv", f"wav,wrd,{header}", f"a.wav,x,{first}", f"a.wav,y,{second}")
    assert spans(prepare(table)) == [(0, 0.5), (0.5, 1.25)]


def test_samples_count_at_each_recordings_own_rate_despite_rounded_durations(corpus, prepare):
    choose, rows, wanted = random.Random(0), [], []
    for number, rate in enumerate((8000, 16000, 22050, 24000, 44100, 48000) * 5):
        audio = record(corpus / f"{rate}.wav", rate)
        start, length = choose.randrange(rate), choose.randrange(rate // 4, rate)
        rows.append(f"{number:02},{audio.name},x,{start},{start + length},{length / rate:.1f}")
        wanted.append((start / rate, length / rate))
    table = write(corpus / "t.csv", "id,wav,wrd,start,stop,duration", *rows)
    assert spans(prepare(table)) == wanted


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (",1.5,", "has no start"),
        (",,0.5", "has no start"),
        (",,", "has no start"),
        ("0.5,,", "has no end"),
        ("0,24000,0.5", "not the duration of 0.5 s"),
    ],
)
def test_a_segment_whose_times_are_unclear_is_a_listed_fault(row, cause, corpus, prepare):
    header = "path,text,start,end,duration"
    table = write(corpus / "t.csv", header, "a.wav,x,1,2,", f"a.wav,y,{row}")
    with pytest.raises(UserError, match=rf"t\.csv:3: .*{cause}"):
        prepare(table)


@pytest.mark.parametrize("start", [{}, {"offset": None}])
def test_a_json_segment_with_no_start_is_not_the_whole_file(start, corpus, prepare):
    rows = [{"offset": 1, "duration": 1}, {"duration": 1, **start}]
    objects = ({"wav": "a.wav", "text": "x", **row} for row in rows)
    with pytest.raises(UserError, match=r"nemo\.json:2: the segment has no start"):
        prepare(write(corpus / "nemo.json", *map(json.dumps, objects)))


def test_nemo_loads_only_the_duration_that_a_row_states(corpus, prepare):
    rows = [{"duration": 1.25}, {"duration": 1.9}, {"duration": 1, "offset": None}, {"duration": 3}]
    objects = (
        {"audio_filepath": f"{name}.wav", "text": "x", **row}
        for name, row in zip("abcd", rows, strict=True)
    )
    table = write(corpus / "nemo.json", *map(json.dumps, objects))
    assert spans(prepare(table)) == [(0, 1.25), (0, 2), (0, 1), (0, 2)]


def test_a_clearly_shorter_duration_in_another_table_is_a_fault(corpus, prepare):
    table = write(corpus / "t.csv", "path,text,duration", "a.wav,x,1", "b.wav,y,1.25")
    with pytest.raises(UserError, match=r"1 utterances.*\n.*t\.csv:3: .*lasts 1.25 s of 2.0 s"):
        prepare(table)


def test_whole_files_may_stand_among_segments(corpus, prepare):
    table = write(corpus / "t.csv", "path,text,start,end", "a.wav,x,1,", "b.wav,y,,")
    assert spans(prepare(table)) == [(1, 1), (0, 2)]
    rows = [{"offset": 1, "duration": 0.5}, {"duration": 1.9}, {"offset": None, "duration": 1.9}]
    objects = ({"wav": f"{n}.wav", "text": "x", **row} for n, row in zip("abc", rows, strict=True))
    table = write(corpus / "nemo.json", *map(json.dumps, objects))
    assert spans(prepare(table)) == [(1, 0.5), (0, 2), (0, 2)]
