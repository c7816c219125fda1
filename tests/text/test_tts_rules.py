import random
import re

import pytest

from nunatak.errors import UserError
from nunatak.text.tokenizer import UNKNOWN_ID, SentencePieceTokenizer
from nunatak.text.tts_rules import basic, english
from nunatak.text.tts_tokenizer import SpokenTokenizer, phonemize


@pytest.mark.parametrize(
    ("text", "spoken"),
    [
        ("Mr. Müller and Dr Who", "mister muller and doctor who"),
        ("He said no. Then St.Paul", "he said no. then saint paul"),
        ("“Well” — it’s\u00a0[so]…", '"well" - it\'s (so)...'),
        ("about 1455,", "about fourteen fifty-five,"),
        ("1900 1905 2005", "nineteen hundred nineteen oh five two thousand five"),
        ("the 1960s", "the nineteen sixties"),
        ("1,455 or 1,2", "one thousand four hundred fifty-five or one,two"),
        ("the 21st and 100th", "the twenty-first and one hundredth"),
        ("$3.50, £1 or $0.01", "three dollars fifty cents, one pound or one cent"),
        ("€2.5 million", "two point five million euros"),
        ("at 7:05 or 10:00", "at seven oh five or ten o'clock"),
        ("-5, 3-4 and .5", "minus five, three-four and point five"),
        ("50% of R&D", "fifty percent of r and d"),
        ("mp3s 007", "mp three s zero zero seven"),
        ("1" * 16, " ".join(["one"] * 16)),
    ],
)
def test_english(text, spoken):
    assert english(text) == spoken


def test_any_text_loses_its_digits_and_is_then_left_alone():
    """Held-out text is normalised in stage 1, and again by synthesis."""
    choose = random.Random(0)
    pieces = [*"0011259 .,:-$£%&é“—", "st", "th", "mr", "co", "s", "00", " million"]
    for _ in range(500):
        text = "".join(choose.choices(pieces, k=choose.randint(0, 12)))
        spoken = english(text)
        assert not re.search("[0-9]", spoken), text
        assert english(spoken) == spoken, text


def test_basic_keeps_other_languages_letters():
    assert basic("  Gru\u0308ße,\tЙ 3 ") == "grüße, й 3"


def test_phonemes_keep_the_punctuation_in_place():
    assert phonemize('read, "two-fold" -- no?', "en-us") == 'ɹˈiːd, "tˈuːfˈoʊld" -- nˈoʊ?'


@pytest.mark.parametrize("voice", ["", "en-us"])
def test_tokens_come_back_from_their_folder_and_from_a_checkpoint(voice, tmp_path):
    learned = SpokenTokenizer.learn(["the cat, #1", "sat."], voice)
    learned.save(tmp_path)
    for tokenizer in (SpokenTokenizer.load(tmp_path), SpokenTokenizer(**learned.state())):
        ids = tokenizer.encode("the cat sat.")
        assert UNKNOWN_ID not in ids and ids == learned.encode("the cat sat.")
        assert tokenizer.decode(ids) == ("ðə kˈæt sˈæt." if voice else "the cat sat.")
        assert tokenizer.unknown_characters("cat? ▁ 猫?") == ["?", "▁", "猫"]


def test_word_pieces_are_refused(tmp_path):
    SentencePieceTokenizer.train(["A CAT SAT"], 20).save(tmp_path)
    with pytest.raises(UserError, match="word pieces"):
        SpokenTokenizer.load(tmp_path)
