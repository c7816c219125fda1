"""`nunatak transcribe` and `nunatak.Recognizer`."""

import json
import os
import shutil
import subprocess
import tracemalloc

import numpy as np
import pytest
import soundfile
import torch

import nunatak
from helpers import NUNATAK
from nunatak.audio.io import resample
from nunatak.cli.transcribe import main
from nunatak.evaluation.results import read_recogs
from nunatak.files import read_records
from nunatak.text.scoring import count_errors

RATE = 16000


@pytest.fixture(scope="module")
def checkpoint(trained):
    return trained / "exp/best-valid-loss.pt"


@pytest.fixture(scope="module")
def recognizer(checkpoint):
    return nunatak.Recognizer(checkpoint)


@pytest.fixture(scope="module")
def clips(trained):
    """Each test clip, and the text that decode.py gave it."""
    recogs = read_records(trained / "exp/results.jsonl")[-1]["recogs"]
    rows = sorted(read_recogs(trained / "exp" / recogs), key=lambda row: row.errors)
    files = {path.stem: path for path in trained.glob("LibriSpeech/test-clean/**/*.flac")}
    return {files[row.id]: " ".join(row.hypothesis) for row in rows}


def samples_of(path):
    samples, rate = soundfile.read(path, dtype="float32")
    return resample(samples, rate, RATE)


def test_the_command_goes_on_past_bad_files(checkpoint, clips, tmp_path):
    clip, text = next(iter(clips.items()))
    names = [b"a b'\xc3\xa9.FLAC", b"latin-\xe9.flac", b"sub/tab\t.flac"]
    (tmp_path / "in/sub").mkdir(parents=True)
    (tmp_path / "none").mkdir()
    for name in [*names, b".hidden.flac", b"../-dash.flac"]:
        shutil.copy(clip, tmp_path / "in" / os.fsdecode(name))
    (tmp_path / "in/notes.txt").write_text("not audio")
    (tmp_path / "in/bad.wav").write_text("not audio")
    (tmp_path / "in/empty.wav").touch()
    (tmp_path / "in/cut.flac").write_bytes(clip.read_bytes()[:5000])
    command = ["transcribe", "absent.wav", "--checkpoint", checkpoint, "in", "none", "./-dash.flac"]
    result = subprocess.run([*NUNATAK, *command], cwd=tmp_path, capture_output=True)
    paths = [*(b"in/" + name.replace(b"\t", b"\\t") for name in names), b"./-dash.flac"]
    assert result.stdout.splitlines() == [path + b"\t" + text.encode() for path in paths]
    assert result.returncode == 1 and b"Traceback" not in result.stderr
    for name in (b"absent.wav", b"in/bad.wav", b"in/empty.wav", b"in/cut.flac", b"none"):
        assert b"error: " + name in result.stderr


def test_formats_agree(checkpoint, clips, tmp_path, capsys):
    paths = [str(path) for path in clips][:2]

    def printed(*flags):
        assert main(["--checkpoint", str(checkpoint), *map(str, flags), *paths]) == 0
        return capsys.readouterr().out.splitlines()

    flags = ["--format", "jsonl", "--method", "ctc-beam-search", "--nbest", 2]
    records = [json.loads(line) for line in printed(*flags)]
    assert [(r["path"], r["text"]) for r in records] == [*zip(paths, clips.values(), strict=False)]
    assert all(r["nbest"][0] == r["text"] != r["nbest"][1] for r in records)
    words = [word for record in records for word in record["words"]]
    ctm = [line.split() for line in printed("--format", "ctm")]
    assert [(row[4], float(row[2])) for row in ctm] == [(w["text"], w["start"]) for w in words]
    assert all(0 < w["confidence"] <= 1 and w["start"] < w["end"] for w in words)
    assert printed("--format", "srt", "--output-dir", tmp_path) == []
    cues = (tmp_path / f"{next(iter(clips)).stem}.srt").read_text().splitlines()
    assert " ".join(cues[2::4]) == records[0]["text"]
    with pytest.raises(nunatak.UserError, match="--output-dir"):
        printed("--format", "srt")
    with pytest.raises(nunatak.UserError, match="Did you mean --format"):
        printed("--fromat", "srt")


@pytest.mark.parametrize(
    "method", ["ctc-decoding", "ctc-beam-search", "1best", "attention-decoder"]
)
def test_batches_change_no_word(checkpoint, clips, method):
    alone, together = (
        list(nunatak.Recognizer(checkpoint, method=method, batch_size=size).transcribe_all(clips))
        for size in (1, None)
    )
    assert [t.text for t in alone] == [t.text for t in together]
    assert [t.text.split() for t in alone] == [[w.text for w in t.words] for t in together]
    assert sum(t.text == text for t, text in zip(alone, clips.values(), strict=True)) >= 15


def test_a_k2_method(checkpoint, clips, k2_python):
    clip, text = next(iter(clips.items()))
    with nunatak.Recognizer(checkpoint, method="nbest", k2_python=k2_python) as recognizer:
        assert recognizer.transcribe(clip).text == text


def test_any_rate_channels_and_type(recognizer, clips, tmp_path):
    clip, text = next(iter(clips.items()))
    samples = samples_of(clip)
    stereo = np.stack([resample(samples, RATE, 44100)] * 2, axis=1)
    for name in ("a.wav", "a.aiff", "a.mp3"):
        soundfile.write(tmp_path / name, stereo, 44100)
    assert [t.text for t in recognizer.transcribe_all(tmp_path)] == [text] * 3
    for array in (stereo, torch.from_numpy(stereo.T), (stereo * 30000).astype(np.int16)):
        assert recognizer.transcribe(array, 44100).text == text
    assert recognizer.transcribe(samples[:5], RATE).duration < 0.001
    with pytest.raises(nunatak.UserError, match="sample_rate"):
        recognizer.transcribe(samples)


def test_a_folder_of_films_and_odd_audio(recognizer, clips, tmp_path, need):
    need(shutil.which("ffmpeg"), "ffmpeg is not installed")
    clip, text = next(iter(clips.items()))
    video = ["-f", "lavfi", "-i", "color=size=16x16:rate=2:duration=6"]
    for name, flags in {
        "a.m4a": ["-i", clip, "-ac", "2"],
        "film.avi": [*video, "-i", clip, "-c:a", "pcm_s16le"],
        "late.mkv": [*video, "-itsoffset", "5", "-i", clip, "-c:a", "flac"],
        "opposite-phase.wav": ["-i", clip, "-af", "pan=stereo|c0=c0|c1=-1*c0"],
        "webm-named.wav": ["-i", clip, "-f", "webm"],
    }.items():
        subprocess.run(["ffmpeg", "-nostdin", "-v", "error", *flags, tmp_path / name], check=True)
    (tmp_path / "x.m4a").write_text("not audio")
    m4a, film, late, opposite, webm, bad = recognizer.transcribe_all(tmp_path)
    assert [t.text for t in (m4a, film, opposite, webm)] == [text] * 4
    assert "x.m4a: unreadable" in bad.error
    assert late.duration == pytest.approx(5 + film.duration)
    assert late.words[-1].end == pytest.approx(5 + film.words[-1].end, abs=0.2)


def test_only_its_own_unedited_files_are_replaced(checkpoint, clips, tmp_path):
    clip, text = next(iter(clips.items()))
    shutil.copy(clip, tmp_path / "a.flac")
    output = tmp_path / "a.txt"
    command = ["--checkpoint", str(checkpoint), "--output-dir", str(tmp_path), str(tmp_path)]
    for theirs in ("the user's transcript", "the user's correction"):
        output.write_text(theirs)
        with pytest.raises(nunatak.UserError, match=f"{output} would be replaced"):
            main(command)
        assert output.read_text() == theirs
        assert main([*command, "--overwrite", "true"]) == 0 and text in output.read_text()
        assert main(command) == 0


def test_bad_options_are_refused(checkpoint):
    for options in (
        {"beam_size": 4},
        {"methd": "1best"},
        {"method": "nbest-oracle"},
        {"window": 0},
    ):
        with pytest.raises(nunatak.UserError):
            nunatak.Recognizer(checkpoint, **options)


def test_windows_lose_no_word_and_keep_its_time(checkpoint, recognizer, clips):
    parts = [np.pad(samples_of(path), (0, -len(samples_of(path)) % 640)) for path in clips]
    expected, offset = [], 0
    for transcript in recognizer.transcribe_all(parts, RATE):
        expected += [(word.text, offset + word.start) for word in transcript.words]
        offset += transcript.duration
    windowed = nunatak.Recognizer(checkpoint, window=3, overlap=1.2, batch_size=2)
    words = windowed.transcribe(np.concatenate(parts), RATE).words
    assert count_errors([t for t, _ in expected], [w.text for w in words]) <= 0.1 * len(expected)
    on_time = [any(w.text == t and abs(w.start - at) < 0.2 for w in words) for t, at in expected]
    assert np.mean(on_time) > 0.85


def test_memory_does_not_grow_with_the_length(checkpoint, tmp_path):
    recognizer, peaks = nunatak.Recognizer(checkpoint, window=5, max_duration=5), []
    for seconds in (60, 240):
        soundfile.write(tmp_path / "long.wav", np.zeros(seconds * RATE, np.int16), RATE)
        tracemalloc.start()
        assert recognizer.transcribe(tmp_path / "long.wav").duration == seconds
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.3 * peaks[0]
