"""Expands abbreviations, by the words around them where they have several meanings."""

import re

from nunatak.errors import UserError

_ALWAYS = {
    "mr": "mister",
    "mrs": "missus",
    "messrs": "messieurs",
    "drs": "doctors",
    "jr": "junior",
    "ltd": "limited",
    "esq": "esquire",
    "capt": "captain",
    "sgt": "sergeant",
    "etc": "et cetera",
    "vs": "versus",
}
# Anywhere else these stay as they are written, as in `next gen.` and `Rev. 2`.
_BEFORE_A_NAME = {
    "hon": "honorable",
    "rev": "reverend",
    "col": "colonel",
    "gen": "general",
    "lt": "lieutenant",
    "maj": "major",
    "ft": "fort",
}
_BEFORE_OR_AFTER_A_NAME = {
    "st": ("saint", "street"),
    "dr": ("doctor", "drive"),
    "co": ("county", "company"),
}
_ABBREVIATION = re.compile(
    rf"\b({'|'.join(_ALWAYS | _BEFORE_A_NAME | _BEFORE_OR_AFTER_A_NAME)})\.|\b(mrs?|dr|(?-i:St))\b",
    re.IGNORECASE,
)
# Never names, even when capitalised.
_FUNCTION_WORD = re.compile(
    "an?|the|and|but|or|so|if|then|when|while|where|what|there|here|that|this|these|those|i|you|"
    "s?he|it|we|they|my|y?our|his|her|its|their|is|was|are|were|has|had|in|on|at|to|of|by|for|"
    "from|with|near|after|before|as|not?|yes|dear|said|says|turn|go",
    re.IGNORECASE,
)
_STREET = re.compile(
    "[0-9]+(?:st|nd|rd|th)|main|high|wall|fleet|oxford|baker|downing|market|broad|elm|oak", re.I
)
_SAINT = re.compile(
    r" ?(?:\w+'s|paul|peter(?:sburg)?|john|james|louis|george|mary|andrews?|patrick|thomas|francis|"
    r"augustine|lawrence|martin|michael|joseph|luke|mark|nicholas|helen[as]|giles|edmunds)\b",
    re.IGNORECASE,
)
_BEFORE_A_SAINT = re.compile("mount|mt|port|fort|lake|rue|old|east|west|north|south", re.I)
_CONTEXT = 60  # characters on each side


def expand_abbreviations(text: str, *, guesses: bool = False) -> str:
    """`text` has single spaces, and its capitals. An ambiguous word is refused unless `guesses`."""
    return _ABBREVIATION.sub(lambda match: _expansion(match, guesses), text)


def _expansion(match: re.Match[str], guesses: bool) -> str:
    written = match[1] or match[2]
    key, before = written.lower(), match.string[max(0, match.start() - _CONTEXT) : match.start()]
    after = match.string[match.end() : match.end() + _CONTEXT]
    precedes_name = _next_word(after)[:1].isupper() and written[0].isupper()
    if key in _ALWAYS:
        word = _ALWAYS[key]
    elif key in _BEFORE_A_NAME:
        if not precedes_name or re.search("[0-9] $", before):
            return match[0]
        word = _BEFORE_A_NAME[key]
    else:
        title, suffix = _BEFORE_OR_AFTER_A_NAME[key]
        is_suffix: bool | None
        if key == "co":
            is_suffix = not precedes_name or bool(re.search(r"(?:&|\band|\b[A-Z]\w+) $", before))
        elif (is_suffix := _is_suffix(written, before, after)) is None and not guesses:
            raise UserError(
                f"`{match[0]}` could be {title} or {suffix} in `{before}{match[0]}{after}`. Write "
                "the word out."
            )
        ends_sentence = match[1] and (not after or (after[1:2].isupper() and not precedes_name))
        word = suffix + "." * bool(ends_sentence and key != "co") if is_suffix else title
    return word + " " * after[:1].isalnum()


def _is_suffix(written: str, before: str, after: str) -> bool | None:
    """True for `Main St.`, False for `St. Paul`, and None if the words around do not decide."""
    is_st, following = written.lower() == "st", _next_word(after)
    previous = re.search(r"(?:^|(\S) ?)\b([\w'-]+) $", before)
    if not previous or _FUNCTION_WORD.fullmatch(name := previous[2]):
        return is_st and not following  # `the Dr.` is a doctor, and `the St.` a street.
    if not following:
        return is_st or name[0].isupper() or name[0].isdigit()
    if is_st and _STREET.fullmatch(name):
        return True
    if is_st and _SAINT.match(after):
        return False
    if not written.istitle():  # Capitals say nothing here.
        return None if is_st else False
    if not (name[0].isupper() and following[0].isupper()):
        return name[0].isupper()
    if not is_st:  # Between two names, only an address has a drive.
        return bool(re.search(r"\b[0-9]{1,3} (?:[A-Z]\w+ ){1,2}$", before))
    begins_sentence = previous[1] in (None, *'.!?:"(')
    return None if begins_sentence else not _BEFORE_A_SAINT.fullmatch(name)


def _next_word(after: str) -> str:
    """The word that follows at once, if it could be a name."""
    found = re.match(r" ?([^\W\d_]+)", after)
    return found[1] if found and not _FUNCTION_WORD.fullmatch(found[1]) else ""
