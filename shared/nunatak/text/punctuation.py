"""Giving a plain transcript the case and punctuation of a model's hypothesis."""

import difflib
import re
from collections.abc import Iterable

from nunatak.text.words import has_unspaced

_MARKS = ".,?!;:"
_BETWEEN_WORDS = re.compile(r"""[\s"“”«»¿¡()—–-]+""")
_LONGEST_TITLE = 4  # A full stop after a shorter word may only mark an abbreviation, as in "Mrs."


def are_plain(texts: Iterable[str]) -> bool:
    """Whether they are all in one case and have no punctuation, in a script that has case."""
    text = " ".join(texts)
    return (text.isupper() or text.islower()) and not (
        set(_MARKS) & set(text) or has_unspaced(text)
    )


def punctuated(label: str, hypothesis: str) -> tuple[str, int]:
    """The label's words in the hypothesis's style, and how many of them the hypothesis has."""
    words = label.lower().split()
    written = [word for word in _BETWEEN_WORDS.split(hypothesis) if word.strip(_MARKS)]
    bare = [word.rstrip(_MARKS).lower() for word in written]
    edits, matches = difflib.SequenceMatcher(None, words, bare, autojunk=False).get_opcodes(), 0
    for edit, start, end, first, last in edits:
        if edit == "equal":
            words[start:end], matches = written[first:last], matches + end - start
        elif edit == "replace":
            if written[first][0].isupper():
                words[start] = words[start].capitalize()
            word = written[last - 1]
            is_title = word[-1] == "." and len(word) <= _LONGEST_TITLE and last < len(written)
            words[end - 1] += word[-1] if word[-1] in _MARKS and not is_title else ""
    return " ".join(words), matches
