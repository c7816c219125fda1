"""Text normalisation for ASR, shared by training, scoring and language models."""

import unicodedata
from typing import Literal

import regex

from nunatak.text.annotations import TAG, with_tags
from nunatak.text.words import UNSPACED, count_unspaced_letters, is_script_break

Case = Literal["upper", "lower", "keep"]
Punctuation = Literal["remove", "keep"]

_INVISIBLE = dict.fromkeys(map(ord, "\ufeff\u200b\u200e\u200f\u2060\u00ad"))
# Ligatures and the Arabic tatweel are typography, and notes mark singing in subtitles.
_TYPOGRAPHY = str.maketrans(
    {letter: unicodedata.normalize("NFKC", letter) for letter in "ﬀﬁﬂﬃﬄﬅﬆ"}
    | {"\u0640": "", "♪": " ", "♫": " "}
)

_ALPHANUMERIC = rf"[\p{{L}}\p{{M}}\p{{N}}--{UNSPACED}]"
# U+02BB to U+02BD are letters in many languages, so at the edge of a word they stay as they are,
# but for Uzbek's o' and g', which people type with any apostrophe.
_APOSTROPHE = regex.compile(
    rf"[’‘‛`´＇]|(?<={_ALPHANUMERIC})[ʻʼʽ](?={_ALPHANUMERIC})|(?<=[oO])ʻ|(?<=[aeiouAEIOU][gG])[ʻʼʽ]",
    regex.V1,
)
_OUTER_APOSTROPHE = regex.compile(
    rf"(?<!{_ALPHANUMERIC}'?)(?P<opens>['‚])(?={_ALPHANUMERIC})"
    rf"|(?<=[aeiouAEIOU][gG])(?P<after_g>')(?!{_ALPHANUMERIC})|'(?!{_ALPHANUMERIC})",
    regex.V1,
)
_UZBEK_G_SIGN = "\x01"  # placeholder for the apostrophe of a final g' while punctuation is removed
# A dash before a number is its sign, unless it follows a word or a number, as in B-52 and 3-5.
_MINUS = regex.compile(
    rf"""(?<=^'?|\s'|[\s\p{{Ps}}\p{{Pi}}"=,:;]|{UNSPACED})[-−－–](?=\p{{Sc}}?\.?\d)""", regex.V1
)
_SIGN = "\0"  # placeholder for a minus sign; `read_lines` refuses NUL
# The WB classes are those of Unicode's word rules (UAX #29). Those rules would also join words at
# a point, a colon or an underscore, and at the dot that separates the items of a Korean list.
_LETTER = r"[\p{WB=ALetter}\p{WB=Hebrew_Letter}--\p{Hangul}--\p{P}]"
_AFTER_LETTER = rf"(?<={_LETTER}\p{{WB=Extend}}*)"
_AFTER_HEBREW = r"(?<=\p{WB=Hebrew_Letter}\p{WB=Extend}*)"
_DIGIT = r"[\d\p{Numeric_Type=Digit}]"
_PART_OF_A_WORD = "|".join(
    [
        "[%&#@§၌-၏⁇]",  # These signs are spoken, and the last is the unknown token.
        rf"(?<={_ALPHANUMERIC})'(?={_ALPHANUMERIC})",  # DON'T
        rf"{_AFTER_LETTER}\p{{WB=ALetter}}",  # The Hebrew geresh and Armenian signs are letters.
        rf"{_AFTER_LETTER}[\p{{WB=MidLetter}}--[:：︓﹕]](?={_LETTER})",  # COL·LEGI
        rf"""{_AFTER_HEBREW}(?:'|"(?=\p{{WB=Hebrew_Letter}}))""",  # The geresh as people type it.
        rf"(?<={_DIGIT})[.,:/．٫٬](?={_DIGIT})",  # 3.5
        rf"(?<=^|[\s\p{{Ps}}\p{{Sc}}{_SIGN}])(?<!{UNSPACED}\p{{P}}*)\.(?=\d)",  # .5
    ]
)
_PUNCTUATION = regex.compile(rf"(?:(?=\p{{P}})(?!{_PART_OF_A_WORD})\p{{P}})+", regex.V1)

_HAS_OWN_CAPITAL = regex.compile("[^ßµı]+")  # The capitals of these three are other letters.
# In Turkish, I is the capital of the dotless i. A word is taken for Turkish if it holds another
# dotless i or a ğ.
_CAPITAL_OF_DOTLESS_I = regex.compile(r"\bI(?=ğ|[\p{Ll}--[ßµı]]\p{Ll}*[ığ])", regex.V1)


def normalize_text(text: str, case: Case, punctuation: Punctuation) -> str:
    """Normalise case, punctuation and spaces. It is idempotent."""
    text = unicodedata.normalize("NFC", text.translate(_INVISIBLE))
    if punctuation == "remove":
        pieces = TAG.split(with_tags(text.translate(_TYPOGRAPHY)))
        text = " ".join(p if i % 2 else _without_punctuation(p) for i, p in enumerate(pieces))
    return " ".join(unicodedata.normalize("NFC", change_case(text, case)).split())


def change_case(text: str, case: Case) -> str:
    """Change the letter case so that a word has one spelling, wherever it stands in a sentence."""
    if case == "keep":
        return text
    if not text.isascii():
        text = _CAPITAL_OF_DOTLESS_I.sub("ı", text).replace("ẞ", "ß")
        text = text.replace("İ", "I").replace("i\u0307", "i")  # Python lowers İ to the second.
    if case == "lower":
        return unicodedata.normalize("NFC", text.lower())
    return unicodedata.normalize("NFC", _HAS_OWN_CAPITAL.sub(lambda run: run[0].upper(), text))


def _with_plain_apostrophes(text: str) -> str:
    """One that ends a word in a vowel and g is Uzbek, as in bog', unless it closes a quotation."""
    is_quoted = False

    def replacement(match: regex.Match[str]) -> str:
        nonlocal is_quoted
        is_letter = text[match.start()] in "ʻʼʽ" or plain.startswith("''", match.start())
        if match["after_g"] and (is_letter or not is_quoted):
            return _UZBEK_G_SIGN
        is_quoted = bool(match["opens"])
        return match[0]

    plain = _APOSTROPHE.sub("'", text)
    return _OUTER_APOSTROPHE.sub(replacement, plain)


def _without_punctuation(text: str) -> str:
    def replacement(match: regex.Match[str]) -> str:
        before = match.string[max(0, match.start() - 1) : match.start()]
        return "" if is_script_break(before, match.string[match.end() : match.end() + 1]) else " "

    text = _MINUS.sub(_SIGN, _with_plain_apostrophes(text))
    text = _PUNCTUATION.sub(replacement, text).replace(_SIGN, "-").replace(_UZBEK_G_SIGN, "'")
    return _MINUS.sub("-", text)  # U+2212 is no punctuation, and may have followed some.


def is_unspaced(text: str) -> bool:
    """True if most letters are of a script that puts no space between words, such as Chinese."""
    return 2 * count_unspaced_letters(text) > sum(map(str.isalpha, text))
