import gc
import logging
import os
import shutil
import signal
import sys
from pathlib import Path

os.environ.setdefault("OMP_NUM_THREADS", "1")  # tests run side by side, and compare bit for bit
os.environ.setdefault("NUMBA_BOUNDSCHECK", "1")  # a bad index in a beam search raises IndexError

import pytest

from helpers import NUNATAK, RECIPE, ROOT, STARTED, run, write_librispeech
from nunatak.files import cache_folder, locked
from nunatak.runtime.ranks.process import STOP_SIGNALS


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests that are marked slow")


def pytest_collection_modifyitems(session, config, items):
    """Slow tests are deselected, not skipped, so that a skip always means a missing dependency."""
    for item in items:
        if "k2_python" in item.fixturenames:
            item.add_marker("slow")
    if config.getoption("--slow"):
        return
    slow = [i for i in items if i.get_closest_marker("slow") and not session.isinitpath(i.path)]
    config.hook.pytest_deselected(items=slow)
    items[:] = [item for item in items if item not in slow]


def pytest_collection_finish():
    gc.freeze()  # Otherwise each full collection walks all of torch again, for 0.2 s.


def unavailable(reason):
    """Skip, except in CI, which must have everything."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


@pytest.fixture(scope="session")
def need():
    return lambda condition, reason: condition or unavailable(reason)


@pytest.fixture(scope="session")
def build_once(tmp_path_factory):
    """build_once(name, build) calls build(folder) once for all parallel test workers."""
    root = tmp_path_factory.getbasetemp()
    root = root.parent if "PYTEST_XDIST_WORKER" in os.environ else root

    def once(name, build):
        with locked(root / f"{name}.lock", wait_seconds=900, busy=f"{name} was never built"):
            if not (root / f"{name}.done").exists():
                shutil.rmtree(root / name, ignore_errors=True)
                build(root / name)
                (root / f"{name}.done").touch()
        return root / name

    return once


@pytest.fixture(scope="session")
def real_data(build_once):
    """Real speech from ../shared/data: a folder for each corpus, and icefall/ and zipformer/."""
    unpack = ROOT.parent / "shared/data/unpack.py"
    if not unpack.is_file():
        unavailable("real speech is not there: it is looked for in ../shared/data")
    archives = ("small", "inputs", "zipformer")
    return build_once("real", lambda folder: run(sys.executable, unpack, folder, *archives))


@pytest.fixture(scope="session")
def real_inputs(real_data):
    """Small files that imitate what users have reported: odd audio, tables, ARPA and hotwords."""
    return real_data / "inputs"


@pytest.fixture(scope="session")
def causal_checkpoint(build_once, real_data):
    """icefall's causal Zipformer for digits, with RNN-T and CTC heads, imported."""
    theirs = real_data / "zipformer"
    source = [theirs / "exp-causal/epoch-1.pt", "--lang-dir", theirs / "data/lang_bpe_40"]
    command = [*NUNATAK, "import-icefall", *source, "--output"]
    return build_once("causal", lambda folder: run(*command, folder / "model.pt")) / "model.pt"


@pytest.fixture(scope="session")
def k2_python():
    if not os.environ.get("NUNATAK_K2_PYTHON"):
        unavailable("NUNATAK_K2_PYTHON names no Python with k2; tools/install_k2.sh makes one")
    return Path(os.environ["NUNATAK_K2_PYTHON"])


@pytest.fixture(scope="session")
def corpus(build_once):
    """A synthetic corpus in LibriSpeech's layout. Copy it before changing it."""
    return build_once("corpus", lambda folder: write_librispeech(folder, train=41, dev=7, test=9))


@pytest.fixture(scope="session")
def prepared(build_once, corpus):
    flags = ["--corpus-dir", corpus, "--vocab-size", 80]
    return build_once("prepared", lambda w: run(RECIPE / "prepare.sh", "--work-dir", w, *flags))


@pytest.fixture
def work(prepared, tmp_path):
    """A work folder of this test's own, prepared from `corpus`."""
    return Path(shutil.copytree(prepared, tmp_path / "work"))


@pytest.fixture(scope="session")
def trained(build_once):
    """A work folder whose model, with an attention decoder, has learned eight words."""

    def build(folder):
        corpus = write_librispeech(folder / "LibriSpeech", train=200, dev=20, test=20)
        flags = [
            "--work-dir",
            folder,
            "--corpus-dir",
            corpus,
            "--config",
            ROOT / "tests/conf/learns.yaml",
        ]
        run(ROOT / "run.sh", *flags, "--units", "bpe", "--vocab-size", 100)

    return build_once("trained", build)


@pytest.fixture
def trained_copy(trained, tmp_path):
    return Path(shutil.copytree(trained, tmp_path / "trained"))


@pytest.fixture
def private_cache(tmp_path, monkeypatch):
    """An empty user cache in tmp_path/cache. Only the compiled beam searches stay shared."""
    compiled = cache_folder("numba")
    compiled.mkdir(parents=True, exist_ok=True)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    cache_folder("").mkdir(parents=True)
    cache_folder("numba").symlink_to(compiled)


@pytest.fixture(autouse=True)
def undo_process_wide_changes():
    """A command that runs in this process installs signal and log handlers."""
    handlers = {number: signal.getsignal(number) for number in STOP_SIGNALS}
    yield
    while STARTED:
        STARTED.pop().kill()
    for number, handler in handlers.items():
        signal.signal(number, handler)
    logger = logging.getLogger("nunatak")
    for handler in logger.handlers:
        handler.close()
    logger.handlers, logger.propagate = [], True
