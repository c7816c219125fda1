"""The language model and the graph that prepare.sh makes."""

import functools
import gzip
import hashlib
import http.server
import runpy
import sys
import threading

import pytest

from helpers import RECIPE, ROOT, WORDS, decode_here, librispeech, refused, run
from nunatak.data.workdir import WorkDir
from nunatak.decoding.graph.build import estimate_build_bytes
from nunatak.decoding.lm.arpa import count_ngrams, read_arpa
from nunatak.decoding.lm.files import find_models
from nunatak.decoding.lm.text import read_lm_text
from nunatak.decoding.lm.train import train_ngram
from nunatak.errors import UserError
from nunatak.files import read_records
from nunatak.text.tokenizer.characters import CharTokenizer
from nunatak.text.tokenizer.pieces import SentencePieceTokenizer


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


def test_annotation_is_dropped_unless_the_tokens_can_write_it(tmp_path):
    (tmp_path / "text").write_text("A [A_B] B\n")
    for letters, words in {"A B": ["A", "B"], "A B [_]": ["A", "[A_B]", "B"]}.items():
        assert list(read_lm_text(tmp_path / "text", str, CharTokenizer.train([letters]))) == [words]


def test_a_wrong_official_model_gives_way_to_the_transcripts_unless_it_was_asked_for(work, mirror):
    url, folder = mirror
    (folder / "3-gram.pruned.3e-7.arpa.gz").write_bytes(gzip.compress(b"something else"))
    assert "MD5" in refused(*stage_2(work, "--official-lm", "3-gram", "--mirror", url))
    step = [sys.executable, ROOT / "local/prepare_lm.py", "--recipe", RECIPE, "--work-dir", work]
    output = run(*step, "--fetch", f"{url}/resources/11/3-gram.pruned.3e-7.arpa.gz#0")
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


def run_here(name, function, work, constants=None, **flags):
    """Run a step of local/ in this process, where its limits can be lowered."""
    step = runpy.run_path(ROOT / f"local/{name}.py")
    step[function].__globals__.update(constants or {})
    step[function](librispeech()(), WorkDir(work), step["Options"](**flags))


def test_none_drops_the_earlier_model_until_one_is_asked_for(work):
    run_here("prepare_lm", "prepare_lm", work, lm="none")
    assert (work / "data/lm/3-gram.arpa").is_file() and find_models(work / "data/lm") is None
    run_here("prepare_lm", "prepare_lm", work)
    assert lm_words(work) == set(WORDS)


def test_decoding_without_a_model(trained_copy):
    run_here("prepare_lm", "prepare_lm", trained_copy, lm="none")
    flags = ["--test-sets", "test-clean", "--num-workers", 0, "--method"]
    assert decode_here(trained_copy, *flags, "ctc-beam-search", "--length-bonus", 0) == 0
    assert "lm" not in read_records(trained_copy / "exp/results.jsonl")[-1]
    assert "needs a language model" in decode_here(trained_copy, *flags, "1best")


def test_more_transcripts_than_the_limit_are_sampled_and_keep_their_stamps(
    work, monkeypatch, caplog
):
    monkeypatch.setattr("nunatak.text.sample.MAX_WORDS", 40)
    made = {path: path.stat().st_mtime_ns for path in work.glob("data/l*/*.*")}
    units = WorkDir(work).remembered()["units"]
    run_here("train_tokenizer", "train_tokenizer", work, units=units, vocab_size=80)
    run_here("prepare_lm", "prepare_lm", work)
    assert made == {path: path.stat().st_mtime_ns for path in made}

    whole = count_ngrams(work / "data/lm/3-gram.arpa")
    (work / "data/lm/3-gram.arpa").unlink()
    caplog.clear()
    run_here("prepare_lm", "prepare_lm", work)
    assert "evenly spread" in caplog.text
    assert count_ngrams(work / "data/lm/3-gram.arpa") < whole / 2


def test_a_graph_that_needs_too_much_memory_is_left_for_later(work, caplog):
    caplog.set_level("INFO")
    run_here("prepare_lm", "prepare_lm", work, {"AUTO_GRAPH_BYTES": 1000}, lm_order=2)
    assert "GB of memory to build" in caplog.text and len(list(work.glob("data/*/HLG-*"))) == 1
    run_here("prepare_lm", "prepare_lm", work, {"AUTO_GRAPH_BYTES": 1000}, lm_order=2, hlg="true")
    assert len(list(work.glob("data/*/HLG-*"))) == 2


def test_long_spellings_raise_the_estimate_of_a_graph_s_memory(tmp_path):
    text = ["DONAUDAMPFSCHIFFFAHRT KAPITAENSMUETZE"]
    train_ngram([text[0].lower().split()], 3, tmp_path / "lm.arpa")
    letters, pieces = CharTokenizer.train(text), SentencePieceTokenizer.train(text, 100)
    by_letters, by_pieces = (
        estimate_build_bytes(t, tmp_path / "lm.arpa") for t in (letters, pieces)
    )
    assert by_letters > 1.5 * by_pieces


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flag", "content"),
    [
        ("--lm-text", ("a " * 1000 + "\n", 21_000)),
        ("--lm-text", ("你好，" * 500 + "\n", 21_000)),
        ("--lm", ("\\data\\\nngram 1=900000000\n", 1)),
    ],
    ids=["words", "characters", "arpa"],
)
def test_input_over_a_limit_is_refused_before_the_first_stage(tmp_path, flag, content):
    (tmp_path / "input").write_bytes(gzip.compress((content[0] * content[1]).encode(), 1))
    flags = ["--work-dir", tmp_path / "work", "--demo", "true", flag, tmp_path / "input"]
    output = refused(RECIPE / "prepare.sh", *flags)
    assert "over the limit" in output and "Stage" not in output


def test_a_text_over_the_limit_yields_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr("nunatak.decoding.lm.text.MAX_WORDS", 4)
    tokenizer, text = CharTokenizer.train(["A B"]), tmp_path / "text"
    text.write_text("<s> A , B </s>\nA B !\n")
    assert list(read_lm_text(text, str, tokenizer)) == [["A", "B"], ["A", "B"]]
    text.write_text("A B\nA B A\n")
    with pytest.raises(UserError, match="over the limit of 4 words"):
        next(read_lm_text(text, str, tokenizer))
