"""The word rule, the text rule, and what scoring and tokens make of them."""

import random

import pytest

from nunatak.text.asr_rules import is_unspaced, normalize_text
from nunatak.text.scoring import scoring_units
from nunatak.text.tokenizer.characters import CharTokenizer
from nunatak.text.tokenizer.pieces import SentencePieceTokenizer
from nunatak.text.words import close_up, split_words


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("播放Good Night这首歌", "播 放 GOOD NIGHT 这 首 歌"),
        ("我用iPhone，很好。", "我 用 IPHONE 很 好"),
        ("IT(店)", "IT 店"),
        ("今天 天气\u3000好", "今 天 天 气 好"),
        ("He said 你好 to me", "HE SAID 你 好 TO ME"),
        ("𠮷野家で〇と〆", "𠮷 野 家 で 〇 と 〆"),
        ("コーヒー・人々、ｺｰﾋｰ", "コ ー ヒ ー 人 々 ｺ ｰ ﾋ ｰ"),
        ("ｉＰｈｏｎｅ１５を", "ＩＰＨＯＮＥ１５ を"),
        ("ที่ OK ລາວ", "ท ี ่ OK ລ າ ວ"),
        ("ខ្មែរ။မြန်", "ខ ្ ម ែ រ မ ြ န ်"),
        ("သူ၏", "သ ူ ၏"),
        ("안녕하세요, 한·미 大韓 민국", "안녕하세요 한 미 大 韓 민국"),
        ("col·legi · l’any", "COL·LEGI L'ANY"),
        ('צה״ל, צה"ל "שלום"', 'צה״ל צה"ל שלום'),
        ("ג׳ירפה סנדוויץ׳ סנדוויץ'.", "ג׳ירפה סנדוויץ׳ סנדוויץ'"),
        ("می\u200cخواهم، بروم", "می\u200cخواهم بروم"),
        ("Hawaiʻi kʼaʼ donʼt", "HAWAI'I K'Aʼ DON'T"),
        ("U.S.A. note:this a_b 'tis dogs' 80's", "U S A NOTE THIS A B TIS DOGS 80'S"),
        ("-5 −5 (–5) －5 -.5 -$5 x=-5", "-5 -5 -5 -5 -.5 -$5 X=-5"),
        ("气温-5度", "气 温 -5 度"),
        ("3-5 B-52 - 5 --5 10%-20% 2020-01-02 -a", "3 5 B 52 5 5 10% 20% 2020 01 02 A"),
        ("3.5 .5 1,000 ３．５ ٣٫٥ 5. wait...5", "3.5 .5 1,000 ３．５ ٣٫٥ 5 WAIT 5"),
    ],
)
def test_the_words_of_a_transcript(text, words):
    assert split_words(normalize_text(text, "upper", "remove")) == words.split()


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        ("我用iPhone，很好。", "我用IPHONE很好"),
        ("IT(店)", "IT店"),
        ("他说：“好……”（笑）", "他说好 [笑]"),
        ("他说‘你好’了", "他说你好了"),
        ("马克·吐温", "马克吐温"),
        ('He said "你好", twice.', "HE SAID 你好 TWICE"),
    ],
)
def test_punctuation_beside_an_unspaced_character_leaves_no_space(text, wanted):
    assert normalize_text(text, "upper", "remove") == wanted


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        ("Hi [door slams] you [background noise].", "HI [DOOR_SLAMS] YOU [BACKGROUND_NOISE]"),
        ("So (laughs) (Audience clapping) *sighs*", "SO [LAUGHS] [AUDIENCE_CLAPPING] [SIGHS]"),
        ("{cough} <no speech> ((unintelligible))", "[COUGH] <NO_SPEECH> [UNINTELLIGIBLE]"),
        ("[inaudible 0:35] [vocalized-noise]", "[INAUDIBLE_0_35] [VOCALIZED_NOISE]"),
        ("(speaking French) (Lachen) (door opens)", "[SPEAKING_FRENCH] [LACHEN] [DOOR_OPENS]"),
        ("♪ <i>la</i> <font color=red>la</font> ♪", "LA LA"),
        ("He (my brother) left (the music was loud)", "HE MY BROTHER LEFT THE MUSIC WAS LOUD"),
        ("It is *very* good (really)", "IT IS VERY GOOD REALLY"),
        ("a < b and c > d", "A < B AND C > D"),
        ("koʻl bogʻ, ko‘l bog‘. ko'l bog' ko`l bog’", " ".join(["KO'L BOG'"] * 4)),
        ("‘bogʻ’ 'bog'' bog", "BOG' BOG' BOG"),
        ("'Don't wake the dog' ‘big’ going' ‚Tag‘", "DON'T WAKE THE DOG BIG GOING TAG"),
    ],
)
def test_annotations_are_tags_and_apostrophes_are_letters_or_quotes(text, wanted):
    assert normalize_text(text, "upper", "remove") == wanted
    assert normalize_text(wanted, "upper", "remove") == wanted


def test_a_tag_is_scored_as_one_unit():
    for metric in ("wer", "cer"):
        assert scoring_units("好 [笑] [DOOR_SLAMS]", metric) == ["好", "[笑]", "[DOOR_SLAMS]"]


@pytest.mark.parametrize("case", ["upper", "lower"])
@pytest.mark.parametrize(
    "text",
    [
        "Hawaiʻi Hawai'i Hawai‘i",
        "ﬁne fine",
        "كتـــاب كتاب",
        "İyi iyi İYİ i\u0307yi",
        "Işık ışık",
        "Iğdır ığdır",
        "ΟΔΟΣ οδος Οδος.",
        "Straße STRAẞE straße",
    ],
)
def test_a_word_has_one_spelling(text, case):
    assert len(set(normalize_text(text, case, "remove").split())) == 1


def test_letters_that_differ_stay_different():
    assert len(set(normalize_text("sık sik Maße Masse", "upper", "remove").split())) == 4
    assert normalize_text("ΟΔΟΣ ΣΟΥ", "lower", "remove") == "οδος σου"


@pytest.mark.parametrize("case", ["upper", "lower", "keep"])
@pytest.mark.parametrize("punctuation", ["remove", "keep"])
def test_the_rule_changes_nothing_the_second_time(case, punctuation):
    rng = random.Random(0)
    for _ in range(1500):
        text = "".join(rng.choices("aIİığßΣ天ーก่안צ׳״·'’ʼ\"55..,--−$%() ，\u200c", k=7))
        once = normalize_text(text, case, punctuation)
        assert normalize_text(once, case, punctuation) == once, text
        pieces = [*"[]()<>{}*'‘ʻ ,-5 ", "og", "o", "b", "laughs", "笑"]
        once = normalize_text(text := "".join(rng.choices(pieces, k=7)), case, punctuation)
        assert normalize_text(once, case, punctuation) == once, text


def test_spaces_beside_unspaced_characters_change_no_word():
    rng = random.Random(0)
    for _ in range(300):
        words = rng.choices(["天", "ー", "ก", "่", "。", "GOOD", "안녕", "3.5"], k=6)
        spaced = " ".join(words)
        assert split_words(spaced) == split_words(close_up(spaced)) == words


def test_a_wer_counts_words_and_a_cer_characters():
    assert scoring_units("播放GOOD NIGHT 歌", "wer") == ["播", "放", "GOOD", "NIGHT", "歌"]
    assert scoring_units("播放GO ON", "cer") == list("播放GOON")
    assert scoring_units("IT'S A-OK", "wer") == ["IT'S", "A-OK"]
    assert scoring_units("今天 好", "wer") == scoring_units("今天好", "cer") == list("今天好")


def test_a_text_is_unspaced_if_most_of_its_letters_are():
    assert all(map(is_unspaced, ["我用IT很好", "สวัสดี", "コーヒー"]))
    assert not any(map(is_unspaced, ["HE SAID 你好", "안녕", "ＡＢＣ", "A。。。", ""]))


def test_segmented_text_gets_the_tokens_of_plain_text():
    segmented, plain = ["今天 天气 好"] * 9, ["今天天气好"] * 9
    assert CharTokenizer.train(segmented).state() == CharTokenizer.train(plain).state()
    pieces = SentencePieceTokenizer.train([*segmented, "GOOD 天"], 30)
    for tokenizer in (CharTokenizer.train([*plain, "GOOD DOG"]), pieces):
        assert tokenizer.encode_many(segmented) == [tokenizer.encode(text) for text in plain]
        assert tokenizer.decode(tokenizer.encode("GOOD 天 天GOOD")) == "GOOD 天天GOOD"


def test_pieces_can_be_kept_within_words():
    tokenizer = SentencePieceTokenizer.train(["今天 GOOD 天气GOOD"] * 9, 40, within_words=True)
    pieces = [tokenizer.symbols[token] for token in tokenizer.encode("今天天气 GOOD")]
    assert pieces == ["▁", "今", "天", "天", "气", "▁GOOD"]
