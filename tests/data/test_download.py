"""Downloads, against a server on loopback."""

import hashlib
import io
import os
import tarfile
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from helpers import ROOT, free_port, refused, run
from nunatak.data.download import Archive, fetch_archive
from nunatak.errors import UserError
from nunatak.recipe.find import load_datamodule


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        asked = int(self.headers.get("Range", "bytes=0-")[6:-1])
        server.requests.append((self.path, asked))
        if self.path.endswith("md5sum.txt"):
            self.send_response(200)
            self.end_headers()
            return self.wfile.write(server.checksums.encode())
        start = asked if server.resumes else 0
        if server.data is None or start >= len(server.data):
            return self.send_error(404 if server.data is None else 416)
        self.send_response(206 if start else 200)
        self.send_header("Content-Length", str(len(server.data) - start))
        self.end_headers()
        self.wfile.write(server.data[start:][: server.bytes_per_connection])

    def do_HEAD(self):
        self.send_response(200)
        self.send_header(
            "Content-Length", str(self.server.stated_size or len(self.server.data or ""))
        )
        self.end_headers()

    def log_message(self, *_):
        pass


def archive_of(files, mode="w:gz"):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode=mode) as tar:
        for name, data in files.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(data)
            tar.addfile(entry, io.BytesIO(data))
    return buffer.getvalue()


CONTENT = os.urandom(50_000)


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.resumes, server.bytes_per_connection = [], True, None
        server.stated_size = None
        server.data = archive_of({"top/wav/S1.tar.gz": archive_of({"train/a.wav": CONTENT})})
        server.url = f"http://127.0.0.1:{server.server_port}"
        checksum = hashlib.md5(server.data).hexdigest()
        server.archive = Archive(f"{server.url}/c.tgz", checksum, "top", "corpus", "wav/*.tar.gz")
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def test_broken_connections_are_resumed_and_a_rerun_fetches_nothing(server, tmp_path):
    server.bytes_per_connection = 20_000
    for _ in range(2):
        fetch_archive(server.archive, tmp_path)
    assert [start for _, start in server.requests] == [0, 20_000, 40_000]
    assert (tmp_path / "corpus/wav/train/a.wav").read_bytes() == CONTENT


@pytest.mark.parametrize("resumes", [True, False])
@pytest.mark.parametrize("have", [999, None])
def test_earlier_attempt_is_continued(server, tmp_path, resumes, have):
    server.resumes = resumes
    (tmp_path / "c.tgz.part").write_bytes(server.data[:have])
    (tmp_path / ".c.tgz.unpacking/top/half").mkdir(parents=True)
    fetch_archive(server.archive, tmp_path)
    assert server.requests == [("/c.tgz", have or len(server.data))]
    assert [path.name for path in (tmp_path / "corpus").iterdir()] == ["wav"]


def test_users_folder_in_the_way_is_refused_before_the_download(server, tmp_path):
    (tmp_path / "corpus").mkdir()
    (tmp_path / "corpus/a.wav").write_bytes(b"mine")
    with pytest.raises(UserError, match=r"corpus would be replaced.*--corpus-dir"):
        fetch_archive(server.archive, tmp_path)
    assert not server.requests and (tmp_path / "corpus/a.wav").read_bytes() == b"mine"


def test_server_that_cannot_resume_and_keeps_breaking_is_given_up(server, tmp_path):
    server.resumes, server.bytes_per_connection = False, 999
    with pytest.raises(UserError, match="closed early"):
        fetch_archive(server.archive, tmp_path)


@pytest.mark.parametrize("has_checksum", [True, False])
def test_corrupt_download_is_never_unpacked(server, tmp_path, has_checksum):
    server.data = server.data[:900] + b"flipped" + server.data[907:]
    archive = server.archive if has_checksum else replace(server.archive, md5=None)
    with pytest.raises(UserError, match="MD5" if has_checksum else "cannot be unpacked"):
        fetch_archive(archive, tmp_path)
    assert not (tmp_path / "corpus").exists()


def test_archive_cannot_write_outside_its_folder(server, tmp_path):
    server.data = archive_of({"../../escaped": b"x"})
    with pytest.raises(UserError, match="cannot be unpacked"):
        fetch_archive(replace(server.archive, md5=None), tmp_path / "download")
    assert not (tmp_path / "escaped").exists()


def test_stage_0_fetches_from_the_corpus_home_path(server, tmp_path):
    server.data = archive_of({"free-spoken-digit-dataset-1.0.10/recordings/0_a_0.wav": CONTENT})
    flags = ["--work-dir", tmp_path, "--stop-stage", 0, "--mirror", server.url]
    run(ROOT / "egs/fsdd/ASR/prepare.sh", *flags)
    assert (tmp_path / "download/fsdd/recordings/0_a_0.wav").read_bytes() == CONTENT
    server.data = None
    assert "404" in refused(ROOT / "egs/librispeech/ASR/prepare.sh", *flags, "--size", 100)
    assert server.requests[-1][0] == "/resources/12/train-clean-100.tar.gz"


def test_ljspeech_archive_is_bzip2_and_lands_where_stage_1_looks(server, tmp_path):
    module = load_datamodule(ROOT / "egs/ljspeech/TTS")()
    (archive,) = module.archives(())
    server.data = archive_of({"LJSpeech-1.1/metadata.csv": CONTENT}, "w:bz2")
    fetch_archive(replace(archive, md5=hashlib.md5(server.data).hexdigest()), tmp_path, server.url)
    assert server.requests == [("/data/speech/LJSpeech-1.1.tar.bz2", 0)]
    assert (tmp_path / module.folder / "metadata.csv").read_bytes() == CONTENT


def test_mls_says_what_a_subset_costs_and_checks_the_space_and_the_md5(server, tmp_path):
    server.data = archive_of({"mls_polish_opus/metainfo.txt": CONTENT})
    command = [ROOT / "egs/mls/ASR/prepare.sh", "--work-dir", tmp_path, "--mirror", server.url]
    command += ["--stop-stage", 0, "--language", "polish", "--subset", "10min"]
    server.stated_size = 10**15
    output = refused(*command)
    assert "Downloading 1000000.0 GB" in output and "--subset 10min downloads" in output
    assert "needs about 2000000.0 GB" in output and not server.requests
    server.stated_size, right = None, hashlib.md5(server.data).hexdigest()
    server.checksums = f"{right} mls_polish.tar.gz\r\n{'0' * 32} mls_polish_opus.tar.gz\r\n"
    assert f"MD5 is {right}, not {'0' * 32}" in refused(*command)
    server.checksums = f"{right.upper()}  *./mls_polish_opus.tar.gz\n"
    run(*command)
    assert (tmp_path / "download/mls-polish/mls_polish_opus/metainfo.txt").read_bytes() == CONTENT


def test_offline_message_names_corpus_dir(tmp_path):
    flags = ["--work-dir", tmp_path, "--mirror", f"http://127.0.0.1:{free_port()}"]
    assert "--corpus-dir" in refused(ROOT / "egs/aishell/ASR/prepare.sh", *flags)
