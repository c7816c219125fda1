"""Where words begin and end. Tokens, language models, hotwords, times and scores share this rule.

Chinese, Japanese, Thai and their kin are *unspaced* scripts: they put no space between words, so
each of their characters counts as a word. Any other run of characters up to a space is one word.
A vowel sign or tone mark of an unspaced script is a character too, as it is for tokens and a CER.
"""

import regex

# Unicode's line-breaking classes name the letters that need no space for a line to break: ID for
# ideographs and kana, CJ and NS for the likes of ー and 々, and SA for South-East Asia. They also
# hold Korean jamo and full-width Latin letters, which are written with spaces.
_LETTER = (
    r"[[\p{L}\p{M}\p{Nl}]"
    r"&&[\p{lb=ID}\p{lb=CJ}\p{lb=NS}\p{lb=SA}\p{Tibetan}\p{Han}\p{Block=Hiragana}]"
    r"--[\p{Hangul}\p{Latin}]]"
)
# Their punctuation takes no spaces either, but for the full-width point and apostrophe.
_PUNCTUATION = r"[\p{P}&&[\p{ea=Wide}\p{ea=Fullwidth}\p{ea=Halfwidth}]--\p{WB=MidNumLet}]"
UNSPACED = f"[{_LETTER}{_PUNCTUATION}]"  # A character class, for patterns with the flag V1.

_UNSPACED = regex.compile(UNSPACED, regex.V1)
_UNSPACED_LETTER = regex.compile(_LETTER, regex.V1)
_SPACE_BETWEEN_UNSPACED = regex.compile(rf"(?<={UNSPACED})\s+(?={UNSPACED})", regex.V1)
_MARK = regex.compile(r"[\p{M}\p{GCB=Extend}\p{GCB=SpacingMark}]")


def split_words(text: str) -> list[str]:
    """`播放GOOD NIGHT这首` gives 播, 放, GOOD, NIGHT, 这 and 首."""
    return (text if text.isascii() else _UNSPACED.sub(r" \g<0> ", text)).split()


def close_up(text: str) -> str:
    """The text without the spaces between unspaced characters, which mean nothing."""
    return text if text.isascii() else _SPACE_BETWEEN_UNSPACED.sub("", text)


def has_unspaced(text: str) -> bool:
    """True if any character is of an unspaced script."""
    return not text.isascii() and _UNSPACED.search(text) is not None


def is_script_break(before: str, after: str) -> bool:
    """True if a word ends between these two texts even with no space there."""
    return has_unspaced(before[-1:] + after[:1])


def count_unspaced_letters(text: str) -> int:
    return len(_UNSPACED_LETTER.findall(text))


def continues_word(before: str, after: str) -> bool:
    """True if two texts with no space between them must be shown and timed as one word.

    A combining mark is drawn on the letter before it, so here it stays with that letter.
    """
    return _MARK.match(after) is not None or not is_script_break(before, after)
