"""Text normalisation for TTS. A checkpoint names its rule, so synthesis matches training."""

import re
import unicodedata
from collections.abc import Callable

from nunatak.text.english.abbreviations import expand_abbreviations
from nunatak.text.english.numbers import spell_numbers

_PLAIN_MARKS = str.maketrans(
    dict.fromkeys("‘’‚`´ʼ", "'")
    | dict.fromkeys("“”„«»", '"')
    | dict.fromkeys("‐‑‒−", "-")
    | dict.fromkeys("–—―", " - ")
    | dict.fromkeys("\u00ad\u200b\u2060\ufeff", "")
    | {"[": "(", "]": ")", "…": "..."}
)
_PLAIN_LETTERS = str.maketrans({"æ": "ae", "œ": "oe", "ß": "ss", "ø": "o"})
_SIGNS = str.maketrans({"%": " percent", "&": " and ", "+": " plus ", "=": " equals ", "@": " at "})


def basic(text: str) -> str:
    """Make the text lower case, with plain quotes, dashes and spaces. It suits any language."""
    return " ".join(unicodedata.normalize("NFC", text).translate(_PLAIN_MARKS).lower().split())


def english(text: str) -> str:
    """Apply `basic`, drop accents, and spell out numbers, money, units, signs and titles."""
    text = re.sub(r"(?<=[0-9])–(?=[$£€]?[0-9])", "-", text)  # This dash marks a range.
    decomposed = unicodedata.normalize("NFD", text.translate(_PLAIN_MARKS))
    text = unicodedata.normalize("NFC", re.sub("(?<=[A-Za-z])[\u0300-\u036f]+", "", decomposed))
    text = expand_abbreviations(" ".join(text.split()))  # Capitals show what they stand for.
    text = spell_numbers(basic(text).translate(_PLAIN_LETTERS)).translate(_SIGNS)
    return expand_abbreviations(" ".join(text.split()))  # Some may have touched a digit.


TEXT_RULES: dict[str, Callable[[str], str]] = {"basic": basic, "english": english}
