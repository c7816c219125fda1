"""Commands in folders that hold a user's files, and in those that a release wrote."""

import gzip
import resource
import runpy
import shutil
import signal
import tarfile
from pathlib import Path

import pytest

from helpers import RECIPE, ROOT, librispeech, refused
from nunatak.cli import audit, export, import_icefall
from nunatak.data.corpus import NoOptions
from nunatak.data.workdir import WorkDir
from nunatak.errors import UserError
from nunatak.files import write_text
from nunatak.files.ownership import is_foreign, is_own
from nunatak.inference.export.folder import export_model
from nunatak.prepare.features import extract_corpus
from nunatak.prepare.manifests import StageOneOptions

ARCHIVES = [
    Path(__file__).with_name("format-2.tar.xz"),
    ROOT / "tests/released/release-0.1.0.tar.xz",
]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def names(folder):
    return sorted(path.name for path in folder.glob("[!.]*"))


def put(path, data=b"the user's"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
    return path


def unpack(archive, folder):
    with tarfile.open(archive) as tar:
        tar.extractall(folder, filter="data")
    return folder


@pytest.fixture
def released(tmp_path):
    return unpack(ARCHIVES[0], tmp_path / "released") / "asr"


@pytest.fixture
def checkpoint(released):
    return released / "exp/best-valid-loss.pt"


def step(name):
    return runpy.run_path(str(ROOT / f"local/{name}.py"))


@pytest.mark.parametrize("archive", ARCHIVES, ids=lambda path: path.name)
def test_all_that_a_release_wrote_is_ours_and_nothing_in_its_place(archive, tmp_path):
    unpack(archive, tmp_path)
    paths = [path for top in ("asr", "tts", "export") for path in contents(tmp_path / top)]
    never_replaced = ("log-", "suspects")
    owners = {
        path: "export" * (path.parent.name == "export")
        for path in paths
        if not path.name.startswith(never_replaced)
    }
    assert len(owners) > 100
    assert [path for path, by in owners.items() if is_foreign(path, by)] == []
    shown = [path for path in owners if "/." not in str(path) and "/HLG-" not in str(path)]
    for path in shown:
        put(path, b"# the user's, of another size\n")
    assert [path for path in shown if is_own(path, owners[path])] == []


def test_release_s_file_stays_ours_after_a_failed_replacement(released, monkeypatch):
    monkeypatch.setattr(Path, "replace", lambda *_: signal.default_int_handler(0, None))
    with pytest.raises(KeyboardInterrupt):
        write_text(released / "exp/config.yaml", "new")
    assert is_own(released / "exp/config.yaml")


@pytest.mark.parametrize(
    "name",
    [
        "fbank/librispeech_cuts_test-clean.jsonl.gz",
        "fbank/librispeech_feats_test-clean/feats-0.lca",
        "manifests/librispeech_supervisions_dev-clean-2.jsonl.gz",
        "lang_bpe_500/bpe.model",
        "lm/3-gram.arpa",
    ],
)
def test_prepare_writes_nothing_in_an_icefall_folder(corpus, tmp_path, name):
    path = put(tmp_path / "data" / name, gzip.compress(b"icefall's"))
    before = contents(tmp_path)
    output = refused(RECIPE / "prepare.sh", "--corpus-dir", corpus, "--work-dir", tmp_path)
    assert f"{path} would be replaced" in output and "--work-dir" in output
    assert contents(tmp_path) == before


def test_damaged_features_are_made_again_but_a_users_are_kept(work):
    archive = work / "data/fbank/librispeech_feats_test-clean/feats-0.lca"
    whole = archive.read_bytes()
    put(archive, whole[:999])
    extract_corpus(librispeech()(), WorkDir(work), StageOneOptions())
    assert archive.read_bytes() == whole
    put(archive)
    before = contents(work)
    with pytest.raises(UserError, match=r"feats-0\.lca would be replaced"):
        extract_corpus(librispeech()(), WorkDir(work), StageOneOptions())
    assert contents(work) == before


def test_tokens_change_together_and_a_users_files_stay(released):
    script, lang_dir = step("train_tokenizer"), released / "data/lang_given"

    def adopt(path):
        options = script["Options"](tokenizer=released / "data/lang_bpe_30" / path)
        script["train_tokenizer"](librispeech()(), WorkDir(released), options)

    put(lang_dir / "words.txt")
    adopt("bpe.model")
    assert "bpe.model" in names(lang_dir)
    adopt("tokens.txt")
    assert "bpe.model" not in names(lang_dir) and "words.txt" in names(lang_dir)
    for name in ("tokens.txt", "bpe.model"):
        put(lang_dir / name)
        before = contents(lang_dir)
        with pytest.raises(UserError, match=f"{name} would be replaced"):
            adopt("bpe.model")
        assert contents(lang_dir) == before


def test_demo_is_completed_but_an_edit_is_kept(tmp_path):
    class Module:
        corpus = folder = "tiny"

        def write_demo(self, folder):
            put(folder / "a/text", b"a"), put(folder / "b/text", b"b")

    write_demo, folder = step("demo_corpus")["write_demo"], tmp_path / "demo/tiny"
    write_demo(Module(), WorkDir(tmp_path), NoOptions())
    shutil.rmtree(folder / "a")
    write_demo(Module(), WorkDir(tmp_path), NoOptions())
    assert (folder / "a/text").read_bytes() == b"a"
    put(folder / "b/text")
    with pytest.raises(UserError, match="b/text would be replaced"):
        write_demo(Module(), WorkDir(tmp_path), NoOptions())


@pytest.mark.parametrize("name", ["model.safetensors", "tokens.txt", "joiner.onnx"])
def test_export_writes_nothing_into_another_models_folder(checkpoint, tmp_path, name):
    path = put(tmp_path / "theirs" / name)
    flags = ["--checkpoint", checkpoint, "--output", path.parent, "--format", "onnx,safetensors"]
    with pytest.raises(UserError, match=f"{name} would be replaced.*--output"):
        export.main([*map(str, flags)])
    assert contents(path.parent) == {path: b"the user's"}


def test_export_does_not_replace_stage_2_s_tokens(released, checkpoint):
    with pytest.raises(UserError, match=r"tokens\.txt would be replaced"):
        export_model(checkpoint, released / "data/lang_bpe_30", ["safetensors"])


def test_export_removes_its_stale_files_but_not_its_source(released, checkpoint):
    folder = released / "exp/export"
    put(folder / "decoder.int8.onnx"), put(folder / "README.md")
    export_model(checkpoint, folder, ["safetensors"])
    assert names(folder) == ["README.md", "decoder.int8.onnx", "model.safetensors", "tokens.txt"]
    export_model(folder / "model.safetensors", folder, ["onnx"])
    assert {"model.safetensors", "model.onnx"} < set(names(folder))


def test_failed_second_export_leaves_the_first_whole(released, tmp_path, monkeypatch):
    monkeypatch.setattr("sys.dont_write_bytecode", True)  # The limit below would cut it short.
    folder, other = released / "exp/export", unpack(ARCHIVES[1], tmp_path) / "icefall.pt"
    before, limits = contents(folder), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(
        resource.RLIMIT_FSIZE, (1000, limits[1])
    )  # The tokens fit, as on a full disk.
    try:
        with pytest.raises(OSError) as failure:
            export_model(other, folder, ["safetensors"])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert failure.value.filename == str(folder / "model.safetensors")
    assert contents(folder) == before


def test_import_replaces_only_an_earlier_import(real_data, checkpoint, tmp_path):
    theirs = real_data / "zipformer"
    source = Path(shutil.copy(theirs / "exp/pretrained.pt", tmp_path))
    flags = [str(source), "--lang-dir", str(theirs / "data/lang_bpe_40"), "--output"]
    for path in (put(tmp_path / "notes.pt"), source, checkpoint):
        before = path.read_bytes()
        with pytest.raises(UserError, match=f"{path.name} would be replaced.*--output"):
            import_icefall.main([*flags, str(path)])
        assert path.read_bytes() == before
    released = unpack(ARCHIVES[1], tmp_path) / "icefall.pt"
    before = released.read_bytes()
    assert import_icefall.main([*flags, str(released)]) == 0
    assert released.read_bytes() != before and is_own(released, "import-icefall")


def test_audit_keeps_an_edited_ranking(released):
    flags = ["--work-dir", str(released), "--num-workers", "0"]
    assert audit.main(flags) == 0
    ranking = released / "exp/audit.tsv"
    put(ranking, ranking.read_bytes() + b"checked by ear\n")
    with pytest.raises(UserError, match=r"audit\.tsv would be replaced"):
        audit.main(flags)
