"""The text rule for scoring a model that writes case, punctuation and digits.

References mostly have the spoken form, so "Mr. Hall paid $5." must equal "MISTER HALL PAID FIVE
DOLLARS". The rule is applied to both sides.
"""

import functools
import re
import unicodedata
from typing import Any

import num2words

from nunatak.text.asr_rules import normalize_text
from nunatak.text.english.abbreviations import expand_abbreviations
from nunatak.text.english.numbers import spell_numbers

_CHINESE = ("zh", "yue")
_DIGITS = "零一二三四五六七八九"
_CHINESE_UNITS = ((10**8, "亿"), (10**4, "万"), (1000, "千"), (100, "百"), (10, "十"))
_MAX_DIGITS = 12  # A longer number is a code.
_SIGNS = str.maketrans({"%": " percent", "&": " and "})


def spoken_form(text: str, language: str | None) -> str:
    """The text in upper case, without punctuation, and with the language's numbers spelled out."""
    text = " ".join(unicodedata.normalize("NFKC", text).split())
    if language == "en":
        text = spell_numbers(expand_abbreviations(text, guesses=True).lower()).translate(_SIGNS)
    elif language in _CHINESE:
        text = _spell_chinese_numbers(_to_simplified().convert(text))
    elif language in num2words.CONVERTER_CLASSES:
        spell = functools.partial(num2words.num2words, lang=language)
        text = re.sub(r"\b(0|[1-9][0-9]{0,8})\b", lambda number: spell(int(number[0])), text)
    return normalize_text(text, "upper", "remove")


def describe_spoken_form(language: str | None) -> str:
    """What `spoken_form` does, for results and the log."""
    steps = ["no case or punctuation"]
    if language in _CHINESE:
        steps.append("simplified characters")
    if language in _CHINESE or language in num2words.CONVERTER_CLASSES:
        steps.append(f"numbers spelled out in {language}")
    return ", ".join(steps)


@functools.cache
def _to_simplified() -> Any:
    import opencc

    return opencc.OpenCC("t2s")


def _chinese_digits(digits: str) -> str:
    return "".join(_DIGITS[int(digit)] for digit in digits)


def _chinese_whole(number: int) -> str:
    for size, unit in _CHINESE_UNITS:
        if number >= size:
            count, rest = divmod(number, size)
            skipped = "零" if 0 < rest < size // 10 else ""
            return _chinese_whole(count) + unit + skipped + (_chinese_whole(rest) if rest else "")
    return _DIGITS[number]


def _spell_chinese_numbers(text: str) -> str:
    def say(match: re.Match[str]) -> str:
        whole, decimals, percent = match[1].replace(",", ""), match[2], match[3]
        is_year = len(match[1]) == 4 and text.startswith("年", match.end())
        if is_year or whole[0] == "0" or len(whole) > _MAX_DIGITS:
            words = _chinese_digits(whole)
        else:
            words = re.sub("^一十", "十", _chinese_whole(int(whole)))
        words += f"点{_chinese_digits(decimals)}" if decimals else ""
        return f"百分之{words}" if percent else words

    return re.sub(r"([0-9]{1,3}(?:,[0-9]{3})+(?![0-9])|[0-9]+)(?:\.([0-9]+))?(%)?", say, text)
