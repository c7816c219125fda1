"""Chinese and Latin words in one text, through every search and every kind of tokenizer."""

import random

import pytest
import torch

from nunatak.decoding.ctc.alignment import align_words
from nunatak.decoding.ctc.prefix_beam import BeamSearch
from nunatak.decoding.graph.options import GraphOptions
from nunatak.decoding.graph.search import open_graph_search
from nunatak.decoding.lm.hotwords import Hotwords
from nunatak.decoding.lm.model import LanguageModel
from nunatak.decoding.lm.text import read_lm_text
from nunatak.decoding.lm.train import train_ngram
from nunatak.decoding.timing.seams import find_seam, join_at_seams
from nunatak.inference.transcribe.transcript import Transcript, Word
from nunatak.text.tokenizer import SPECIAL_SYMBOLS
from nunatak.text.tokenizer.characters import CharTokenizer
from nunatak.text.tokenizer.make import TrainingText, read_tokenizer
from nunatak.text.tokenizer.pieces import SentencePieceTokenizer
from nunatak.text.words import split_words
from support.lm_scores import oracle

SEGMENTED = ["今天 天气 很 好", "播放 GOOD NIGHT 这 首 歌", "GOOD 天气", "今天 播放 GO", "NIGHT GO"]
TEXTS = ["今天天气很好", "播放GOOD NIGHT这首歌", "GOOD 天气", "今天播放 GO", "NIGHT GO"]
# Checkpoints that were trained on segmented text write these spaces.
SPOKEN = [*TEXTS, "今天 天气 很 好", "今 天 天 气", "播放 GOOD NIGHT 这首歌", "很好GO"]
KINDS = ["letters", "no space", "pieces", "long pieces", "mapped"]


@pytest.fixture(scope="module", params=KINDS)
def tokenizer(request, tmp_path_factory):
    if request.param == "letters":
        return CharTokenizer.train(TEXTS)
    if request.param == "no space":
        return CharTokenizer.train(text.replace(" ", "") for text in TEXTS)
    if request.param == "mapped":
        path = tmp_path_factory.mktemp("mapped") / "tokens.txt"
        pieces = ["▁GOOD", "▁NI", "GHT", "天气", "▁今天", *(f"▁{c}" for c in "天气很好播这")]
        pieces += sorted(set("".join(TEXTS)) - {" "})
        path.write_text("".join(f"{piece} {i}\n" for i, piece in enumerate(pieces)), "utf-8")
        return read_tokenizer(path, TrainingText(lambda: TEXTS, len(TEXTS)))
    return SentencePieceTokenizer.train(TEXTS * 5, 36, within_words=request.param == "pieces")


@pytest.fixture(params=["by the rule", "segmented"])
def arpa(request, tokenizer, tmp_path):
    """Stage 2's model, or one from elsewhere that has words of several characters."""
    sentences = [split_words(text) for text in TEXTS]
    if request.param == "segmented":
        sentences = [text.split() for text in SEGMENTED * 9] + sentences
    train_ngram(sentences, 3, tmp_path / "lm.arpa")
    return tmp_path / "lm.arpa"


def speak(tokenizer, text):
    """(1, frames, tokens) log-probabilities and their length, with three frames for each token."""
    frames = [frame for token in tokenizer.encode_verbatim(text) for frame in (token, token, 0)]
    logits = 30.0 * torch.eye(tokenizer.vocab_size)[frames]
    return logits.log_softmax(-1)[None], torch.tensor([len(frames)])


def written(tokenizer, text):
    return text if tokenizer.has_words else text.replace(" ", "")


def test_the_beam_search_scores_the_models_own_words(tokenizer, arpa):
    lm = LanguageModel(arpa, tokenizer)
    search = BeamSearch(tokenizer, lm=lm, beam_size=16, lm_scale=1)
    for text in SPOKEN:
        [[found]] = search(*speak(tokenizer, text))
        assert found.text == written(tokenizer, text)
        words = oracle(lm).split(found.tokens)
        assert split_words(" ".join(words)) == split_words(text)
        assert found.lm_score == pytest.approx(oracle(lm).score(words), abs=1e-3), text


def test_an_unknown_latin_word_is_one_word(tokenizer, arpa):
    lm = LanguageModel(arpa, tokenizer)
    [[found]] = BeamSearch(tokenizer, lm=lm, lm_scale=1)(*speak(tokenizer, "很DOT好"))
    assert found.lm_score == pytest.approx(oracle(lm).score(["很", "DOT", "好"]), abs=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["1best", "nbest-rescoring", "whole-lattice-rescoring"])
def test_a_graph_has_a_path_for_any_spacing(tokenizer, arpa, method, request, tmp_path):
    search = open_graph_search(
        method,
        tokenizer,
        arpa=arpa,
        cache_dir=tmp_path,
        k2_python=None if method == "1best" else request.getfixturevalue("k2_python"),
        options=GraphOptions(lm_scale=1),
    )
    lm = LanguageModel(arpa, tokenizer)
    for text in SPOKEN:
        found = search(*speak(tokenizer, text))[0][0]
        assert (found.text, found.fallback) == (written(tokenizer, text), False)
        assert found.am_score > -0.01, text
        # A graph may back off where it need not, so its score can be higher.
        assert found.lm_score > oracle(lm).score(oracle(lm).split(found.tokens)) - 1e-2, text
    search.close()


@pytest.mark.parametrize("kind", ["letters", "long pieces"])
def test_a_model_of_chinese_characters_alone(kind, tmp_path):
    tokenizer = CharTokenizer.train(TEXTS)
    if kind == "long pieces":
        tokenizer = SentencePieceTokenizer.train(TEXTS * 5, 50)
        assert len(tokenizer.encode("今天天气很好")) < 4
    train_ngram([list("今天天气很好"), list("天气好")] * 9, 3, tmp_path / "lm.arpa")
    lm = LanguageModel(tmp_path / "lm.arpa", tokenizer)
    graph = open_graph_search("1best", tokenizer, arpa=tmp_path / "lm.arpa", cache_dir=tmp_path)
    for search in (graph, BeamSearch(tokenizer, lm=lm)):
        for text in ("今天天气很好", "今天 天气很好"):
            [[found]] = search(*speak(tokenizer, text))
            assert (found.text, found.am_score > -0.01) == (text, True)
            expected = oracle(lm).score(list("今天天气很好"))
            assert found.lm_score == pytest.approx(expected, abs=1e-2)


def test_hotwords_match_whole_words_wherever_the_spaces_are(tokenizer):
    boosts = {"天气": 2.0, "天": 0.25, "GO": 1.0, "放GO": 0.5, "GOOD NIGHT这": 3.0}
    search = BeamSearch(tokenizer, hotwords=Hotwords(boosts, tokenizer))
    rng = random.Random(0)
    for _ in range(40):
        parts = rng.choices(
            ["天", "气", "天气", "好", "放", "GO", "GOOD NIGHT", "这", " ", " "], k=7
        )
        text = " ".join("".join(parts).split()) or "好"
        words, expected = split_words(written(tokenizer, text)), 0
        for phrase, boost in boosts.items():
            run = split_words(written(tokenizer, phrase))
            count = sum(words[i : i + len(run)] == run for i in range(len(words)))
            expected += count * boost * len(tokenizer.encode(phrase))
        [[found]] = search(*speak(tokenizer, text))
        assert found.score - found.am_score == pytest.approx(expected, abs=1e-3), text


def test_each_word_gets_a_time(tokenizer):
    for text in SPOKEN:
        [words] = align_words(*speak(tokenizer, text), [tokenizer.encode_verbatim(text)], tokenizer)
        assert [word.text for word in words] == split_words(written(tokenizer, text))
        assert all(word.start < word.end for word in words)
        assert [word.start for word in words] == sorted(word.start for word in words)


def test_a_combining_mark_is_timed_with_its_letter():
    tokenizer = CharTokenizer.train(["ที่นำ"])
    [words] = align_words(*speak(tokenizer, "ที่นำ"), [tokenizer.encode("ที่นำ")], tokenizer)
    assert [(word.text, word.start, word.end) for word in words] == [("ที่", 0, 8), ("นำ", 9, 14)]


def test_lm_text_is_split_by_script(tokenizer, tmp_path):
    (tmp_path / "text").write_text("播放good night，这首歌。\n今天 天气ＧＯ\n", "utf-8")
    assert list(read_lm_text(tmp_path / "text", str, tokenizer)) == [
        ["播", "放", "GOOD", "NIGHT", "这", "首", "歌"],
        ["今", "天", "天", "气", "GO"],
    ]


@pytest.mark.parametrize("space", [["▁"], []])
@pytest.mark.parametrize("path", ["..A......A..天.", "..天......่..天."])
def test_a_seam_takes_a_shorter_pause_rather_than_part_a_word(space, path):
    tokenizer = CharTokenizer([*SPECIAL_SYMBOLS, "A", "天", "่", *space])
    tokens = torch.tensor([".__A天่".index(c) for c in path])
    assert find_seam(tokens, tokens, tokenizer) == 11


def test_texts_are_joined_across_seams():
    texts = ["今天", "", "好", "GOOD", "NIGHT"]
    assert join_at_seams(texts, CharTokenizer.train(TEXTS)) == "今天好 GOOD NIGHT"
    assert join_at_seams(texts, CharTokenizer.train(["今天"])) == "今天好GOODNIGHT"


def test_subtitles_keep_the_texts_spaces_and_count_chinese_twice():
    text = "播放GOOD NIGHT 这首歌" + "好" * 12
    words = tuple(Word(word, i / 10, i / 10 + 0.1, 1) for i, word in enumerate(split_words(text)))
    lines = Transcript(None, text, 9.0, words).to_srt().splitlines()
    assert lines[2::4] == ["播放GOOD NIGHT 这首歌" + "好" * 10, "好好"]
