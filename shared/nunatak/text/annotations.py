"""Finds non-speech annotations in transcripts, such as [door slams] and (laughs)."""

import regex

TAG = regex.compile(r"(\[\w+\]|<\w+>)")  # an annotation after text normalisation

_MAX_WORDS = 10  # More between brackets is an aside in a book, which its reader speaks.
_ENCLOSED = regex.compile(
    r"\[(?P<always>[^\[\]]{1,200})\]"
    r"|\{(?P<always>[^{}]{1,200})\}"
    r"|(?<![\p{L}\d])<(?P<angled>\p{L}[^<>]{0,200})(?<!\s)>"  # but not `a < b and c > d`
    r"|\(\(?(?P<if_event>[^()]{1,80})\)\)?"
    r"|[（【［](?P<if_event>[^（）【】［］]{1,80})[）】］]"
    r"|(?<!\w)\*\*?(?P<if_event>[^*]{1,80})\*\*?"
)
_FORMATTING = regex.compile(r"</?(?:[biu]|em|strong|br|font|span)(?:\s+\w+=[^<>]*|\s?/)?>|</\w+>")

# Parentheses and asterisks also enclose words that are spoken, so there the words decide.
_EVENT = regex.compile(
    r"(?:laugh|chuckl|giggl|cough|sneez|sigh|gasp|groan|grunt|moan|sob|sniff|sniffl|snor|yawn|"
    r"breath|inhal|exhal|whisper|mumbl|mutter|murmur|stammer|stutter|scream|shout|yell|cheer|"
    r"applaud|clap|hum|whistl|paus|slam|creak|knock|beep|buzz|bark|click|rustl|chatter|honk|"
    r"overlap|smack|scoff|chim)(?:e|e?s|\w?ing)?"
    r"|laughter|applause|music|noises?|silence|static|cries|crying|sings|singing|rings|ringing|"
    r"throat|footsteps|gunshots?|crosstalk|inaudible|unintelligible|indistinct(?:ly)?|unclear|"
    r"indiscernible|foreign_language|"
    r"rires?|rit|applaudissements|musique|bruits?|toux|soupirs?|"  # French
    r"lacht|lachen|gelächter|applaus|beifall|musik|hustet|seufzt|unverständlich|"  # German
    r"risas?|risos|risate|ríe|aplausos?|applausi|m[uú]sica|ru[ií]do|ininteligible|"  # Romance
    r"смех|сме[её]тся|аплодисменты|музыка|шум|кашель|неразборчиво|"  # Russian
    r"[大苦]?笑[声聲い]?|掌[声聲]|拍手|音[乐樂楽]|咳嗽?|噪[音声]|叹气|웃음|박수|음악|기침"
)
_CAPTION = regex.compile(
    r"(?:speaks|speaking)(?:_in)?_\w+|\w+_(?:opens|closes|opening|closing|playing)"
)
# A phrase that holds one of these is a part of a sentence, as `(the music was loud)` is.
_GRAMMAR = regex.compile(
    "an?|the|i|you|s?he|it|we|they|is|was|are|were|be|not?|or|but|of|for|to|that|this|as|like|"
    "such|see|with(?:out)?|including|especially|except|my|y?our"
)


def with_tags(text: str) -> str:
    """Write each annotation as one word, such as [door_slams], and drop HTML's formatting."""
    return _ENCLOSED.sub(_as_tag, _FORMATTING.sub(_without_formatting, text))


def _without_formatting(match: regex.Match[str]) -> str:
    return " " if match[0].startswith("<br") else ""


def _as_tag(match: regex.Match[str]) -> str:
    words = regex.findall(r"\w+", match["always"] or match["angled"] or match["if_event"])
    if not 0 < len(words) <= _MAX_WORDS or (match["if_event"] and not _is_event(words)):
        return match[0]
    return ("<{}>" if match["angled"] else "[{}]").format("_".join(words))


def _is_event(words: list[str]) -> bool:
    words = [word.lower() for word in words]
    if len(words) > 4 or any(map(_GRAMMAR.fullmatch, words)):
        return False
    phrase = "_".join(words)
    return any(map(_EVENT.fullmatch, [*words, phrase])) or bool(_CAPTION.fullmatch(phrase))
