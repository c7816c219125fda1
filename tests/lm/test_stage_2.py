"""The language model and the graph that prepare.sh makes."""

import functools
import gzip
import hashlib
import http.server
import sys
import threading

import pytest

from helpers import RECIPE, ROOT, WORDS, refused, run
from nunatak.errors import UserError
from nunatak.lm.arpa import read_arpa
from nunatak.lm.files import find_models
from nunatak.lm.text import read_lm_text
from nunatak.lm.train import train_ngram
from nunatak.text.tokenizer import CharTokenizer


def stage_2(work, *flags):
    return [RECIPE / "prepare.sh", "--work-dir", work, "--stage", 2, *flags]


def lm_words(work):
    vocabulary = read_arpa(find_models(work / "data/lm").first).vocabulary
    return {word for word in vocabulary if word[0] != "<"}


@pytest.fixture
def mirror(tmp_path):
    """A server on the loopback interface, and its folder."""
    folder = tmp_path / "mirror"
    (folder / "resources/11").mkdir(parents=True)
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", folder / "resources/11"
        server.shutdown()


def test_transcripts_then_text_then_an_arpa_file(work, tmp_path):
    assert lm_words(work) == set(WORDS)
    [lexicon] = work.glob("data/lang_bpe_80/HLG-*/lexicon.txt")
    assert {line.split()[0] for line in lexicon.read_text("utf-8").splitlines()} == set(WORDS)

    text = tmp_path / "my text.txt"
    text.write_text("Open, “sugar”!\r\n\r\n<s> river-horse <UNK> </s>\r\n", "utf-16")
    assert "Building" in run(*stage_2(work, "--lm-text", text))
    assert lm_words(work) == {"OPEN", "SUGAR", "RIVER", "HORSE"}
    again = run(*stage_2(work))  # remembered, and finished
    assert "Training" not in again and "Building" not in again and "HORSE" in lm_words(work)

    assert "not an ARPA file" in refused(*stage_2(work, "--lm", text))
    assert "HORSE" in lm_words(work)
    train_ngram([["apple", "pie"]], 2, tmp_path / "own.arpa.gz")
    assert "letter case" in run(*stage_2(work, "--lm", tmp_path / "own.arpa.gz"))
    assert lm_words(work) == {"apple", "pie"}


def test_bad_flags_are_refused_before_any_stage(work):
    assert "no such file" in refused(*stage_2(work, "--lm-text", "absent.txt"))
    assert "not both" in refused(*stage_2(work, "--lm-text", "a", "--lm", "b"))
    assert "3-gram" in refused(*stage_2(work, "--official-lm", "5-gram"))


def test_text_in_another_script_is_refused(tmp_path):
    (tmp_path / "text").write_text("один два\nA\n", "utf-8")
    with pytest.raises(UserError, match="only 1 of its 3 words"):
        list(read_lm_text(tmp_path / "text", str, CharTokenizer.train(["A B"])))


def test_a_wrong_official_model_gives_way_to_the_transcripts(work, mirror):
    url, folder = mirror
    (folder / "3-gram.pruned.3e-7.arpa.gz").write_bytes(gzip.compress(b"something else"))
    output = run(*stage_2(work, "--official-lm", "3-gram", "--mirror", url))
    assert "MD5" in output and "trained on the transcripts" in output
    assert lm_words(work) == set(WORDS)


def test_published_models_are_fetched_and_used(work, mirror):
    url, folder = mirror
    sources = []
    for order in (3, 4):
        path = folder / f"{order}.arpa.gz"
        train_ngram([["APPLE", "PIE", "OPEN"]], order, path)
        sources.append(
            f"{url}/resources/11/{path.name}#{hashlib.md5(path.read_bytes()).hexdigest()}"
        )
    step = [sys.executable, ROOT / "local/prepare_lm.py", "--recipe", RECIPE, "--work-dir", work]
    run(*step, "--mirror", url, "--fetch", *sources)
    assert find_models(work / "data/lm") == (work / "data/lm/3.arpa.gz", work / "data/lm/4.arpa.gz")
    assert lm_words(work) == {"APPLE", "PIE", "OPEN"}
