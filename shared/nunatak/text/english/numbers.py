"""Spells out numbers, with the money, units, dates and times that they are part of."""

import functools
import re
import unicodedata
from collections.abc import Callable
from typing import Any

_CURRENCIES = {
    "$": ("dollar", "dollars", "cent", "cents"),
    "£": ("pound", "pounds", "penny", "pence"),
    "€": ("euro", "euros", "cent", "cents"),
}
_SCALES = (
    dict.fromkeys(("k", "thousand"), "thousand")
    | dict.fromkeys(("m", "mm", "mn", "mln", "mil", "million"), "million")
    | dict.fromkeys(("b", "bn", "bln", "billion"), "billion")
    | dict.fromkeys(("t", "tn", "trillion"), "trillion")
)
# A letter with several meanings, such as the m of 5m, is left for the voice to say as a letter.
_UNITS = {
    "ft": ("foot", "feet"),
    "sq ft": ("square foot", "square feet"),
    "in.": ("inch", "inches"),
    "yd": ("yard", "yards"),
    "mi": ("mile", "miles"),
    "mph": ("mile per hour", "miles per hour"),
    "lb": ("pound", "pounds"),
    "oz": ("ounce", "ounces"),
    "mm": ("millimeter", "millimeters"),
    "cm": ("centimeter", "centimeters"),
    "km": ("kilometer", "kilometers"),
    "km/h": ("kilometer per hour", "kilometers per hour"),
    "mg": ("milligram", "milligrams"),
    "kg": ("kilogram", "kilograms"),
    "ml": ("milliliter", "milliliters"),
    "hr": ("hour", "hours"),
    "min": ("minute", "minutes"),
    "sec": ("second", "seconds"),
    "°": ("degree", "degrees"),
    "°c": ("degree celsius", "degrees celsius"),
    "°f": ("degree fahrenheit", "degrees fahrenheit"),
}
_MONTHS = (
    *("january", "february", "march", "april", "may", "june", "july", "august", "september"),
    *("october", "november", "december"),
)
_WHOLE = r"(?:[0-9]{1,3}(?:,[0-9]{3})+(?![0-9])|[0-9]+)"
_AMOUNT = rf"({_WHOLE})(?:\.([0-9]+))?"
_SCALE = rf"(?:(?: ?({'|'.join(n for n in _SCALES if len(n) > 1)})|([kmbt]))(?![a-z]))?"
_UNIT = "|".join(sorted(_UNITS.keys() - {"in."}, key=lambda unit: (-len(unit), unit)))
_START, _END = r"(?<![0-9])(?<![0-9][-.,/:])", r"(?![0-9]|[-.,/:][0-9])"  # of a group of numbers
_MAX_DIGITS = 15  # A longer number is read digit by digit.
# 1234 is a count before a plural, unless a word such as `in` makes it a year.
_COUNTED = re.compile(
    r" ?%| (?:people|men|women|children|feet|percent|(?!(?:wa|ha|hi|thi|it|doe)s\b)[a-z]{2,}s)\b"
)
_BEFORE_A_YEAR = re.compile(
    rf"\b(?:in|the|since|until|by|from|year|early|late|his|her|its|their|{'|'.join(_MONTHS)})"
    r"(?: [0-9]{1,2},| [a-z-]+(?:st|nd|rd|th),)? $"
)


@functools.cache
def _inflect() -> Any:
    import inflect  # This takes seconds, and most text has no digit.

    return inflect.engine()


def _digits(digits: str) -> str:
    return " ".join(_inflect().number_to_words(digit) for digit in digits)


def _whole(number: str) -> str:
    digits = number.replace(",", "")
    if len(digits) > _MAX_DIGITS or digits.startswith("0"):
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
    if is_year and _COUNTED.match(match.string, match.end()):
        is_year = _BEFORE_A_YEAR.search(match.string[max(0, match.start() - 30) : match.start()])
    words = _in_pairs(whole[:2], whole[2:], "hundred") if is_year else _number(whole, decimals)
    return _inflect().plural_noun(words) if plural else words


def _money(match: re.Match[str]) -> str:
    sign, least, least_decimals, whole, decimals, scale, letter = match.groups()
    unit, units, cent, cents = _CURRENCIES[sign]
    if least or scale or letter or len(decimals or "00") != 2:
        words = [_number(least, least_decimals), "to"] if least else []
        words += [_number(whole, decimals), _SCALES.get(scale or letter, ""), units]
        return " ".join(filter(None, words))
    large = f"{_whole(whole)} {unit if whole == '1' else units}"
    if not (small := (decimals or "").lstrip("0")):
        return large
    change = f"{_whole(small)} {cent if small == '1' else cents}"
    return change if whole == "0" else f"{large} {change}"


def _unit(match: re.Match[str]) -> str:
    """The unit after a number. Its point goes, unless it also ends the text."""
    number, unit, point = match.groups()
    name = _UNITS[unit or "in."][number not in ("1", "one")]
    return f"{number} {name}" + ("." if point and match.end() == len(match.string) else "")


def _in_groups(match: re.Match[str]) -> str:
    """A telephone number or a code, digit by digit."""
    return ", ".join(map(_digits, re.findall("[0-9]+", match[0])))


def _date(match: re.Match[str]) -> str:
    day = _inflect().ordinal(_whole(match[3].lstrip("0")))
    return f"{_MONTHS[int(match[2]) - 1]} {day}, {match[1]}"


def _fraction(match: re.Match[str]) -> str:
    whole, top, bottom = match.groups()
    if int(top) >= int(bottom):
        return match[0]
    part = {"2": "half", "4": "quarter"}.get(bottom) or _inflect().ordinal(_whole(bottom))
    return (f"{_whole(whole)} and " if whole else "") + f"{_whole(top)} {part}{'s' * (top != '1')}"


def _time(match: re.Match[str]) -> str:
    hours, minutes, half = match.groups()
    if not half:
        return _in_pairs(hours, minutes, "hundred" if int(hours) > 12 else "o'clock")
    return f"{_in_pairs(hours, minutes or '00', '').strip()} {half} m"


_Say = Callable[[re.Match[str]], str]
# An earlier rule may leave digits for a later one.
_RULES: tuple[tuple[str, _Say], ...] = (
    ("[¼-¾⅓-⅞]", lambda m: unicodedata.normalize("NFKC", m[0]).replace("⁄", "/")),
    (r"(?<![^\s(])-(?=[$£€]?\.?[0-9])", lambda _: "minus"),
    (r"(?:\bno\. ?|#)(?=[0-9])", lambda _: "number"),
    (rf"{_START}([0-9]{{4}})-(0[1-9]|1[0-2])-(0[1-9]|[12][0-9]|3[01]){_END}", _date),
    # Telephone numbers: +44 20 7946 0958, (212) 555-1234, 212.555.1234, 555-1234 but not 500-1000.
    (r"(?<=\+)[0-9]{1,3}(?:[ -]\(?[0-9]{1,8}\)?){2,}", _in_groups),
    (r"(?:\([0-9]{3}\) ?|\b[0-9]{3}[ .])[0-9]{3}[ .-][0-9]{4}\b", _in_groups),
    (rf"(?<![$£€]){_START}(?![0-9][05]0-[0-9]{{2}}00)[0-9]{{3}}-[0-9]{{4}}{_END}", _in_groups),
    (rf"{_START}[0-9]+(?:-[0-9]+){{2,}}", _in_groups),
    (
        r"\b((?:pin|code|zip|extension|call|dial)(?: is|:)? )([0-9]{3,})\b(?![.,][0-9])",
        lambda m: m[1] + _digits(m[2]),
    ),
    (r"([$£€])(\.[0-9]+)", lambda m: f"{m[1]}0{m[2]}"),
    (rf"(?<![$£€.,0-9])({_WHOLE}(?:\.[0-9]+)?) ?([$£€])(?! ?[0-9])", lambda m: m[2] + m[1]),
    (rf"([$£€]) ?(?:{_AMOUNT}-[$£€]?)?{_AMOUNT}{_SCALE}", _money),
    (rf"((?<![\w.])[0-9][0-9.,]*) ?({_UNIT})s?(?![a-z])(\.)?", _unit),
    (r"\b([1-9])' ?([0-9]{1,2})\"", lambda m: f"{m[1]} foot {m[2]}"),
    # `in.` is an inch only where the sentence goes on, or after feet.
    (r"\b([0-9]+) ()in(\.)(?=[,;]| (?:x|by|long|wide|high|tall|deep)\b)", _unit),
    (r"(?<=f[eo]{2}t )([0-9]+) ?()in(\.)", _unit),
    (rf"{_START}(?:([0-9]+)[ -])?([1-9][0-9]?)/([2-9]|10|16|32|100){_END}", _fraction),
    (r"(?:(?<=[0-9])|(?<=[0-9][ap]m))-(?=[0-9])", lambda _: "to"),
    (r"\b(1[0-2]|0?[1-9])(?::([0-5][0-9]))? ?([ap])(?:m\b|\.m\b\.?)", _time),
    (r"\b([012]?[0-9]):([0-5][0-9])(?![0-9])()", _time),
    (r"(?<=[0-9]):(?=[0-9])", lambda _: "to"),
    (r"[0-9]+(?:\.[0-9]+){2,}", lambda m: " point ".join(map(_whole, m[0].split(".")))),
    (rf"({_WHOLE})(?:st|nd|rd|th)\b", lambda m: _inflect().ordinal(_whole(m[1]))),
    (r"(?<![\w.])\.([0-9]+)", lambda m: f"point {_digits(m[1])}"),
    (rf"{_AMOUNT}((?<=0)s\b)?", _number_or_year),
    (rf"\b(one|two|three|four|five|six|seven|eight|nine|ten) ({_UNIT})s?(?![a-z])(\.)?", _unit),
)


def _apart(say: _Say, match: re.Match[str]) -> str:
    """The words for a match, with a space where they would touch others, as in "mp3"."""
    before, after = match.string[: match.start()][-1:], match.string[match.end() :][:1]
    touches = after.isalnum() or (match[0] == "-" and bool(after))
    return (" " if before.isalnum() else "") + say(match) + (" " if touches else "")


def spell_numbers(text: str) -> str:
    """`text` is in lower case, with single spaces."""
    for pattern, say in _RULES:
        text = re.sub(pattern, functools.partial(_apart, say), text)
    return text
