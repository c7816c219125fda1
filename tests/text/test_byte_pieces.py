"""icefall's byte-level and byte-fallback vocabularies, wherever tokens and text meet."""

import random
import shutil

import pytest
import sentencepiece
import torch
from sentencepiece.sentencepiece_model_pb2 import ModelProto

import nunatak
from nunatak.cli import import_icefall
from nunatak.decoding.hypothesis import TimedToken
from nunatak.decoding.search import Progress
from nunatak.decoding.timing.seams import find_seam
from nunatak.decoding.timing.words import words_of_timed
from nunatak.errors import UserError
from nunatak.inference.transcribe.live_text import LiveText
from nunatak.text.tokenizer import SPECIAL_SYMBOLS
from nunatak.text.tokenizer.byte_pieces import bbpe_text, looks_like_bbpe
from nunatak.text.tokenizer.loading import load_tokenizer, tokenizer_from_state
from nunatak.text.tokenizer.make import TrainingText, read_tokenizer
from nunatak.text.tokenizer.pieces import SentencePieceTokenizer
from nunatak.text.words import split_words
from support.byte_models import COMMON, FILES, RARE, train


@pytest.fixture(scope="module", params=FILES)
def model_file(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("lang") / FILES[request.param]
    path.write_bytes(train(request.param))
    return path


@pytest.fixture
def tokenizer(model_file):
    return load_tokenizer(model_file.parent)


def test_byte_letters_are_icefalls():
    assert bbpe_text("四零三") == "ƌľľ ƐľŜ ƋŞĪ"
    assert bbpe_text("a四b  c") == "a ƌľľ b c"


@pytest.mark.parametrize("text", COMMON + RARE)
def test_a_text_comes_back_from_its_tokens(tokenizer, model_file, tmp_path, text):
    theirs = sentencepiece.SentencePieceProcessor(str(model_file))
    tokens = theirs.encode(bbpe_text(text) if model_file.name == "bbpe.model" else text)
    assert (text in RARE) <= any(
        not tokenizer.decode([i]) and tokenizer.letters([i]) for i in tokens
    )
    tokenizer.save(tmp_path / "saved")
    renamed = shutil.copy(model_file, tmp_path / "other.model")
    for each in (
        tokenizer,
        tokenizer_from_state(tokenizer.state()),
        load_tokenizer(tmp_path / "saved"),
        read_tokenizer(renamed, TrainingText(lambda: COMMON + RARE, 7)),
    ):
        assert each.encode(text) == each.encode_many([text])[0] == tokens
        assert each.decode(tokens) == text


@pytest.mark.parametrize("text", ["ŠĪ ŽĒL ĻOTI ŠĶĪVIS", "ƊAN ƘASA ƁAƁI", "ƐŊLISI ƉEVI ƑE"])
def test_an_alphabet_of_the_same_letters_is_not_taken_for_bytes(text):
    tokenizer = SentencePieceTokenizer.train([text] * 5, 40)
    assert not looks_like_bbpe(tokenizer.symbols[3:])
    assert tokenizer_from_state(tokenizer.state()).decode(tokenizer.encode(text)) == text


@pytest.mark.parametrize("piece", ["▁FOUR", "ING", "<0xE5>", "▁ƌľľ"])
def test_word_pieces_without_their_model_are_refused(tmp_path, piece):
    def write(*symbols):
        lines = (f"{symbol} {i}\n" for i, symbol in enumerate([*SPECIAL_SYMBOLS, *symbols]))
        (tmp_path / "tokens.txt").write_text("".join(lines), "utf-8")

    write("A", "<noise>", "#0")
    assert load_tokenizer(tmp_path).encode("A") == [3]
    write("A", piece)
    with pytest.raises(UserError, match=f"tokens.txt has word pieces, such as {piece}.*bpe.model"):
        load_tokenizer(tmp_path)


def timed(tokens):
    return [TimedToken(token, 2 * i, 2 * i + 1, 1 / (1 + i)) for i, token in enumerate(tokens)]


def test_a_character_lasts_from_its_first_byte_to_its_last(tokenizer):
    before, tokens = len(tokenizer.encode("今天很")), tokenizer.encode("今天很冷")
    *_, last = words = words_of_timed(timed(tokens), tokenizer)
    assert [word.text for word in words] == list("今天很冷")
    first = before + (tokenizer.symbols[tokens[before]] == "▁")
    assert first < len(tokens) - 1
    assert (last.start, last.end, last.confidence) == (
        2 * first,
        2 * len(tokens) - 1,
        1 / len(tokens),
    )


@pytest.mark.parametrize("seed", range(5))
def test_a_stream_only_grows_and_agrees_with_its_words_even_on_stray_bytes(tokenizer, seed):
    rng, tokens = random.Random(seed), []
    for _ in range(12):
        tokens += [
            *tokenizer.encode(rng.choice(COMMON + RARE)),
            rng.randrange(3, tokenizer.vocab_size),
        ]
    live, shown = LiveText(tokenizer, 0.04, 1.0), [""]
    for each in timed(tokens):
        live.update(Progress([each], (), each.end))
        shown.append(live.partial(1.0).text)
    assert all(map(str.startswith, shown[1:], shown)) and "\ufffd" not in shown[-1]
    assert shown[-1] == tokenizer.decode(tokens)
    assert [word.text for word in live.partial(1.0).words] == split_words(shown[-1])


def test_no_seam_falls_inside_a_character(tokenizer):
    *head, last = tokenizer.encode("很冷")
    path = torch.tensor([*head, *[0] * 20, last, 0, 0, *tokenizer.encode("今天"), *[0] * 3])
    path = torch.cat([path[:1].repeat(8), path, path[-1:].repeat(8)])
    assert find_seam(path, path, tokenizer) > path.tolist().index(last, 20)


def test_a_repository_of_byte_level_bpe_transcribes_and_streams(real_data, tmp_path):
    """The digits model, with its pieces renamed to the bytes of Chinese digits."""
    theirs, lang = real_data / "zipformer", tmp_path / "repository/data/lang_bbpe_40"
    model = ModelProto.FromString((theirs / "data/lang_bpe_40/bpe.model").read_bytes())
    digits = dict(zip(["▁FOUR", "▁ZERO", "▁THREE"], "四零三", strict=True))
    for piece in model.pieces:
        if piece.piece in digits:
            piece.piece = "▁" + bbpe_text(digits[piece.piece])
    lang.mkdir(parents=True)
    (lang / "bbpe.model").write_bytes(model.SerializeToString())
    shutil.copytree(theirs / "exp-causal", tmp_path / "repository/exp")
    import_icefall.main([str(tmp_path / "repository"), "--output", str(tmp_path / "ours.pt")])
    for chunks in ({}, {"chunk_size": 16}):
        found = nunatak.Recognizer(
            tmp_path / "ours.pt", method="ctc-decoding", **chunks
        ).transcribe(theirs / "wavs/digits-03.flac")
        assert found.text == "四零三 SEVEN"
        assert [word.text for word in found.words] == [*"四零三", "SEVEN"]
