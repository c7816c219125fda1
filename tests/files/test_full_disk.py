"""Real full and read-only disks: small file systems in a mount namespace of the test's own."""

import functools
import http.server
import os
import subprocess
import sys
import tarfile
import textwrap
import threading

import pytest

from helpers import decode_command
from nunatak.decoding.graph.build import cached_graph
from nunatak.decoding.lm.train import train_ngram
from nunatak.text.tokenizer.characters import CharTokenizer

pytestmark = pytest.mark.slow

UNSHARE = ["unshare", "--map-root-user", "--mount"]
PRELUDE = """
import os, sys, tempfile
from pathlib import Path
from nunatak.errors import report_errors
disk = Path(sys.argv[1])
with report_errors():
"""
SMALL_DISK = 'mount -t tmpfs -o size=16k none "$0"'
GRAPH = """
from nunatak.decoding.graph.build import cached_graph
from nunatak.text.tokenizer.characters import CharTokenizer
print(cached_graph(CharTokenizer.train(["0123456789 "]), disk.parent / "{}.arpa", disk))
"""
WRITES = {
    "language model": """
        from nunatak.decoding.lm.train import train_ngram
        train_ngram([list(map(str, range(3000)))], 3, disk / "lm.arpa")
    """,
    "graph": GRAPH.format("new"),
    "download": """
        from nunatak.data.download import download
        download(os.environ["SERVER"] + "/corpus.tar", disk / "corpus.tar", None)
    """,
    "unpacking": """
        from nunatak.data.download import Archive, fetch_archive
        url = os.environ["SERVER"] + "/corpus.tar.gz"
        fetch_archive(Archive(url, None, "corpus", "corpus"), disk)
    """,
    "array": """
        import numpy
        from nunatak.files import atomic_write
        with atomic_write(disk / "mel.npy") as file:
            numpy.save(file, numpy.zeros(100_000))
    """,
    "appended line": """
        from nunatak.prepare.demo import append_line
        append_line(disk / "text", "A" * 100_000)
    """,
    "demo audio": """
        import numpy
        from nunatak.prepare.demo import DemoUtterance
        DemoUtterance("dev", 1, 1, (), numpy.zeros(100_000), 16000).save(disk / "a.wav")
    """,
    "quantisation": """
        import numpy, onnx.parser, onnx.numpy_helper
        from nunatak.inference.export.onnx_model import to_int8
        model = onnx.parser.parse_model(
            '<ir_version: 8, opset_import: ["" : 17]> '
            "g (float[1, 300] x) => (float[1, 300] y) { y = MatMul(x, w) }"
        )
        weights = onnx.numpy_helper.from_array(numpy.ones((300, 300), "float32"), "w")
        model.graph.initializer.append(weights)
        from nunatak.files.draft import replacing
        onnx.save_model(model, disk.parent / "model.onnx")
        with replacing(disk) as draft:
            to_int8(disk.parent / "model.onnx", draft / "model.int8.onnx")
    """,
}


@pytest.fixture
def on_disk(tmp_path, need):
    """on_disk(mount, code) runs the code as a command does, with tmp_path/disk mounted so."""
    need(subprocess.run([*UNSHARE, "true"]).returncode == 0, "mount namespaces are not allowed")
    (tmp_path / "disk").mkdir()
    train_ngram([list(map(str, range(300)))], 3, tmp_path / "new.arpa")

    def call(mount, code, **environment):
        script = PRELUDE + textwrap.indent(textwrap.dedent(code), "    ")
        shell = ["sh", "-c", f'{mount} && exec "$1" -c "$2" "$0"']
        return subprocess.run(
            [*UNSHARE, *shell, tmp_path / "disk", sys.executable, script],
            env={**os.environ, "XDG_CACHE_HOME": str(tmp_path / "cache"), **environment},
            capture_output=True,
            text=True,
        )

    return call


@pytest.fixture
def server(tmp_path):
    (tmp_path / "zeros").write_bytes(bytes(100_000))
    for name, mode in (("corpus.tar", "w"), ("corpus.tar.gz", "w:gz")):
        with tarfile.open(tmp_path / name, mode) as tar:
            tar.add(tmp_path / "zeros", "corpus/zeros")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as running:
        threading.Thread(target=running.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{running.server_port}"
        running.shutdown()


@pytest.mark.parametrize("write", WRITES)
def test_a_full_disk_is_named(on_disk, server, tmp_path, write):
    result = on_disk(SMALL_DISK, WRITES[write], SERVER=server)
    message = result.stderr.splitlines()[-1]
    assert message.startswith(f"error: {tmp_path / 'disk'}") and "free space" in message
    assert result.returncode == 1 and "Traceback" not in result.stderr


@pytest.mark.parametrize("size", ["8k", "400k"])
def test_a_full_disk_in_stage_1_is_named(on_disk, corpus, tmp_path, size):
    """The smaller disk is full among the manifests, and the larger among the features."""
    code = f"""
        from nunatak.data.workdir import WorkDir
        from nunatak.prepare.features import extract_corpus
        from nunatak.prepare.manifests import StageOneOptions, prepare_manifests
        from nunatak.recipe.find import find_recipe, load_datamodule
        module, work = load_datamodule(find_recipe("librispeech"))(), WorkDir(disk)
        prepare_manifests(module, Path({str(corpus)!r}), (), work.manifests, StageOneOptions())
        extract_corpus(module, work, StageOneOptions())
    """
    result = on_disk(SMALL_DISK.replace("16k", size), code)
    message = result.stderr.splitlines()[-1]
    assert message.startswith(f"error: {tmp_path / 'disk/data'}") and "free space" in message
    assert result.returncode == 1 and "Traceback" not in result.stderr


def test_a_full_tmpdir_in_tuning_is_named(on_disk, trained_copy, tmp_path):
    """Tuning keeps the model's outputs for dev in a temporary file, which has no name."""
    command = decode_command(trained_copy, "--method", "ctc-beam-search", "--num-workers", "0")
    code = f"os.execv(sys.executable, {list(map(str, command))!r})"
    result = on_disk(SMALL_DISK, code, TMPDIR=str(tmp_path / "disk"))
    message = result.stderr.splitlines()[-1]
    assert message.startswith(f"error: {tmp_path / 'disk'}: ") and "free space" in message
    assert result.returncode == 1 and "Traceback" not in result.stderr


def test_full_standard_output_is_named(on_disk):
    result = on_disk("exec >/dev/full", "print('A', flush=True)", PYTHONUNBUFFERED="")
    assert result.stderr.startswith("error: standard output: No space left") and result.returncode


def test_a_read_only_folder_gives_its_graphs_and_new_ones_go_to_the_cache(on_disk, tmp_path):
    train_ngram([["12", "345"]], 2, tmp_path / "old.arpa")
    tokenizer = CharTokenizer.train(["0123456789 "])
    there = cached_graph(tokenizer, tmp_path / "old.arpa", tmp_path / "disk")
    code = GRAPH.format("old") + GRAPH.format("new")
    result = on_disk('mount --bind -o ro "$0" "$0"', code)
    [built] = (tmp_path / "cache/nunatak/graphs").glob("HLG-*/HLG.fst")
    assert result.stdout.splitlines() == [str(there), str(built.parent)]
