"""Text as it is spoken. A checkpoint names its rule, so synthesis repeats what training did."""

import functools
import re
import unicodedata
from collections.abc import Callable
from typing import Any

_PLAIN_MARKS = str.maketrans(
    dict.fromkeys("‘’‚`´ʼ", "'")
    | dict.fromkeys("“”„«»", '"')
    | dict.fromkeys("‐‑‒−", "-")
    | dict.fromkeys("–—―", " - ")
    | dict.fromkeys("\u00ad\u200b\u2060\ufeff", "")
    | {"[": "(", "]": ")", "…": "..."}
)
_PLAIN_LETTERS = str.maketrans({"æ": "ae", "œ": "oe", "ß": "ss", "ø": "o"})
_ABBREVIATIONS = {
    "mr": "mister",
    "mrs": "missus",
    "messrs": "messieurs",
    "dr": "doctor",
    "drs": "doctors",
    "st": "saint",
    "jr": "junior",
    "co": "company",
    "ltd": "limited",
    "esq": "esquire",
    "hon": "honorable",
    "rev": "reverend",
    "capt": "captain",
    "col": "colonel",
    "gen": "general",
    "lt": "lieutenant",
    "maj": "major",
    "sgt": "sergeant",
    "ft": "fort",
    "etc": "et cetera",
    "vs": "versus",
}
_CURRENCIES = {
    "$": ("dollar", "dollars", "cent", "cents"),
    "£": ("pound", "pounds", "penny", "pence"),
    "€": ("euro", "euros", "cent", "cents"),
}
_SIGNS = {"%": " percent", "&": " and ", "+": " plus ", "=": " equals ", "@": " at "}
_WHOLE = r"(?:[0-9]{1,3}(?:,[0-9]{3})+(?![0-9])|[0-9]+)"
_MOST_DIGITS = 15  # A longer number is read digit by digit.


def basic(text: str) -> str:
    """Make the text lower case, with plain quotes, dashes and spaces. It suits any language."""
    return " ".join(unicodedata.normalize("NFC", text).translate(_PLAIN_MARKS).lower().split())


@functools.cache
def _inflect() -> Any:
    import inflect  # This takes seconds, and most text has no digit.

    return inflect.engine()


def _digits(digits: str) -> str:
    return " ".join(_inflect().number_to_words(digit) for digit in digits)


def _whole(number: str) -> str:
    digits = number.replace(",", "")
    if len(digits) > _MOST_DIGITS or digits.startswith("0"):
        return _digits(digits)
    return _inflect().number_to_words(digits, andword="").replace(",", "")


def _in_pairs(first: str, second: str, if_zero: str) -> str:
    """Read a year or a time as two numbers, as in "nineteen oh five"."""
    rest = if_zero if second == "00" else _whole(second).replace("zero", "oh")
    return f"{_whole(str(int(first)))} {rest}"


def _number(whole: str, decimals: str | None) -> str:
    return _whole(whole) + (f" point {_digits(decimals)}" if decimals else "")


def _number_or_year(match: re.Match[str]) -> str:
    whole, decimals, plural = match.groups()
    is_year = not decimals and re.fullmatch("1[1-9][0-9]{2}|20[1-9][0-9]", whole)
    words = _in_pairs(whole[:2], whole[2:], "hundred") if is_year else _number(whole, decimals)
    return _inflect().plural_noun(words) if plural else words


def _money(match: re.Match[str]) -> str:
    sign, whole, decimals, scale = match.groups()
    unit, units, cent, cents = _CURRENCIES[sign]
    if scale or len(decimals or "00") != 2:
        return f"{_number(whole, decimals)}{scale or ''} {units}"
    large = f"{_whole(whole)} {unit if whole == '1' else units}"
    if not (small := (decimals or "").lstrip("0")):
        return large
    change = f"{_whole(small)} {cent if small == '1' else cents}"
    return change if whole == "0" else f"{large} {change}"


_NUMBER_RULES: tuple[tuple[str, Callable[[re.Match[str]], str]], ...] = (
    (r"(?<![^\s(])-(?=[$£€]?\.?[0-9])", lambda _: "minus"),
    (rf"([$£€]) ?({_WHOLE})(?:\.([0-9]+))?( (?:thousand|[mb]illion|trillion)\b)?", _money),
    (r"\b([012]?[0-9]):([0-5][0-9])(?![0-9])", lambda m: _in_pairs(m[1], m[2], "o'clock")),
    (rf"({_WHOLE})(?:st|nd|rd|th)\b", lambda m: _inflect().ordinal(_whole(m[1]))),
    (r"(?<![\w.])\.([0-9]+)", lambda m: f"point {_digits(m[1])}"),
    (rf"({_WHOLE})(?:\.([0-9]+))?((?<=0)s\b)?", _number_or_year),
)


def _apart(say: Callable[[re.Match[str]], str], match: re.Match[str]) -> str:
    """The words for a match, with a space where they would touch others, as in "mp3"."""
    before, after = match.string[: match.start()][-1:], match.string[match.end() :][:1]
    touches = after.isalnum() or (match[0] == "-" and bool(after))
    return (" " if before.isalnum() else "") + say(match) + (" " if touches else "")


def english(text: str) -> str:
    """Apply `basic`, drop accents, and spell out numbers, money, signs and titles."""
    decomposed = unicodedata.normalize("NFD", basic(text).translate(_PLAIN_LETTERS))
    text = unicodedata.normalize("NFC", re.sub("(?<=[a-z])[\u0300-\u036f]+", "", decomposed))
    if re.search("[0-9]", text):
        for pattern, say in _NUMBER_RULES:
            text = re.sub(pattern, functools.partial(_apart, say), text)
    titles = rf"\b({'|'.join(_ABBREVIATIONS)})\.|\b(mrs?|dr)\b"
    text = re.sub(titles, functools.partial(_apart, lambda m: _ABBREVIATIONS[m[1] or m[2]]), text)
    return " ".join(text.translate(str.maketrans(_SIGNS)).split())


TEXT_RULES: dict[str, Callable[[str], str]] = {"basic": basic, "english": english}
