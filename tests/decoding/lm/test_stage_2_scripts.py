"""Stage 2 on text that mixes scripts, and on what the first release made of such text."""

import runpy
import shutil

import pytest

from helpers import ROOT
from nunatak.data.workdir import WorkDir
from nunatak.decoding.lm.arpa import read_arpa
from nunatak.decoding.lm.train import train_ngram
from nunatak.files import Stamp, content_hash, digest
from nunatak.text.sample import Transcripts
from nunatak.text.tokenizer import SPECIAL_SYMBOLS
from nunatak.text.tokenizer.characters import CharTokenizer
from nunatak.text.tokenizer.loading import load_tokenizer


def stage_2(work, texts, **flags):
    """Run both steps on these transcripts, and return the LM's words."""
    for name, options in (("train_tokenizer", {"units": "auto", **flags}), ("prepare_lm", {})):
        script = runpy.run_path(ROOT / f"local/{name}.py")
        step = script[name]
        step.__globals__["training_texts"] = lambda *_: Transcripts(lambda: iter(texts))
        step.__globals__["training_indexes"] = lambda *_: []
        step(None, work, script["Options"](**options))
    return {word for word in read_arpa(work.data / "lm/3-gram.arpa").vocabulary if word[0] != "<"}


def as_first_released(work, texts):
    """Write the characters and the LM that the first release made, and return its graph's name."""
    characters = sorted(set("".join(texts).replace(" ", "▁")))
    tokenizer, lang_dir = CharTokenizer([*SPECIAL_SYMBOLS, *characters]), work.data / "lang_char"
    Stamp(lang_dir / ".tokens.done", texts).write(tokenizer.save(lang_dir))
    arpa = work.data / "lm/3-gram.arpa"
    train_ngram(map(str.split if "▁" in characters else list, texts), 3, arpa)
    Stamp(arpa.with_name(".3-gram.arpa.done"), texts, tokenizer.state()).write([arpa])
    return f"HLG-{digest(1, tokenizer.state(), content_hash(arpa))}"


@pytest.mark.parametrize(
    ("texts", "words", "was_misread"),
    [
        (["今天很好", "天气好"], "今 天 很 好 气", False),
        (["今天A股", "天气好"], "今 天 A 股 气 好", False),
        (["ที่นี่"], "ท ี ่ น", False),
        (["GOOD NIGHT", "GO"], "GOOD NIGHT GO", False),
        (["今天 很好", "天气好"], "今 天 很 好 气", True),
        (["播放GOOD NIGHT", "很好"], "播 放 GOOD NIGHT 很 好", True),
        (["我用IPHONE", "很好"], "我 用 IPHONE 很 好", True),
    ],
)
def test_only_a_misread_model_is_made_again(tmp_path, caplog, texts, words, was_misread):
    work = WorkDir(tmp_path)
    graph = as_first_released(work, texts)
    tokens = load_tokenizer(work.data / "lang_char").state()
    assert stage_2(work, texts, units="char") == set(words.split())
    assert ("wrong word boundaries" in caplog.text) == was_misread
    assert (work.lang_dir() / graph).is_dir() != was_misread
    assert load_tokenizer(work.lang_dir()).state() == tokens
    caplog.clear()
    stage_2(work, texts, units="char")
    assert "made again" not in caplog.text


def test_mostly_english_gets_pieces_unless_its_characters_do_not_fit(tmp_path):
    texts, work = ["HE SAID 你好 TO THE OTHER ONE", "THEN你好吗"] * 5, WorkDir(tmp_path)
    words = {"HE", "SAID", "TO", "THE", "OTHER", "ONE", "THEN", *"你好吗"}
    assert stage_2(work, texts, vocab_size=60) == words
    symbols = load_tokenizer(work.lang_dir()).symbols
    assert "▁SAID" in symbols and [symbol for symbol in symbols if "你" in symbol] == ["你"]
    shutil.rmtree(work.data)
    assert stage_2(work, texts, vocab_size=15) == words
    assert work.lang_dir().name == "lang_char"
