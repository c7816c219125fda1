"""The MLS recipe, on synthetic Polish in the real layout and on one real Spanish clip."""

import functools
import http.server
import re
import shutil
import tarfile
import threading
import unicodedata

import mls_layout as mls
import pytest
import soundfile

from helpers import MICRO, ROOT, refused, run, run_main
from nunatak.audio.io import resample
from nunatak.data.cuts import cut_text, read_manifest
from nunatak.data.workdir import WorkDir
from nunatak.errors import UserError
from nunatak.files import read_records
from nunatak.recipe.find import load_datamodule
from nunatak.recipe.pipeline.steps import module_for_preparation
from nunatak.recipe.scripts import decode_main, train_main
from nunatak.text.tokenizer.loading import load_tokenizer

MLS = ROOT / "egs/mls/ASR"
WORDS = ["żółty", "gęś", "łąka", "koń"]


@pytest.fixture(scope="module")
def polish(build_once):
    sizes = {"train": 9, "dev": 2, "test": 2}
    return build_once("mls", lambda f: mls.write_demo(f / "mls_polish_opus", "pl", WORDS, sizes))


@pytest.fixture
def own_copy(polish, tmp_path):
    return shutil.copytree(polish, tmp_path / "corpus")


@pytest.fixture
def module(monkeypatch):
    def make(flags="--language polish"):
        given = dict(re.findall(r"--(\S+) (\S+)", flags))
        for name in ("language", "subset", "audio_format"):
            monkeypatch.setenv(f"NUNATAK_OPTION_{name}", given.get(name.replace("_", "-"), ""))
        return module_for_preparation(load_datamodule(MLS))

    return make


def call(main, *flags):
    assert run_main(main, flags, MLS) == 0


@pytest.mark.slow
def test_from_download_to_score_with_accents_and_a_real_clip(own_copy, real_data, tmp_path):
    root, work = own_copy / "mls_polish_opus", tmp_path / "work"
    for path in root.glob("*/transcripts.txt"):  # as a Mac and Windows may leave them
        path.write_text(unicodedata.normalize("NFD", path.read_text()), newline="\r\n")
    (clip,) = (real_data / "mls").glob("*.opus")
    shutil.copy(clip, root / "test/audio")
    real_line = (real_data / "mls/transcripts.txt").read_text()
    with (root / "test/transcripts.txt").open("a") as file:
        file.write(real_line)
    wide = min(root.glob("dev/audio/*/*/*.opus"))  # Opus is 48 kHz inside, and some files say so
    samples = resample(soundfile.read(wide, dtype="float32")[0], 16000, 48000)
    soundfile.write(wide, samples, 48000, format="OGG", subtype="OPUS")
    (tmp_path / "mls").mkdir()
    with tarfile.open(tmp_path / "mls/mls_polish_opus.tar.gz", "w:gz") as tar:
        tar.add(root, root.name)
    letters = sorted(set("".join(WORDS)))
    tokens = tmp_path / "tokens.txt"
    tokens.write_text("".join(f"{letter} {i}\n" for i, letter in enumerate(letters)))

    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    prepare = [MLS / "prepare.sh", "--work-dir", work, "--num-jobs", 1]
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        flags = ["--mirror", f"http://127.0.0.1:{server.server_port}", "--stop-stage", 0]
        try:
            run(*prepare, *flags, "--language", "polish", "--subset", "1h")
        finally:
            server.shutdown()
    run(*prepare, "--stage", 1, "--tokenizer", "tokens.txt", "--hlg", "false", cwd=tmp_path)
    assert "not prepared with --subset 9h" in refused(*prepare, "--stage", 2, "--subset", "9h")
    assert WorkDir(work).remembered()["tokenizer"] == str(tokens)

    train, dev = (
        list(read_manifest(work / f"data/fbank/mls_cuts_{part}.jsonl.gz"))
        for part in ("train", "dev")
    )
    assert len(train) == 6 and set(" ".join(map(cut_text, train)).split()) == set(WORDS)
    assert dev[0]["recording"]["sampling_rate"] == 48000
    assert dev[0]["features"]["sampling_rate"] == 16000
    assert abs(dev[0]["features"]["num_frames"] - len(samples) / 480) <= 1
    assert load_tokenizer(work / "data/lang_given").symbols[3:] == [*letters, "▁"]

    place = ["--work-dir", work, "--config", MICRO]
    call(train_main, *place, "--max-steps", 1)
    call(decode_main, *place, "--metric", "cer", "--test-sets", "test")
    (result,) = read_records(work / "exp/results.jsonl")
    lines = (root / "test/transcripts.txt").read_text().splitlines()
    composed = unicodedata.normalize("NFC", "".join("".join(line.split()[1:]) for line in lines))
    assert (result["metric"], result["ref_length"]) == ("cer", len(composed))
    assert set("ñó") <= set((work / "exp" / result["recogs"]).read_text())


@pytest.mark.parametrize(
    ("subset", "count"), [("full", 9), ("10h", 9), ("9h", 3), ("1h", 6), ("10min", 1)]
)
def test_a_subset_limits_training_alone(polish, module, subset, count):
    found = list(module(f"--language polish --subset {subset}").scan(polish, ()))
    assert [u.part for u in found] == ["train"] * count + ["dev"] * 2 + ["test"] * 2
    assert all(u.audio.is_file() and u.id.startswith(f"{u.speaker}_") for u in found)


def test_flac_is_found_by_itself_and_chosen_by_the_flag(own_copy, module):
    flac = shutil.copytree(own_copy / "mls_polish_opus", own_copy / "mls_polish")
    for path in list(flac.rglob("*.opus")):
        soundfile.write(path.with_suffix(".flac"), *soundfile.read(path))
        path.unlink()

    def suffixes(folder, *flags):
        found = module(*flags).scan(folder, ())
        return {u.audio.suffix for u in found if u.audio.is_file()}

    assert suffixes(own_copy) == {".opus"}
    assert suffixes(own_copy, "--language polish --audio-format flac") == {".flac"}
    shutil.rmtree(own_copy / "mls_polish_opus")
    assert suffixes(own_copy) == suffixes(flac) == {".flac"}


def test_lhotse_reads_the_demo_as_the_real_corpus(polish, module):
    from lhotse.recipes import prepare_mls

    theirs = prepare_mls(polish)["polish"]
    texts = {(part, s.id, s.text) for part in theirs for s in theirs[part]["supervisions"]}
    assert texts == {(u.part, u.id, u.text) for u in module().scan(polish, ())}


def test_mistakes_are_named(own_copy, module):
    with pytest.raises(UserError, match=r"no mls_german_opus .* mls_polish_opus: check --language"):
        list(module("").scan(own_copy, ()))
    with pytest.raises(UserError, match="Use one of: german, polish"):
        module("--language de")
    with pytest.raises(UserError, match="speaks german or polish, not dutch"):
        module("--language dutch").write_demo(own_copy)
    (own_copy / "mls_polish_opus/train/limited_supervision/9hr/handles.txt").write_text("\n1_1_7\n")
    with pytest.raises(UserError, match=r"9hr/handles.txt:2: 1_1_7 is not in"):
        list(module("--language polish --subset 10h").scan(own_copy, ()))
