import random
import re

import pytest

from nunatak.errors import UserError
from nunatak.text.tokenizer.pieces import SentencePieceTokenizer
from nunatak.text.tokenizer.tts import SpokenTokenizer, phonemize
from nunatak.text.tts_rules import basic, english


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
        ("-5, 3-4 and .5", "minus five, three to four and point five"),
        ("50% of R&D", "fifty percent of r and d"),
        ("mp3s 007", "mp three s zero zero seven"),
        ("He is 6 ft.", "he is six feet."),
        ("1 ft. by six ft. in Ft. Worth", "one foot by six feet in fort worth"),
        ("5 ft. 9 in. and 150 lbs", "five feet nine inches and one hundred fifty pounds"),
        ("We let 5 in. It was -3°C", "we let five in. it was minus three degrees celsius"),
        ("Main St. Station, near St. Ives", "main street station, near saint ives"),
        ("Main St.", "main street."),
        ("On Main St. He saw St. Paul's", "on main street. he saw saint paul's"),
        ("Visit St. Louis or 5th St. Market", "visit saint louis or fifth street market"),
        ("the Wall St. Journal, Mount St Helens", "the wall street journal, mount saint helens"),
        ("to st. paul, on main st., then", "to saint paul, on main street, then"),
        ("Ask Dr. Lee of Elm Dr. today", "ask doctor lee of elm drive today"),
        ("On Monday Dr. Lee saw the Dr.", "on monday doctor lee saw the doctor"),
        ("Gen. Lee, next gen. Rev. 2, hon.", "general lee, next gen. rev. two, hon."),
        ("Smith & Co. Ltd. of Co. Cork", "smith and company limited of county cork"),
        (
            "$5m, £2.5BN or $10k",
            "five million dollars, two point five billion pounds or ten thousand dollars",
        ),
        ("$5-10 million, 5 € or $.50", "five to ten million dollars, five euros or fifty cents"),
        ("$5 more for 5m", "five dollars more for five m"),
        ("555-1234", "five five five, one two three four"),
        ("(212) 555-1999", "two one two, five five five, one nine nine nine"),
        ("+44 20 7946", "plus four four, two zero, seven nine four six"),
        ("500-1000 or 20–5", "five hundred to one thousand or twenty to five"),
        ("1914-1918", "nineteen fourteen to nineteen eighteen"),
        ("May 2, 1963 officials", "may two, nineteen sixty-three officials"),
        ("5'11\"", "five foot eleven"),
        ("2020-01-02", "january second, twenty twenty"),
        ("1234 people", "one thousand two hundred thirty-four people"),
        ("the 1984 games, PIN 1984", "the nineteen eighty-four games, pin one nine eight four"),
        ("1/2, 2¾ or 1 2/3", "one half, two and three quarters or one and two thirds"),
        ("9am-5:30 p.m. or 14:00", "nine a m to five thirty p m or fourteen hundred"),
        ("No. 5, v1.2.10, 16:9", "number five, v one point two point ten, sixteen to nine"),
        ("1" * 16, " ".join(["one"] * 16)),
    ],
)
def test_english(text, spoken):
    assert english(text) == spoken == english(spoken)


def test_an_abbreviation_that_its_context_does_not_decide_is_refused():
    with pytest.raises(UserError, match="could be saint or street in `Visit St"):
        english("Visit St. Ives")


def test_any_text_loses_its_digits_and_is_then_left_alone():
    """Held-out text is normalised in stage 1, and again by synthesis."""
    choose = random.Random(0)
    pieces = [*"0011259 .,:-$£%&é“—", "th", "mr", "co", "s", "00", " million", "ft", "/", "m", "½"]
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
        assert learned.unk_id not in ids and ids == learned.encode("the cat sat.")
        assert tokenizer.decode(ids) == ("ðə kˈæt sˈæt." if voice else "the cat sat.")
        assert tokenizer.unknown_characters("cat? ▁ 猫?") == ["?", "▁", "猫"]


def test_word_pieces_are_refused(tmp_path):
    SentencePieceTokenizer.train(["A CAT SAT"], 20).save(tmp_path)
    with pytest.raises(UserError, match="word pieces"):
        SpokenTokenizer.load(tmp_path)
