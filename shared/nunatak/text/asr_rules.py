"""The text rule of a user's corpus: one step for training, scoring and language models."""

import re
import unicodedata
from typing import Literal

Case = Literal["upper", "lower", "keep"]
Punctuation = Literal["remove", "keep"]

_TAG = re.compile(r"(\[\w+\]|<\w+>)")  # such as [noise]
_KEPT_SIGNS = "%&#@§⁇"  # those that are spoken, and the unknown token
_INVISIBLE = dict.fromkeys(map(ord, "\ufeff\u200b\u200e\u200f\u2060\u00ad"))
_APOSTROPHES = dict.fromkeys(map(ord, "’‘ʼ`´"), "'")
_UNSPACED_SCRIPTS = re.compile(
    "[\u0e00-\u0fff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\U00020000-\U0002ffff]"
)


def normalize_text(text: str, case: Case, punctuation: Punctuation) -> str:
    text = unicodedata.normalize("NFC", text.translate(_INVISIBLE))
    if punctuation == "remove":
        pieces = _TAG.split(text.translate(_APOSTROPHES))
        text = " ".join(p if i % 2 else _without_punctuation(p) for i, p in enumerate(pieces))
    if case == "upper":  # these three would turn into other letters
        text = re.sub("[^ßµı]+", lambda match: match[0].upper(), text)
    elif case == "lower":
        text = text.lower()
    return " ".join(unicodedata.normalize("NFC", text).split())


def _without_punctuation(text: str) -> str:
    def replacement(match: re.Match[str]) -> str:
        sign, before = match[0], text[max(0, match.start() - 1) : match.start()]
        after = text[match.end() : match.end() + 1]
        is_punctuation = unicodedata.category(sign)[0] == "P" and sign not in _KEPT_SIGNS
        in_word = sign == "'" and before.isalnum() and after.isalnum()
        in_number = sign in ".,:/" and before.isdigit() and after.isdigit()
        if not is_punctuation or in_word or in_number:
            return sign
        return "" if is_unspaced(before + after) else " "

    return re.sub(r"[^\w\s]|_", replacement, text)


def is_unspaced(text: str) -> bool:
    """True if most letters are of a script that puts no space between words, such as Chinese."""
    return 2 * len(_UNSPACED_SCRIPTS.findall(text)) > sum(map(str.isalpha, text))
