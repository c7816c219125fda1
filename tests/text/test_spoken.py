"""The text rule for models that write digits and punctuation."""

import random

import pytest

from nunatak.text.languages import CODES, language_code
from nunatak.text.spoken import spoken_form


@pytest.mark.parametrize(
    ("language", "written", "spoken"),
    [
        ("en", "Mr. Hall paid $5.", "MISTER HALL PAID FIVE DOLLARS"),
        ("en", "In 1984, 3% & more", "IN NINETEEN EIGHTY FOUR THREE PERCENT AND MORE"),
        ("en", "It's well-known!", "IT'S WELL KNOWN"),
        ("de", "Er hat 21 Äpfel.", "ER HAT EINUNDZWANZIG ÄPFEL"),
        ("zh", "2024年，漲了10.5%。", "二零二四年涨了百分之十点五"),
        ("zh", "10305人和15个", "一万零三百零五人和十五个"),
        (None, "Room 7, please.", "ROOM 7 PLEASE"),
    ],
)
def test_the_written_form_equals_the_spoken(language, written, spoken):
    found = spoken_form(written, language)
    assert (found.replace(" ", "") if language == "zh" else found) == spoken


def test_no_text_fails_in_any_language():
    rng = random.Random(0)
    parts = [*"0123456789", *" .,%$-:/'年", "000", "999999999", "St.", "Dr. ", "th", "٣", "²"]
    for language in sorted({*CODES.values()}) + ["en", "zh"] * 30:
        for _ in range(12):
            text = "".join(rng.choices(parts, k=rng.randrange(12)))
            found = spoken_form(text, language)
            assert found == " ".join(found.split())
            assert language not in ("en", "zh") or not {*found} & {*"0123456789"}


@pytest.mark.parametrize("name", ["zh", "ZH", "Chinese", "mandarin", "zh-CN", "zh_TW", " cmn "])
def test_a_language_has_one_code(name):
    assert language_code(name) == "zh"
