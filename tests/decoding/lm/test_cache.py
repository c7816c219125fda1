"""The cache of a language model's tables."""

import multiprocessing
import os
import random
import time
from pathlib import Path

import numpy as np
import pytest
import torch

from nunatak.decoding.lm import model
from nunatak.decoding.lm.model import LanguageModel
from nunatak.decoding.lm.train import train_ngram
from nunatak.text.tokenizer.characters import CharTokenizer
from nunatak.text.tokenizer.pieces import SentencePieceTokenizer
from support.lm_scores import searched_score

TEXTS = ["AB BA CAB", "BA BA", "CAB AB A", "你 好"]
CHARACTERS = CharTokenizer.train(TEXTS)


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr("nunatak.decoding.lm.cache.MIN_CACHED_BYTES", 1)
    return tmp_path / "cache/nunatak/lm"


@pytest.fixture
def arpa(tmp_path):
    train_ngram(map(str.split, TEXTS), 3, tmp_path / "lm.arpa")
    return tmp_path / "lm.arpa"


@pytest.fixture
def parses(monkeypatch):
    """The files that were parsed."""
    paths, read_arpa = [], model.read_arpa
    monkeypatch.setattr(model, "read_arpa", lambda path: paths.append(path) or read_arpa(path))
    return paths


def contents(value):
    """All that an object holds, with the types, in a form that == compares."""
    if isinstance(value, np.ndarray):
        return value.dtype, value.tolist()
    if isinstance(value, LanguageModel):
        return [contents(field) for table in value.tables for field in table]
    return type(value), value


@pytest.mark.parametrize("units", ["words", "words in pieces", "characters"])
def test_the_second_load_parses_nothing_and_gives_the_same_tables(arpa, parses, units):
    tokenizer = SentencePieceTokenizer.train(TEXTS, 14) if "pieces" in units else CHARACTERS
    if units == "characters":
        train_ngram((list(text.replace(" ", "▁")) for text in TEXTS), 3, arpa)
    first, second = LanguageModel(arpa, tokenizer), LanguageModel(arpa, tokenizer)
    assert contents(first) == contents(second) and parses == [arpa]


def test_a_change_is_noticed_even_at_the_same_size_and_time(arpa, cache):
    before, status = LanguageModel(arpa, CHARACTERS), arpa.stat()
    arpa.write_text(arpa.read_text("utf-8").replace("CAB", "CBA"), "utf-8")
    os.utime(arpa, ns=(status.st_atime_ns, status.st_mtime_ns))
    after = LanguageModel(arpa, CHARACTERS)
    assert searched_score(after, "CBA") == searched_score(before, "CAB")
    assert searched_score(after, "CBA") != searched_score(before, "CBA")
    assert len(list(cache.glob("*.pt"))) == 1


def test_each_tokenizer_has_its_own_entry(arpa, parses):
    lower = CharTokenizer.train(map(str.lower, TEXTS))
    upper_lm, lower_lm = (LanguageModel(arpa, tokenizer) for tokenizer in (CHARACTERS, lower))
    assert searched_score(lower_lm, "cab") == searched_score(upper_lm, "CAB")
    LanguageModel(arpa, CHARACTERS)
    assert len(parses) == 2


def test_a_damaged_entry_never_changes_the_model(arpa, cache, parses):
    wanted = contents(LanguageModel(arpa, CHARACTERS))
    [entry] = cache.glob("*.pt")
    whole, rng = entry.read_bytes(), random.Random(0)
    for trial in range(200):
        damaged = bytearray(whole if trial % 10 else whole[: rng.randrange(1, len(whole))])
        damaged[rng.randrange(len(damaged))] ^= 1 << rng.randrange(8)
        entry.write_bytes(damaged)
        assert contents(LanguageModel(arpa, CHARACTERS)) == wanted
    entry.write_bytes(b"")
    parses.clear()
    for _ in range(2):
        LanguageModel(arpa, CHARACTERS)
    assert len(parses) == 1


def test_an_entry_that_holds_a_pickle_is_not_unpickled(arpa, cache, tmp_path, caplog):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    LanguageModel(arpa, CHARACTERS)
    torch.save({"key": MakesFolder()}, next(cache.glob("*.pt")))
    LanguageModel(arpa, CHARACTERS)
    assert "is damaged" in caplog.text and not (tmp_path / "ran").exists()


def test_a_cache_that_cannot_be_written_is_only_a_warning(arpa, tmp_path, caplog):
    (tmp_path / "cache").write_text("a file in the folder's place")
    assert searched_score(LanguageModel(arpa, CHARACTERS), "AB") < 0
    assert "cannot be written" in caplog.text and str(tmp_path / "cache") in caplog.text


def test_warnings_about_the_file_are_repeated(arpa, caplog, parses):
    arpa.write_text(arpa.read_text("utf-8").replace("ngram 1=9", "ngram 1=8"), "utf-8")
    for _ in range(2):
        LanguageModel(arpa, CHARACTERS)
    assert caplog.text.count("the header promises") == 2 and len(parses) == 1


def test_a_loaded_entry_is_memory_mapped(arpa, cache):
    LanguageModel(arpa, CHARACTERS)
    lm = LanguageModel(arpa, CHARACTERS)
    maps = Path("/proc/self/maps").read_text().splitlines()
    [span] = [line.split()[0] for line in maps if str(cache) in line]
    first, end = (int(address, 16) for address in span.split("-"))
    assert first <= lm.tables.ngrams.nodes.ctypes.data < end


def test_ranks_that_race_parse_once(arpa, cache, tmp_path, monkeypatch):
    def read_slowly(path, read_arpa=model.read_arpa):
        (tmp_path / "parsed").mkdir()  # It fails the second time.
        time.sleep(0.3)
        return read_arpa(path)

    monkeypatch.setattr(model, "read_arpa", read_slowly)
    context = multiprocessing.get_context("fork")
    ranks = [context.Process(target=LanguageModel, args=(arpa, CHARACTERS)) for _ in range(4)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join()
    LanguageModel(arpa, CHARACTERS)
    assert [rank.exitcode for rank in ranks] == [0] * 4
    assert len(list(cache.glob("*.pt"))) == 1
