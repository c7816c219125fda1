import gzip
import hashlib
import json
import os
import random
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from nunatak.errors import UserError
from nunatak.files import append_text, remove_unfinished_writes, write_text
from nunatak.files.draft import replacing
from nunatak.files.ownership import LEDGER_NAME, is_own, refuse_foreign, remove_own
from nunatak.prepare.records import write_manifest
from nunatak.runtime.checkpoints.file import save_checkpoint

OLD, NEW = {"a": "old a", "b": "old b", "sub/c": "old c"}, {"a": "new a", "sub/d": "new d"}


def visible(folder):
    paths = (path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
    return {
        str(path): (folder / path).read_text()
        for path in paths
        if not any(part.startswith(".nunatak") for part in path.parts)
    }


def publish(folder, files):
    with replacing(folder, stale=["*", "sub/*"]) as draft:
        for name, text in files.items():
            write_text(draft / name, text)


def test_users_file_is_neither_replaced_nor_removed(tmp_path):
    (path := tmp_path / "tokens.txt").write_text("mine")
    for change in (write_text, append_text):
        with pytest.raises(UserError, match=r"tokens\.txt would be replaced.*Move it away"):
            change(path, "ours")
    write_text(path, "mine")  # The same bytes do no harm, and do not make it ours.
    remove_own(path)
    assert os.listdir(tmp_path) == ["tokens.txt"]
    assert path.read_text() == "mine"


def test_folder_or_dangling_link_is_in_the_way(tmp_path):
    (tmp_path / "folder").mkdir()
    (tmp_path / "link").symlink_to("unmounted")
    with pytest.raises(UserError, match=r"folder would be replaced.*1 more: .*link"):
        refuse_foreign([tmp_path / "free", tmp_path / "folder", tmp_path / "link"])


def test_ownership_survives_a_copy_and_ends_with_an_edit(tmp_path):
    write_text(tmp_path / "one/f", "ours")
    copy = shutil.copytree(tmp_path / "one", tmp_path / "two", copy_function=shutil.copyfile)
    write_text(copy / "f", "next")
    (copy / "f").write_text("mine")  # of the same size
    with pytest.raises(UserError, match="edited since"):
        write_text(copy / "f", "last")
    write_text(copy / "f", "last", overwrite=True)
    remove_own(copy / "f")
    assert visible(copy) == {}


def test_folder_that_is_made_again_forgets_its_files(tmp_path):
    write_text(tmp_path / "out/f", "ours")
    assert is_own(tmp_path / "out/f")
    shutil.rmtree(tmp_path / "out")
    write_text(tmp_path / "out/g", "other")
    (tmp_path / "out/f").write_text("ours")
    assert not is_own(tmp_path / "out/f")


def test_one_command_does_not_replace_anothers_file(tmp_path):
    write_text(tmp_path / "tokens.txt", "stage 2's")
    with pytest.raises(UserError, match="nunatak export did not write it"):
        write_text(tmp_path / "tokens.txt", "another model's", by="export")


def test_log_stays_ours_as_it_grows_and_is_rewound(tmp_path):
    log = tmp_path / "log"
    for _ in range(2):
        append_text(log, "1\n")
        append_text(log, "2\n")
        write_text(log, "0\n")
    append_text(log, "3\n")
    assert log.read_text() == "0\n3\n"
    log.write_text("a longer text of the user's")
    assert not is_own(log)


def test_torn_ledger_and_parallel_writers_lose_no_entry(tmp_path):
    (tmp_path / LEDGER_NAME).write_text('{"name": "f", "si')
    paths = [tmp_path / str(number) for number in range(40)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda path: write_text(path, path.name), paths))
    assert all(map(is_own, paths))


def test_jobs_that_replace_the_same_files_refuse_and_mix_nothing(tmp_path):
    def job(number):
        write_text(tmp_path / "report", str(number))
        with replacing(tmp_path) as draft:
            write_text(draft / "a", str(number)), write_text(draft / "b", str(number))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(job, range(24)))
    assert visible(tmp_path)["a"] == visible(tmp_path)["b"]


def test_only_our_temporary_files_are_cleared(tmp_path):
    for name in (".draft.tmp", ".epoch-1.pt.0a1b2c3d.tmp"):
        (tmp_path / name).write_text("x")
    remove_unfinished_writes(tmp_path)
    assert os.listdir(tmp_path) == [".draft.tmp"]


def test_checkpoints_and_manifests_are_known_by_their_content(tmp_path):
    save_checkpoint(tmp_path / "trained.pt", {"model": {}, "identity": {}})
    save_checkpoint(tmp_path / "imported.pt", {"model": {}})
    torch.save({"model": {}}, tmp_path / "icefall.pt")
    write_manifest(tmp_path / "ours.jsonl.gz", [{"id": "a"}])
    with gzip.open(tmp_path / "lhotse.jsonl.gz", "wt") as file:
        file.write('{"id": "a"}\n')
    paths = sorted(tmp_path.iterdir())
    assert [p.name for p in paths if is_own(p)] == ["imported.pt", "ours.jsonl.gz", "trained.pt"]
    assert [p.name for p in paths if is_own(p, "import-icefall")] == ["imported.pt"]


def test_released_ledger_of_transcribe_counts(tmp_path):
    entry = {"name": "a.txt", "sha256": hashlib.sha256(b"ours").hexdigest()}
    (tmp_path / ".nunatak-transcribed.jsonl").write_text(json.dumps(entry) + "\n")
    for text in ("ours", "edited"):
        (tmp_path / "a.txt").write_text(text)
        assert is_own(tmp_path / "a.txt", "transcribe") == (text == "ours")


def test_replacing_removes_our_stale_files_and_keeps_the_users(tmp_path):
    publish(tmp_path, OLD)
    (tmp_path / "notes").write_text("mine")
    publish(tmp_path, NEW)
    assert visible(tmp_path) == NEW | {"notes": "mine"}
    with pytest.raises(UserError, match="notes would be replaced"):
        publish(tmp_path, OLD | {"notes": "ours"})
    assert visible(tmp_path) == NEW | {"notes": "mine"}


def fail_at_rename(monkeypatch, number, fail):
    rename, calls = os.rename, iter(range(99))
    monkeypatch.setattr(os, "rename", lambda *a: fail() if next(calls) == number else rename(*a))


@pytest.mark.parametrize("number", range(1, 6))
def test_interrupted_replacing_leaves_the_old_files(tmp_path, monkeypatch, number):
    publish(tmp_path, OLD)
    fail_at_rename(monkeypatch, number, lambda: signal.default_int_handler(0, None))
    with pytest.raises(KeyboardInterrupt):
        publish(tmp_path, NEW)
    assert visible(tmp_path) == OLD


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("number", range(1, 6))
def test_killed_replacing_mixes_nothing_and_the_rerun_restores_all(tmp_path, monkeypatch, number):
    publish(tmp_path, OLD)
    if (child := os.fork()) == 0:
        fail_at_rename(monkeypatch, number, lambda: os._exit(9))
        publish(tmp_path, NEW)
        os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 9
    left = visible(tmp_path).items()
    assert left <= OLD.items() or left <= NEW.items()
    with replacing(tmp_path):
        assert visible(tmp_path) == OLD
    publish(tmp_path, NEW)
    assert visible(tmp_path) == NEW
    assert sorted(os.listdir(tmp_path)) == [LEDGER_NAME, "a", "sub"]


def test_no_sequence_of_writes_loses_a_users_file(tmp_path):
    rng, model, users = random.Random(0), {}, set()
    for step in range(80):
        name, text, action = rng.choice("abcd"), str(step), rng.randrange(5)
        if action == 0:
            (tmp_path / name).write_text(f"mine {text}")
            model[name], users = f"mine {text}", users | {name}
        elif action == 1:
            (tmp_path / name).unlink(missing_ok=True)
            model.pop(name, None)
            users.discard(name)
        elif name in users:
            with pytest.raises(UserError):
                publish(tmp_path, {name: text})
        elif action == 2:
            publish(tmp_path, {name: text})
            model = {user: model[user] for user in users} | {name: text}
        else:
            write_text(tmp_path / name, text)
            model[name] = text
        assert visible(tmp_path) == model
