"""The codes and English names of the languages that a multilingual model can be told."""

_TABLE = """
af afrikaans, am amharic, ar arabic, as assamese, az azerbaijani, ba bashkir, be belarusian,
bg bulgarian, bn bengali bangla, bo tibetan, br breton, bs bosnian, ca catalan, cs czech, cy welsh,
da danish, de german, el greek, en english, es spanish, et estonian, eu basque, fa persian farsi,
fi finnish, fo faroese, fr french, gl galician, gu gujarati, ha hausa, haw hawaiian, he hebrew,
hi hindi, hr croatian, ht haitian, hu hungarian, hy armenian, id indonesian, is icelandic,
it italian, ja japanese, jw javanese jv, ka georgian, kk kazakh, km khmer, kn kannada, ko korean,
la latin, lb luxembourgish, ln lingala, lo lao, lt lithuanian, lv latvian, mg malagasy, mi maori,
mk macedonian, ml malayalam, mn mongolian, mr marathi, ms malay, mt maltese, my burmese, ne nepali,
nl dutch, nn nynorsk, no norwegian nb, oc occitan, pa punjabi, pl polish, ps pashto, pt portuguese,
ro romanian, ru russian, sa sanskrit, sd sindhi, si sinhala, sk slovak, sl slovenian, sn shona,
so somali, sq albanian, sr serbian, su sundanese, sv swedish, sw swahili, ta tamil, te telugu,
tg tajik, th thai, tk turkmen, tl tagalog filipino, tr turkish, tt tatar, uk ukrainian, ur urdu,
uz uzbek, vi vietnamese, yi yiddish, yo yoruba, yue cantonese, zh chinese mandarin cmn
"""
CODES = {name: row.split()[0] for row in _TABLE.split(",") for name in row.split()}


def language_code(name: str) -> str:
    """The code of `zh`, `Chinese` or `zh-CN`. An unknown name is returned in lower case."""
    name = name.strip().lower().replace("_", "-").partition("-")[0]
    return CODES.get(name, name)
