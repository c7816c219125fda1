"""Stages 0 to 2, on whole corpora and on broken ones."""

import shutil

import lhotse
import numpy as np
import pytest
import soundfile

from helpers import RECIPE, ROOT, librispeech, refused, run, same_weights, train_here
from nunatak.audio.fbank import FeatureConfig
from nunatak.data.cuts import cut_text, read_manifest
from nunatak.data.workdir import Manifests, WorkDir
from nunatak.errors import UserError
from nunatak.prepare import features as extract
from nunatak.prepare.manifests import StageOneOptions, prepare_manifests
from nunatak.recipe.find import load_datamodule
from nunatak.text.tokenizer.characters import CharTokenizer
from nunatak.text.tokenizer.loading import load_tokenizer

PREPARE = RECIPE / "prepare.sh"


@pytest.fixture
def copy(corpus, tmp_path):
    return shutil.copytree(corpus, tmp_path / "Libri Speech é")


def stage_1(corpus, folder, module=None, *, features=True, **options):
    """In this process. Returns the ids and texts of each part."""
    module, work, options = module or librispeech()(), WorkDir(folder), StageOneOptions(**options)
    prepare_manifests(module, corpus, (), work.manifests, options)
    if not features:
        segments = Manifests(work.manifests, module.corpus, "supervisions")
        return {
            p: {s["id"]: s["text"] for s in read_manifest(segments.path(p))}
            for p in segments.parts()
        }
    extract.extract_corpus(module, work, options)
    cuts = Manifests(work.fbank, module.corpus)
    return {p: {c["id"]: cut_text(c) for c in read_manifest(cuts.path(p))} for p in cuts.parts()}


def states(folder):
    files = [path for path in folder.glob("data/*/**/*") if path.is_file()]
    return {path: path.stat().st_mtime_ns for path in files if path.suffix not in (".tsv", ".txt")}


def test_manifests_are_lhotses_own(corpus, prepared):
    for part, wanted in lhotse.recipes.prepare_librispeech(corpus).items():
        for kind, manifest in wanted.items():
            ours = lhotse.load_manifest(
                prepared / f"data/manifests/librispeech_{kind}_{part}.jsonl.gz"
            )
            assert {item.id: item for item in ours} == {item.id: item for item in manifest}
        cuts = lhotse.load_manifest(prepared / f"data/fbank/librispeech_cuts_{part}.jsonl.gz")
        lhotse.validate(cuts, read_data=True)
        recomputed = cuts[0].compute_features(lhotse.Fbank())
        assert np.abs(cuts[0].load_features() - recomputed).max() < 0.02  # lilcom's step is 1/32


def test_rerun_skips_and_a_change_redoes_only_its_part(copy, tmp_path):
    work = tmp_path / "my work"
    output = run(PREPARE, "--corpus-dir", copy, "--work-dir", work, "--vocab-size", 60)
    assert "hours" in output and "left out" in output
    before = states(work)
    run(PREPARE, "--work-dir", work)  # it remembers the corpus and the vocabulary's size
    assert states(work) == before
    transcript = next(copy.glob("dev*/*/*/*.txt"))
    transcript.write_text(transcript.read_text().replace("\n", " AGAIN\n"))
    assert any("AGAIN" in text for text in stage_1(copy, work)["dev-clean-2"].values())
    changed = {path.name for path, state in states(work).items() if state != before.get(path)}
    assert "librispeech_cuts_dev-clean-2.jsonl.gz" in changed
    assert not any("train" in name for name in changed)


def test_interrupted_features_keep_finished_shards(corpus, tmp_path, monkeypatch, prepared):
    monkeypatch.setattr(extract, "SHARD_SECONDS", 20)
    compute, calls = FeatureConfig.extract, []

    def interrupted(*arguments):
        calls.append(1)
        if len(calls) == 45:
            raise KeyboardInterrupt
        return compute(*arguments)

    monkeypatch.setattr(FeatureConfig, "extract", interrupted)
    with pytest.raises(KeyboardInterrupt):
        stage_1(corpus, tmp_path)
    assert "stage 1 did not finish" in train_here(tmp_path)
    whole = stage_1(corpus, tmp_path)
    assert sum(map(len, whole.values())) == 57 and len(calls) < 57 + 15


@pytest.mark.slow
def test_parallel_features_equal_serial_ones(corpus, tmp_path, monkeypatch):
    monkeypatch.setattr(extract, "SHARD_SECONDS", 20)
    for jobs in (1, 2):  # torch has run in this process by the time that workers start
        stage_1(corpus, tmp_path / str(jobs), num_jobs=jobs)
    one, two = ([p.read_bytes() for p in sorted(tmp_path.glob(f"{n}/**/*.lca"))] for n in (1, 2))
    assert one == two and len(one) > 4


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
        lambda text: text.replace(" ", "\t").lower().encode("utf-16"),
        lambda text: text.replace(" ", " \xa0").replace("\n", " \r").encode(),
    ],
    ids=["windows", "spreadsheet", "pasted"],
)
def test_transcripts_as_people_save_them(copy, tmp_path, save):
    clean = stage_1(copy, tmp_path / "clean", features=False)
    for path in copy.rglob("*.txt"):
        path.write_bytes(save(path.read_text()))
        path.with_name(f"._{path.name}").write_bytes(b"\0\5\26\7")
    assert stage_1(copy, tmp_path / "saved", features=False) == clean


DAMAGE = {
    "is empty": lambda path: path.write_bytes(b""),
    "unreadable": lambda path: path.write_bytes(b"not audio"),
    "has no audio": lambda path: path.unlink(),
    "audio": lambda path: path.write_bytes(path.read_bytes()[:9000]),  # a good header, no tail
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_bad_audio_is_left_out_of_training_but_never_of_a_score(copy, tmp_path, cause):
    train, test = (next(copy.glob(f"{part}*/*/*/*.flac")) for part in ("train", "test"))
    DAMAGE[cause](train)
    with pytest.raises(UserError, match=rf"(?s){train.name}.*--max-bad-share"):
        stage_1(copy, tmp_path)
    assert len(stage_1(copy, tmp_path, max_bad_share=0.1)["train-clean-5"]) == 40
    listed = (tmp_path / "data/manifests/librispeech_left_out.tsv").read_text()
    assert train.name in listed and cause in listed
    DAMAGE[cause](test)
    with pytest.raises(UserError, match=rf"(?s){test.name}.*change the score"):
        stage_1(copy, tmp_path, max_bad_share=0.1)


def test_half_unpacked_corpus_is_refused_and_earlier_work_stays(copy, work):
    before = states(work)
    for path in list(copy.glob("train*/*/*/*.txt"))[:3]:
        path.unlink()
    output = refused(PREPARE, "--corpus-dir", copy, "--work-dir", work)
    assert "no transcript" in output and "half unpacked" in output
    assert states(work) == before and str(copy) not in WorkDir(work).memory.read_text()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--corpus-dir", "/no/such/folder"], "--corpus-dir"),
        (["--corpus-dir", ROOT / "docs"], "holds none of"),
        (["--stage", 1], "stage 0"),
        (["--stage", 2], "stages 0 and 1"),
        (["--vocab-sise", 9], "unknown flag --vocab-sise"),
        (["--demo", "maybe"], "true or false"),
        (["--size", 5], "mini, 100 or 960"),
    ],
)
def test_bad_call_gets_a_message(tmp_path, flags, message):
    assert message in refused(PREPARE, "--work-dir", tmp_path, *flags)


def test_given_tokenizer_is_used_instead_of_a_learned_one(work, tmp_path):
    wanted = CharTokenizer.train(["ABCDEFGHIJKLMNOPQRSTUVWXYZ '"])
    wanted.save(tmp_path)
    run(PREPARE, "--work-dir", work, "--stage", 2, "--tokenizer", "tokens.txt", cwd=tmp_path)
    assert load_tokenizer(WorkDir(work).lang_dir()).symbols == wanted.symbols


def test_librispeech_forms():
    module = librispeech()
    full = ["train-clean-100", "train-clean-360", "train-other-500"]
    prepared = ["dev-clean", "dev-clean-2", *full, "train-clean-5"]
    for options, train, valid in [
        ({}, full, ["dev-clean"]),
        ({"full_libri": False}, full[:1], ["dev-clean"]),
        ({"mini_libri": True}, ["train-clean-5"], ["dev-clean-2"]),
    ]:
        chosen = module(module.Options(**options))
        assert (chosen.train_parts(prepared), chosen.valid_parts(prepared)) == (train, valid)


def test_noise_is_used_when_it_is_there(work, tmp_path):
    (tmp_path / "musan/noise").mkdir(parents=True)
    noise = np.random.default_rng(0).normal(0, 0.1, 25 * 16000)
    soundfile.write(tmp_path / "musan/noise/hiss.wav", noise, 16000)
    assert train_here(work, "--max-steps", 2) == 0
    extract.extract_noise(tmp_path / "musan", WorkDir(work), FeatureConfig(), 1)
    assert len(lhotse.load_manifest(work / "data/fbank/musan_cuts.jsonl.gz")) == 3
    for name, flags in (("noisy", []), ("clean", ["--enable-musan", "false"])):
        assert train_here(work, "--max-steps", 2, "--exp-dir", work / name, *flags) == 0
    assert same_weights(work / "exp", work / "clean") and not same_weights(
        work / "exp", work / "noisy"
    )


def test_real_aishell_clips_in_the_real_layout(real_data, tmp_path):
    root = tmp_path / "aishell/data_aishell"
    (root / "transcript").mkdir(parents=True)
    shutil.copy(real_data / "aishell/text", root / "transcript/aishell_transcript_v0.8.txt")
    clips = sorted(real_data.glob("aishell/*.wav"))
    for clip, part in zip(clips, ["dev", "train", "train", "train", "test", "test"], strict=True):
        (root / "wav" / part / clip.name[6:11]).mkdir(parents=True, exist_ok=True)
        shutil.copy(clip, root / "wav" / part / clip.name[6:11])
    shutil.copy(clips[0], root / "wav/test/S0764/BAC009S0764W0999.wav")  # as in the real corpus
    module = load_datamodule(ROOT / "egs/aishell/ASR")()
    theirs = lhotse.recipes.prepare_aishell(root.parent)
    wanted = {part: {s.id: s.text for s in theirs[part]["supervisions"]} for part in theirs}
    assert stage_1(root.parent, tmp_path / "work", module) == wanted
    (root / "wav/S0002.tar.gz").touch()
    with pytest.raises(UserError, match=r"S0002\.tar\.gz is not unpacked"):
        stage_1(root.parent, tmp_path / "work", module)


def test_fsdd_has_its_official_test_set(real_data, tmp_path):
    module = load_datamodule(ROOT / "egs/fsdd/ASR")()
    parts = stage_1(real_data / "fsdd", tmp_path, module, features=False)
    assert {part: len(cuts) for part, cuts in parts.items()} == {
        "train": 2400,
        "dev": 300,
        "test": 300,
    }
    assert {name.rsplit("_", 1)[1] for name in parts["test"]} == set("01234")
    assert parts["test"]["7_jackson_0"] == "SEVEN"
