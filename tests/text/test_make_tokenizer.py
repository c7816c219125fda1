"""Users' tokenizers, and those made from the training text."""

import io
import json
import random
import sys

import pytest
import sentencepiece
import torch

from nunatak.errors import UserError
from nunatak.text.tokenizer import SPECIAL_SYMBOLS, WORD_START
from nunatak.text.tokenizer.characters import CharTokenizer
from nunatak.text.tokenizer.loading import load_tokenizer, tokenizer_from_state
from nunatak.text.tokenizer.make import (
    TrainingText,
    named_tokenizer,
    read_tokenizer,
    smaller_tokenizers,
)
from nunatak.text.tokenizer.mapped import MappedTokenizer
from nunatak.text.tokenizer.pieces import SentencePieceTokenizer

WORDS = ["the", "then", "hen", "don't", "żółw", "thé", "note", "tent", "e-mail", "little"]
LETTERS = "thendoiwlma'-"


def sentences(words, separator=" "):
    choose = random.Random(0)
    return [separator.join(choose.choices(words, k=choose.randint(1, 5))) for _ in range(80)]


def training_text(texts):
    return TrainingText(lambda: texts, len(texts))


def hugging_face(model, pieces, **steps):
    vocabulary = {piece: i for i, piece in enumerate(dict.fromkeys(pieces))}
    parts = dict.fromkeys(["normalizer", "pre_tokenizer", "post_processor", "decoder"])
    truncation = {"direction": "Right", "max_length": 1, "strategy": "LongestFirst", "stride": 0}
    spec = {"version": "1.0", "added_tokens": [], "truncation": truncation, **parts, **steps}
    return json.dumps(spec | {"model": model | {"vocab": vocabulary}}, ensure_ascii=False).encode()


def bpe(letters, merges, unknown="[UNK]", **steps):
    model = {"type": "BPE", "merges": merges, "unk_token": unknown}
    return hugging_face(model, ["[UNK]", *letters, *map("".join, merges)], **steps)


def foreign_sentencepiece():
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(sentences(WORDS)),
        model_writer=model,
        model_type="bpe",
        vocab_size=45,
        minloglevel=2,
    )
    return model.getvalue()


BYTES = [chr(n) for n in (*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x144))]
BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
METASPACE = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always", "split": True}
BERT = {"clean_text": True, "handle_chinese_chars": True, "strip_accents": None, "lowercase": True}
WORD_PIECE = {"type": "WordPiece", "unk_token": "[UNK]", "continuing_subword_prefix": "##"}
WORD_PIECE |= {"max_input_chars_per_word": 100}
THE = [["t", "h"], ["th", "e"]]
FILES = {  # name: its bytes, and its own split of "then"
    "byte-level.json": (
        lambda: bpe(BYTES, [*THE, ["Ġ", "the"], ["Ã", "©"]], None, pre_tokenizer=BYTE_LEVEL),
        "▁the n",
    ),
    "metaspace.json": (
        lambda: bpe(LETTERS + "▁", [["e", "n"], *THE, ["▁", "th"]], pre_tokenizer=METASPACE),
        "▁th en",  # by the order of the merges, where the longest match is ▁th e n or ▁ the n
    ),
    "unmarked.json": (lambda: bpe(LETTERS, THE, pre_tokenizer={"type": "Whitespace"}), "▁ the n"),
    "wordpiece.json": (
        lambda: hugging_face(
            WORD_PIECE,
            ["[PAD]", "[UNK]", "the", *LETTERS, *(f"##{c}" for c in LETTERS)],
            normalizer={"type": "BertNormalizer", **BERT},
            pre_tokenizer={"type": "BertPreTokenizer"},
        ),
        "▁the n",
    ),
    "spiece.model": (foreign_sentencepiece, "▁then"),
    "tokens.txt": (
        lambda: "".join(f"{s} {i}\r\n" for i, s in enumerate([*LETTERS, "|", "the"])).encode(),
        "▁ the n",
    ),
}


def write(folder, name):
    (folder / name).write_bytes(FILES[name][0]())
    return folder / name


@pytest.mark.parametrize("case", [str.lower, str.upper])
@pytest.mark.parametrize("name", FILES)
def test_a_foreign_tokenizer_writes_the_text_exactly_and_marks_its_words(tmp_path, name, case):
    texts = [case(text) for text in sentences(WORDS)]
    tokenizer = read_tokenizer(write(tmp_path, name), training_text(texts))
    symbols = tokenizer.symbols
    assert tuple(symbols[:3]) == SPECIAL_SYMBOLS and len(set(symbols)) == len(symbols)
    if case is str.lower or name != "byte-level.json":  # that one has capitals of its own
        assert [symbols[i] for i in tokenizer.encode(case("then"))] == case(FILES[name][1]).split()
    tokenizer.save(tmp_path / "lang")
    torch.save(tokenizer.state(), tmp_path / "state.pt")
    stored = tokenizer_from_state(torch.load(tmp_path / "state.pt", weights_only=True))
    copies = [load_tokenizer(tmp_path / "lang"), stored]
    for text in texts:
        ids = tokenizer.encode(text)
        assert min(ids) > tokenizer.unk_id and tokenizer.decode(ids) == text
        assert sum(symbols[i].startswith(WORD_START) for i in ids) == len(text.split())
        assert [copy.encode(text) for copy in copies] == [ids, ids]
    assert tokenizer.decode(tokenizer.encode(case("th中n"))) == case("th⁇n")


def test_ids_are_the_files_own_plus_three_and_decoding_needs_no_library(tmp_path, monkeypatch):
    path = write(tmp_path, "unmarked.json")
    tokenizer = read_tokenizer(path, training_text(["the hen"]))
    vocabulary = json.loads(path.read_bytes())["model"]["vocab"]
    assert tokenizer.vocab_size == 3 + len(vocabulary) + len(WORD_START)
    assert tokenizer.encode("the")[1:] == [3 + vocabulary["the"]]
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    ids = [3 + vocabulary[piece] for piece in ("[UNK]", "the", "n")]
    assert tokenizer_from_state(tokenizer.state()).decode(ids) == "then"


def test_text_without_spaces_gets_no_word_marks(tmp_path):
    steps = {"normalizer": {"type": "BertNormalizer", **BERT}}
    steps["pre_tokenizer"] = {"type": "BertPreTokenizer"}
    path = tmp_path / "tokenizer.json"
    path.write_bytes(hugging_face(WORD_PIECE, ["[UNK]", *"天地人", "##天"], **steps))
    tokenizer = read_tokenizer(path, training_text(["天地", "人天天"]))
    assert not tokenizer.has_words and tokenizer.is_characters
    assert tokenizer.encode("人天天") == [6, 4, 4]


def test_files_that_are_numbered_as_ours_keep_their_ids(tmp_path):
    texts = sentences(WORDS)
    for ours in (SentencePieceTokenizer.train(texts, 40), CharTokenizer.train(texts)):
        path = ours.save(tmp_path / type(ours).__name__)[0]
        assert read_tokenizer(path, training_text(texts)).state() == ours.state()
        capitals = read_tokenizer(path, training_text([text.upper() for text in texts]))
        assert isinstance(capitals, MappedTokenizer)
        assert capitals.decode(capitals.encode("THE ŻÓŁW")) == "THE ŻÓŁW"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("tokenizer.json", None, "no such tokenizer file"),
        ("tokenizer.json", b"", "empty"),
        ("tokenizer.json", b'{\n"model": {', r"tokenizer.json:2: not valid JSON"),
        ("vocab.json", b'{"a": 0}', 'no "model"'),
        ("tokenizer.json", b'{"model": {"type": "New"}}', "not a usable tokenizer"),
        ("bpe.model", b"version https://git-lfs", "not a usable tokenizer"),
        ("tokens.txt", b"a 0\nb\n", "tokens.txt:2: expected a symbol"),
        ("tokens.txt", "天 0\n地 1\ne 2".encode(), r"write only \d+% .* not t "),
    ],
)
def test_bad_files_are_refused_by_name(tmp_path, name, content, message):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=message) as error:
        read_tokenizer(tmp_path / name, training_text(sentences(WORDS)))
    assert str(tmp_path / name) in str(error.value)


CHINESE = [chr(0x4E00 + 7 * n) for n in range(300)]


@pytest.mark.parametrize(
    ("texts", "name"), [(sentences(WORDS), "50"), (sentences(CHINESE, ""), "char")]
)
def test_default_inner_vocabularies_grow_towards_the_final_one(texts, name):
    text = training_text(texts)
    final = named_tokenizer(name, text)
    inner = smaller_tokenizers(final, 2, text)
    assert inner[0].vocab_size < inner[1].vocab_size < final.vocab_size
    for tokenizer, again in zip(inner, smaller_tokenizers(final, 2, text), strict=True):
        assert tokenizer.state() == again.state()  # so ranks agree, and a run resumes
        stored = tokenizer_from_state(tokenizer.state())
        assert [stored.decode(tokenizer.encode(line)) for line in texts] == texts


def test_a_size_that_cannot_hold_the_characters_is_refused():
    with pytest.raises(UserError, match="a number from 7"):
        named_tokenizer("6", training_text(["abc"]))
